"""Compile a group kernel to PTX and run it on torch's current stream, with no host synchronisation."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable
from ctypes import byref, c_char_p, c_void_p

import torch

from opforge.compiler import cuda, driver, llvm
from opforge.compiler.groups import cuda_codegen
from opforge.compiler.groups.cuda_codegen import Schedule
from opforge.compiler.groups.emitter import Machine
from opforge.compiler.groups.graph import GroupGraph
from opforge.compiler.groups.job import job_packer

_WIDEST_ACCESS = 16
# When a store narrows a register that float arithmetic wrote, NVIDIA's assembler (seen in CUDA 13.0) converts the
# number instead of keeping its low bits. An explicit truncation is compiled correctly.
_NARROWING_STORE = re.compile(r"(st\.global\.[bu](?:8|16)\s+\[.*\]), (%r\d+);")
_TRUNCATE_AND_STORE = r"{ .reg .b16 low; cvt.u16.u32 low, \2; \1, low; }"


def assemble(graph: GroupGraph, schedule: Schedule, alignments: tuple[int, ...], major_capability: int) -> str:
    # These kernels do so much per byte that Ampere's conversions and maximum matter. Every driver for it has PTX 7.
    is_recent = major_capability >= 8
    target = cuda.target(major_capability)
    machine = Machine(half=True, fused_multiply_add=True, bfloat16_and_nan_max=is_recent, widest_unit=32)
    source = cuda_codegen.generate(graph, schedule, alignments, machine)
    ptx = llvm.assembly(source, target._replace(cpu="sm_80", features="+ptx70") if is_recent else target)
    return _NARROWING_STORE.sub(_TRUNCATE_AND_STORE, ptx)


@functools.cache
def _compile(graph: GroupGraph, schedule: Schedule, alignments: tuple[int, ...], index: int, major: int) -> c_void_p:
    ptx = assemble(graph, schedule, alignments, major)
    with driver.Context(index):
        return driver.load(ptx, ["work"])[0]


def alignments_of(graph: GroupGraph, size: int, addresses: list[int]) -> tuple[int, ...]:
    return tuple(
        math.gcd(_WIDEST_ACCESS, address, layout.row_bytes(size), layout.cell_offset(size, 0))
        for layout, address in zip(graph.tensors.values(), addresses, strict=True)
    )


def prepare(graph: GroupGraph, groups: int, size: int, index: int) -> Callable[[list[int], tuple[float, ...]], None]:
    """The result runs the kernel, given the tensors' addresses and the scalars."""
    schedule = cuda_codegen.choose_schedule(graph, size)
    blocks, threads, step = schedule.blocks(groups, size), schedule.threads, schedule.step(size)
    # Beyond the second limit, multiplying by the reciprocal is no longer an exact division.
    if blocks >= 1 << 31 or (not schedule.team and groups * (size // schedule.width) ** 2 >= 1 << 63):
        raise ValueError(f"{graph.name}: {groups} groups of {size} elements are too large for one launch")
    context, pack, major = driver.Context(index), job_packer(graph), torch.cuda.get_device_capability(index)[0]
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    launch = driver.bare_launch()
    usual: list[c_void_p] = []

    def kernel_for(addresses: list[int]) -> c_void_p:
        return _compile(graph, schedule, alignments_of(graph, size, addresses), index, major)

    def run(addresses: list[int], scalars: tuple[float, ...]) -> None:
        if functools.reduce(operator.or_, addresses) % _WIDEST_ACCESS:
            kernel = kernel_for(addresses)
        else:
            if not usual:
                usual.append(kernel_for(addresses))
            kernel = usual[0]
        job, stream = byref(c_char_p(pack(groups, size, step, *addresses, *scalars))), c_void_p(current_stream(index))
        # A thread that has not used the GPU yet has no context, and the driver then refuses the first try.
        if current_device() != index or launch(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, job, None):
            with context:
                driver.check(launch(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, job, None), "launch a kernel")

    return run
