import faulthandler
import os
import signal
import threading
from pathlib import Path

import pytest
from support.faults import handling
from support.processes import run

from opforge.host.signals import Deferred

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")


def test_forked_children_neither_hang_nor_leave_threads_behind():
    output = run(Path(__file__).parents[1] / "scripts" / "fork_anywhere.py").stdout
    assert {"_binding 0", "nodes 0", "_optimize 0", "interrupted 0"} <= set(output.splitlines()), output


def test_every_handler_runs_once_at_the_end_even_if_one_raises():
    calls = []

    def raising(number, frame):
        calls.append(number)
        raise SystemExit

    with handling(signal.SIGUSR1, raising), handling(signal.SIGUSR2, lambda number, _: calls.append(number)):
        with pytest.raises(SystemExit), Deferred():  # noqa: PT012
            with Deferred():
                for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR1):
                    signal.raise_signal(number)
            calls.append("end")
        assert signal.getsignal(signal.SIGUSR1) is raising
    assert calls == ["end", signal.SIGUSR1, signal.SIGUSR2]


def test_a_librarys_own_handler_stays_in_front_of_pythons(tmp_path):
    calls = []
    with handling(signal.SIGUSR1, lambda *_: calls.append(1)), open(tmp_path / "stack", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        with Deferred():
            pass
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    assert calls == [1]
    assert "test_a_librarys_own_handler" in (tmp_path / "stack").read_text()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_another_thread_forks_has_its_handlers():
    statuses = []

    def fork():
        with Deferred():
            if (child := os.fork()) == 0:
                os._exit(signal.getsignal(signal.SIGUSR1) is not signal.default_int_handler)
        statuses.append(os.waitpid(child, 0)[1])

    with handling(signal.SIGUSR1, signal.default_int_handler), Deferred():
        (thread := threading.Thread(target=fork)).start()
        thread.join()
    assert statuses == [0]
