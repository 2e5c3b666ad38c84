"""quantizer: groups of 8 or 4-bit integers for ZeRO++ and inference, and fake quantization, on the GPU or the CPU."""

from __future__ import annotations

import enum
from collections.abc import Callable

import torch
from torch import Tensor

from opforge.compiler import Dispatcher, Work
from opforge.ops.arguments import check_tensor
from opforge.ops.quantization import graphs
from opforge.ops.quantization.arguments import BYTES, REALS, check_size, exact_quotient, positive, random_keys
from opforge.ops.quantization.graphs import Integers

__all__ = [
    "Asymmetric",
    "QuantizationType",
    "Symmetric",
    "dequantize",
    "dequantize_fp32",
    "dequantize_int4_to_half_experimental",
    "dequantize_int8_to_half_experimental",
    "ds_quantize_asym_fp16",
    "ds_quantize_asym_fp32",
    "ds_quantize_fp16",
    "ds_quantize_fp32",
    "ds_sr_quantize_asym_fp16",
    "ds_sr_quantize_asym_fp32",
    "ds_sr_quantize_fp16",
    "ds_sr_quantize_fp32",
    "loco_quantized_reduction",
    "loco_swizzle_quant",
    "quantize",
    "quantized_reduction",
    "swizzle_quant",
]

_MOST_FAKE_BITS = 16


class QuantizationType(enum.IntEnum):
    Symmetric = 0
    Asymmetric = 1


Symmetric, Asymmetric = QuantizationType


def quantize(x: Tensor, groups: int, bits: int, kind: QuantizationType) -> list[Tensor]:
    """The integers, shaped like x but for half the last dimension at 4 bits, and each group's step and centre."""
    return _quantize("quantize", (x,), (groups, bits, kind, None))


def dequantize(data: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType) -> Tensor:
    return _dequantize("dequantize", (data, params), (groups, bits, kind, torch.float16))[0]


def dequantize_fp32(data: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType) -> Tensor:
    return _dequantize("dequantize_fp32", (data, params), (groups, bits, kind, torch.float32))[0]


def swizzle_quant(
    x: Tensor, groups: int, bits: int, kind: QuantizationType, pipeline_size: int, nodes: int, devices_per_node: int
) -> list[Tensor]:
    """As `quantize`, but flat, and with the ranks' partitions ordered by device first and by node second."""
    return _quantize("swizzle_quant", (x,), (groups, bits, kind, (pipeline_size, nodes, devices_per_node)))


def loco_swizzle_quant(
    x: Tensor,
    error_feedback: Tensor,
    err_beta: float,
    groups: int,
    bits: int,
    kind: QuantizationType,
    pipeline_size: int,
    nodes: int,
    devices_per_node: int,
) -> list[Tensor]:
    """`swizzle_quant` of x plus the error, which is in the order of the result and is updated."""
    options = (groups, bits, kind, (pipeline_size, nodes, devices_per_node))
    return _quantize_with_error("loco_swizzle_quant", (x, error_feedback), options, (float(err_beta),))


def quantized_reduction(
    data: Tensor,
    params: Tensor,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: QuantizationType,
    devices_per_node: int | None = None,
) -> list[Tensor]:
    """Add up the devices' equal parts of the data, and quantize the sum."""
    if devices_per_node is None:
        # DeepSpeed 0.10.0 leaves it out, and its native op is right only for 16.
        devices_per_node = in_groups // max(out_groups, 1)
    op, options = "quantized_reduction", (in_groups, out_groups, bits, kind, devices_per_node)
    results = _reduce(op, (data, params), options)
    return results if len(results) == 2 else quantize(results[0], out_groups, bits, kind)


def loco_quantized_reduction(
    data: Tensor,
    params: Tensor,
    error_feedback: Tensor,
    err_beta: float,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: QuantizationType,
    devices_per_node: int,
) -> list[Tensor]:
    """`quantized_reduction` with the error added to the sum, and updated."""
    op, options = "loco_quantized_reduction", (in_groups, out_groups, bits, kind, devices_per_node)
    if in_groups == out_groups * devices_per_node:
        return _reduce_with_error(op, (data, params, error_feedback), options, (float(err_beta),))
    [total] = _reduce(op, (data, params), options)
    return _quantize_with_error(op, (total, error_feedback), (out_groups, bits, kind, None), (float(err_beta),))


def dequantize_int4_to_half_experimental(
    data: Tensor, scale: Tensor, minimum: Tensor, groups: int, group_size: int
) -> Tensor:
    """data / scale + minimum, for unsigned integers, as a matrix with a row for each group."""
    op = "dequantize_int4_to_half_experimental"
    return _dequantize_unsigned(op, (data, scale, minimum), (groups, group_size, 4))[0]


def dequantize_int8_to_half_experimental(
    data: Tensor, scale: Tensor, minimum: Tensor, groups: int, group_size: int
) -> Tensor:
    op = "dequantize_int8_to_half_experimental"
    return _dequantize_unsigned(op, (data, scale, minimum), (groups, group_size, 8))[0]


def _fake_quantizer(op: str, dtype: torch.dtype) -> Callable[[Tensor, int, int], Tensor]:
    symmetric, stochastic = "_asym_" not in op, "_sr_" in op

    def fake_quantize(x: Tensor, groups: int, bits: int) -> Tensor:
        """Replace x by what it would be after quantizing and dequantizing, and return it."""
        _fake_quantize(op, (x,), (groups, bits, dtype, symmetric, stochastic), random_keys() if stochastic else ())
        return x

    return fake_quantize


ds_quantize_fp16 = _fake_quantizer("ds_quantize_fp16", torch.float16)
ds_quantize_fp32 = _fake_quantizer("ds_quantize_fp32", torch.float32)
ds_quantize_asym_fp16 = _fake_quantizer("ds_quantize_asym_fp16", torch.float16)
ds_quantize_asym_fp32 = _fake_quantizer("ds_quantize_asym_fp32", torch.float32)
ds_sr_quantize_fp16 = _fake_quantizer("ds_sr_quantize_fp16", torch.float16)
ds_sr_quantize_fp32 = _fake_quantizer("ds_sr_quantize_fp32", torch.float32)
ds_sr_quantize_asym_fp16 = _fake_quantizer("ds_sr_quantize_asym_fp16", torch.float16)
ds_sr_quantize_asym_fp32 = _fake_quantizer("ds_sr_quantize_asym_fp32", torch.float32)


def _format(op: str, bits: int, kind: QuantizationType) -> Integers:
    if bits not in (4, 8):
        raise ValueError(f"{op}: bits must be 4 or 8, not {bits!r}")
    if kind not in (Symmetric, Asymmetric):
        raise TypeError(f"{op}: the type must be this module's Symmetric or Asymmetric, not {kind!r}")
    return Integers(int(bits), kind == Symmetric)


def _group_size(op: str, elements: int, name: str, groups: int) -> int:
    if groups and not elements:
        raise ValueError(f"{op}: an empty tensor cannot be divided into {groups} groups")
    return exact_quotient(op, elements, "elements", name, groups)


def _unpacked_shape(op: str, data: Tensor, params: Tensor, groups: int, format: Integers) -> torch.Size:
    check_tensor(op, "data", data, BYTES)
    check_tensor(op, "params", params, [torch.float32])
    kind = "symmetric" if format.symmetric else "asymmetric"
    check_size(op, "params", params, groups * format.params.cells, f"{groups} {kind} groups")
    *rest, last = data.shape or [1]
    return torch.Size([*rest, last * 8 // format.bits])


def _new_tensors(op: str, shape: torch.Size, groups: int, format: Integers) -> list[tuple[list[int], torch.dtype]]:
    *rest, last = shape or [1]
    if last * format.bits % 8:
        raise ValueError(f"{op}: two 4-bit integers share a byte, so the last dimension must be even, not {last}")
    return [([*rest, last * format.bits // 8], torch.int8), ([groups, format.params.cells], torch.float32)]


def _error_dtype(op: str, error: Tensor | None, elements: int) -> torch.dtype | None:
    if error is None:
        return None
    check_tensor(op, "error_feedback", error, REALS)
    check_size(op, "error_feedback", error, elements, "the values that are quantized")
    return error.dtype


def _plan_quantize(
    op: str,
    x: Tensor,
    error: Tensor | None,
    groups: int,
    bits: int,
    kind: QuantizationType,
    cluster: tuple[int, int, int] | None,
) -> Work:
    check_tensor(op, "the input", x, REALS)
    format, size = _format(op, bits, kind), _group_size(op, x.numel(), "groups", groups)
    graph = graphs.quantize(x.dtype, format, bool(cluster), _error_dtype(op, error, x.numel()))
    if not cluster:
        return Work(graph, groups, size, _new_tensors(op, x.shape, groups, format))
    names = ("pipeline_size", "nodes", "devices_per_node")
    slices, nodes, devices = (positive(op, name, number) for name, number in zip(names, cluster, strict=True))
    per_slice = exact_quotient(op, groups, "groups", " * ".join(names), slices * nodes * devices)
    outputs = _new_tensors(op, torch.Size([x.numel()]), groups, format)
    return Work(graph, groups, size, outputs, (per_slice, slices, nodes, devices))


def _plan_reduce(
    op: str,
    data: Tensor,
    params: Tensor,
    error: Tensor | None,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: QuantizationType,
    devices: int,
) -> Work:
    """If the sum is to have other groups than the parts have, this only makes the sum."""
    format = _format(op, bits, kind)
    *rest, _ = shape = _unpacked_shape(op, data, params, in_groups, format)
    size = _group_size(op, shape.numel(), "in_groups", in_groups)
    per_part = exact_quotient(op, in_groups, "groups", "devices_per_node", devices)
    last = exact_quotient(op, shape[-1] * format.bits // 8, "bytes in the last dimension", "devices_per_node", devices)
    total = torch.Size([*rest, last * 8 // format.bits])
    _group_size(op, total.numel(), "out_groups", out_groups)
    if out_groups != per_part:
        return Work(graphs.add_parts(format, int(devices)), per_part, size, [(total, torch.float16)], (per_part,))
    graph = graphs.add_and_quantize(format, int(devices), _error_dtype(op, error, total.numel()))
    return Work(graph, per_part, size, _new_tensors(op, total, per_part, format), (per_part,))


_quantize = Dispatcher(lambda op, x, *options: _plan_quantize(op, x, None, *options))
_quantize_with_error = Dispatcher(_plan_quantize)
_reduce = Dispatcher(lambda op, data, params, *options: _plan_reduce(op, data, params, None, *options))
_reduce_with_error = Dispatcher(_plan_reduce)


@Dispatcher
def _dequantize(
    op: str, data: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType, dtype: torch.dtype
) -> Work:
    format = _format(op, bits, kind)
    shape = _unpacked_shape(op, data, params, groups, format)
    size = _group_size(op, shape.numel(), "groups", groups)
    return Work(graphs.dequantize(format, dtype), groups, size, [(shape, dtype)])


@Dispatcher
def _dequantize_unsigned(
    op: str, data: Tensor, scale: Tensor, minimum: Tensor, groups: int, size: int, bits: int
) -> Work:
    check_tensor(op, "data", data, BYTES)
    for name, tensor in (("scale", scale), ("minimum", minimum)):
        check_tensor(op, name, tensor, [torch.float16])
        check_size(op, name, tensor, groups, "that many groups")
    if data.numel() * 8 != groups * positive(op, "group_size", size) * bits:
        raise ValueError(f"{op}: {data.numel()} bytes are not {groups} groups of {size} {bits}-bit integers")
    return Work(graphs.dequantize_unsigned(bits), groups, size, [((groups, size), torch.float16)])


@Dispatcher
def _fake_quantize(
    op: str, x: Tensor, groups: int, bits: int, dtype: torch.dtype, symmetric: bool, stochastic: bool
) -> Work:
    # DeepSpeed hands everything but float16 to the function for float32.
    check_tensor(op, "the input", x, [dtype] if dtype == torch.float16 else [dtype, torch.bfloat16])
    if positive(op, "bits", bits) > _MOST_FAKE_BITS:
        raise ValueError(f"{op}: bits must be at most {_MOST_FAKE_BITS}, not {bits}")
    size = _group_size(op, x.numel(), "groups", groups)
    return Work(graphs.fake_quantize(x.dtype, symmetric, stochastic), groups, size, scalars=(2.0**bits,))
