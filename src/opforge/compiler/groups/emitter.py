"""The IR for the work on one group, for the CPU and the GPU. They differ only in who takes which run of elements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from opforge.compiler import formats, lowering
from opforge.compiler.graph import Node, Reduction
from opforge.compiler.groups import packing
from opforge.compiler.groups.graph import Format, GroupGraph, Packed, Place, Store, bits_in
from opforge.compiler.groups.job import Job
from opforge.compiler.ir import Function, Register, constants, i64, vector, width_of
from opforge.compiler.lowering import Values

_WORD_OPCODES = {"quotient": "udiv", "remainder": "urem", "is_below": "icmp ult"}
_INTRINSICS = {"lesser": "minnum", "greater": "maxnum", "multiply_add": "fma"}


class Machine(NamedTuple):
    """What the processor has instructions for."""

    half: bool
    fused_multiply_add: bool = False
    bfloat16_and_nan_max: bool = False
    widest_unit: int = 8
    """How many bits of packed integers to handle as one."""


class Run(NamedTuple):
    """`width` neighbouring elements of a group, and the values computed for them so far."""

    start: Register
    width: int
    values: Values


class Group:
    """Emits each node where it is first asked for, so call `share` ahead of a loop or a branch."""

    def __init__(
        self, f: Function, graph: GroupGraph, job: Job, number: Register, machine: Machine, alignments: dict[str, int]
    ) -> None:
        """Each row of a tensor starts at a multiple of its alignment, and so do the row's cells."""
        self.f, self.graph, self.job, self.machine, self.alignments = f, graph, job, machine, alignments
        self._number = f.cast("trunc", number, "i32")
        self._shared: Values = {}

    def fetch(self, run: Run) -> None:
        """Emit the loads alone, so that those of several runs are under way together."""
        self._evaluate([node for node in self.graph.nodes if node.op == "load" and node not in self.graph.late], run)

    def share(self, maxima: Sequence[Register] = ()) -> None:
        """Emit the values that all elements share: without the maxima, only those that need none."""
        self._shared.update(zip(self.graph.maxima, maxima, strict=False))
        wanted = [node for node in self.graph.nodes if node.uniform and (maxima or node not in self.graph.late)]
        self._evaluate(wanted, Run(i64(0), 1, {}))

    def terms(self, run: Run) -> list[Register]:
        """What the run offers to each maximum."""
        return self._evaluate([maximum.args[0] for maximum in self.graph.maxima], run)

    def larger(self, a: Register, b: Register) -> Register:
        if self.machine.bfloat16_and_nan_max:
            return lowering.intrinsic(self.f, "maximum", a, b)
        return lowering.combine(self.f, Reduction("max", self.graph.maxima[0]), a, b)

    def largest_lane(self, value: Register) -> Register:
        while (half := width_of(value.type) // 2) > 0:
            value = self.larger(self.f.pick(value, range(half)), self.f.pick(value, range(half, 2 * half)))
        return value

    def store_elements(self, run: Run) -> None:
        self._store([store for store in self.graph.stores if store.place.cell is None], run)

    def store_cells(self) -> None:
        self._store([store for store in self.graph.stores if store.place.cell is not None], Run(i64(0), 1, {}))

    def _store(self, stores: list[Store], run: Run) -> None:
        for store, value in zip(stores, self._evaluate([store.value for store in stores], run), strict=True):
            pointer, align = self._address(store.place, self._evaluate([store.row], run)[0], run)
            self.f.store(self._encode(value, self.graph.format_of(store.place), align), pointer, align)

    def _evaluate(self, results: Iterable[Node], run: Run) -> list[Register]:
        def emit(node: Node) -> Register:
            known = self._shared if node.uniform else run.values
            if node not in known:
                known[node] = self._lower(node, [emit(arg) for arg in node.args], run)
            return known[node]

        return [emit(node) for node in results]

    def _lower(self, node: Node, args: list[Register], run: Run) -> Register:
        f, width = self.f, 1 if node.uniform else run.width
        match node.op:
            case "group":
                return self._number
            case "input":
                return self.job.inputs[node.detail]
            case "constant":
                return lowering.literal(node, "float")
            case "position":
                return f.op("add", f.splat(f.cast("trunc", run.start, "i32"), width), constants(range(width)))
            case "load":
                return self._load(node.detail, args[0], run, width)
        args = [f.splat(value, width) if arg.uniform else value for arg, value in zip(node.args, args, strict=True)]
        if node.op in ("bits_of", "from_bits"):
            return f.cast("bitcast", args[0], lowering.type_of(node, "float"))
        if node.op == "multiply_add" and not self.machine.fused_multiply_add:
            a, b, c = (f.cast("fpext", arg, "double") for arg in args)
            return f.cast("fptrunc", f.op("fadd", f.op("fmul", a, b), c), "float")
        if node.op in _INTRINSICS:
            return lowering.intrinsic(self.f, _INTRINSICS[node.op], *args)
        if node.op in _WORD_OPCODES:
            return f.op(_WORD_OPCODES[node.op], *args)
        values = dict(zip(node.args, args, strict=True))
        lowering.evaluate(f, [node], values, self.machine.half)
        return values[node]

    def _address(self, place: Place, row: Register, run: Run) -> tuple[Register, int]:
        """A pointer, and a number of bytes that it is a multiple of."""
        f, layout = self.f, self.graph.tensors[place.tensor]

        def bytes_of(elements: Register) -> Register:
            if layout.element_bits % 8 == 0:
                return f.op("mul", elements, layout.element_bits // 8)
            return f.op("lshr", f.op("mul", elements, layout.element_bits), 3)

        cells_from = bytes_of(self.job.size)
        start = f.op("mul", f.cast("zext", row, "i64"), f.op("add", cells_from, layout.row_bytes(0)))
        if place.cell is None:
            inside, step = bytes_of(run.start), run.width * layout.element_bits // 8
        else:
            inside, step = f.op("add", cells_from, layout.cell_offset(0, place.cell)), layout.cell_dtype.itemsize
        pointer = f.offset(f.offset(self.job.inputs[place.tensor], "i8", start), "i8", inside)
        return pointer, math.gcd(self.alignments[place.tensor], step)

    def _unit(self, align: int) -> int:
        return min(8 * align, self.machine.widest_unit)

    def _load(self, place: Place, row: Register, run: Run, width: int) -> Register:
        f, format = self.f, self.graph.format_of(place)
        pointer, align = self._address(place, row, run)
        if isinstance(format, Packed):
            unit = self._unit(align)
            units = f.load(vector(f"i{unit}", width * bits_in(format) // unit), pointer, align)
            return packing.unpack(f, units, format)
        if format == torch.int32:
            return f.load(vector("i32", width), pointer, align)
        stored = f.load(vector(formats.STORAGE_TYPES[format], width), pointer, align)
        return formats.decode(f, stored, format, self.machine.half)

    def _encode(self, value: Register, format: Format, align: int) -> Register:
        if isinstance(format, Packed):
            return packing.pack(self.f, value, format, self._unit(align))
        if format == torch.bfloat16 and self.machine.bfloat16_and_nan_max:
            return self.f.cast("fptrunc", value, "bfloat")
        return value if format == torch.int32 else formats.encode(self.f, value, format, self.machine.half)
