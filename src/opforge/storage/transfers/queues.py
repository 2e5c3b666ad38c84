"""A queue of transfers, with the result of running them one by one in the order given."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from opforge.storage.transfers.pool import WorkerPool
from opforge.storage.transfers.transfer import Transfer, TransferError
from opforge.torch_internals import outside_modes

MOST_THREADS = 64
# Each pending transfer holds up to two descriptors, of which a process often may have only 1024.
_MOST_PENDING = 128

_log = logging.getLogger("opforge")
Result = TypeVar("Result")


class TransferQueue:
    """Transfers run side by side, unless they share memory or a part of a file: then `start` waits.

    Dropping a queue, or leaving Python, lets its transfers end first.
    """

    def __init__(self, block_size: int, requests_in_flight: int) -> None:
        self._block, self._threads = block_size, min(requests_in_flight, MOST_THREADS)
        self._current = self._new_state()

    def _new_state(self) -> _ProcessQueue:
        state = _ProcessQueue(self._block, self._threads)
        weakref.finalize(self, state.close)
        return state

    def _locked(self, action: Callable[[_ProcessQueue], Result]) -> Result:
        # A forked child has none of the threads, and must not talk to the parent's.
        if self._current.pid != os.getpid():
            self._current = self._new_state()
        with self._current.lock, outside_modes():
            return action(self._current)

    def start(self, tensor: Tensor, target: str | int, writing: bool, offset: int = 0, validate: bool = False) -> None:
        """Raises OSError if the file cannot be opened, and TransferError if it is too short."""
        self._locked(lambda state: state.start(tensor, target, writing, offset, validate))

    def wait(self) -> int:
        """Return the number of transfers started since the last wait or, once all have ended, raise."""
        return self._locked(_ProcessQueue.wait)

    def run(self, tensor: Tensor, target: str, writing: bool, offset: int, validate: bool, alone: bool) -> int:
        """`start` and `wait` in one. With `alone`, earlier transfers are left for a later wait to report."""
        return self._locked(lambda state: state.run(tensor, target, writing, offset, validate, alone))


class _ProcessQueue:
    """The threads and transfers that a queue has in one process."""

    def __init__(self, block: int, threads: int) -> None:
        self.pid, self.lock = os.getpid(), threading.Lock()
        self._block, self._threads = block, threads
        self._pool: WorkerPool | None = None
        self._pending: list[Transfer] = []
        self._outcomes: list[Exception | None] = []

    def start(self, tensor: Tensor, target: str | int, writing: bool, offset: int, validate: bool) -> None:
        self._end(lambda transfer: bool(transfer.request.finished))
        if len(self._pending) >= _MOST_PENDING:
            self._end(lambda transfer: transfer is self._pending[0])
        try:
            new = Transfer(tensor, target, writing, offset, validate)
        except OSError:
            self._end_all()
            raise
        try:
            self._send(new)
        except BaseException:
            if not new.sent:
                new.file.close()
            raise

    def _send(self, new: Transfer) -> None:
        new.plan(self._block, self._threads)
        self._end(new.must_follow)
        if new.lacks_data():
            self._end_all()
            if new.lacks_data():
                raise new.failure(f"the file has only {new.file.size():,} bytes")
        new.stage()
        self._pool = self._pool or WorkerPool(self._threads)
        self._pool.grow(sum(transfer.request.workers for transfer in (*self._pending, new)))
        self._pending.append(new)
        self._pool.send(new.request, new.sent)

    def _end(self, chosen: Callable[[Transfer], bool]) -> None:
        for transfer in list(filter(chosen, self._pending)):
            outcome: list[Exception | None] = []
            # A transfer that was never sent was interrupted before it started.
            if transfer.sent and self._pool:
                self._pool.wait(transfer.request)
                try:
                    transfer.finish()
                    outcome = [None]
                except Exception as error:
                    # Its traceback would keep the tensor alive.
                    outcome = [error.with_traceback(None)]
            self._pending.remove(transfer)
            self._outcomes += outcome

    def _end_all(self) -> None:
        self._end(lambda transfer: True)

    def wait(self, since: int = 0) -> int:
        self._end_all()
        outcomes, self._outcomes = self._outcomes[since:], self._outcomes[:since]
        if errors := list(filter(None, outcomes)):
            raise errors[0] if len(errors) == 1 else TransferError("; ".join(map(str, errors)))
        return len(outcomes)

    def run(self, tensor: Tensor, target: str, writing: bool, offset: int, validate: bool, alone: bool) -> int:
        if alone:
            self._end_all()
        since = len(self._outcomes) if alone else 0
        self.start(tensor, target, writing, offset, validate)
        return self.wait(since)

    def close(self) -> None:
        if self.pid != os.getpid() or not self._pool:
            return
        # The garbage collector can run in one of our Python threads, which cannot wait for itself.
        if self._pool.has_this_thread():
            threading.Thread(target=self.close).start()
            return
        try:
            with self.lock, outside_modes():
                self.wait()
        except Exception as error:
            _log.error("opforge: a transfer that nothing waited for has failed: %s", error)
        except BaseException:
            # The threads may still be using the tensors.
            _abandoned.append(self)
            raise
        self._pool.close()


_abandoned: list[_ProcessQueue] = []
