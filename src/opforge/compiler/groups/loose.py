"""Packed integers with a byte each. No thread can write half a byte, so groups that end inside one go this way."""

from __future__ import annotations

import dataclasses
import functools
import operator

import torch
from torch import Tensor

from opforge.compiler.groups.graph import GroupGraph, Layout, Packed


@functools.cache
def loosened(graph: GroupGraph, given: int) -> tuple[GroupGraph, list[Packed | None]]:
    """The graph for loose integers, and each tensor's packing, if it has one. The first `given` are the caller's."""
    layouts, formats = dict(graph.tensors), list[Packed | None]()
    for index, (name, layout) in enumerate(graph.tensors.items()):
        format = layout.elements if isinstance(layout.elements, Packed) else None
        if format and (8 % format.bits or layout.cells or (index < given and name in graph.written)):
            raise ValueError(f"{graph.name}: the size of a group must be a multiple of {graph.granule}")
        layouts[name] = Layout(Packed(8)) if format else layout
        formats.append(format)
    return dataclasses.replace(graph, tensors=layouts), formats


def spread(tensor: Tensor, format: Packed | None) -> Tensor:
    if format is None:
        return tensor
    parts = [tensor >> format.place(index) for index in range(format.granule)]
    return torch.stack(parts, -1).bitwise_and_((1 << format.bits) - 1)


def gather(tensor: Tensor, format: Packed | None) -> Tensor:
    if format is None:
        return tensor
    parts = (tensor & ((1 << format.bits) - 1)).unbind(-1)
    return functools.reduce(operator.or_, (part << format.place(index) for index, part in enumerate(parts)))
