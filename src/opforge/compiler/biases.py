"""GPU kernels that bring biases into the form that PyTorch's attention kernel takes, and its gradients back.

Made of torch's operations, this work takes the host longer than attention takes the GPU.
Callers pass dense tensors, with heads whose width is a multiple of GROUP.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.compiler import flat, formats, lowering
from opforge.compiler.cuda_codegen import WARP
from opforge.compiler.flat import ACCESS_BYTES
from opforge.compiler.ir import Function, Register, i64, vector

GROUP = 8
LARGE = 256.0
"""A row of a bias is shifted to a maximum of 0 if its maximum is further from 0 than this."""
MASKED = -32768.0
"""The least value that a levelled bias has."""

_LOADS_IN_FLIGHT = 8


class ScoreSum(NamedTuple):
    """Sum `scores`, [count, heads, length, length] with padded rows, in float32 into a sample of `total`."""

    total: Tensor
    scores: Tensor
    sample: int
    starts: bool
    """Whether to overwrite the sample instead of adding to it."""


def levelled(*biases: Tensor) -> Tensor:
    """The rows of one or two biases, shifted, limited and padded to a multiple of GROUP, in one matrix."""
    first, length = biases[0], biases[0].shape[-1]
    rows, padded = [bias.numel() // length for bias in biases], length + -length % GROUP
    result = first.new_empty((sum(rows), padded))
    flat.launch(_level, (first.dtype,), sum(rows) * WARP, (result, first, biases[-1]), (rows[0], length, padded))
    return result


def extended(q: Tensor, k: Tensor, bias: Tensor, rows: range) -> tuple[Tensor, Tensor]:
    """Some rows of q and k, [..., length, heads, width], with a GROUP more channels whose product is the bias.

    `bias` is levelled, and has a row for each of q's. k gets it in every new channel, and q gets constants that
    undo attention's scale.
    """
    length, heads, width = q.shape[-3:]
    shape, per_row = (len(rows), length, heads, width + GROUP), length * heads
    results = q.new_empty(shape), q.new_empty(shape)
    count, numbers = len(rows) * per_row * (width // GROUP + 1), (rows.start * per_row, heads, length, bias.shape[1])
    flat.launch(_extend, (q.dtype, width), count, (*results, q, k, bias), numbers)
    return results


def collect(totals: Sequence[Tensor], parts: Sequence[Tensor], rows: range, bias: ScoreSum | None) -> None:
    """Copy the gradients of q, k and v to their rows, without the channels that `extended` added, and sum a bias's."""
    _, sharing, length, heads, width = totals[0].shape
    per_row, widths = length * heads, tuple(part.shape[-1] for part in parts)
    tensors, numbers, sums = [*totals, *parts], [rows.start * per_row], 0
    if bias:
        # Where each sample has one row, the part has a sample for each.
        depth, per_sample = len(rows) if sharing > 1 else 1, per_row * length
        sums, (layer, _, line, _) = per_sample * len(rows) // depth, bias.scores.stride()
        tensors += bias.total, bias.scores
        numbers += sums, bias.sample * per_sample, bias.starts, depth, layer, line, length
    count = sums + len(rows) * per_row * (width // GROUP)
    flat.launch(_collect, (totals[0].dtype, width, widths), count, tensors, numbers)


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


def _read(f: Function, tensor: Register, index: Register, dtype: torch.dtype) -> Register:
    stored = formats.STORAGE_TYPES[dtype]
    return formats.decode(f, f.load(stored, f.offset(tensor, stored, index)), dtype, True)


def _in_padded_rows(f: Function, index: Register, length: Register, padded: Register) -> Register:
    return f.op("add", f.op("mul", f.op("udiv", index, length), padded), f.op("urem", index, length))


def _level(f: Function, index: Register, tensors: list[Register], numbers: list[Register], dtype: torch.dtype) -> None:
    """A warp for each row."""
    (result, first, second), (first_rows, length, padded) = tensors, numbers
    row, lane = f.op("udiv", index, WARP), f.op("urem", index, WARP)
    is_first = f.op("icmp slt", row, first_rows)
    bias, start = (
        f.select(is_first, first, second),
        f.op("mul", f.select(is_first, row, f.op("sub", row, first_rows)), length),
    )
    lowest, large, masked = (formats.real_constant("float", value) for value in (torch.finfo(dtype).min, LARGE, MASKED))

    def read(column: Register) -> Register:
        return flat.larger(f, _read(f, bias, f.op("add", start, column), dtype), lowest)

    def share(lane: Register) -> Register:
        top = f.variable(lowest)
        with f.loop(lane, length, WARP) as column:
            top.set(flat.larger(f, top.get(), read(column)))
        return top.get()

    top = flat.warp_maximum(f, lane, share)
    is_large = f.op("fcmp ogt", lowering.intrinsic(f, "fabs", top), large)
    with f.loop(lane, padded, WARP) as column:
        value = read(f.least(column, f.op("sub", length, 1)))
        value = flat.larger(f, f.select(is_large, f.op("fsub", value, top), value), masked)
        stored = formats.encode(f, value, dtype, True)
        f.store(stored, f.offset(result, stored.type, f.op("add", f.op("mul", row, padded), column)))


def _copy(f: Function, dtype: torch.dtype, moves: Sequence[tuple[Register, Register, Register, Register]]) -> None:
    """Move groups, each given as a target, its index, a source and its index, with the loads ahead of the stores."""
    group = vector("i32", GROUP * dtype.itemsize // 4)
    values = [f.load(group, f.offset(source, group, index), ACCESS_BYTES) for _, _, source, index in moves]
    for (target, index, _, _), value in zip(moves, values, strict=True):
        f.store(value, f.offset(target, group, index), ACCESS_BYTES)


def _extend(
    f: Function, index: Register, tensors: list[Register], numbers: list[Register], dtype: torch.dtype, width: int
) -> None:
    (new_q, new_k, q, k, bias), (first_head, heads, length, padded) = tensors, numbers
    groups = width // GROUP
    head, group = f.op("add", f.op("udiv", index, groups + 1), first_head), f.op("urem", index, groups + 1)
    with f.when(f.op("icmp ne", group, groups)):
        source = f.op("add", f.op("mul", head, groups), group)
        _copy(f, dtype, [(new_q, index, q, source), (new_k, index, k, source)])
    with f.when(f.op("icmp eq", group, groups)):
        place, element = _in_padded_rows(f, f.op("udiv", head, heads), length, padded), formats.STORAGE_TYPES[dtype]
        values = f.splat(f.load(element, f.offset(bias, element, place)), GROUP)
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
    groups, (first_head, *of_sums) = width // GROUP, numbers
    if of_sums:
        # These threads take longest, so they come first.
        with f.when(f.op("icmp slt", index, of_sums[0])):
            _sum_scores(f, index, tensors[6:], of_sums[1:], dtype)
        index = f.op("sub", index, of_sums[0])
    with f.when(f.op("icmp sge", index, 0)):
        head, group = f.op("udiv", index, groups), f.op("urem", index, groups)
        target = f.op("add", f.op("mul", first_head, groups), index)
        moves = [
            (total, target, part, f.op("add", f.op("mul", head, own // GROUP), group))
            for total, part, own in zip(tensors[:3], tensors[3:6], widths, strict=True)
        ]
        _copy(f, dtype, moves)


def _sum_scores(
    f: Function, index: Register, tensors: list[Register], numbers: list[Register], dtype: torch.dtype
) -> None:
    (totals, scores), (start, starts, depth, layer, line, length) = tensors, numbers
    place, target = _in_padded_rows(f, index, length, line), f.offset(totals, "float", f.op("add", start, index))
    total = f.variable(
        f.select(f.op("icmp ne", starts, 0), formats.real_constant("float", 0.0), f.load("float", target))
    )
    whole = f.op("and", depth, -_LOADS_IN_FLIGHT)
    for low, high, step in ((i64(0), whole, _LOADS_IN_FLIGHT), (whole, depth, 1)):
        with f.loop(low, high, step) as row:
            places = [f.op("add", f.op("mul", f.op("add", row, n), layer), place) for n in range(step)]
            for value in [_read(f, scores, each, dtype) for each in places]:
                total.set(f.op("fadd", total.get(), value))
    f.store(total.get(), target)
