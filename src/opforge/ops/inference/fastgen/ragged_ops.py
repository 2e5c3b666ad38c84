"""ragged_ops: host mirrors of a batch's tensors, and views of the buffer that holds a model's weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from opforge.old_torch import itemsize
from opforge.ops.arguments import check_tensor
from opforge.ops.inference.fastgen import mirrors
from opforge.ops.inference.fastgen.arguments import export
from opforge.tensors import size_in_bytes

__all__ = ["allocate_fast_host_buffer", "allocate_view_like", "allocate_view_on"]


@export
def allocate_fast_host_buffer(device_mirror: Tensor) -> Tensor:
    """Zeros on the host. From now on, ragged_device_ops reads them wherever it is given `device_mirror`."""
    check_tensor("allocate_fast_host_buffer", "the tensor to mirror", device_mirror)
    return mirrors.new_mirror(device_mirror)


@export
def allocate_view_on(tensor: Tensor, buffer: Tensor, offset: int) -> Tensor:
    """A tensor with the dtype, shape and strides of another, `offset` bytes into the buffer."""
    check_tensor("allocate_view_on", "the example", tensor)
    return _view("allocate_view_on", tensor.shape, tensor.stride(), tensor.dtype, buffer, offset)


@export
def allocate_view_like(
    shape: Sequence[int], strides: Sequence[int], example: Tensor, buffer: Tensor, offset: int
) -> Tensor:
    check_tensor("allocate_view_like", "the example", example)
    return _view("allocate_view_like", shape, strides, example.dtype, buffer, offset)


def _view(
    op: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, buffer: Tensor, offset: int
) -> Tensor:
    check_tensor(op, "the buffer", buffer)
    if not buffer.is_contiguous() or len(shape) != len(strides) or min(0, *shape, *strides, offset) < 0:
        raise ValueError(
            f"{op}: the buffer must be contiguous, and shape {tuple(shape)}, strides {tuple(strides)} and offset "
            f"{offset} must be of one rank and not negative"
        )
    reach = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    end = offset + reach * itemsize(dtype)
    if end > size_in_bytes(buffer) or (buffer.data_ptr() + offset) % itemsize(dtype):
        raise ValueError(
            f"{op}: the view takes bytes {offset} to {end}, but must be aligned for {dtype} and lie in the buffer's "
            f"{size_in_bytes(buffer)}"
        )
    span = buffer.view(-1).view(torch.uint8)[offset:end].view(dtype)
    # Autograd would refuse to copy a parameter into what it knows as a view.
    return span.as_strided(tuple(shape), tuple(strides)).detach()
