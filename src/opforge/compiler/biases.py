"""GPU kernels that bring biases into the form that PyTorch's attention kernel takes, and its gradients back.

Made of torch's operations, this work takes the host longer than attention takes the GPU.
Callers pass dense tensors, with heads whose width is a multiple of GROUP.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opforge.compiler import flat, formats
from opforge.compiler.flat import ACCESS_BYTES
from opforge.compiler.ir import Function, Register, vector

GROUP = 8
LARGE = 256.0
"""A row of a bias is shifted to a maximum of 0 if its maximum is further from 0 than this."""
MASKED = -32768.0
"""The least value that a levelled bias has."""


def levelled(bias: Tensor) -> Tensor:
    """A copy, shifted and limited, whose rows start at multiples of GROUP."""
    length = bias.shape[-1]
    padded = length + -length % GROUP
    result = bias.new_empty((*bias.shape[:-1], padded))
    flat.launch(_level, (bias.dtype,), result.numel(), (result, bias, bias.amax(-1)), (length, padded))
    return result if padded == length else result[..., :length]


def extended(q: Tensor, k: Tensor, bias: Tensor, tops: Tensor, rows: range) -> tuple[Tensor, Tensor]:
    """Some rows of q and k, [..., length, heads, width], with a GROUP more channels whose product is the bias.

    `bias` has a value for each key, and `tops` each row's maximum. k gets the levelled bias in every new channel,
    and q gets constants that undo attention's scale.
    """
    length, heads, width = q.shape[-3:]
    shape, per_row = (len(rows), length, heads, width + GROUP), length * heads
    results = q.new_empty(shape), q.new_empty(shape)
    count, numbers = len(rows) * per_row * (width // GROUP + 1), (rows.start * per_row, heads, length)
    flat.launch(_extend, (q.dtype, width), count, (*results, q, k, bias, tops), numbers)
    return results


def collect(totals: Sequence[Tensor], parts: Sequence[Tensor], rows: range) -> None:
    """Copy the gradients of q, k and v to their rows, without the channels that `extended` added."""
    length, heads, width = totals[0].shape[-3:]
    per_row, widths = length * heads, tuple(part.shape[-1] for part in parts)
    count = len(rows) * per_row * (width // GROUP)
    flat.launch(_collect, (totals[0].dtype, width, widths), count, (*totals, *parts), (rows.start * per_row,))


@functools.cache
def root_terms(width: int, dtype: torch.dtype) -> tuple[float, ...]:
    """A GROUP of numbers that the dtype holds exactly, and whose sum is sqrt(width) to 22 bits."""
    terms, rest = [0.0] * GROUP, math.sqrt(width)
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    for number in range(math.ceil(22 / digits)):
        mantissa, exponent = math.frexp(rest)
        terms[number] = math.ldexp(round(mantissa * 2**digits), exponent - digits)
        rest -= terms[number]
    return tuple(terms)


def _levelled_value(
    f: Function, bias: Register, index: Register, tops: Register, row: Register, dtype: torch.dtype
) -> Register:
    def at_least(value: Register, bound: float) -> Register:
        limit = formats.real_constant("float", bound)
        return f.select(f.op("fcmp olt", value, limit), limit, value)

    def read(tensor: Register, place: Register) -> Register:
        stored = formats.STORAGE_TYPES[dtype]
        value = formats.decode(f, f.load(stored, f.offset(tensor, stored, place)), dtype, True)
        return at_least(value, torch.finfo(dtype).min)

    value, top = read(bias, index), read(tops, row)
    is_large = f.op("fcmp ogt", f.call("float", "@llvm.fabs.f32", top), formats.real_constant("float", LARGE))
    return formats.encode(f, at_least(f.select(is_large, f.op("fsub", value, top), value), MASKED), dtype, True)


def _level(f: Function, index: Register, tensors: list[Register], numbers: list[Register], dtype: torch.dtype) -> None:
    (result, bias, tops), (length, padded) = tensors, numbers
    row, column = f.op("udiv", index, padded), f.least(f.op("urem", index, padded), f.op("sub", length, 1))
    value = _levelled_value(f, bias, f.op("add", f.op("mul", row, length), column), tops, row, dtype)
    f.store(value, f.offset(result, value.type, index))


def _copy(f: Function, dtype: torch.dtype, moves: Sequence[tuple[Register, Register, Register, Register]]) -> None:
    """Move groups, each given as a target, its index, a source and its index, with the loads ahead of the stores."""
    group = vector("i32", GROUP * dtype.itemsize // 4)
    values = [f.load(group, f.offset(source, group, index), ACCESS_BYTES) for _, _, source, index in moves]
    for (target, index, _, _), value in zip(moves, values, strict=True):
        f.store(value, f.offset(target, group, index), ACCESS_BYTES)


def _extend(
    f: Function, index: Register, tensors: list[Register], numbers: list[Register], dtype: torch.dtype, width: int
) -> None:
    (new_q, new_k, q, k, bias, tops), (first_head, heads, length) = tensors, numbers
    groups = width // GROUP
    head, group = f.op("add", f.op("udiv", index, groups + 1), first_head), f.op("urem", index, groups + 1)
    with f.when(f.op("icmp ne", group, groups)):
        source = f.op("add", f.op("mul", head, groups), group)
        _copy(f, dtype, [(new_q, index, q, source), (new_k, index, k, source)])
    with f.when(f.op("icmp eq", group, groups)):
        key = f.op("udiv", head, heads)
        values = f.splat(_levelled_value(f, bias, key, tops, f.op("udiv", key, length), dtype), GROUP)
        terms = ", ".join(str(formats.real_constant("float", term)) for term in root_terms(width, dtype))
        constants = formats.encode(f, Register(vector("float", GROUP), f"<{terms}>"), dtype, True)
        for target, stored in ((new_q, constants), (new_k, values)):
            f.store(stored, f.offset(target, stored.type, index), ACCESS_BYTES)


def _collect(
    f: Function,
    index: Register,
    tensors: list[Register],
    numbers: list[Register],
    dtype: torch.dtype,
    width: int,
    widths: tuple[int, ...],
) -> None:
    groups, (first_head,) = width // GROUP, numbers
    head, group = f.op("udiv", index, groups), f.op("urem", index, groups)
    target = f.op("add", f.op("mul", first_head, groups), index)
    moves = [
        (total, target, part, f.op("add", f.op("mul", head, own // GROUP), group))
        for total, part, own in zip(tensors[:3], tensors[3:], widths, strict=True)
    ]
    _copy(f, dtype, moves)
