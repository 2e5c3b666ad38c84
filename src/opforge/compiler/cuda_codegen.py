"""The IR of a GPU kernel.

`prepare` has one thread per row. It computes the uniform values, keeps them behind the table and
stores the cells, so that float64 stays out of the main kernel and no block races with a cell's update.
`update` has one thread block per block of elements. `fold` has one per row, and finishes the reductions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from opforge.compiler import lowering
from opforge.compiler.elements import Elements
from opforge.compiler.graph import Graph, Node, Reduction
from opforge.compiler.ir import Function, Module, Register, Variable, constant
from opforge.compiler.job import ADDRESSES, FIRST_BLOCK, SIZE, JobReader, job_type

THREADS = 256
WARP = 32
UPLOAD_WORDS = 500
"""How much of a table fits in the 4 KiB of a launch's parameters."""

_ACCESS_BYTES = 16
_TILES = {1: (4, 2), 2: (1, 2), 3: (1, 1), 4: (1, 1)}
"""Vectors and repeats, by the number of tensors that a rule reads. Measured on Hopper."""
_GLOBAL = "ptr addrspace(1)"
_Reader = Callable[[Function], JobReader]


class Tile(NamedTuple):
    """A thread's share of a block: `repeats` times, `vectors` runs of `width` neighbouring elements.

    More vectors keep more loads in flight but cost registers. Repeats spread the cost of finding the row.
    """

    width: int
    vectors: int
    repeats: int

    @property
    def size(self) -> int:
        return THREADS * self.width * self.vectors

    @property
    def block_size(self) -> int:
        return self.size * self.repeats


def choose_tile(graph: Graph, dtypes: Sequence[torch.dtype]) -> Tile:
    width = _ACCESS_BYTES // max(dtype.itemsize for dtype in dtypes)
    return Tile(width, *_TILES[min(max(len(graph.loads), 1), len(_TILES))])


def kept_uniforms(graph: Graph) -> list[Node]:
    """The values that `prepare` leaves for `update`: 32 bits each, row by row, after the table."""
    return [node for node in graph.broadcast if node.op != "constant"]


def generate(graph: Graph, dtypes: Sequence[torch.dtype], tile: Tile) -> str:
    job = Register(job_type(graph.signature, _GLOBAL), "%job")

    def reader(f: Function) -> JobReader:
        return JobReader(f, job, graph, dtypes, native_half=True)

    module = Module()
    with module.function("ptx_kernel void @prepare", job) as f:
        _emit_prepare(reader(f))
    with module.function("ptx_kernel void @update", job, attributes="convergent") as f:
        _emit_update(reader(f), tile)
    with module.function("ptx_kernel void @fold", job, attributes="convergent") as f:
        _emit_fold(reader(f), tile)
    return str(module)


def generate_upload() -> str:
    """A kernel that copies its own parameters to memory, one word per thread."""
    module = Module()
    target, words = Register(_GLOBAL, "%target"), Register("ptr", "%words")
    by_value = Register(f"ptr byval([{UPLOAD_WORDS} x i64]) align 8", words.name)
    with module.function("ptx_kernel void @upload", target, by_value) as f:
        thread = special(f, "tid")
        f.store(f.load("i64", f.offset(words, "i64", thread)), f.offset(target, "i64", thread))
    return str(module)


def special(f: Function, name: str) -> Register:
    return f.cast("zext", f.call("i32", f"@llvm.nvvm.read.ptx.sreg.{name}.x"), "i64")


def _kept_slots(job: JobReader, row: Register) -> dict[Node, Register]:
    f, nodes = job.f, kept_uniforms(job.graph)
    behind_table = job.slot(ADDRESSES + len(job.graph.signature.operands), 0)
    first = f.offset(behind_table, "i32", f.op("mul", row, len(nodes)))
    return {node: f.offset(first, "i32", number) for number, node in enumerate(nodes)}


def _emit_prepare(job: JobReader) -> None:
    f = job.f
    row = f.op("add", f.op("mul", special(f, "ctaid"), THREADS), special(f, "tid"))
    with f.when(f.op("icmp slt", row, job.rows)):
        uniforms = job.uniforms(row)
        narrowed = job.narrow(uniforms)
        for node, slot in _kept_slots(job, row).items():
            f.store(f.cast("zext", narrowed[node], "i32") if node.kind == "bool" else narrowed[node], slot)
        job.store_cells(row, uniforms)


def _emit_update(job: JobReader, tile: Tile) -> None:
    f = job.f
    block, thread = special(f, "ctaid"), special(f, "tid")
    row = job.row_of(block)
    broadcast = {node: lowering.literal(node, "float") for node in job.graph.broadcast if node.op == "constant"}
    for node, slot in _kept_slots(job, row).items():
        kept = f.load("float" if node.kind == "real" else "i32", slot)
        broadcast[node] = f.op("icmp ne", kept, 0) if node.kind == "bool" else kept
    elements = Elements(job, row, broadcast)
    totals = elements.accumulators(1)

    aligned = constant("i1", 1)
    for name, address in elements.addresses.items():
        excess = f.op("and", f.cast("ptrtoint", address, "i64"), tile.width * job.dtypes[name].itemsize - 1)
        aligned = f.op("and", aligned, f.op("icmp eq", excess, 0))
    low = f.op("mul", f.op("sub", block, job.entry(FIRST_BLOCK, row)), tile.block_size)
    high = f.least(f.op("add", low, tile.block_size), job.entry(SIZE, row))
    # Whole, aligned tiles take wide accesses, and the rest goes one element at a time.
    rest = f.select(aligned, f.op("and", high, -tile.size), low)
    own, stride = f.op("mul", thread, tile.width), THREADS * tile.width
    with f.loop(f.op("add", low, own), rest, tile.size) as first:
        elements.update([f.op("add", first, n * stride) for n in range(tile.vectors)], tile.width, True, totals)
    if totals:
        # The same elements in the same order as above, so that a sum does not depend on alignment.
        with (
            f.loop(f.op("add", rest, own), high, stride) as run,
            f.loop(run, f.least(f.op("add", run, tile.width), high)) as index,
        ):
            elements.update([index], 1, True, totals)
    else:
        with f.loop(f.op("add", rest, thread), high, THREADS) as index:
            elements.update([index], 1, True, totals)

    for number, (reduction, total) in enumerate(zip(job.graph.reductions.values(), totals, strict=True)):
        _reduce_block(f, reduction, total, f"@update{number}", job.partial(number, block))


def _emit_fold(job: JobReader, tile: Tile) -> None:
    f = job.f
    row = special(f, "ctaid")
    first, end = job.blocks_of(row, tile.block_size)
    for number, reduction in enumerate(job.graph.reductions.values()):
        total = f.variable(lowering.identity(reduction, "double"))
        with f.loop(f.op("add", first, special(f, "tid")), end, THREADS) as block:
            total.set(lowering.combine(f, reduction, total.get(), f.load("double", job.partial(number, block))))
        _reduce_block(f, reduction, total, f"@fold{number}", job.result(number, row))


def _reduce_block(f: Function, reduction: Reduction, total: Variable, name: str, target: Register) -> None:
    """Combine every thread's total in a fixed order, with no atomics, and store it as a float64."""
    value = total.get()
    for distance in (16, 8, 4, 2, 1):
        value = lowering.combine(f, reduction, value, exchange(f, value, distance))
    warps, thread = THREADS // WARP, special(f, "tid")
    f.module.add(f"{name} = internal addrspace(3) global [{warps} x {value.type}] undef, align 8")
    shared = Register("ptr addrspace(3)", name)
    with f.when(f.op("icmp eq", f.op("urem", thread, WARP), 0)):
        f.store(value, f.offset(shared, value.type, f.op("udiv", thread, WARP)))
    f.call("void", "@llvm.nvvm.barrier0")
    with f.when(f.op("icmp eq", thread, 0)):
        for warp in range(1, warps):
            value = lowering.combine(f, reduction, value, f.load(value.type, f.offset(shared, value.type, warp)))
        f.store(value if value.type == "double" else f.cast("fpext", value, "double"), target)


def exchange(f: Function, value: Register, distance: int) -> Register:
    """The value held by the lane whose number differs in the bit `distance`."""
    if value.type == "double":
        halves = f.emit("<2 x float>", f"bitcast {value} to <2 x float>")
        for number, half in enumerate(f.lanes(halves)):
            halves = f.emit(halves.type, f"insertelement {halves}, {exchange(f, half, distance)}, i32 {number}")
        return f.emit("double", f"bitcast {halves} to double")
    everyone, lane_bit, last_lane = (constant("i32", number) for number in (-1, distance, WARP - 1))
    return f.call("float", "@llvm.nvvm.shfl.sync.bfly.f32", everyone, value, lane_bit, last_lane)
