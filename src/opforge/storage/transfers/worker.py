"""The loop that moves bytes between memory and files.

It is compiled, because a Python thread would wait 5 ms for the GIL after every block while training runs.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import logging
import os
import struct
import sys
from collections.abc import Callable

import torch

from opforge.compiler import llvm
from opforge.compiler.codegen.ir import Function, Module, Register, constant, i64, pointer_to
from opforge.compiler.runtime import backends
from opforge.host.threads import lock_that_forks_wait_for
from opforge.storage.memory import libc

END_OF_FILE = -1
TOKEN = struct.Struct("Q")
"""A request's address, or 0 to stop. The thread that reads a token becomes one of the request's workers."""

SystemCall = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int, *[ctypes.c_int64] * 3, use_errno=True)
Loop = Callable[[int, int], None]
"""Takes the pipe that tokens come from, and one to write a byte to after each request."""

_log = logging.getLogger("opforge")


class Request(ctypes.Structure):
    """Workers claim the first `body` bytes block by block, on `body_fd`. The last to finish does the rest on `fd`.

    So direct and cached I/O never run at once, which could leave stale pages in the cache. If `body_fd`
    refuses the alignment, that worker sets `refused` and does everything.
    """

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for names in ("call fd body_fd address offset size body block workers", "claimed left error refused finished")
        for name in names.split()
    )


def address_of(function: str) -> int:
    return ctypes.cast(libc()[function], ctypes.c_void_p).value or 0


def _reason_for_python() -> str | None:
    return backends.reason_for_eager(torch.device("cpu")) if sys.platform == "linux" else "this is not Linux"


def describe() -> str:
    reason = _reason_for_python()
    return f"Python threads, because {reason}" if reason else "compiled I/O threads"


def loop() -> Loop:
    if reason := _reason_for_python():
        _announce(reason)
        return _work
    return _compiled()[0]


@functools.cache
def _announce(reason: str) -> None:
    _log.warning("opforge is moving files with Python threads, which a busy program slows down, because %s", reason)


_counting = lock_that_forks_wait_for()


def _work(tokens: int, wake: int) -> None:
    """The compiled loop, in Python."""

    def add(name: str, amount: int) -> int:
        with _counting:
            setattr(request, name, (old := int(getattr(request, name))) + amount)
        return old

    def move(fd: int, start: int, stop: int) -> None:
        while start < stop and not request.error:
            moved = SystemCall(request.call)(
                fd, request.address + start, min(stop - start, request.block), request.offset + start
            )
            if moved > 0:
                start += moved
            elif not moved or ctypes.get_errno() != errno.EINTR:
                request.error = ctypes.get_errno() if moved else END_OF_FILE

    while address := TOKEN.unpack(os.read(tokens, TOKEN.size))[0]:
        request = Request.from_address(address)
        while (start := add("claimed", request.block)) < request.body and not request.error:
            move(request.body_fd, start, min(start + request.block, request.body))
        if request.workers == add("left", 1) + 1:
            if request.error == errno.EINVAL and request.body_fd != request.fd:
                request.error, request.refused = 0, 1
            move(request.fd, 0 if request.refused else request.body, request.size)
            request.finished = 1
            with contextlib.suppress(BlockingIOError):
                os.write(wake, b"x")


@functools.cache
def _compiled() -> tuple[Loop, llvm.Library]:
    library = llvm.load(_generate(), llvm.host(), ["work"])
    return ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int)(library.addresses["work"]), library


class _RequestFields:
    def __init__(self, f: Function, request: Register) -> None:
        self._f, self._job = f, request

    def _pointer(self, name: str) -> Register:
        return self._f.offset(self._job, "i8", getattr(Request, name).offset)

    def get(self, name: str, type: str = "i64") -> Register:
        return self._f.emit(type, f"load atomic {type}, {self._pointer(name)} seq_cst, align 8")

    def set(self, name: str, value: Register | int) -> None:
        self._f.do(f"store atomic {i64(value)}, {self._pointer(name)} seq_cst, align 8")

    def add(self, name: str, amount: Register | int) -> Register:
        return self._f.emit("i64", f"atomicrmw add {self._pointer(name)}, {i64(amount)} seq_cst")

    def may_go_on(self, position: Register, stop: Register) -> Register:
        f = self._f
        return f.op("and", f.op("icmp slt", position, stop), f.op("icmp eq", self.get("error"), 0))


def _from_libc(f: Function, type: str, name: str, *arguments: Register) -> Register:
    return f.call(type, pointer_to(address_of(name)), *arguments)


def _emit_move(f: Function, request: _RequestFields, fd: str, start: Register, stop: Register) -> None:
    position = f.variable(start)
    with f.repeat_while(lambda: request.may_go_on(position.get(), stop)):
        here = position.get()
        memory, count = (
            f.offset(request.get("address", "ptr"), "i8", here),
            f.least(f.op("sub", stop, here), request.get("block")),
        )
        descriptor, offset = f.cast("trunc", request.get(fd), "i32"), f.op("add", request.get("offset"), here)
        moved = f.call("i64", request.get("call", "ptr").name, descriptor, memory, count, offset)
        code = f.cast("sext", f.load("i32", _from_libc(f, "ptr", "__errno_location")), "i64")
        with f.when(f.op("icmp sgt", moved, 0)):
            position.set(f.op("add", here, moved))
        with f.when(f.op("icmp eq", moved, 0)):
            request.set("error", END_OF_FILE)
        with f.when(f.op("and", f.op("icmp slt", moved, 0), f.op("icmp ne", code, errno.EINTR))):
            request.set("error", code)


def _generate() -> str:
    tokens, wake = Register("i32", "%tokens"), Register("i32", "%wake")
    module = Module()
    with module.function("void @work", tokens, wake) as f:
        token = f.variable(Register("ptr", "null"))

        def take_token() -> Register:
            # Only a signal can make this fail: the pipe stays open until every thread has ended.
            with f.repeat_while(
                lambda: f.op("icmp slt", _from_libc(f, "i64", "read", tokens, token.pointer, i64(8)), 0)
            ):
                pass
            return f.op("icmp ne", token.get(), Register("ptr", "null"))

        with f.repeat_while(take_token):
            request = _RequestFields(f, token.get())
            block, body, workers = request.get("block"), request.get("body"), request.get("workers")
            start = f.variable(request.add("claimed", block))
            with f.repeat_while(lambda: request.may_go_on(start.get(), body)):
                _emit_move(f, request, "body_fd", start.get(), f.least(f.op("add", start.get(), block), body))
                start.set(request.add("claimed", block))
            # After this, only the last worker may touch the request.
            with f.when(f.op("icmp eq", f.op("add", request.add("left", 1), 1), workers)):
                is_direct = f.op("icmp ne", request.get("body_fd"), request.get("fd"))
                refused = f.op("and", is_direct, f.op("icmp eq", request.get("error"), errno.EINVAL))
                with f.when(refused):
                    request.set("error", 0)
                    request.set("refused", 1)
                _emit_move(f, request, "fd", f.select(refused, i64(0), body), request.get("size"))
                request.set("finished", 1)
                _from_libc(f, "i64", "write", wake, token.pointer, constant("i64", 1))
    return str(module)
