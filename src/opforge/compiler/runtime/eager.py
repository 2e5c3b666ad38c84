"""Interpret a graph with torch's own operators, for any device and dtype."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.compiler.language.graph import Graph, Level, Node, Part
from opforge.compiler.language.layouts import Format, Packed, kind_of
from opforge.compiler.language.operations import OPERATIONS, REDUCERS
from opforge.old_torch import itemsize

Tensors = Sequence[Tensor]

# Temporaries hold about this many elements, or one group. On the CPU they should stay in the cache;
# elsewhere each operation costs a launch.
_CPU_CHUNK, _DEVICE_CHUNK = 1 << 16, 1 << 21
_WORD = 0xFFFFFFFF
_DTYPES = {"real": torch.float64, "bool": torch.bool, "word": torch.int64}


def scalar_device(device: torch.device) -> torch.device:
    """Where the float64 values for tensors on this device are kept."""
    return torch.device("cpu") if device.type == "mps" else device


def reduce_in_order(reducer: str, terms: Tensor) -> Tensor:
    # How torch.sum splits a long CPU tensor depends on the number of threads.
    if reducer == "sum" and terms.is_cpu and terms.shape[-1]:
        return terms.cumsum(-1).select(-1, -1).clone()
    return REDUCERS[reducer].function(terms, -1)


class _Chunk(NamedTuple):
    """Neighbouring groups of one length."""

    first: int
    groups: int
    length: int


def run(
    graph: Graph, groups: int, size: int, operands: Tensors, scalars: Sequence[float | Tensor], results: Tensors
) -> None:
    """Run one entry of dense tensors, with the scalars and then the device scalars, and a slot for each reduction."""
    tensors, device = dict(zip(graph.tensors, map(_flat, operands), strict=True)), operands[0].device
    chunk, elements = _CPU_CHUNK if device.type == "cpu" else _DEVICE_CHUNK, groups * size
    if graph.is_ragged:
        size, elements = graph.fixed_group_size or chunk, operands[0].numel()
    is_double = any(graph.tensors[name].elements and tensors[name].dtype == torch.float64 for name in tensors)
    interpreter = _Interpreter(graph, tensors, size, torch.float64 if is_double else torch.float32)

    numbers = dict(zip(graph.scalars + graph.device_scalars, scalars, strict=True))
    values = _entry_values(graph, tensors, numbers, scalar_device(device))
    broadcast = {
        node: values[node].to(interpreter.real if node.kind == "real" else values[node].dtype).to(device)
        for node in graph.broadcast
    }
    partials = {
        node: [torch.full((), REDUCERS[node.detail].identity, dtype=torch.float64, device=scalar_device(device))]
        for node in graph.reductions.values()
    }
    for each in _chunks(elements * bool(graph.passes), size, chunk):
        found = interpreter.run(each, dict(broadcast))
        for node, parts in partials.items():
            parts.append(found[node].reshape(()))
    for part, _, node in graph.stores_at(Level.ENTRY):
        tensors[part.tensor].copy_(values[node].to(tensors[part.tensor].dtype))
    for slot, node in zip(results, graph.reductions.values(), strict=True):
        slot.copy_(reduce_in_order(node.detail, torch.stack(partials[node])))


def temporary_bytes(graph: Graph, first: Tensor) -> int:
    """The most memory that `run` takes for an entry with this first tensor: a chunk of each value that is alive."""
    return 8 * _most_alive(graph) * min(first.numel(), _CPU_CHUNK if first.is_cpu else _DEVICE_CHUNK)


@functools.cache
def _most_alive(graph: Graph) -> int:
    nodes = graph.nodes_at(Level.ELEMENT)
    last_reads = Counter({arg: node for node in nodes for arg in node.args if arg.level == Level.ELEMENT}.values())
    return max(itertools.accumulate((1 - last_reads[node] for node in nodes), initial=len(graph.stores) + 2))


def _flat(tensor: Tensor) -> Tensor:
    return tensor.view(-1) if tensor.is_contiguous() else tensor.as_strided([tensor.numel()], [1])


def _chunks(elements: int, size: int, most: int) -> Iterator[_Chunk]:
    (whole, rest), step = divmod(elements, size), max(most // size, 1)
    yield from (_Chunk(first, min(step, whole - first), size) for first in range(0, whole, step))
    if rest:
        yield _Chunk(whole, 1, rest)


def _apply(node: Node, values: dict[Node, Tensor]) -> Tensor:
    detail = () if node.detail is None else (node.detail,)
    result = OPERATIONS[node.op].function(*(values[arg] for arg in node.args), *detail)
    return result & _WORD if node.kind == "word" else result


def _entry_values(
    graph: Graph, tensors: dict[str, Tensor], numbers: dict[str, float | Tensor], device: torch.device
) -> dict[Node, Tensor]:
    values: dict[Node, Tensor] = {}
    for node in graph.nodes_at(Level.ENTRY):
        if node.args:
            values[node] = _apply(node, values)
            continue
        if node.op == "load":
            number: float | Tensor = tensors[node.detail.tensor]
        else:
            number = node.detail if node.op == "constant" else numbers[node.detail]
        if isinstance(number, Tensor):
            values[node] = number.to(device).to(_DTYPES[node.kind], copy=True).reshape(())
        else:
            values[node] = torch.full((), number, dtype=_DTYPES[node.kind], device=device)
    return values


class _Interpreter:
    """Its values have a row for each group and a column for each element, or broadcast to that."""

    def __init__(self, graph: Graph, tensors: dict[str, Tensor], size: int, real: torch.dtype) -> None:
        self.graph, self.tensors, self.size, self.real = graph, tensors, size, real
        self.device = next(iter(tensors.values())).device
        self.nodes = [node for node in graph.nodes if node.level > Level.ENTRY]
        self.stores = graph.stores_at(Level.ELEMENT) + graph.stores_at(Level.GROUP)
        wanted = {*graph.reductions.values(), *(node for store in self.stores for node in (store.row, store.value))}
        self.last_reader = {arg: node for node in self.nodes for arg in node.args if arg not in wanted}

    def run(self, chunk: _Chunk, values: dict[Node, Tensor]) -> dict[Node, Tensor]:
        for node in self.nodes:
            values[node] = self._compute(node, chunk, values)
            for arg in set(node.args):
                if self.last_reader.get(arg) is node:
                    del values[arg]
        for part, row, value in self.stores:
            if (own := self._own_elements(part, row, chunk)) is not None:
                own.copy_(values[value])
            else:
                new = values[value].expand(chunk.groups, chunk.length if part.cell is None else 1)
                self._bytes(part, chunk)[values[row].flatten()] = _encode(new, self.graph.format_of(part))
        return values

    def _compute(self, node: Node, chunk: _Chunk, values: dict[Node, Tensor]) -> Tensor:
        match node.op:
            case "group":
                return torch.arange(chunk.first, chunk.first + chunk.groups, device=self.device)[:, None]
            case "position":
                return torch.arange(chunk.length, device=self.device)[None] & _WORD
            case "index":
                start = chunk.first * self.size
                indices = torch.arange(start, start + chunk.groups * chunk.length, device=self.device)
                return (indices.view(chunk.groups, -1) >> int(node.detail)) & _WORD
            case "load" if (own := self._own_elements(node.detail, node.args[0], chunk)) is not None:
                # A copy, because a rule may return one input's old value as another's new one.
                return own.to(self.real, copy=True)
            case "load":
                stored = self._bytes(node.detail, chunk).index_select(0, values[node.args[0]].flatten())
                decoded = _decode(stored, self.graph.format_of(node.detail))
                return decoded.to(self.real) if node.kind == "real" else decoded
            case "gather":
                return self.tensors[node.detail.tensor][values[node.args[0]]].to(self.real)
            case "reduce":
                terms = values[node.args[0]].expand(chunk.groups, chunk.length)
                if node in self.graph.reductions.values():
                    return reduce_in_order(node.detail, terms.to(scalar_device(self.device)).double())
                return reduce_in_order(node.detail, terms)[:, None]
        return _apply(node, values)

    def _own_elements(self, part: Part, row: Node, chunk: _Chunk) -> Tensor | None:
        """A plain view where one will do. That is all that a tensor subclass needs to support."""
        tensor, is_real = self.tensors[part.tensor], kind_of(self.graph.format_of(part)) == "real"
        if row.op != "group" or self.graph.tensors[part.tensor].cells or not is_real:
            return None
        start = chunk.first * self.size
        return tensor[start : start + chunk.groups * chunk.length].view(chunk.groups, chunk.length)

    def _bytes(self, part: Part, chunk: _Chunk) -> Tensor:
        """That part of every row."""
        layout = self.graph.tensors[part.tensor]
        start = 0 if part.cell is None else layout.cell_offset(self.size, part.cell)
        length = layout.cell_offset(chunk.length, 0) if part.cell is None else itemsize(layout.cell_dtype)
        return self.tensors[part.tensor].view(torch.uint8)[start:].unfold(0, length, layout.row_bytes(self.size))


def _shifts(format: Packed, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where the bytes and the integers of a granule lie, if it is read as one number."""
    places = [format.first_bit(index) for index in range(format.granule)]
    return torch.arange(0, format.granule * format.bits, 8, device=device), torch.tensor(places, device=device)


def _regroup(parts: Tensor, old: Tensor, new: Tensor, bits: int) -> Tensor:
    granules: Tensor = (parts.unflatten(1, (-1, len(old))) << old).sum(2, keepdim=True)
    return ((granules >> new) & ((1 << bits) - 1)).flatten(1)


def _decode(stored: Tensor, format: Format) -> Tensor:
    if isinstance(format, Packed):
        return _regroup(stored.long(), *_shifts(format, stored.device), format.bits)
    values = stored.view(format)
    return values if format.is_floating_point else values.long() & _WORD


def _encode(values: Tensor, format: Format) -> Tensor:
    if isinstance(format, Packed):
        of_bytes, of_integers = _shifts(format, values.device)
        return _regroup(values & ((1 << format.bits) - 1), of_integers, of_bytes, 8).to(torch.uint8)
    return values.to(format).contiguous().flatten().view(torch.uint8).view(len(values), -1)
