"""The IR that loads elements, applies a rule to them and stores them, for the CPU and the GPU."""

from __future__ import annotations

import torch

from opforge.compiler import formats, lowering
from opforge.compiler.graph import Node
from opforge.compiler.ir import Register, Variable, constants, vector
from opforge.compiler.job import JobReader
from opforge.compiler.lowering import Values


class Elements:
    """Emits the work on one row."""

    def __init__(self, job: JobReader, row: Register, broadcast: Values) -> None:
        self.job, self.f, self.graph, self.broadcast = job, job.f, job.graph, broadcast
        used = [name for name in job.dtypes if name in self.graph.loads or name in self.graph.stores]
        self.addresses = {name: job.address(name, row) for name in used}
        self.in_pairs = not self.graph.reductions and all(job.dtypes[name] == torch.bfloat16 for name in used)
        """Whether to move two bfloat16 as one word, which saves widening and narrowing each vector."""

    def pointer(self, name: str, index: Register) -> Register:
        return self.f.offset(self.addresses[name], formats.STORAGE_TYPES[self.job.dtypes[name]], index)

    def accumulators(self, width: int) -> list[Variable]:
        reductions = self.graph.reductions.values()
        return [self.f.variable(lowering.identity(reduction, "float", width)) for reduction in reductions]

    def accumulate(self, accumulators: list[Variable], terms: list[Register]) -> None:
        """Fold the terms in; a vector goes into a scalar accumulator one lane after the other."""
        for reduction, total, term in zip(self.graph.reductions.values(), accumulators, terms, strict=True):
            for part in [term] if term.type == total.type else self.f.lanes(term):
                total.set(lowering.combine(self.f, reduction, total.get(), part))

    def update(self, starts: list[Register], width: int, aligned: bool, accumulators: list[Variable]) -> None:
        """Apply the rule to `width` elements at each start, with every load ahead of the first store."""
        f, graph = self.f, self.graph
        parts = 2 if self.in_pairs and width > 1 else 1
        broadcast = {node: f.splat(value, width // parts) for node, value in self.broadcast.items()}
        runs = [[broadcast | part for part in self._inputs(start, width, parts, aligned)] for start in starts]
        for start, run in zip(starts, runs, strict=True):
            for values in run:
                lowering.evaluate(f, graph.varying, values, self.job.native_half)
                self.accumulate(accumulators, [values[reduction.node] for reduction in graph.reductions.values()])
            for name, node in graph.stores.items():
                dtype = self.job.dtypes[name]
                stored = self._encode(node, [values[node] for values in run], dtype)
                f.store(stored, self.pointer(name, start), width * dtype.itemsize if aligned else 1)

    def _inputs(self, start: Register, width: int, parts: int, aligned: bool) -> list[Values]:
        """With two parts, the first has the even elements and the second the odd ones."""
        f, lanes = self.f, width // parts
        inputs: list[Values] = [{} for _ in range(parts)]
        for name, node in self.graph.loads.items():
            dtype = self.job.dtypes[name]
            type = vector("i32" if parts == 2 else formats.STORAGE_TYPES[dtype], lanes)
            stored = f.load(type, self.pointer(name, start), width * dtype.itemsize if aligned else 1)
            if parts == 2:
                inputs[0][node], inputs[1][node] = formats.decode_pairs(f, stored)
            else:
                inputs[0][node] = formats.decode(f, stored, dtype, self.job.native_half)
        for node in (node for node in self.graph.varying if node.op == "index"):
            # A vector starts at a multiple of its width, so its lanes share their high word.
            first = f.splat(f.cast("trunc", f.op("lshr", start, node.detail), "i32"), lanes)
            for part, values in enumerate(inputs):
                offsets = constants(range(part, width, parts))
                values[node] = f.op("or", first, offsets) if node.detail == 0 and width > 1 else first
        return inputs

    def _encode(self, node: Node, parts: list[Register], dtype: torch.dtype) -> Register:
        f = self.f
        if dtype != torch.bfloat16:
            return formats.encode(f, parts[0], dtype, self.job.native_half)
        is_exact = node.op == "dithered"
        bits = [f.cast("bitcast", part, "i32") if is_exact else formats.nearest_bfloat16(f, part) for part in parts]
        return formats.join_pairs(f, *bits) if len(bits) == 2 else formats.upper_half(f, bits[0])
