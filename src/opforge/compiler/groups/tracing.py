"""Run a group rule once on stand-ins to learn its graph."""

from __future__ import annotations

from collections.abc import Callable

from opforge.compiler.graph import Kind, Node
from opforge.compiler.groups.graph import GroupGraph, Layout, Place, Store, kind_of
from opforge.compiler.vocabulary import Value


class Rows:
    """Stands for a tensor: `rows[row]` is an element of that row, and `rows[row, n]` its n-th cell.

    Reads see the tensor as it was before the call. The rule must keep `row` inside the tensor.
    """

    def __init__(self, name: str, layout: Layout, stores: list[Store]) -> None:
        self._name, self._layout, self._stores = name, layout, stores

    def _locate(self, key: Value | tuple[Value, int]) -> tuple[Place, Node, Kind]:
        row, cell = key if isinstance(key, tuple) else (key, None)
        if row.node.kind != "word" or not row.node.uniform:
            raise TypeError(f"a row of {self._name} must be chosen by a word that is the same for the whole group")
        if cell is None and self._layout.elements:
            return Place(self._name, None), row.node, kind_of(self._layout.elements)
        if cell not in range(self._layout.cells):
            raise TypeError(f"the rows of {self._name} have no {'elements' if cell is None else f'cell {cell}'}")
        return Place(self._name, cell), row.node, kind_of(self._layout.cell_dtype)

    def __getitem__(self, key: Value | tuple[Value, int]) -> Value:
        place, row, kind = self._locate(key)
        return Value(Node("load", kind, place.cell is not None, (row,), place))

    def __setitem__(self, key: Value | tuple[Value, int], value: Value) -> None:
        """A packed integer gets the low bits of the word."""
        place, row, kind = self._locate(key)
        if value.node.kind != kind or value.node.uniform != (place.cell is not None):
            raise TypeError(f"{self._name} takes a {kind} for each {'element' if place.cell is None else 'group'} here")
        self._stores.append(Store(place, row, value.node))


def trace_groups(name: str, rule: Callable[..., None], **inputs: Layout | Kind) -> GroupGraph:
    """Trace `rule(group, **inputs)`, which gets the group's number, `Rows` for each layout, and scalars."""
    stores: list[Store] = []
    tensors = {key: each for key, each in inputs.items() if isinstance(each, Layout)}
    scalars: dict[str, Kind] = {key: each for key, each in inputs.items() if not isinstance(each, Layout)}
    rule(
        Value(Node("group", "word", True)),
        **{key: Rows(key, layout, stores) for key, layout in tensors.items()},
        **{key: Value(Node("input", kind, True, detail=key)) for key, kind in scalars.items()},
    )
    graph = GroupGraph(name, tensors, scalars, tuple(stores))
    if any(maximum.args[0] in graph.late for maximum in graph.maxima):
        raise TypeError(f"rule {name} takes a maximum of values that depend on another maximum")
    return graph
