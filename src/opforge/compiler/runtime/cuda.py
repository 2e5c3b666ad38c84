"""Compile a graph to PTX, to run on torch's current stream with no host synchronisation."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import NoReturn

import torch

from opforge import torch_internals
from opforge.compiler.codegen import gpu, gpu_schedules
from opforge.compiler.codegen.formats import Machine
from opforge.compiler.codegen.gpu_schedules import ACCESS_BYTES
from opforge.compiler.language.graph import Graph
from opforge.compiler.runtime import driver, llvm
from opforge.compiler.runtime.kernel import Kernel, debug

# When a store narrows a register that float arithmetic wrote, NVIDIA's assembler (seen in CUDA 13.0) converts the
# number instead of keeping its low bits. An explicit truncation is compiled correctly.
_NARROWING_STORE = re.compile(r"(st\.global\.[bu](?:8|16)\s+\[.*\]), (%r\d+);")
_TRUNCATE_AND_STORE = r"{ .reg .b16 low; cvt.u16.u32 low, \2; \1, low; }"


def machine(major_capability: int) -> Machine:
    common = Machine(True, True, widest_unit=32, pointer="ptr addrspace(1)", can_assert=True)
    if llvm.is_llvm_15():
        # Its back end has no bfloat16, and no register for a pair of 16-bit integers.
        return common._replace(reads_halves_as_words=True)
    return common._replace(bfloat16_and_nan_max=major_capability >= 8)


def assemble(source: str, major_capability: int) -> str:
    """Old PTX loads on old drivers, which compile it for any newer GPU. Ampere's conversions need PTX 7, as it does."""
    processor = "sm_80" if major_capability >= 8 else "sm_70" if major_capability == 7 else "sm_50"
    target = llvm.Target("nvptx64-nvidia-cuda", processor, "+ptx70" if major_capability >= 8 else "+ptx60")
    return _NARROWING_STORE.sub(_TRUNCATE_AND_STORE, llvm.assembly(source, target))


class Gpu:
    """All that a kernel asks of a GPU. The tests put a simulated one in its place."""

    def __init__(self, index: int) -> None:
        self._context, self.major_capability = driver.Context(index), torch.cuda.get_device_capability(index)[0]
        self.name, self.context = torch.cuda.get_device_name(index), self._context.handle.value or 0
        self.functions = [driver.address_of(name) for name in gpu.DRIVER_FUNCTIONS]
        self.current_stream = functools.partial(torch_internals.current_stream_handle, index)
        # Find out now whether the driver takes our PTX, while the eager backend can still be chosen.
        self.load("define ptx_kernel void @nothing() { ret void }", ["nothing"])

    def load(self, source: str, names: Sequence[str]) -> list[int]:
        ptx = assemble(source, self.major_capability)
        with self._context:
            return driver.load(ptx, names)

    def refuse(self, status: int, job: bytes) -> NoReturn:
        raise driver.error(status, "launch a kernel")


open_gpu = functools.cache(Gpu)


def describe(index: int) -> str:
    return f"compiled for the GPU (PTX, {open_gpu(index).name})"


def program(graph: Graph, group_size: int, entries: int, addresses: Sequence[int]) -> gpu.Program:
    """Code for rows is made for the alignment of their `addresses`. New tensors, which come last, may be left out."""
    alignments = []
    for layout, address in zip(graph.tensors.values(), [*addresses, *[0] * len(graph.tensors)], strict=False):
        # For many entries, the kernel looks at each address itself.
        offsets = layout.row_bytes(group_size), layout.cell_offset(group_size, 0), 0 if graph.is_ragged else address
        alignments.append(math.gcd(ACCESS_BYTES, *offsets))
    is_inline = entries == 1 and gpu.can_inline(graph)
    return gpu.Program(graph, gpu_schedules.choose(graph, group_size), tuple(alignments), is_inline)


@functools.cache
def _compile(program: gpu.Program, device: Gpu, major_capability: int) -> llvm.Library:
    source = gpu.generate(program, machine(major_capability))
    debug(f"{program.graph.name}: IR for {device.name}, {program.schedule}, kernels {program.kernels}", source)
    launcher = gpu.generate_launcher(program, device.load(source, program.kernels), device.context, device.functions)
    return llvm.load(launcher, llvm.host(), ["run"])


def kernel(graph: Graph, group_size: int, sizes: Sequence[int], addresses: Sequence[int], device: Gpu) -> Kernel:
    chosen = program(graph, group_size, len(sizes), addresses)
    schedule, block_size = chosen.schedule, chosen.schedule.block_size(group_size)
    # Beyond the second limit, multiplying by the reciprocal is no longer an exact division.
    too_many_runs = schedule.name == "spread" and sizes[0] * group_size >= schedule.width**2 << 63
    if sum(-(-size // block_size) for size in sizes) >= 1 << 31 or too_many_runs:
        raise ValueError(f"{graph.name}: {sum(sizes)} elements in groups of {group_size} are too many for one launch")
    library = _compile(chosen, device, device.major_capability)
    kernel = Kernel(library.addresses["run"], library, block_size, device.current_stream, 0, device.refuse)
    kernel = kernel._replace(reciprocal=schedule.reciprocal(group_size), table_bytes=chosen.table_bytes(len(sizes)))
    return kernel._replace(spare_words=gpu.PARAMETER_WORDS, address_mask=0 if graph.is_ragged else ACCESS_BYTES - 1)
