"""The IR for the work on one group, for every device. A schedule only says which thread takes which run of elements."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from opforge.compiler.codegen import formats, lowering
from opforge.compiler.codegen.ir import Register, Variable, constants, i64, vector
from opforge.compiler.codegen.job import Entry
from opforge.compiler.codegen.lowering import Values
from opforge.compiler.language.graph import Graph, Level, Node, Part, Store, in_order
from opforge.compiler.language.layouts import Packed, bits_in
from opforge.compiler.language.operations import REDUCERS
from opforge.old_torch import itemsize

Combine = Callable[[list[Node], list[Register]], list[Register]]


class Run(NamedTuple):
    """`width` neighbouring elements of a group, and the values computed for them so far."""

    start: Register
    width: int
    values: Values
    mask: Register | None = None
    """Whether the run counts, if it may lie beyond its group's end."""


class Sweep(NamedTuple):
    """A loop over some of a thread's runs."""

    batches: Callable[[], Iterable[Sequence[Run]]]
    """Yields, inside the loop that it emits, runs whose loads should be under way together."""
    lanes: int = 1
    """How many partial results of a reduction the loop keeps."""


def moves_pairs(graph: Graph) -> bool:
    """Whether to move two bfloat16 as one word, which saves widening and narrowing each vector."""
    return not graph.reduces and all(graph.tensors[name].elements == torch.bfloat16 for name in graph.streams)


class Group:
    def __init__(
        self, entry: Entry, broadcast: Values, number: Register, size: Register, alignments: Mapping[str, int]
    ) -> None:
        """`size` is a whole group's. A tensor's rows, and their cells, start at multiples of its alignment."""
        self.f, self.graph, self.machine = entry.f, entry.graph, entry.job.machine
        self._number, self._size, self._alignments = number, size, alignments
        self._addresses = entry.addresses
        self._shared = dict(broadcast)
        self._scalar = Run(i64(0), 1, {})
        self._carried: dict[Node, Register] = {}

    def carry_between_passes(self) -> None:
        """Keep the `carried` values of a short group on the stack, so that no later pass computes them again."""
        memory = Register(f"[{self.graph.fixed_group_size} x float]", "undef")
        self._carried = {node: self.f.variable(memory).pointer for node in self.graph.carried}

    def emit(self, sweeps: Sequence[Sweep], across_threads: Combine = lambda reduces, totals: totals) -> None:
        """Visit the elements once for each phase, and store them in the last visit."""
        graph = self.graph
        for phase in range(graph.passes):
            self._share(phase)
            reduces = [node for node in graph.reduces if node.phase == phase + 1]
            totals = self._accumulators(reduces, 1)
            for batches, lanes in sweeps:
                partials = self._accumulators(reduces, lanes) if lanes > 1 else totals
                for runs in batches():
                    self._visit(runs, phase, partials)
                for reduce in reduces if lanes > 1 else ():
                    self._accumulate(reduce, totals[reduce], partials[reduce].get())
            self._shared.update(zip(reduces, across_threads(reduces, [totals[r].get() for r in reduces]), strict=True))
        self._share(graph.passes)

    def fetch(self, run: Run, phase: int = 0) -> None:
        """Emit the loads alone."""
        loads = (node for node in self.graph.nodes if node.op == "load" and node.level > Level.ENTRY)
        self._evaluate([node for node in loads if node.phase <= phase], self._readable(run))

    def prefetch(self, start: Register, ahead: Register) -> None:
        if self.machine.prefetch_bytes and self.graph.is_ragged:
            for name in self.graph.streams:
                self._prefetch(Part(name), start, ahead)

    def prefetch_later_group(self, groups: int, starts: Sequence[Register]) -> None:
        """For a fixed group size: all that the group so many further on will load."""
        for node in self.graph.nodes:
            if node.op == "load" and node.level > Level.ENTRY:
                ahead = groups * self.graph.tensors[node.detail.tensor].row_bytes(self.graph.fixed_group_size)
                for start in starts if node.level == Level.ELEMENT else starts[:1]:
                    self._prefetch(node.detail, start, i64(ahead))

    def _prefetch(self, part: Part, start: Register, ahead: Register) -> None:
        self.f.prefetch(self.f.offset(self._locate(part, self._number, Run(start, 1, {}))[0], "i8", ahead))

    def store_cells(self, partial: Callable[[int], Register]) -> None:
        """For one thread, after `emit`. `partial` says where the group's share of a reduction goes."""
        self._store(self.graph.stores_at(Level.GROUP), self._scalar)
        for number, reduce in enumerate(self.graph.reductions.values()):
            self.f.store(self.f.cast("fpext", self._shared[reduce], "double"), partial(number))

    def _share(self, phase: int) -> None:
        """Emit the group's values ahead of the loops and branches that use them."""
        self._evaluate([node for node in self.graph.nodes_at(Level.GROUP) if node.phase <= phase], self._scalar)

    def _accumulators(self, reduces: list[Node], lanes: int) -> dict[Node, Variable]:
        return {reduce: self.f.variable(lowering.identity(reduce, "float", lanes)) for reduce in reduces}

    def _accumulate(self, reduce: Node, total: Variable, terms: Register) -> None:
        total.set(lowering.accumulate(self.f, reduce, total.get(), terms, self.machine))

    def _visit(self, runs: Sequence[Run], phase: int, totals: dict[Node, Variable]) -> None:
        f = self.f
        for run in runs:
            self.fetch(run, phase)
            for node, memory in self._carried.items():
                pointer = f.offset(memory, "float", run.start)
                if phase:
                    run.values[node] = f.load(vector("float", run.width), pointer, 4)
                else:
                    f.store(self._evaluate([node], run)[0], pointer, 4)
        for reduce, total in totals.items():
            terms = [self._terms(reduce, run) for run in runs]
            if REDUCERS[reduce.detail].is_exact:
                terms = [functools.reduce(functools.partial(lowering.combine, f, reduce, machine=self.machine), terms)]
            for each in terms:
                self._accumulate(reduce, total, each)
        for run in runs if phase == self.graph.passes - 1 else ():
            with f.when(run.mask) if run.mask else contextlib.nullcontext():
                self._store(self.graph.stores_at(Level.ELEMENT), run)

    def _terms(self, reduce: Node, run: Run) -> Register:
        [terms] = self._evaluate(reduce.args, self._readable(run))
        if run.mask and not REDUCERS[reduce.detail].is_exact:
            return self.f.select(run.mask, terms, lowering.identity(reduce, "float", run.width))
        return terms

    def _readable(self, run: Run) -> Run:
        """A run that may lie beyond its group's end reads the last one again."""
        if run.mask:
            return run._replace(start=self.f.least(run.start, self.f.op("sub", self._size, run.width)))
        return run

    def _evaluate(self, results: Sequence[Node], run: Run) -> list[Register]:
        """Emit what is still missing, and return the results at the run's width."""
        for node in in_order(results, self._shared):
            if node.level == Level.GROUP:
                self._shared[node] = self._lower(node, self._scalar)
            elif node not in run.values:
                run.values[node] = self._lower(node, run)
        return [self._value(node, run) for node in results]

    def _value(self, node: Node, run: Run) -> Register:
        return run.values[node] if node.level == Level.ELEMENT else self.f.splat(self._shared[node], run.width)

    def _in_pairs(self, run: Run) -> bool:
        """If so, the first half of the lanes has the even elements and the second half the odd ones."""
        return run.width >= 4 and moves_pairs(self.graph)

    def _count_from(self, first: Register, run: Run) -> Register:
        order = [*range(0, run.width, 2), *range(1, run.width, 2)] if self._in_pairs(run) else range(run.width)
        return self.f.op("add", self.f.splat(self.f.cast("trunc", first, "i32"), run.width), constants(order))

    def _lower(self, node: Node, run: Run) -> Register:
        f = self.f
        match node.op:
            case "group":
                return f.cast("trunc", self._number, "i32")
            case "position":
                return self._count_from(run.start, run)
            case "index":
                first = f.op("add", f.op("mul", self._number, self._size), run.start)
                # A run starts at a multiple of its width, so its lanes share their high word.
                high = f.splat(f.cast("trunc", f.op("lshr", first, 32), "i32"), run.width)
                return high if node.detail else self._count_from(first, run)
            case "load":
                return self._load(node.detail, self._row(node.args[0]), run)
            case "gather":
                return self._gather(node.detail, self._value(node.args[0], run))
        return lowering.lower(f, node, [self._value(arg, run) for arg in node.args], self.machine)

    def _row(self, node: Node) -> Register:
        return self._number if node.op == "group" else self.f.cast("zext", self._shared[node], "i64")

    def _locate(self, part: Part, row: Register, run: Run) -> tuple[Register, int]:
        """A pointer, and a number of bytes that it is a multiple of."""
        f, layout = self.f, self.graph.tensors[part.tensor]

        def bytes_of(elements: Register) -> Register:
            if layout.element_bits % 8 == 0:
                return f.op("mul", elements, layout.element_bits // 8)
            return f.op("lshr", f.op("mul", elements, layout.element_bits), 3)

        cells_from = bytes_of(self._size)
        start = f.op("mul", row, f.op("add", cells_from, layout.row_bytes(0)))
        if part.cell is None:
            inside, step = bytes_of(run.start), run.width * layout.element_bits // 8
        else:
            inside, step = f.op("add", cells_from, layout.cell_offset(0, part.cell)), itemsize(layout.cell_dtype)
        pointer = f.offset(f.offset(self._addresses[part.tensor], "i8", start), "i8", inside)
        return pointer, math.gcd(self._alignments[part.tensor], step)

    def _unit(self, align: int) -> int:
        return min(8 * align, self.machine.widest_unit)

    def _load(self, part: Part, row: Register, run: Run) -> Register:
        f, format = self.f, self.graph.format_of(part)
        pointer, align = self._locate(part, row, run)

        def read(element: str, count: int) -> Register:
            return f.load(vector(element, count), pointer, align)

        if isinstance(format, Packed):
            unit = self._unit(align)
            return formats.unpack(f, read(f"i{unit}", run.width * bits_in(format) // unit), format)
        if self._in_pairs(run):
            return formats.decode_pairs(f, read("i32", run.width // 2))
        type = formats.STORAGE_TYPES[format]
        if self.machine.reads_halves_as_words and type == "i16" and not (run.width % 4 or align % 4):
            return formats.decode(f, formats.halves_of(f, read("i32", run.width // 2)), format, self.machine)
        return formats.decode(f, read(type, run.width), format, self.machine)

    def _gather(self, part: Part, indices: Register) -> Register:
        f, dtype = self.f, self.graph.format_of(part)
        assert isinstance(dtype, torch.dtype)
        type, align = formats.STORAGE_TYPES[dtype], math.gcd(self._alignments[part.tensor], itemsize(dtype))
        pointers = [f.offset(self._addresses[part.tensor], type, n) for n in f.lanes(f.cast("zext", indices, "i64"))]
        stored = f.assemble([f.load(type, pointer, align) for pointer in pointers])
        return formats.decode(f, stored, dtype, self.machine)

    def _store(self, stores: list[Store], run: Run) -> None:
        for store, value in zip(stores, self._evaluate([store.value for store in stores], run), strict=True):
            pointer, align = self._locate(store.part, self._row(store.row), run)
            self.f.store(self._encode(store, value, run, align), pointer, align)

    def _is_bfloat16(self, node: Node) -> bool:
        """Whether the value needs no rounding."""
        if node.op == "where":
            return all(map(self._is_bfloat16, node.args[1:]))
        if node.op == "from_bits" and node.args[0].op == "word_and":
            return any(arg.op == "constant" and not arg.detail & 0xFFFF for arg in node.args[0].args)
        return node.op == "dithered" or (node.op == "load" and self.graph.format_of(node.detail) == torch.bfloat16)

    def _encode(self, store: Store, value: Register, run: Run, align: int) -> Register:
        f, format = self.f, self.graph.format_of(store.part)
        if isinstance(format, Packed):
            return formats.pack(f, value, format, self._unit(align))
        if format == torch.bfloat16 and self._is_bfloat16(store.value):
            bits = f.cast("bitcast", value, "i32")
            return formats.join_pairs(f, bits) if self._in_pairs(run) else formats.upper_half(f, bits)
        if self._in_pairs(run) and not self.machine.bfloat16_and_nan_max:
            return formats.join_pairs(f, formats.nearest_bfloat16(f, value))
        if self._in_pairs(run):
            value = formats.interleaved(f, value)
        return formats.encode(f, value, format, self.machine)
