"""A queue of messages, and a count of finished ones, in memory that two Linux processes share."""

from __future__ import annotations

import ctypes
import errno
import functools
import math
import os
import sys
import time

MESSAGE_BYTES = 1 << 16
_CAPACITY = 8
# Returning to Python this often lets Ctrl-C through even if the signal went to another thread.
_POLL_SECONDS = 0.5

_Semaphore = ctypes.c_int64 * 8


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class _Message(ctypes.Structure):
    _fields_ = (("length", ctypes.c_int64), ("content", ctypes.c_uint8 * MESSAGE_BYTES))


class _ControlBlock(ctypes.Structure):
    _fields_ = (
        ("free", _Semaphore),
        ("filled", _Semaphore),
        ("finished", _Semaphore),
        ("is_set_up", ctypes.c_int64),
        ("sent", ctypes.c_int64),
        ("received", ctypes.c_int64),
        ("messages", _Message * _CAPACITY),
    )


SIZE = ctypes.sizeof(_ControlBlock)


@functools.cache
def _libc() -> ctypes.CDLL:
    if sys.platform != "linux":
        raise NotImplementedError("ZenFlow's worker needs Linux, for its semaphores in shared memory")
    return ctypes.CDLL(None, use_errno=True)


def _check(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _acquire(semaphore: ctypes.Array[ctypes.c_int64], timeout: float = math.inf) -> bool:
    deadline = time.monotonic() + timeout
    while True:
        until = time.time() + max(0.0, min(_POLL_SECONDS, deadline - time.monotonic()))
        if not _libc().sem_timedwait(semaphore, ctypes.byref(_Timespec(int(until), int(until % 1 * 1e9)))):
            return True
        _check(ctypes.get_errno() not in (errno.EINTR, errno.ETIMEDOUT))
        if time.monotonic() >= deadline:
            return False


class SharedQueue:
    """For one sender and one receiver. Each passes the address of `SIZE` bytes that it has mapped."""

    def __init__(self, address: int, *, set_up: bool = False) -> None:
        if address <= 0 or address % ctypes.alignment(_ControlBlock):
            raise ValueError(f"{address} is not the address of a control block")
        self._block = block = _ControlBlock.from_address(address)
        if set_up:
            for semaphore, count in ((block.free, _CAPACITY), (block.filled, 0), (block.finished, 0)):
                _check(_libc().sem_init(semaphore, 1, count))
            block.sent, block.received, block.is_set_up = 0, 0, True
        if not block.is_set_up:
            raise ValueError("the control block has not been initialised")

    def send(self, message: bytes) -> None:
        """Waits only if several earlier messages have not been received yet."""
        if len(message) > MESSAGE_BYTES:
            raise ValueError(f"a message may have {MESSAGE_BYTES} bytes, not {len(message)}")
        _acquire(self._block.free)
        stored = self._block.messages[self._block.sent % _CAPACITY]
        ctypes.memmove(stored.content, message, len(message))
        stored.length = len(message)
        self._block.sent += 1
        _check(_libc().sem_post(self._block.filled))

    def receive(self) -> bytes:
        _acquire(self._block.filled)
        stored = self._block.messages[self._block.received % _CAPACITY]
        message = ctypes.string_at(stored.content, stored.length)
        self._block.received += 1
        _check(_libc().sem_post(self._block.free))
        return message

    def report_finished(self) -> None:
        _check(_libc().sem_post(self._block.finished))

    def take_finished(self, timeout: float) -> bool:
        return _acquire(self._block.finished, timeout)
