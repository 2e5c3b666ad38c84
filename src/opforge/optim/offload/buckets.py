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
    dtypes: tuple[torch.dtype, ...]
    """Of the weights, the gradients and each column of the state."""
    parked: Span | None
    size: int = 0
    weights: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    """Empty if they are parked."""

    @property
    def travelling_dtypes(self) -> tuple[torch.dtype, ...]:
        """Of the tensors that the cores have to fetch."""
        return self.dtypes[: 1 if self.parked else 2]

    def state(self) -> list[Tensor]:
        return [column[self.start : self.start + self.size] for column in self.home.columns.values()]

    def parked_gradient(self) -> Tensor | None:
        return self.parked and self.parked.column[self.parked.start : self.parked.start + self.size]

    def pieces(self, buffer: Tensor) -> list[Tensor]:
        """Split a buffer of the bucket's size as the weights are split."""
        return list(buffer.split_with_sizes([piece.numel() for piece in self.weights]))


def cut(members: Iterable[Member], size: int) -> Iterator[Bucket]:
    """Small tensors share a bucket, and large ones are split."""
    bucket: Bucket | None = None
    following: object = None
    for member in members:
        home, start, step, weights, gradient = member
        count, done = weights.numel(), 0
        # What must be equal in a bucket, and where the member starts and ends.
        alike = (
            id(home),
            step,
            gradient.dtype if isinstance(gradient, Tensor) else (id(gradient[0]), gradient[1] - start),
        )
        adjoins, following = following == (alike, start), (alike, start + count)
        if bucket and not adjoins:
            yield bucket
            bucket = None
        while done < count:
            bucket = bucket or _empty_bucket(member, done)
            end = min(count, done + size - bucket.size)
            whole = end - done == count
            bucket.weights.append(weights if whole else weights[done:end])
            if isinstance(gradient, Tensor):
                bucket.gradients.append(gradient if whole else gradient[done:end])
            bucket.size += end - done
            done = end
            if bucket.size == size:
                yield bucket
                bucket = None
    if bucket:
        yield bucket


def _empty_bucket(member: Member, skipped: int) -> Bucket:
    home, start, step, weights, gradient = member
    parked = None if isinstance(gradient, Tensor) else Span(gradient.column, gradient.start + skipped)
    sources = weights, gradient if isinstance(gradient, Tensor) else gradient.column, *home.columns.values()
    return Bucket(home, start + skipped, step, tuple(tensor.dtype for tensor in sources), parked)
