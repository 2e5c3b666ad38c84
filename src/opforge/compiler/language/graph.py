"""The form that a traced rule takes, and that every backend reads.

A launch works on *entries*, such as the tensors of one parameter. An entry is cut into *groups* of elements.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from opforge.compiler.language.layouts import Format, Kind, Layout, Packed
from opforge.host.threads import cached_property


class Level(enum.IntEnum):
    """How often a node is computed."""

    ENTRY = 0
    """Once a tensor, in float64 as Python would. It is rounded to float32 where it meets the other levels."""
    GROUP = 1
    ELEMENT = 2


@dataclass(frozen=True, eq=False)
class Node:
    """One of `operations.OPERATIONS`, or one of these, which each backend provides:

    constant, scalar, device_scalar
        `detail` is the number, or the input's name.
    group, position, index
        The group's number; the element's place in its group; its place in the entry, shifted right by `detail`.
    load, gather
        `detail` is a `Part`. The argument is a row's number, or for `gather` an element's.
    reduce
        `detail` names one of `operations.REDUCERS`, which folds the group's elements.
    """

    op: str
    kind: Kind
    level: Level
    args: tuple[Node, ...] = ()
    detail: Any = None
    phase: int = field(init=False)
    """How many reductions must finish, one after the other, before this can be computed."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "phase", max((arg.phase for arg in self.args), default=0) + (self.op == "reduce"))


class Part(NamedTuple):
    """Of a tensor's rows: a cell, or with None the elements."""

    tensor: str
    cell: int | None = None


class Store(NamedTuple):
    part: Part
    row: Node
    value: Node


@dataclass(frozen=True)
class Reduction:
    """A request to fold a `reduce` node over all the groups of each entry, in float64."""

    node: Node


GroupSize = int | Literal["any", "argument"]
"""A number or "any" is for many entries, whose last groups may be short. An argument is for one entry of whole rows."""


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    tensors: dict[str, Layout]
    scalars: tuple[str, ...]
    device_scalars: tuple[str, ...]
    group_size: GroupSize
    stores: tuple[Store, ...]
    reductions: dict[str, Node]

    @property
    def is_ragged(self) -> bool:
        """Whether an entry's size is that of its tensors, and so need not be a multiple of the group size."""
        return self.group_size != "argument"

    @property
    def fixed_group_size(self) -> int:
        """0 unless it was chosen when the rule was traced."""
        return self.group_size if isinstance(self.group_size, int) else 0

    def with_dtypes(self, dtypes: Sequence[torch.dtype]) -> Graph:
        """The graph for the given dtypes of its `any_real` tensors."""
        names = [name for name, layout in self.tensors.items() if layout.any_real]
        return dataclasses.replace(self, tensors=self.tensors | dict(zip(names, map(Layout, dtypes), strict=True)))

    def format_of(self, part: Part) -> Format:
        layout = self.tensors[part.tensor]
        return layout.cell_dtype if part.cell is not None or layout.elements is None else layout.elements

    def stores_at(self, level: Level) -> list[Store]:
        return [store for store in self.stores if level_of(store.part, self.tensors[store.part.tensor]) == level]

    def nodes_at(self, level: Level) -> list[Node]:
        return [node for node in self.nodes if node.level == level]

    @cached_property
    def nodes(self) -> list[Node]:
        """Arguments first."""
        return in_order([*self._stored(Level.ENTRY), *self._group_results])

    @cached_property
    def _group_results(self) -> list[Node]:
        return [*self._stored(Level.ELEMENT), *self._stored(Level.GROUP), *self.reductions.values()]

    def _stored(self, level: Level) -> list[Node]:
        stores = self.stores_at(level)
        return [*(store.row for store in stores if level > Level.ENTRY), *(store.value for store in stores)]

    @cached_property
    def broadcast(self) -> list[Node]:
        """The entry's nodes that its groups and elements need."""
        used = [*(arg for node in self.nodes if node.level > Level.ENTRY for arg in node.args), *self._group_results]
        return list(dict.fromkeys(node for node in used if node.level == Level.ENTRY))

    @cached_property
    def reduces(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "reduce"]

    @cached_property
    def passes(self) -> int:
        """How often a group's elements are visited. They are stored in the last pass."""
        wanted = [*self._stored(Level.ELEMENT), *(node.args[0] for node in self.reduces)]
        return 1 + max((node.phase for node in wanted), default=-1)

    @cached_property
    def carried(self) -> list[Node]:
        """The elements' real values that the first pass computes, and that are used by what it does not."""
        early = set(in_order(node.args[0] for node in self.reduces if node.phase == 1))
        late = [node for node in self.nodes_at(Level.ELEMENT) if node not in early]
        shared = dict.fromkeys(arg for node in late for arg in node.args if arg in early)
        return [node for node in shared if node.level == Level.ELEMENT and node.kind == "real" and node.op != "load"]

    @cached_property
    def idle_when(self) -> Node | None:
        """A condition of the entry under which every store of its groups writes back what was there."""
        conditions = set[Node | None]()
        for part, row, value in (*self.stores_at(Level.ELEMENT), *self.stores_at(Level.GROUP)):
            old = value.args[1] if value.op in ("where", "word_where") else value
            keeps = old is not value and (old.op, old.detail, old.args) == ("load", part, (row,))
            conditions.add(value.args[0] if keeps and value.args[0].level == Level.ENTRY else None)
        return conditions.pop() if len(conditions) == 1 and not self.reductions else None

    @cached_property
    def streams(self) -> list[str]:
        """The tensors whose elements are read or written in order."""
        parts = [*(node.detail for node in self.nodes if node.op == "load"), *(store.part for store in self.stores)]
        return [name for name in self.tensors if Part(name) in parts]

    @cached_property
    def written(self) -> set[str]:
        return {store.part.tensor for store in self.stores}

    @cached_property
    def granule(self) -> int:
        """Groups must be a multiple of this long, so that no two of them share a byte."""
        formats = (layout.elements for layout in self.tensors.values())
        return max((format.granule for format in formats if isinstance(format, Packed)), default=1)


def level_of(part: Part, layout: Layout) -> Level:
    return Level.ELEMENT if part.cell is None else Level.ENTRY if layout.per_entry else Level.GROUP


def in_order(results: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Return everything that the results depend on, each node after its arguments, but nothing behind a known one."""
    ordered: dict[Node, None] = {}
    pending = [node for node in results if node not in known][::-1]
    while pending:
        missing = [arg for arg in pending[-1].args if arg not in ordered and arg not in known]
        if missing:
            pending.extend(reversed(missing))
        else:
            ordered[pending.pop()] = None
    return list(ordered)
