"""The memory that a step takes before its first write, and writing in ways that torch cannot refuse half way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import TypeVar

import torch
from torch import Tensor

from opforge.tensors import has_address, is_dense, size_in_bytes
from opforge.torch_internals import allocator

Result = TypeVar("Result")


class Workspace:
    """For launches that run one after another, and so can share it."""

    def __init__(self, is_shared: bool = True) -> None:
        """A single launch takes its temporaries before it writes, so nothing need be set aside for it."""
        self._is_shared = is_shared
        self._copies: dict[Hashable, Tensor] = {}
        self._headroom: dict[torch.device, Tensor] = {}

    def dense(self, role: Hashable, tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
        """The tensor if it is dense, and otherwise room for a copy. Tensors that are needed together differ in role."""
        if is_dense(tensor, memory_format):
            return tensor
        if not has_address(tensor):
            return torch.empty_like(tensor, memory_format=memory_format)
        shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
        if (key := (role, shape, dtype, device, memory_format)) not in self._copies:
            self._copies[key] = torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format)
        return self._copies[key]

    def set_aside(self, device: torch.device, nbytes: int) -> None:
        """For temporaries that torch will allocate, and free again before the next launch."""
        if (
            self._is_shared
            and nbytes
            and (device not in self._headroom or nbytes > size_in_bytes(self._headroom[device]))
        ):
            self._headroom.pop(device, None)
            self._headroom[device] = allocator((nbytes,), (1,), torch.uint8, device)()

    def release(self) -> None:
        """Hand what was set aside back to the allocator, just before the first launch."""
        self._headroom.clear()


def writing_to(tensors: Iterable[Tensor]) -> AbstractContextManager[None]:
    """A kernel can write to any tensor, but torch writes to one from inference mode only in that mode."""
    return torch.inference_mode() if any(map(Tensor.is_inference, tensors)) else torch.no_grad()


def on_copies(
    run: Callable[[], Result], tensors: Sequence[Tensor], dense: Sequence[Tensor], writes: Sequence[bool]
) -> Result:
    """Fill what `Workspace.dense` has returned for the tensors, run, and copy back those that were written."""
    for tensor, copy in zip(tensors, dense, strict=True):
        if copy is not tensor:
            copy.copy_(tensor)
    result = run()
    for tensor, copy in compress(zip(tensors, dense, strict=True), writes):
        if copy is not tensor:
            with writing_to([tensor]):
                tensor.copy_(copy)
    return result
