"""async_io: tensors to and from files, for NVMe offload and the fast checkpoint writer.

As upstream, a call returns -1 if its file cannot be opened, and a failed transfer raises from `wait`.
"""

from __future__ import annotations

import logging
import operator
import os
from collections.abc import Callable

from torch import Tensor

from opforge.ops.io.pin_memory import pin_handle
from opforge.ops.opaque import untraced
from opforge.scalars import check_number
from opforge.storage.transfers.files import SECTOR
from opforge.storage.transfers.queues import TransferQueue
from opforge.storage.transfers.transfer import TransferError

__all__ = ["aio_handle", "aio_read", "aio_write", "deepspeed_memcpy"]

Name = str | bytes | os.PathLike[str]

_log = logging.getLogger("opforge")


def _positive(name: str, value: int) -> int:
    check_number(f"async_io: {name}", value)
    if not 0 < operator.index(value) < 2**31:
        raise ValueError(f"async_io: {name} must be from 1 to 2**31 - 1, not {value}")
    return int(value)


def _status_of(target: str | int, call: Callable[[], int | None], *failures: type[Exception]) -> int:
    try:
        return call() or 0
    except OSError as error:
        _log.error("async_io: cannot use %r: %s", target, error.strerror or error)
    except failures as error:
        _log.error("async_io: %s", error)
    return -1


def _is_async(positional: bool | None, keywords: dict[str, bool]) -> bool:
    """Upstream calls this argument `async`, which Python does not allow in a signature."""
    if keywords.keys() != (set() if positional is not None else {"async"}):
        raise TypeError("expected the arguments buffer, filename, validate, async and file_offset")
    return bool(keywords.get("async", positional))


class aio_handle(pin_handle):
    """`single_submit` and `overlap_events` choose how libaio batches requests, so they have no effect here."""

    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
        *,
        num_threads: int | None = None,
    ) -> None:
        self._block_size, self._depth = _positive("block_size", block_size), _positive("queue_depth", queue_depth)
        self._parallelism = _positive(
            "intra_op_parallelism", intra_op_parallelism if num_threads is None else num_threads
        )
        self._single_submit, self._overlap_events = bool(single_submit), bool(overlap_events)
        self._queue = TransferQueue(self._block_size, self._depth * self._parallelism)

    def get_block_size(self) -> int:
        return self._block_size

    def get_queue_depth(self) -> int:
        return self._depth

    def get_single_submit(self) -> bool:
        return self._single_submit

    def get_overlap_events(self) -> bool:
        return self._overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._parallelism

    get_thread_count = get_intra_op_parallelism

    def get_alignment(self) -> int:
        return SECTOR * self._parallelism

    def _run_alone(self, buffer: Tensor, filename: Name, writing: bool, validate: bool, offset: int) -> int:
        name = os.fsdecode(filename)

        def run() -> None:
            self._queue.run(buffer, name, writing, offset, validate, alone=True)

        return _status_of(name, run, TransferError)

    def read(self, buffer: Tensor, filename: Name, validate: bool, file_offset: int = 0) -> int:
        return self._run_alone(buffer, filename, False, validate, file_offset)

    def write(self, buffer: Tensor, filename: Name, validate: bool, file_offset: int = 0) -> int:
        return self._run_alone(buffer, filename, True, validate, file_offset)

    def _submit(
        self, buffer: Tensor, filename: Name, writing: bool, validate: bool, is_async: bool, offset: int
    ) -> int:
        name = os.fsdecode(filename)
        if is_async:
            return _status_of(name, lambda: self._queue.start(buffer, name, writing, offset, validate))
        return _status_of(name, lambda: self._queue.run(buffer, name, writing, offset, validate, alone=False))

    def pread(
        self,
        buffer: Tensor,
        filename: Name,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **named: bool,
    ) -> int:
        return self._submit(buffer, filename, False, validate, _is_async(async_, named), file_offset)

    def pwrite(
        self,
        buffer: Tensor,
        filename: Name,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **named: bool,
    ) -> int:
        return self._submit(buffer, filename, True, validate, _is_async(async_, named), file_offset)

    def sync_pread(self, buffer: Tensor, filename: Name, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, False, file_offset)

    def sync_pwrite(self, buffer: Tensor, filename: Name, file_offset: int = 0) -> int:
        return self.pwrite(buffer, filename, False, False, file_offset)

    def async_pread(self, buffer: Tensor, filename: Name, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, True, file_offset)

    def async_pwrite(
        self, buffer: Tensor, filename: Name | int | None = None, file_offset: int = 0, *, fd: int | None = None
    ) -> int:
        """The file may be given as a descriptor, which stays the caller's."""
        if (target := filename if fd is None else fd) is None or (filename is not None and fd is not None):
            raise TypeError("async_pwrite needs either a filename or an fd")
        if isinstance(target, int):
            return _status_of(target, lambda: self._queue.start(buffer, target, True, file_offset))
        return self.pwrite(buffer, target, False, True, file_offset)

    def wait(self) -> int:
        return self._queue.wait()

    def free_cpu_locked_tensor(self, tensor: Tensor) -> bool:
        return super().free_cpu_locked_tensor(tensor)


def aio_read(
    buffer: Tensor,
    filename: Name,
    block_size: int,
    depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    return aio_handle(block_size, depth, single_submit, overlap_events).read(buffer, filename, validate)


def aio_write(
    buffer: Tensor,
    filename: Name,
    block_size: int,
    depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    return aio_handle(block_size, depth, single_submit, overlap_events).write(buffer, filename, validate)


@untraced
def deepspeed_memcpy(destination: Tensor, source: Tensor) -> int:
    destination.detach().copy_(source.detach().view_as(destination))
    return 0
