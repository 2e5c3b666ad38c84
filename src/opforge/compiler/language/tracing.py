"""Run a rule once on stand-ins to learn its graph."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from opforge.compiler.language.graph import Graph, GroupSize, Level, Node, Part, Reduction, Store, level_of
from opforge.compiler.language.layouts import ANY_REAL, Layout, Packed, entry_cell, kind_of
from opforge.compiler.language.vocabulary import Operand, Value, element_index, node_of, word

Rule = Callable[..., Mapping[str, Value | float | Reduction]]
GroupRule = Callable[..., Mapping[str, Reduction] | None]
Input = Layout | Literal["real", "word", "on device"]
"""A tensor, a Python number, or a number that stays on the device: a tensor with one value, or one for each entry."""

_LIBRARIES = (Path(__file__).parent, Path(torch.__file__).parent)
_WIDEST_RUN = 32


class Rows:
    """Stands for a tensor: `rows[row]` is an element of that row, and `rows[row, n]` its n-th cell.

    Reads see the tensor as it was before the call. The rule must keep its indices inside the tensor.
    """

    def __init__(self, name: str, layout: Layout, stores: list[Store]) -> None:
        self._name, self._layout, self._stores = name, layout, stores

    def _locate(self, key: Value | int | tuple[Value | int, int]) -> tuple[Part, Node, Node]:
        """The part, the row's number, and a node that reads it."""
        number, cell = key if isinstance(key, tuple) else (key, None)
        layout, part = self._layout, Part(self._name, cell)
        if isinstance(number, Value) and (number.node.kind != "word" or number.node.level == Level.ELEMENT):
            raise TypeError(f"a row of {self._name} must be chosen by a word that is the same for the whole group")
        format = layout.elements if cell is None else layout.cell_dtype if cell in range(layout.cells) else None
        if format is None:
            raise TypeError(f"the rows of {self._name} have no {'elements' if cell is None else f'cell {cell}'}")
        row = node_of(number, "word")
        args = () if layout.per_entry else (row,)
        return part, row, Node("load", kind_of(format), level_of(part, layout), args, part)

    def __getitem__(self, key: Value | int | tuple[Value | int, int]) -> Value:
        return Value(self._locate(key)[2])

    def __setitem__(self, key: Value | int | tuple[Value | int, int], value: Operand) -> None:
        """A packed integer gets the low bits of the word."""
        part, row, old = self._locate(key)
        new = node_of(value, old.kind)
        if new.level > old.level:
            raise TypeError(f"{self._name} takes one value for each {old.level.name.lower()} here")
        self._stores.append(Store(part, row, new))

    def gather(self, index: Value) -> Value:
        """Any element of a floating-point tensor with only elements or only cells, by its place. This is slow."""
        return Value(Node("gather", "real", Level.ELEMENT, (node_of(index, "word"),), Part(self._name)))


def trace_groups(name: str, rule: GroupRule, inputs: Mapping[str, Input], group_size: GroupSize = "argument") -> Graph:
    """Trace `rule(group, **inputs)`, which gets the group's number, `Rows` for each tensor, and the scalars."""
    stores: list[Store] = []
    tensors = {key: each for key, each in inputs.items() if isinstance(each, Layout)}
    scalars = tuple(key for key, each in inputs.items() if each in ("real", "word"))
    device_scalars = tuple(key for key, each in inputs.items() if each == "on device")
    stand_ins: dict[str, Rows | Value] = {key: Rows(key, layout, stores) for key, layout in tensors.items()}
    for key in scalars + device_scalars:
        number = Value(Node("scalar" if key in scalars else "device_scalar", "real", Level.ENTRY, detail=key))
        stand_ins[key] = word(number) if inputs[key] == "word" else number
    reductions = rule(Value(Node("group", "word", Level.GROUP)), **stand_ins) or {}
    nodes = {key: reduction.node for key, reduction in reductions.items()}
    graph = Graph(name, tensors, scalars, device_scalars, group_size, tuple(stores), nodes)
    _check(graph)
    return graph


def _check(graph: Graph) -> None:
    size, cells = graph.group_size, {store.part for store in graph.stores_at(Level.GROUP)}
    if size == "any" and (cells or len(graph.reduces) > len(set(graph.reductions.values()))):
        raise TypeError(f"rule {graph.name} works on groups, so their size cannot be left to the backend")
    if size != "any" and graph.reductions:
        raise TypeError(f"rule {graph.name} reduces whole tensors, so it must leave the group size to the backend")
    if isinstance(size, int) and (size % _WIDEST_RUN or size.bit_count() != 1 or graph.granule > 1):
        raise TypeError(f"rule {graph.name}: a fixed group is a power of two, from {_WIDEST_RUN}, of whole bytes")
    if not graph.reduces and any(node.op == "load" and node.detail in cells for node in graph.nodes):
        # Only a reduction makes the threads of a group wait for each other.
        raise TypeError(f"rule {graph.name} overwrites a cell that another thread may not have read yet")


@dataclass(frozen=True)
class Signature:
    """The inputs of an elementwise rule, by name."""

    tensors: tuple[str, ...]
    """For each entry, tensors of one shape, seen by the rule one element at a time."""
    cells: tuple[str, ...] = ()
    """For each entry, float32 tensors of one element that the rule may update, such as a step count."""
    scalars: tuple[str, ...] = ()
    device_scalars: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()
    """Those of the tensors that hold bytes, which the rule sees as words."""
    scales: tuple[str, ...] = ()
    """Those of the tensors that hold one float32 for each group, of `group_size` elements."""
    group_size: int = 0


def trace(name: str, rule: Rule, signature: Signature, *, reduces: bool = False) -> Graph:
    """Trace a pure function that takes the signature's inputs as keywords.

    It returns a dict: new values under the names of the tensors and cells to overwrite, and
    reductions under any other names. With a `group_size`, it may return reductions only if `reduces` says so.
    """
    # A reduction's groups are the backend's, so there each element looks up its scale.
    span = signature.group_size * reduces

    def on_rows(group: Value, /, **inputs: Rows | Value) -> dict[str, Reduction]:
        rows = {key: each for key, each in inputs.items() if isinstance(each, Rows)}
        keys: dict[str, Value | tuple[Value | int, int]] = dict.fromkeys(rows, group)
        keys |= dict.fromkeys(signature.cells, (0, 0)) | dict.fromkeys(signature.scales, (group, 0))
        inputs |= {key: each[keys[key]] for key, each in rows.items()}
        inputs |= {key: rows[key].gather(_index_of_span(span)) for key in signature.scales if span}
        try:
            results = rule(**inputs)
        except TypeError as error:
            raise TypeError(f"{_blame(error)}{error}") from error
        if not isinstance(results, Mapping) or not results:
            raise TypeError(f"rule {name} must return a dict of new values, such as {{'param': param - 1}}")
        for output, result in results.items():
            if isinstance(result, Reduction):
                continue
            if output not in rows:
                tensors = ", ".join(signature.tensors)
                raise TypeError(f"rule {name} returns {output!r}, which is not one of its tensors ({tensors})")
            rows[output][keys[output]] = result
        return {output: result for output, result in results.items() if isinstance(result, Reduction)}

    inputs: dict[str, Input] = dict.fromkeys(signature.tensors, ANY_REAL)
    inputs |= dict.fromkeys(signature.codes, Layout(Packed(8)))
    inputs |= dict.fromkeys(signature.scales, Layout(cells=1, span=span))
    inputs |= dict.fromkeys(signature.cells, entry_cell())
    inputs |= dict.fromkeys(signature.scalars, "real")
    inputs |= dict.fromkeys(signature.device_scalars, "on device")
    return trace_groups(name, on_rows, inputs, "any" if reduces else signature.group_size or "any")


def _index_of_span(span: int) -> Value:
    (low, high), bits = element_index(), span.bit_length() - 1
    return (low >> bits) + high * (1 << (32 - bits))


def _blame(error: Exception) -> str:
    """Quote the innermost line of the rule itself that led to the error."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in _LIBRARIES):
            return f"{frame.filename}:{frame.lineno}: {frame.line}\n"
    return ""
