"""Gather and scatter whole blocks. On a GPU, torch takes about as long for an element of 16 bytes as for one of 2."""

from __future__ import annotations

import torch
from torch import Tensor

from opforge.old_torch import itemsize
from opforge.tensors import is_dense, is_in_memory

_WIDE = torch.complex128


def _can_widen(tensor: Tensor) -> bool:
    if not (is_in_memory(tensor) and is_dense(tensor) and tensor.numel()):
        return False
    lengths = tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1]
    return not any(n % itemsize(_WIDE) for n in (tensor.data_ptr(), *(n * tensor.element_size() for n in lengths)))


def take(source: Tensor, *indices: Tensor) -> Tensor:
    """`source[:, *indices]`, which must leave the last dimension whole."""
    key: tuple[slice | Tensor, ...] = slice(None), *indices
    return source.view(_WIDE)[key].view(source.dtype) if _can_widen(source) else source[key]


def put(target: Tensor, values: Tensor, *indices: Tensor) -> None:
    """`target[:, *indices] = values`, in the target's dtype."""
    key: tuple[slice | Tensor, ...] = slice(None), *indices
    values = values.to(target.dtype, memory_format=torch.contiguous_format).contiguous()
    if _can_widen(target) and _can_widen(values):
        target, values = target.view(_WIDE), values.view(_WIDE)
    target[key] = values
