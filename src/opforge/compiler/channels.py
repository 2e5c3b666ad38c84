"""A GPU kernel that sums tensors and vectors of one value per channel, in one pass.

A rule cannot do this, since all its tensors have one shape; torch takes a pass for each sum, with narrow accesses.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from ctypes import c_void_p

import torch
from torch import Tensor

from opforge.compiler import backends, checks, cuda, cuda_codegen, driver, formats, llvm
from opforge.compiler.cuda_codegen import THREADS
from opforge.compiler.ir import Module, Register, vector

_ACCESS_BYTES = 16
_VECTORS = 2
_GLOBAL = "ptr addrspace(1)"


def generate(dtype: torch.dtype, count: int) -> str:
    """The sum of `count` operands, rounded after each addition. The second and the fourth are per channel."""
    width = _ACCESS_BYTES // dtype.itemsize
    stored = vector(formats.STORAGE_TYPES[dtype], width)
    result, *operands = (Register(_GLOBAL, f"%operand{number}") for number in range(count + 1))
    size, channels = Register("i32", "%size"), Register("i32", "%channels")
    module = Module()
    with module.function("ptx_kernel void @add", result, *operands, size, channels) as f:

        def add(a: Register, b: Register) -> Register:
            total = f.op("fadd", formats.decode(f, a, dtype, True), formats.decode(f, b, dtype, True))
            return formats.encode(f, total, dtype, True)

        def address(tensor: Register, index: Register) -> Register:
            return f.offset(tensor, stored, f.cast("zext", index, "i64"))

        first = f.op(
            "add", f.op("mul", cuda_codegen._special(f, "ctaid"), THREADS * _VECTORS), cuda_codegen._special(f, "tid")
        )
        indices = [f.op("add", f.cast("trunc", first, "i32"), number * THREADS) for number in range(_VECTORS)]
        # Threads beyond the end read the last vector, so that no branch stands between the loads.
        loaded = []
        for index in indices:
            inside = f.least(index, f.op("sub", size, 1))
            places = [inside, f.op("urem", inside, channels)] * 2
            loaded.append(
                [f.load(stored, address(*pair), _ACCESS_BYTES) for pair in zip(operands, places, strict=False)]
            )
        for index, values in zip(indices, loaded, strict=True):
            if count == 4:
                total = add(add(*values[:2]), add(*values[2:]))
            else:
                total = add(values[0], functools.reduce(add, values[1:]))
            with f.when(f.op("icmp slt", index, size)):
                f.store(total, address(result, index), _ACCESS_BYTES)
    return str(module)


@functools.cache
def _kernel(dtype: torch.dtype, count: int, index: int) -> tuple[c_void_p, driver.Context]:
    ptx = llvm.assembly(generate(dtype, count), cuda.target(torch.cuda.get_device_capability(index)[0]))
    context = driver.Context(index)
    with context:
        return driver.load(ptx, ["add"])[0], context


def add(operands: Sequence[Tensor], layout: torch.memory_format) -> Tensor | None:
    """a + b, a + (b + c) or (a + b) + (c + d), where b and d hold a value for each channel.

    The caller has checked dtypes, devices and shapes, and `layout` puts the channels innermost. Returns None for
    tensors that the kernel cannot take.
    """
    first = operands[0]
    size, row = first.nbytes // _ACCESS_BYTES, operands[1].nbytes
    if not first.is_cuda or first.dtype not in formats.STORAGE_TYPES or row % _ACCESS_BYTES or not 0 < size < 2**30:
        return None
    for tensor, own in zip(operands, (layout, torch.contiguous_format) * 2, strict=False):
        dense = checks.has_address(tensor) and tensor.is_contiguous(memory_format=own) and not tensor.is_neg()
        if not dense or tensor.data_ptr() % _ACCESS_BYTES:
            return None
    device = first.device
    if reason := backends.reason_for_eager(device):
        backends.announce_eager(device, reason)
        return None
    kernel, context = _kernel(first.dtype, len(operands), device.index)
    result = torch.empty_like(first)
    addresses = [struct.pack("Q", tensor.data_ptr()) for tensor in (result, *operands)]
    sizes = struct.pack("I", size), struct.pack("I", row // _ACCESS_BYTES)
    with context:
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        driver.launch(kernel, -(-size // (THREADS * _VECTORS)), THREADS, stream, *addresses, *sizes)
    return result
