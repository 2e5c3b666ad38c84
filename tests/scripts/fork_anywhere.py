"""Fork at many points of another thread's first step, and interrupt steps in a child that has no OpenMP team."""

import contextlib
import os
import signal
import sys
import threading
import time
from unittest import mock

import torch

from opforge import optim


def weight(size):
    param = torch.zeros(size, requires_grad=True)
    param.grad = torch.ones(size)
    return param


def start_child(work):
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        try:
            work()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    return child


def step_once():
    optim.AdamW([param := weight(10)], lr=1.0, weight_decay=0).step()
    assert torch.allclose(param, -torch.ones(10))


def fork_in(function):
    """While the compiling thread is held up in a function of that name."""
    arrived = threading.Event()

    def profile(frame, event, argument):
        if event == "call" and frame.f_code.co_name == function and not arrived.is_set():
            arrived.set()
            time.sleep(0.3)

    threading.setprofile(profile)
    (thread := threading.Thread(target=step_once)).start()
    assert arrived.wait(60)
    child = start_child(step_once)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def interrupt_steps():
    os.environ["OPFORGE_THREADS"] = "4"
    params = [weight(1 << 21), weight(1 << 21)]
    optimizer = optim.SGD(params, lr=1.0, momentum=1e-30)
    optimizer.step()
    optimizer.step()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in range(1, 25):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay * 1e-4)
            optimizer.step()
            time.sleep(1)
        assert threading.active_count() == 1
        count = optimizer.state[params[1]]["step"]
        assert all(param.min() == param.max() == -count for param in params)
    count = count.item()
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        optimizer.step()
    assert all(param.min() == param.max() == -count - 1 for param in params)


if __name__ == "__main__":
    # Loads what torch imports lazily, and nothing of our compiler.
    optim.AdamW([weight(1)])
    # `_binding` imports llvmlite, `nodes` is a cached property, and `_optimize` runs LLVM.
    for name in ("_binding", "nodes", "_optimize"):
        print(name, os.waitpid(start_child(lambda: fork_in(name)), 0)[1])  # noqa: B023
    print("interrupted", os.waitpid(start_child(interrupt_steps), 0)[1])
