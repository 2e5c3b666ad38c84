"""The form that a traced group rule takes, and how its tensors are laid out.

Here a uniform node has one value for a whole group, and is computed in float32 like the rest.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from opforge.compiler.graph import Kind, Node, in_order


class Packed(NamedTuple):
    """Unsigned integers of up to 16 bits, with no gaps between them, counted from the lowest bit of the first byte."""

    bits: int
    high_first: bool = False
    """Whether those that share a byte fill it from the top. Only for 1, 2 or 4 bits."""

    def place(self, index: int) -> int:
        """The position of an integer's lowest bit."""
        return (index ^ (8 // self.bits - 1) if self.high_first else index) * self.bits

    @property
    def granule(self) -> int:
        """The fewest integers that fill whole bytes."""
        return 8 // math.gcd(self.bits, 8)


Format = torch.dtype | Packed
"""float32, bfloat16 and float16 are read as reals; int32 and packed integers as words."""


def bits_in(format: Format) -> int:
    return format.bits if isinstance(format, Packed) else 8 * format.itemsize


def kind_of(format: Format) -> Kind:
    return "real" if isinstance(format, torch.dtype) and format.is_floating_point else "word"


class Layout(NamedTuple):
    """A tensor's memory as rows. Each has the elements of one group, if any, and then its cells."""

    elements: Format | None = None
    cells: int = 0
    cell_dtype: torch.dtype = torch.float32

    @property
    def element_bits(self) -> int:
        return bits_in(self.elements) if self.elements else 0

    def cell_offset(self, size: int, cell: int) -> int:
        return size * self.element_bits // 8 + cell * self.cell_dtype.itemsize

    def row_bytes(self, size: int) -> int:
        return self.cell_offset(size, self.cells)


class Place(NamedTuple):
    """A part of a row: a cell, or with None the elements."""

    tensor: str
    cell: int | None


class Store(NamedTuple):
    place: Place
    row: Node
    value: Node


@dataclass(frozen=True, eq=False)
class GroupGraph:
    name: str
    tensors: dict[str, Layout]
    scalars: dict[str, Kind]
    stores: tuple[Store, ...]

    def format_of(self, place: Place) -> Format:
        layout = self.tensors[place.tensor]
        return layout.cell_dtype if place.cell is not None or layout.elements is None else layout.elements

    @cached_property
    def nodes(self) -> list[Node]:
        """Arguments first."""
        return in_order(node for store in self.stores for node in (store.row, store.value))

    @cached_property
    def maxima(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "group_max"]

    @cached_property
    def late(self) -> set[Node]:
        """The nodes that have to wait until the whole group has been seen."""
        late = set(self.maxima)
        for node in self.nodes:
            if late.intersection(node.args):
                late.add(node)
        return late

    @cached_property
    def written(self) -> set[str]:
        return {store.place.tensor for store in self.stores}

    @cached_property
    def granule(self) -> int:
        """Groups must be a multiple of this long, so that no two of them share a byte."""
        formats = (layout.elements for layout in self.tensors.values())
        return max((format.granule for format in formats if isinstance(format, Packed)), default=1)
