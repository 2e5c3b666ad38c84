"""Interpret a group graph with torch's own operators. This also settles what each operation means."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opforge.compiler.eager import apply
from opforge.compiler.graph import Node
from opforge.compiler.groups.graph import Format, GroupGraph, Packed, Place

# Temporaries hold about this many elements, or one group.
_CPU_CHUNK, _DEVICE_CHUNK = 1 << 16, 1 << 20
_WORD = 0xFFFFFFFF
_DTYPES = {"real": torch.float32, "bool": torch.bool, "word": torch.int64}

_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "group_max": lambda x: x.amax(1, keepdim=True),
    "lesser": torch.fmin,
    "greater": torch.fmax,
    "multiply_add": lambda a, b, c: (a.double() * b.double() + c.double()).float(),
    "bits_of": lambda x: x.view(torch.int32).long() & _WORD,
    "from_bits": lambda bits: bits.int().view(torch.float32),
    "quotient": operator.floordiv,
    "remainder": operator.mod,
    "is_below": operator.lt,
}


def run(graph: GroupGraph, groups: int, size: int, tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
    device, numbers = tensors[0].device, dict(zip(graph.scalars, scalars, strict=True))
    rows = {
        name: tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).view(-1, layout.row_bytes(size))
        for (name, layout), tensor in zip(graph.tensors.items(), tensors, strict=True)
    }

    def columns(place: Place) -> Tensor:
        layout, cell = graph.tensors[place.tensor], place.cell
        start, stop = (0, layout.cell_offset(size, 0))
        if cell is not None:
            start, stop = layout.cell_offset(size, cell), layout.cell_offset(size, cell + 1)
        return rows[place.tensor][:, start:stop]

    last_reader = {arg: node for node in graph.nodes for arg in node.args}
    results = {node for store in graph.stores for node in (store.row, store.value)}
    chunk = max((_CPU_CHUNK if device.type == "cpu" else _DEVICE_CHUNK) // size, 1)
    for first in range(0, groups, chunk):
        values: dict[Node, Tensor] = {}
        for node in graph.nodes:
            if node.op in ("input", "constant"):
                number = numbers[node.detail] if node.op == "input" else node.detail
                values[node] = torch.full((1, 1), number, dtype=_DTYPES[node.kind], device=device)
            elif node.op == "group":
                values[node] = torch.arange(first, min(first + chunk, groups), device=device)[:, None]
            elif node.op == "position":
                values[node] = torch.arange(size, device=device)[None] & _WORD
            elif node.op == "load":
                stored = columns(node.detail).index_select(0, values[node.args[0]].flatten())
                values[node] = _decode(stored, graph.format_of(node.detail))
            elif node.op in _OPERATIONS:
                values[node] = _OPERATIONS[node.op](*(values[arg] for arg in node.args))
            else:
                values[node] = apply(node, values)
            for arg in set(node.args) - results:
                if last_reader[arg] is node:
                    del values[arg]
        for place, row, value in graph.stores:
            columns(place)[values[row].flatten()] = _encode(values[value], graph.format_of(place))


def _shifts(format: Packed, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where the bytes and the integers of a granule lie, if it is read as one number."""
    places = [format.place(index) for index in range(format.granule)]
    return torch.arange(0, format.granule * format.bits, 8, device=device), torch.tensor(places, device=device)


def _regroup(parts: Tensor, old: Tensor, new: Tensor, bits: int) -> Tensor:
    granules: Tensor = (parts.unflatten(1, (-1, len(old))) << old).sum(2, keepdim=True)
    return ((granules >> new) & ((1 << bits) - 1)).flatten(1)


def _decode(stored: Tensor, format: Format) -> Tensor:
    if isinstance(format, Packed):
        return _regroup(stored.long(), *_shifts(format, stored.device), format.bits)
    values = stored.view(format)
    return values.float() if format.is_floating_point else values.long() & _WORD


def _encode(values: Tensor, format: Format) -> Tensor:
    if isinstance(format, Packed):
        of_bytes, of_integers = _shifts(format, values.device)
        return _regroup(values & ((1 << format.bits) - 1), of_integers, of_bytes, 8).to(torch.uint8)
    return values.to(format).flatten().view(torch.uint8).view(len(values), -1)
