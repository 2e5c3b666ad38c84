"""GPU kernels written directly as IR, with one thread for each index, for accesses that a rule cannot express."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from ctypes import c_void_p

import torch
from torch import Tensor

from opforge.compiler import backends, checks, cuda, driver, formats, llvm
from opforge.compiler.cuda_codegen import THREADS, exchange, special
from opforge.compiler.ir import Function, Module, Register

ACCESS_BYTES = 16

Body = Callable[..., None]
"""Emits one thread's work, given the function, the index, the pointers, the numbers and then the variant's items."""
Variant = tuple[Hashable, ...]


def runs_on(tensor: Tensor) -> bool:
    """Whether there are kernels for this tensor's device and dtype."""
    return tensor.is_cuda and tensor.dtype in formats.STORAGE_TYPES and not backends.chooses_eager(tensor.device)


def is_dense(tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> bool:
    """Whether a kernel can go through the tensor's memory with wide accesses."""
    return (
        checks.has_address(tensor)
        and tensor.is_contiguous(memory_format=layout)
        and not tensor.is_neg()
        and not tensor.data_ptr() % ACCESS_BYTES
    )


def larger(f: Function, a: Register, b: Register) -> Register:
    """`a` if either is NaN."""
    return f.select(f.op("fcmp olt", a, b), b, a)


def warp_maximum(f: Function, lane: Register, share: Callable[[Register], Register]) -> Register:
    """The largest `share(lane)` of a warp, all of whose threads must get here."""
    value = share(lane)
    for distance in (16, 8, 4, 2, 1):
        value = larger(f, value, exchange(f, value, distance))
    return value


def generate(body: Body, variant: Variant, pointers: int, numbers: int) -> str:
    types = ["i64"] + ["ptr addrspace(1)"] * pointers + ["i64"] * numbers
    job, module = Register(f"{{{', '.join(types)}}}", "%job"), Module()
    with module.function("ptx_kernel void @run", job, attributes="convergent") as f:
        count, *fields = (f.emit(type, f"extractvalue {job}, {number}") for number, type in enumerate(types))
        index = f.op("add", f.op("mul", special(f, "ctaid"), THREADS), special(f, "tid"))
        with f.when(f.op("icmp slt", index, count)):
            body(f, index, fields[:pointers], fields[pointers:], *variant)
    return str(module)


@functools.cache
def _kernel(body: Body, variant: Variant, pointers: int, numbers: int, gpu: int) -> tuple[c_void_p, driver.Context]:
    source = generate(body, variant, pointers, numbers)
    ptx, context = llvm.assembly(source, cuda.target(torch.cuda.get_device_capability(gpu)[0])), driver.Context(gpu)
    with context:
        return driver.load(ptx, ["run"])[0], context


def launch(body: Body, variant: Variant, count: int, tensors: Sequence[Tensor], numbers: Sequence[int]) -> None:
    """Run `count` threads on torch's current stream."""
    gpu = tensors[0].get_device()
    kernel, context = _kernel(body, variant, len(tensors), len(numbers), gpu)
    job = struct.pack(f"{1 + len(tensors) + len(numbers)}Q", count, *map(Tensor.data_ptr, tensors), *numbers)
    with context:
        driver.launch(kernel, -(-count // THREADS), THREADS, torch._C._cuda_getCurrentRawStream(gpu), job)
