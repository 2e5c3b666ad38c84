"""Page-aligned host tensors, and the process's one record of those that are locked in memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import mmap
import operator
import os
import sys
import weakref

import torch
from torch import Tensor

from opforge.old_torch import itemsize
from opforge.tensors import is_in_memory, size_in_bytes
from opforge.torch_internals import is_symbolic_zero

_log = logging.getLogger("opforge")
_HUGE_PAGE = 2 << 20
# A writable mapping would be shared with forked children. Windows has none, and cannot pin copy-on-write pages.
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY

_locked: dict[int, tuple[int, weakref.ref[mmap.mmap]]] = {}
"""Sizes by address. It keeps neither a tensor nor its memory alive."""


@functools.cache
def libc() -> ctypes.CDLL:
    if sys.platform == "win32":
        raise NotImplementedError("opforge's file transfers need Linux or macOS")
    return ctypes.CDLL(None, use_errno=True)


def _lock_pages(address: int, size: int, lock: bool) -> str | None:
    """Lock or unlock them, and return what went wrong."""
    span = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if sys.platform == "win32":
        done = ctypes.WinDLL("kernel32", use_last_error=True)["VirtualLock" if lock else "VirtualUnlock"](*span)
        return None if done else ctypes.FormatError(ctypes.get_last_error())
    return os.strerror(ctypes.get_errno()) if libc()["mlock" if lock else "munlock"](*span) else None


def pages(size: int) -> mmap.mmap:
    """New memory, on huge pages where the system has them. It lasts as long as any tensor that uses it."""
    try:
        memory = mmap.mmap(-1, size, access=_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size:,} bytes of host memory: {error}") from error
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Fewer faults, and the disk gets longer runs of memory.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _map(count: int, dtype: torch.dtype) -> tuple[Tensor, mmap.mmap]:
    memory = pages(count * itemsize(dtype))
    return torch.frombuffer(memory, dtype=dtype), memory


def aligned(count: int, dtype: torch.dtype) -> Tensor:
    return _map(count, dtype)[0] if count else torch.empty(0, dtype=dtype, device="cpu")


def locked(count: int, dtype: torch.dtype) -> Tensor:
    """Where the system will not lock it, the tensor serves all the same, but could be swapped out."""
    if (count := operator.index(count)) < 0:
        raise ValueError(f"a locked tensor cannot have {count} elements")
    if not count:
        return aligned(0, dtype)
    tensor, memory = _map(count, dtype)
    address, record = tensor.data_ptr(), _locked

    def forget(reference: weakref.ref[mmap.mmap]) -> None:
        # By now another thread may have been given the same address.
        if record.get(address, (0, None))[1] is reference:
            record.pop(address, None)

    record[address] = size_in_bytes(tensor), weakref.ref(memory, forget)
    if failure := _lock_pages(address, size_in_bytes(tensor), lock=True):
        _warn_about_the_limit(failure)
    return tensor


@functools.cache
def _warn_about_the_limit(failure: str) -> None:
    _log.warning(
        "opforge cannot lock its buffers in memory (%s), so the system may swap them out. Results are not affected.%s",
        failure,
        "" if sys.platform == "win32" else " Raise `ulimit -l`, or in Docker pass --ulimit memlock=-1",
    )


def unlock(address: int) -> bool:
    """Whether a locked tensor started there. Its views stay valid, and the last one frees the memory."""
    size, reference = _locked.pop(address, (0, None))
    if reference is None or (memory := reference()) is None:
        return False
    _lock_pages(address, size, lock=False)
    del memory
    return True


def extent(tensor: Tensor) -> range:
    """The addresses from a tensor's first byte to its last."""
    if not tensor.numel():
        return range(start := tensor.untyped_storage().data_ptr(), start)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start := tensor.data_ptr(), start + (last + 1) * tensor.element_size())


def is_pinned(tensor: Tensor) -> bool:
    """By torch, or by lying wholly in a tensor from `locked`."""
    if not tensor.is_cpu or not is_in_memory(tensor) or is_symbolic_zero(tensor):
        return False
    span = extent(tensor)
    if any(start <= span.start and span.stop <= start + size for start, (size, _) in _locked.copy().items()):
        return True
    return tensor.is_pinned()
