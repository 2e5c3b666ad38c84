"""fp_quantizer: groups of 4, 6, 8 or 12-bit floats, each followed by its float32 scale, on the GPU or the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opforge.compiler import Dispatcher, Work
from opforge.ops.arguments import check_tensor
from opforge.ops.opaque import untraced
from opforge.ops.quantization import graphs
from opforge.ops.quantization.arguments import BYTES, REALS, check_size, exact_quotient, positive, random_keys
from opforge.rules.quantization import SmallFloat

__all__ = ["dequantize", "get_scales", "quantize", "selective_dequantize"]

# By total and mantissa bits. Releases up to 0.19.5 say that the 12-bit mantissa has 4 bits, yet store 7.
_FORMATS = {
    (4, 1): SmallFloat(2, 1),
    (6, 2): SmallFloat(3, 2),
    (8, 2): SmallFloat(5, 2),
    (8, 3): SmallFloat(4, 3),
    (12, 4): SmallFloat(4, 7),
    (12, 7): SmallFloat(4, 7),
}
_SCALE_BYTES = 4


def quantize(*arguments: Any) -> Tensor:
    """quantize(out, x, group_size, stochastic, bits, mantissa_bits) fills `out` with one row of bytes per group.

    Releases before 0.14.5 pass no `out`, and get a new int8 tensor.
    """
    if len(arguments) == 7:
        # 0.16.4 to 0.16.7 also pass scales that nothing reads, and give the bytes of a row as the group's size.
        out, x, _, row_bytes, stochastic, bits, mantissa_bits = arguments
        arguments = out, x, (row_bytes - _SCALE_BYTES) * 8 // bits, stochastic, bits, mantissa_bits
    if len(arguments) not in (5, 6):
        raise TypeError("fp_quantizer.quantize takes ([out,] x, group_size, stochastic, bits, mantissa_bits)")
    x, size, stochastic, bits, mantissa_bits = arguments[-5:]
    options, keys = (size, bool(stochastic), bits, mantissa_bits), random_keys() if stochastic else ()
    if len(arguments) == 5:
        return _quantize_to_new("fp_quantizer.quantize", (x,), options, keys)[0]
    filled: Tensor = arguments[0]
    _quantize("fp_quantizer.quantize", (x, filled), options, keys)
    return filled


def dequantize(out: Tensor, packed: Tensor, *arguments: Any) -> None:
    """The others are group_size, mantissa_bits and exponent_bits. 0.16.4 to 0.16.7 put unused scales before them."""
    group_size, mantissa_bits, exponent_bits = arguments[1:] if len(arguments) == 4 else arguments
    if getattr(packed, "dtype", None) is torch.float32 and packed.shape[1:] == (group_size + 1,):
        packed = _as_bytes(packed)
    _dequantize("fp_quantizer.dequantize", (packed, out), (group_size, mantissa_bits, exponent_bits))


@untraced
def _as_bytes(packed: Tensor) -> Tensor:
    """Without Triton, matmul_fp8 joins the bytes to float32 scales, which makes a float32 of each byte."""
    scales = packed[:, -1].clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.cat([packed[:, :-1].byte(), scales.view(-1, _SCALE_BYTES)], 1)


def selective_dequantize(
    out: Tensor, packed: Tensor, indexes: Tensor, group_size: int, mantissa_bits: int, exponent_bits: int
) -> None:
    """Fill `out` with the chosen slices of the original's first dimension.

    An index that is out of range is an error on the CPU. Elsewhere looking at it would stall, so it gives NaN.
    """
    op = "fp_quantizer.selective_dequantize"
    tensors, options = (packed, indexes, out), (group_size, mantissa_bits, exponent_bits)
    if isinstance(indexes, Tensor) and indexes.is_cpu:
        _check_indexes(op, tensors, options)
    _dequantize_chosen(op, tensors, options)


@untraced
def _check_indexes(op: str, tensors: tuple[Tensor, ...], options: tuple[int, ...]) -> None:
    work = _dequantize_chosen.planner(op, *tensors, *options)
    _, slices = work.scalars
    if work.groups and (wrong := [index for index in tensors[1].tolist() if not 0 <= index < slices]):
        raise IndexError(f"{op}: index {wrong[0]} is out of range for {slices} slices")


@untraced
def get_scales(rows: Tensor, groups: int) -> Tensor:
    """A float32 view, of shape (groups, 1), of the four bytes with which each row starts."""
    op = "fp_quantizer.get_scales"
    if not isinstance(rows, Tensor):
        raise TypeError(f"{op}: expected the scales of a quantize(..., return_meta_tensor=True), not {rows!r}")
    check_tensor(op, "the scales", rows, BYTES)
    if rows.dim() != 2 or not 0 <= groups <= len(rows) or rows.shape[1] < _SCALE_BYTES:
        raise ValueError(f"{op}: a tensor of shape {tuple(rows.shape)} does not have {groups} rows of 4 bytes")
    return rows[:groups, :_SCALE_BYTES].view(torch.float32)


def _format(op: str, bits: int, mantissa_bits: int) -> SmallFloat:
    if (bits, mantissa_bits) not in _FORMATS:
        raise ValueError(
            f"{op}: there is no format of {bits} bits with a mantissa of {mantissa_bits}. "
            "There are 4 with 1, 6 with 2, 8 with 2 or 3, and 12 with 7"
        )
    return _FORMATS[bits, mantissa_bits]


def _count_groups(op: str, name: str, reals: Tensor, size: int) -> int:
    check_tensor(op, name, reals, REALS)
    if positive(op, "group_size", size) % 8:
        raise ValueError(f"{op}: group_size must be divisible by 8, not {size}")
    return exact_quotient(op, reals.numel(), f"elements of {name}", "group_size", size)


def _check_packed(op: str, name: str, packed: Tensor, groups: int, size: int, format: SmallFloat) -> None:
    check_tensor(op, name, packed, BYTES)
    why = f"{groups} groups of {size} {format.bits}-bit floats and their scales"
    check_size(op, name, packed, groups * graphs.float_rows(format).row_bytes(size), why)


def _plan_quantize(
    op: str, x: Tensor, out: Tensor | None, size: int, stochastic: bool, bits: int, mantissa: int
) -> Work:
    format, groups = _format(op, bits, mantissa), _count_groups(op, "the input", x, size)
    graph = graphs.quantize_float(x.dtype, format, stochastic)
    if out is None:
        return Work(graph, groups, size, [((groups, graphs.float_rows(format).row_bytes(size)), torch.int8)])
    _check_packed(op, "out", out, groups, size, format)
    return Work(graph, groups, size)


_quantize = Dispatcher(_plan_quantize)
_quantize_to_new = Dispatcher(lambda op, x, *options: _plan_quantize(op, x, None, *options))


@Dispatcher
def _dequantize(op: str, packed: Tensor, out: Tensor, size: int, mantissa_bits: int, exponent_bits: int) -> Work:
    format, groups = _format(op, 1 + exponent_bits + mantissa_bits, mantissa_bits), _count_groups(op, "out", out, size)
    _check_packed(op, "the quantized tensor", packed, groups, size, format)
    return Work(graphs.dequantize_float(format, out.dtype), groups, size)


@Dispatcher
def _dequantize_chosen(
    op: str, packed: Tensor, indexes: Tensor, out: Tensor, size: int, mantissa_bits: int, exponent_bits: int
) -> Work:
    format, groups = _format(op, 1 + exponent_bits + mantissa_bits, mantissa_bits), _count_groups(op, "out", out, size)
    check_tensor(op, "the quantized tensor", packed, BYTES)
    check_tensor(op, "indexes", indexes, [torch.int32])
    if indexes.dim() != 1:
        raise ValueError(f"{op}: indexes must have one dimension, not shape {tuple(indexes.shape)}")
    per_slice = exact_quotient(op, groups, "groups in out", "the number of indexes", len(indexes))
    slice_bytes = per_slice * graphs.float_rows(format).row_bytes(size)
    slices = (
        exact_quotient(op, packed.numel(), "quantized bytes", "the bytes for one index", slice_bytes) if groups else 0
    )
    if groups and not 0 < slices * per_slice < 1 << 31:
        raise ValueError(f"{op}: the quantized tensor must have from 1 to 2**31 groups, not {slices * per_slice}")
    return Work(graphs.dequantize_chosen_floats(format, out.dtype), groups, size, scalars=(per_slice, slices))
