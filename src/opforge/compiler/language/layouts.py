"""How a kernel's tensors keep their values in memory."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import torch

from opforge.old_torch import itemsize

Kind = Literal["real", "bool", "word"]
"""A word is an unsigned 32-bit integer that wraps around."""


class Packed(NamedTuple):
    """Unsigned integers of up to 16 bits, with no gaps between them, counted from the lowest bit of the first byte."""

    bits: int
    high_first: bool = False
    """Whether those that share a byte fill it from the top. Only for 1, 2 or 4 bits."""

    def first_bit(self, index: int) -> int:
        """Where an integer's lowest bit lies."""
        return (index ^ (8 // self.bits - 1) if self.high_first else index) * self.bits

    @property
    def granule(self) -> int:
        """The fewest integers that fill whole bytes."""
        return 8 // math.gcd(self.bits, 8)


Format = torch.dtype | Packed
"""Floating-point dtypes are read as reals, torch.bool as a condition, and int32 and packed integers as words."""


def bits_in(format: Format) -> int:
    return format.bits if isinstance(format, Packed) else 8 * itemsize(format)


def kind_of(format: Format) -> Kind:
    if format == torch.bool:
        return "bool"
    return "real" if isinstance(format, torch.dtype) and format.is_floating_point else "word"


class Layout(NamedTuple):
    """A tensor's memory as one row for each group: its elements, if any, and then its cells.

    A cell is a single number, such as a group's scale.
    """

    elements: Format | None = None
    cells: int = 0
    cell_dtype: torch.dtype = torch.float32
    per_entry: bool = False
    """Whether there is a single row of cells for the whole entry, such as a step count."""
    any_real: bool = False
    """Whether `elements` is only a default, which each tensor's own floating-point dtype replaces."""
    span: int = 0
    """For cells that are only gathered: how many of an entry's elements have one row, whatever the group size."""

    @property
    def element_bits(self) -> int:
        return bits_in(self.elements) if self.elements else 0

    def cell_offset(self, size: int, cell: int) -> int:
        """In bytes, in the row of a group of `size` elements."""
        return size * self.element_bits // 8 + cell * itemsize(self.cell_dtype)

    def row_bytes(self, size: int) -> int:
        return self.cell_offset(size, self.cells)


ANY_REAL = Layout(torch.float32, any_real=True)


def entry_cell(dtype: torch.dtype = torch.float32) -> Layout:
    """A tensor of one float32, float64 or bool."""
    return Layout(cells=1, cell_dtype=dtype, per_entry=True)
