"""pin_memory: host tensors that are locked in memory. All handles, also async_io's, share them."""

from __future__ import annotations

from torch import Tensor

from opforge.ops.opaque import untraced
from opforge.storage import memory
from opforge.tensors import is_in_memory

__all__ = ["pin_handle"]


class pin_handle:
    """A freed tensor and its views stay valid; the memory goes when they do."""

    @untraced
    def new_cpu_locked_tensor(self, num_elem: int, example_tensor: Tensor) -> Tensor:
        return memory.locked(num_elem, example_tensor.dtype)

    def free_cpu_locked_tensor(self, locked_tensor: Tensor) -> bool:
        return locked_tensor.is_cpu and is_in_memory(locked_tensor) and memory.unlock(locked_tensor.data_ptr())

    def free_cpu_locked_tensor_by_ptr(self, address: int) -> bool:
        return memory.unlock(address)

    @untraced
    def is_pinned(self, buffer: Tensor) -> bool:
        return memory.is_pinned(buffer)
