"""No thread can write half a byte, so groups that end inside one run on copies with a byte for each integer."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.compiler.language.graph import Graph
from opforge.compiler.language.layouts import Layout, Packed
from opforge.compiler.runtime.eager import Tensors
from opforge.compiler.runtime.plan import Plan, Scalars
from opforge.compiler.runtime.stub import Bound
from opforge.torch_internals import outside_modes


class UnpackedPlan(Plan):
    def _compile(self, operands: Tensors) -> int:
        graph, formats = _unpacked(self.work.graph, len(operands))
        self._old, self._new = formats[: len(operands)], formats[len(operands) :]
        outputs = [
            ((*shape, format.granule) if format else shape, dtype)
            for (shape, dtype), format in zip(self.work.outputs, self._new, strict=True)
        ]
        self._unpacked_work = self.work._replace(graph=graph, outputs=outputs)
        return 0

    def _run(self, bound: Bound, scalars: Scalars, numbers: Sequence[Any], results: Tensors = ()) -> list[Tensor]:
        with outside_modes():
            plan = Plan(self.op, self._unpacked_work, copies := list(map(_unpack, bound[1], self._old)))
            return list(map(_pack, plan.launch(plan.first_bound(copies), scalars, ()), self._new))


@functools.cache
def _unpacked(graph: Graph, operands: int) -> tuple[Graph, list[Packed | None]]:
    """The graph for the copies, and each tensor's packing, if it has one."""
    layouts, formats = dict(graph.tensors), list[Packed | None]()
    for index, (name, layout) in enumerate(graph.tensors.items()):
        format = layout.elements if isinstance(layout.elements, Packed) else None
        if format and (8 % format.bits or layout.cells or (index < operands and name in graph.written)):
            raise ValueError(f"{graph.name}: the size of a group must be a multiple of {graph.granule}")
        layouts[name] = Layout(Packed(8)) if format else layout
        formats.append(format)
    return dataclasses.replace(graph, tensors=layouts), formats


def _unpack(tensor: Tensor, format: Packed | None) -> Tensor:
    if format is None:
        return tensor
    parts = [tensor >> format.first_bit(index) for index in range(format.granule)]
    return torch.stack(parts, -1).bitwise_and_((1 << format.bits) - 1)


def _pack(tensor: Tensor, format: Packed | None) -> Tensor:
    if format is None:
        return tensor
    parts = (tensor & ((1 << format.bits) - 1)).unbind(-1)
    return functools.reduce(operator.or_, (part << format.first_bit(index) for index, part in enumerate(parts)))
