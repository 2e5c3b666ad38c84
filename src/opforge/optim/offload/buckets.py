"""Cut a step's work into buckets: ranges of a home that one launch updates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.optim.offload.homes import Home

_PER_MODEL = 64
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 << 20, 1 << 24


def size_for(elements: int) -> int:
    """Large enough to hide Python's cost, and small enough that the buffers are a few percent of the model."""
    return min(max(1 << (elements // _PER_MODEL).bit_length() >> 1, _FEWEST_ELEMENTS), _MOST_ELEMENTS)


class Span(NamedTuple):
    """Where a tensor starts in a column of host memory."""

    column: Tensor
    start: int


class Member(NamedTuple):
    """A parameter that has a gradient."""

    home: Home
    start: int
    step: float
    weights: Tensor
    """Flat, on the GPU."""
    gradient: Tensor | Span
    """Flat and on the GPU, or on the host already."""


@dataclass
class Bucket:
    home: Home
    start: int
    step: float
    gradient_dtype: torch.dtype
    parked: Span | None
    size: int = 0
    weights: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    """Empty if they are parked."""

    def state(self) -> list[Tensor]:
        return [column[self.start : self.start + self.size] for column in self.home.columns.values()]

    def parked_gradient(self) -> Tensor | None:
        return self.parked and self.parked.column[self.parked.start : self.parked.start + self.size]

    def pieces(self, buffer: Tensor) -> list[Tensor]:
        """Split a buffer of the bucket's size as the weights are split."""
        return list(buffer.split_with_sizes([piece.numel() for piece in self.weights]))

    def goes_on_with(self, other: Bucket) -> bool:
        if other.home is not self.home or other.start != self.start + self.size:
            return False
        if self.parked and other.parked:
            adjoins = other.parked.column is self.parked.column and other.parked.start == self.parked.start + self.size
        else:
            adjoins = self.parked is other.parked
        return adjoins and (other.step, other.gradient_dtype) == (self.step, self.gradient_dtype)


def cut(members: Iterable[Member], size: int) -> Iterator[Bucket]:
    """Small tensors share a bucket, and large ones are split."""
    bucket: Bucket | None = None
    for member in members:
        done, count = 0, member.weights.numel()
        while done < count:
            following = _empty_bucket(member, done)
            if bucket is None or bucket.size == size or not bucket.goes_on_with(following):
                if bucket:
                    yield bucket
                bucket = following
            end = min(count, done + size - bucket.size)
            whole = end - done == count
            bucket.weights.append(member.weights if whole else member.weights[done:end])
            if isinstance(member.gradient, Tensor):
                bucket.gradients.append(member.gradient if whole else member.gradient[done:end])
            bucket.size += end - done
            done = end
    if bucket:
        yield bucket


def _empty_bucket(member: Member, skipped: int) -> Bucket:
    gradient = member.gradient
    if isinstance(gradient, Tensor):
        return Bucket(member.home, member.start + skipped, member.step, gradient.dtype, None)
    parked = Span(gradient.column, gradient.start + skipped)
    return Bucket(member.home, member.start + skipped, member.step, gradient.column.dtype, parked)
