"""Checks on the tensors that a layer op is given."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor


def check_tensor(op: str, name: str, tensor: object, dtypes: Collection[torch.dtype] | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{op}: {name} must be a dense tensor")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(f"{op}: {name} has dtype {tensor.dtype}, but must have {' or '.join(map(str, dtypes))}")


def check_device(op: str, name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{op}: tensors must be on one device, but {name} is on {tensor.device} and not {device}")


def check_rank(op: str, name: str, tensor: Tensor, *dimensions: str) -> None:
    if tensor.dim() != len(dimensions):
        raise ValueError(f"{op}: {name} has shape {tuple(tensor.shape)}, but must be [{', '.join(dimensions)}]")


def check_like(
    op: str, name: str, tensor: Tensor, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None
) -> None:
    """The tensor has this shape, and the device and, unless another is given, the dtype of `like`."""
    dtype = dtype or like.dtype
    # One test for the usual case: a layer has 14 tensors to check in each direction.
    if not (isinstance(tensor, Tensor) and tensor.dtype is dtype and tensor.layout is torch.strided):
        check_tensor(op, name, tensor, (dtype,))
    if tensor.device != like.device or tensor.shape != shape:
        check_device(op, name, tensor, like.device)
        raise ValueError(f"{op}: {name} has shape {tuple(tensor.shape)}, but must have {tuple(shape)}")
