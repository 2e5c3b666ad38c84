"""Large blocks of host memory that a GPU copies to and from by itself.

torch's pinned allocator rounds sizes up to powers of two, never frees, and on small pages takes eight times as long.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import mmap
import os
import weakref

import torch
from torch import Tensor

from opforge.compiler.runtime import driver
from opforge.storage import memory

_FOR_ALL_CONTEXTS = 1

_log = logging.getLogger("opforge")
_not_inherited: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_kept_by_child: list[mmap.mmap] = []

if hasattr(os, "register_at_fork"):
    # A child may reuse those addresses, so it must never unmap them.
    os.register_at_fork(after_in_child=lambda: _kept_by_child.extend(_not_inherited))


class HostBlock:
    """Zeroed memory, which lasts as long as the block or any of its tensors."""

    def __init__(self, size: int) -> None:
        self.size, self.is_pinned = size, False
        self._mapping = memory.pages(max(size, 1))
        # Tensors refer to this view, so that we learn of their end while the memory is still mapped.
        self._memory = memoryview(self._mapping)
        # All cores fault the pages in here; pinning would do it on one.
        self.tensor(torch.uint8, size).zero_()

    def tensor(self, dtype: torch.dtype, count: int, offset: int = 0) -> Tensor:
        """With a storage of its own, so that saving it does not save the whole block. The offset is in bytes."""
        with torch.inference_mode(False):
            if not count:
                return torch.empty(0, dtype=dtype, device="cpu")
            return torch.frombuffer(self._memory, dtype=dtype, count=count, offset=offset)

    def pin(self, gpu: int) -> None:
        """If the driver refuses, copies are slower and still right."""
        address, size = ctypes.c_void_p(self.tensor(torch.uint8, 1).data_ptr()), ctypes.c_size_t(len(self._memory))
        try:
            with (context := driver.Context(gpu)):
                driver.check(driver.library().cuMemHostRegister_v2(address, size, _FOR_ALL_CONTEXTS), "pin host memory")
        except (OSError, RuntimeError) as error:
            _warn_unpinned(str(error))
            return
        self.is_pinned = True
        weakref.finalize(self._memory, _unpin, context, address, os.getpid(), self._mapping).atexit = False
        if hasattr(mmap, "MADV_DONTFORK"):
            # Pinned pages cannot be copied on write, so each DataLoader worker would get a copy of them all.
            self._mapping.madvise(mmap.MADV_DONTFORK)
            _not_inherited.add(self._mapping)


def _unpin(context: driver.Context, address: ctypes.c_void_p, owner: int, mapping: mmap.mmap) -> None:
    """The `mapping` is unmapped when this lets go of it."""
    if os.getpid() == owner:
        with context:
            # The device may still be copying. Its errors are for torch to report.
            driver.library().cuCtxSynchronize()
            driver.library().cuMemHostUnregister(address)


@functools.cache
def _warn_unpinned(reason: str) -> None:
    _log.warning("opforge's offload will be slower, because its host memory is not pinned: %s", reason)
