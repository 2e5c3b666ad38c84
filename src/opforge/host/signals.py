"""Keep Python's signal handlers out of work that must not stop half way.

Ctrl-C is one of them. Others are a cluster's notice of pre-emption, whose handler often saves a checkpoint, and alarms.
"""

from __future__ import annotations

# The functions of `signal` wrap each number in an enum, which takes 20 times as long as these do.
import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from itertools import compress
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]

_NUMBERS = sorted(map(int, signal.valid_signals()))
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_Action = ctypes.c_char * 256
"""Room for any system's `struct sigaction`."""


class Deferred:
    """A context that runs the handlers of the signals that arrive inside it only when it ends."""

    _outermost: Deferred | None = None

    def __init__(self) -> None:
        self._replaced: dict[int, tuple[_Handler, ctypes.Array[ctypes.c_char]]] = {}
        self._arrived: dict[int, FrameType | None] = {}

    def __enter__(self) -> None:
        # Python runs handlers only on the main thread.
        if Deferred._outermost or threading.current_thread() is not threading.main_thread():
            return
        try:
            Deferred._outermost = self
            for number in compress(_NUMBERS, map(callable, map(_signal.getsignal, _NUMBERS))):
                # A library may have put a handler of its own in front of Python's, which `signal` would not restore.
                _sigaction(number, None, action := _Action())
                self._replaced[number] = _signal.getsignal(number), action
                _signal.signal(number, self._receive)
        except BaseException:
            self.__exit__()
            raise

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if Deferred._outermost is self:
            self._arrived[number] = frame
        else:
            # Another signal's handler has raised before this one was put back.
            self._replaced[number][0](number, frame)

    def _restore(self) -> None:
        try:
            for number, (handler, action) in self._replaced.items():
                _signal.signal(number, handler)
                _sigaction(number, action, None)
        finally:
            Deferred._outermost = None

    def __exit__(self, *error: object) -> None:
        if Deferred._outermost is not self:
            return
        try:
            self._restore()
        finally:
            if self._arrived:
                self._run_handlers()

    def _run_handlers(self) -> None:
        with contextlib.ExitStack() as all_of_them:
            while self._arrived:
                number, frame = self._arrived.popitem()
                all_of_them.callback(self._replaced[number][0], number, frame)


def _restore_in_child() -> None:
    """Another thread has forked, and the thread that would end the context is gone."""
    if Deferred._outermost:
        Deferred._outermost._arrived.clear()
        Deferred._outermost._restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
