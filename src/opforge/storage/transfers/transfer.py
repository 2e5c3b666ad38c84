"""One tensor's transfer to or from a file."""

from __future__ import annotations

import mmap
import operator
import os

import torch
from torch import Tensor

from opforge.storage import memory
from opforge.storage.transfers import worker
from opforge.storage.transfers.files import File
from opforge.tensors import has_address, size_in_bytes
from opforge.torch_internals import is_symbolic_zero, mark_changed

_COMPARED_AT_ONCE = 1 << 24


class TransferError(RuntimeError):
    """The message names the file and the cause."""


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def _check(tensor: Tensor, writing: bool, offset: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"the buffer must be a tensor, not {type(tensor).__name__}")
    is_plain = has_address(tensor) and not is_symbolic_zero(tensor)
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested or not is_plain:
        raise TypeError("the buffer must be a dense tensor with data of its own")
    start = (storage := tensor.untyped_storage()).data_ptr()
    if tensor.numel() and not (start and memory.extent(tensor).stop - start <= storage.nbytes()):
        raise ValueError("the buffer's storage has been freed or shrunk")
    if not writing and any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError("cannot read into a buffer that overlaps itself in memory")
    if not 0 <= operator.index(offset) < 2**62:
        raise ValueError(f"the file offset must be from 0 to 2**62, not {offset}")


class Transfer:
    """A pinned, contiguous tensor is used in place.

    Any other is copied when a write starts, so that it may change at once, and when a read has ended.
    """

    def __init__(self, tensor: Tensor, target: str | int, writing: bool, offset: int, validate: bool) -> None:
        _check(tensor, writing, offset)
        self.writing, self._validate = writing, validate
        # Holds on to this storage even if the tensor's `.data` is repointed.
        self._tensor = self._memory = tensor.detach()
        self._addresses = memory.extent(tensor)
        self.bytes = range(offset, offset + size_in_bytes(tensor))
        is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        if not (is_plain and memory.is_pinned(tensor)):
            self._memory = memory.aligned(tensor.numel(), tensor.dtype).view(tensor.shape)
        self.file = File(target, writing)
        self.request = worker.Request()
        self.sent: list[int] = []
        """Empty until the request has been sent to the workers."""

    def plan(self, block: int, most_workers: int) -> None:
        request, size = self.request, len(self.bytes)
        request.call, request.fd = worker.address_of("pwrite" if self.writing else "pread"), self.file.fd
        request.address, request.offset, request.size, request.block = (
            self._memory.data_ptr(),
            self.bytes.start,
            size,
            block,
        )
        request.body_fd, request.body = self.file.direct_part(request.address, request.offset, size, block)
        request.workers = max(min(most_workers, -(-request.body // block)), 1)

    def must_follow(self, earlier: Transfer) -> bool:
        if self.file.identity == earlier.file.identity and (self.writing or earlier.writing):  # noqa: SIM102
            if _overlap(self._touched(), earlier._touched()):
                return True
        # An earlier write has taken its copy, unless it works in place.
        uses_tensor = not earlier.writing or (not self.writing and earlier._memory is earlier._tensor)
        return (
            uses_tensor
            and self._tensor.device == earlier._tensor.device
            and _overlap(self._addresses, earlier._addresses)
        )

    def _touched(self) -> range:
        """The page cache works in whole pages."""
        if self.request.body_fd != self.request.fd and self.request.body == self.request.size:
            return self.bytes
        return range(self.bytes.start & -mmap.PAGESIZE, -(-self.bytes.stop & -mmap.PAGESIZE))

    def lacks_data(self) -> bool:
        size = self.file.size()
        return not self.writing and size is not None and size < self.bytes.stop

    def stage(self) -> None:
        if self.writing and self._memory is not self._tensor:
            self._memory.copy_(self._tensor)

    def finish(self) -> None:
        """Call when the request has finished. Can be called again if it is interrupted."""
        request = self.request
        try:
            self.file.close()
        except OSError as error:
            request.error = request.error or error.errno
        if request.error:
            raise self.failure(
                "the file ended early" if request.error == worker.END_OF_FILE else os.strerror(request.error)
            )
        if request.refused:
            self.file.note_refusal(request.address, request.offset, request.body, request.block)
        if self._validate and not self._matches_file():
            raise self.failure("the file does not match the buffer")
        if self.writing:
            return
        if self._memory is self._tensor:
            mark_changed([self._tensor])
            return
        _check(self._tensor, self.writing, 0)
        with torch.inference_mode(self._tensor.is_inference()):
            self._tensor.copy_(self._memory)

    def _matches_file(self) -> bool:
        if not self.bytes:
            return True
        with open(self.file.name, "rb") as file:
            file.seek(self.bytes.start)
            for part in self._memory.view(-1).view(torch.uint8).split(_COMPARED_AT_ONCE):
                stored = bytearray(file.read(part.numel()))
                if not stored or not torch.equal(torch.frombuffer(stored, dtype=torch.uint8), part):
                    return False
        return True

    def failure(self, cause: str) -> TransferError:
        action = "write {:,} bytes to" if self.writing else "read {:,} bytes from"
        return TransferError(
            f"cannot {action.format(len(self.bytes))} {self.file.name!r} at offset {self.bytes.start:,}: {cause}"
        )
