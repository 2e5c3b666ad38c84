"""Time whole calls of quantizer and fp_quantizer beside DeepSpeed's own kernels, on a GPU with a CUDA toolkit."""

import argparse
import functools
import json
from pathlib import Path

import torch
from deepspeed.ops.op_builder import FPQuantizerBuilder, QuantizerBuilder
from harness import RESULTS, machine, native, race

SIZES = {"1M": 1 << 20, "16M": 1 << 24, "64M": 1 << 26, "256M": 1 << 28}
FLOATS = {"E2M1": (2, 1), "E3M2": (3, 2), "E4M3": (4, 3), "E4M7": (4, 7)}
CALLS = 20


def integer_cases(op, x):
    """Each case is a call, and the bytes that it must move for an element."""
    # ZeRO++ aims at groups of 8000 for weights, and takes a matrix's shorter side for gradients.
    for bits, kind, size in [
        (8, "Symmetric", 8000),
        (4, "Symmetric", 4096),
        (8, "Asymmetric", 2048),
        (4, "Asymmetric", 128),
    ]:
        groups = len(x) // size
        values, options = x[: groups * size], (groups, bits, getattr(op, kind))
        label, moved = f"int{bits} {kind.lower()}, groups of {size}", 2 + bits / 8
        yield f"quantize {label}", functools.partial(op.quantize, values, *options), moved
        yield f"dequantize {label}", functools.partial(op.dequantize, *op.quantize(values, *options), *options), moved
    groups = len(x) // 4096
    swizzle = functools.partial(op.swizzle_quant, x, groups, 4, op.Symmetric, 1, 2, 8)
    yield "swizzle_quant int4, 2 nodes of 8", swizzle, 2.5
    reduce = functools.partial(op.quantized_reduction, *swizzle(), groups, groups // 8, 4, op.Symmetric, 8)
    yield "quantized_reduction int4, 8 devices", reduce, 0.5 + 0.5 / 8
    groups = len(x) // 64
    unsigned = (x.view(torch.uint8)[: len(x) // 2], x[:groups].abs() + 5, x[:groups], groups, 64)
    yield (
        "experimental int4, groups of 64",
        functools.partial(op.dequantize_int4_to_half_experimental, *unsigned),
        2.5625,
    )


def float_cases(op, x):
    x, out = x.bfloat16(), torch.empty_like(x, dtype=torch.bfloat16)
    for name, (exponent, mantissa) in FLOATS.items():
        bits = 1 + exponent + mantissa
        packed = torch.empty(len(x) // 512, 64 * bits + 4, dtype=torch.uint8, device=x.device)
        quantize = functools.partial(op.quantize, packed, x, 512, False, bits, mantissa)
        dequantize = functools.partial(op.dequantize, out, quantize(), 512, mantissa, exponent)
        yield f"quantize {name}, groups of 512", quantize, 2 + bits / 8
        yield f"dequantize {name}, groups of 512", dequantize, 2 + bits / 8
        if name == "E4M3":
            indexes = torch.randperm(16, device=x.device).int()
            choose = functools.partial(op.selective_dequantize, out, packed, indexes, 512, mantissa, exponent)
            yield f"selective_dequantize {name}, 16 slices", choose, 3


def kernel_time(call):
    """Milliseconds on the GPU alone, from a CUDA graph. A small input then stays in the cache."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(CALLS):
            call()
        graph.capture_end()
    return race({"replay": graph.replay}, "cuda", seconds=0)["replay"] / CALLS


def measure(seconds):
    rows = []
    for size, elements in SIZES.items():
        x = torch.randn(elements, device="cuda").half()
        for builder, cases in ((QuantizerBuilder, integer_cases), (FPQuantizerBuilder, float_cases)):
            both = cases(builder().load(), x), cases(native(builder().load), x)
            for (case, ours, moved), (_, theirs, _) in zip(*both, strict=True):
                calls = {"opforge": ours, "native": theirs}
                times = race(calls, "cuda", seconds=seconds, calls=CALLS)
                kernels = {name: round(kernel_time(call), 5) for name, call in calls.items()}
                row = {"case": case, "elements": size, "call_ms": times, "kernel_ms": kernels}
                row["speedup"] = round(times["native"] / times["opforge"], 2)
                row["GB/s"] = round(moved * elements / times["opforge"] / 1e6)
                print(*row.values(), sep="  ", flush=True)
                rows.append(row)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for quantizers.json")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each case")
    arguments = parser.parse_args()
    results = {"machine": machine("cuda"), "cases": measure(arguments.seconds)}
    (arguments.out / "quantizers.json").write_text(json.dumps(results, indent=1) + "\n")
