"""utils: tensors as bytes for the fast checkpoint writer, and the flattening that old releases loaded."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from opforge.ops.opaque import untraced
from opforge.tensors import size_in_bytes
from opforge.torch_internals import flatten_dense_tensors, unflatten_dense_tensors

__all__ = ["cast_to_byte_tensor", "flatten", "unflatten"]


def cast_to_byte_tensor(src_tensor: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    """Flat uint8 views of the same memory. A tensor of at most one byte comes back as it is."""
    return _as_bytes(src_tensor) if isinstance(src_tensor, Tensor) else list(map(_as_bytes, src_tensor))


@untraced
def _as_bytes(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise TypeError("cast_to_byte_tensor needs a dense tensor whose memory holds its values")
    if size_in_bytes(tensor) <= 1:
        return tensor
    in_memory_order = tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if not in_memory_order.is_contiguous():
        raise ValueError("cast_to_byte_tensor cannot alias a tensor with gaps or overlaps; call .contiguous() first")
    return in_memory_order.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return flatten_dense_tensors(tensors)


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(unflatten_dense_tensors(flat, tensors))
