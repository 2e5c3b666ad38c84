"""What FastGen's exports have in common: how they are called, and the checks of their arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from torch import Tensor

from opforge.ops.arguments import check_device, check_rank, check_tensor
from opforge.ops.inference.rows import DTYPES
from opforge.ops.opaque import opaque
from opforge.rules.activations import Activation, gelu_tanh, identity, relu, silu
from opforge.tensors import size_in_bytes
from opforge.torch_internals import as_plain_tensors

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PLAIN: Mapping[int, Activation] = {0: gelu_tanh, 1: relu, 2: silu, 6: identity}
GATED: Mapping[int, Activation] = {3: gelu_tanh, 4: relu, 5: silu}
"""By the numbers of DeepSpeed's ActivationType."""


def export(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """FastGen's weights are a subclass, through whose Python even a look at their shape would otherwise go."""
    hidden = opaque(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with as_plain_tensors():
            return hidden(*args, **kwargs)

    return call


def activation(op: str, number: int, known: Mapping[int, Activation]) -> Activation:
    if not isinstance(number, int) or number not in known:
        raise ValueError(f"{op}: the activation is {number!r}, but must be one of {list(known)}")
    return known[number]


def check_reals(op: str, name: str, tensor: Tensor, like: Tensor | None, *dimensions: str) -> None:
    """The tensor has these dimensions, and the dtype and device of `like`, if that is given."""
    check_tensor(op, name, tensor, DTYPES if like is None else (like.dtype,))
    check_rank(op, name, tensor, *dimensions)
    if like is not None:
        check_device(op, name, tensor, like.device)


def check_rows(op: str, name: str, tensor: Tensor, rows: int, width: int) -> None:
    """A matrix may have more rows than the batch, for padding."""
    if tensor.shape[0] < rows or tensor.shape[1] != width:
        raise ValueError(f"{op}: {name} has shape {tuple(tensor.shape)}, but must have {rows} or more rows of {width}")


def check_apart(op: str, out: Tensor, *inputs: Tensor) -> None:
    """torch's matrix products do not notice an output that overlaps a factor."""
    start = out.data_ptr()
    for tensor in inputs:
        if (
            -size_in_bytes(out) < start - tensor.data_ptr() < size_in_bytes(tensor)
            and out.is_contiguous()
            and tensor.is_contiguous()
        ):
            raise ValueError(f"{op}: the output overlaps an input in memory")


def heads_in(op: str, name: str, tensor: Tensor, head_size: int) -> int:
    """Of [tokens, heads * head_size], which may be some of the columns of a wider matrix of heads."""
    (tokens, width), (stride, step) = tensor.shape, tensor.stride()
    if not width or width % head_size:
        raise ValueError(f"{op}: {name} has {width} channels, but must have whole heads of {head_size}")
    if step != 1 or (tokens > 1 and (stride < width or stride % head_size)) or tokens * stride >> 31:
        raise ValueError(
            f"{op}: {name} has strides {tensor.stride()}, but must be whole heads of a contiguous matrix "
            "of fewer than 2**31 elements"
        )
    return width // head_size


def memory_of(matrix: Tensor) -> Tensor:
    """From its first element to its last, as the dense tensor that a kernel takes."""
    rows, width = matrix.shape
    return matrix.as_strided(((rows - 1) * matrix.stride(0) + width,), (1,))
