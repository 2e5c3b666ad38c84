"""Cut a step's work into buckets: ranges of the state buffers that one launch updates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.old_torch import itemsize
from opforge.optim.offload.host_state import StateBuffers, rounded_up

_PER_MODEL = 64
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 << 20, 1 << 24


def size_for(elements: int) -> int:
    """Large enough to hide Python's cost, and small enough that the buffers are a few percent of the model."""
    return min(max(1 << (elements // _PER_MODEL).bit_length() >> 1, _FEWEST_ELEMENTS), _MOST_ELEMENTS)


class Span(NamedTuple):
    """Where a tensor starts in a flat buffer of host memory."""

    buffer: Tensor
    start: int


class FlatParameter(NamedTuple):
    """A parameter that has a gradient."""

    buffers: StateBuffers
    start: int
    step: float
    tensor_id: int
    weights: Tensor
    """The weights, flat."""
    weights_on_host: bool
    gradient: Tensor | Span
    """The gradient, flat and on the GPU, or on the host already."""


class Piece(NamedTuple):
    """Some of one parameter's elements."""

    tensor_id: int
    first: int
    size: int


@dataclass
class Bucket:
    """Its weights and gradients are packed. In the state, each piece is padded to the buffers' granule."""

    buffers: StateBuffers
    start: int
    step: float
    dtypes: tuple[torch.dtype, ...]
    """The dtypes of the weights, the gradients and each state buffer."""
    weights_on_host: bool
    host_span: Span | None
    """Where the gradients start, if they are on the host."""
    size: int = 0
    padded_size: int = 0
    pieces: list[Piece] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    """Empty if the gradients are on the host."""

    @property
    def contents(self) -> tuple[tuple[int, torch.dtype], ...]:
        """The length and dtype of the weights, the gradients and each part of the state."""
        counts = self.size, self.size, *(self.padded_size // span for span in self.buffers.spans)
        return tuple(zip(counts, self.dtypes, strict=True))

    @property
    def fetched(self) -> tuple[tuple[int, torch.dtype], ...]:
        """What is copied to the host when the cores step this bucket: the weights, and then the gradients."""
        counts = self.size * (not self.weights_on_host), self.size * (not self.host_span)
        return tuple(zip(counts, self.dtypes, strict=False))

    @property
    def is_cheaper_on_cores(self) -> bool:
        """Whether no more bytes then cross the link, in its busier direction, than when the GPU steps it."""
        if self.weights_on_host:
            return True
        spans = 1, 1, *self.buffers.spans
        weights, gradients, *state = (itemsize(dtype) / span for dtype, span in zip(self.dtypes, spans, strict=True))
        return weights <= sum(state) + gradients if self.host_span else weights + gradients <= sum(state)

    def state(self) -> list[Tensor]:
        columns, end = (
            zip(self.buffers.by_name.values(), self.buffers.spans, strict=True),
            self.start + self.padded_size,
        )
        return [buffer[self.start // span : end // span] for buffer, span in columns]

    def host_gradient(self) -> Tensor | None:
        return self.host_span and self.host_span.buffer[self.host_span.start : self.host_span.start + self.size]

    def split(self, buffer: Tensor) -> list[Tensor]:
        """Split a buffer of the bucket's size as the weights are split."""
        return list(buffer.split_with_sizes([piece.size for piece in self.pieces]))

    def entries(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Split the gradients and the state of the `contents` for a launch with an entry for each piece."""
        entries = self.split(operands[0])
        with_gaps = [n for piece in self.pieces for n in (piece.size, -piece.size % self.buffers.granule)]
        for buffer, span in zip(operands[1:], self.buffers.spans, strict=True):
            if span == 1:
                entries += buffer.split_with_sizes(with_gaps)[::2]
            else:
                entries += buffer.split_with_sizes([-(-piece.size // span) for piece in self.pieces])
        return entries


def cut(members: Iterable[FlatParameter], size: int) -> Iterator[Bucket]:
    """Small tensors share a bucket, and large ones are split between blocks."""
    bucket: Bucket | None = None
    following: object = None
    for member in members:
        buffers, start, step, tensor_id, weights, weights_on_host, gradient = member
        count, done, granule = weights.numel(), 0, buffers.granule
        # What must be equal in a bucket, and where the member starts and ends in the buffers on the host.
        is_resident = isinstance(gradient, Tensor)
        kind, at = (gradient.dtype, 0) if isinstance(gradient, Tensor) else (id(gradient.buffer), gradient.start)
        alike = id(buffers), step, weights_on_host, kind
        adjoins = following == (alike, start, at)
        following = alike, start + rounded_up(count, granule), 0 if is_resident else at + count
        if bucket and not adjoins:
            yield bucket
            bucket = None
        while done < count:
            bucket, room = bucket or _empty_bucket(member, done), rounded_up(size, granule)
            end = min(count, done + room - bucket.padded_size)
            whole = end - done == count
            bucket.pieces.append(Piece(tensor_id, done, end - done))
            bucket.weights.append(weights if whole else weights[done:end])
            if isinstance(gradient, Tensor):
                bucket.gradients.append(gradient if whole else gradient[done:end])
            bucket.size += end - done
            bucket.padded_size += rounded_up(end - done, granule)
            done = end
            if bucket.padded_size == room:
                yield bucket
                bucket = None
    if bucket:
        yield bucket


def _empty_bucket(member: FlatParameter, skipped: int) -> Bucket:
    buffers, start, step, _, weights, weights_on_host, gradient = member
    host_span = None if isinstance(gradient, Tensor) else Span(gradient.buffer, gradient.start + skipped)
    sources = weights, gradient if isinstance(gradient, Tensor) else gradient.buffer, *buffers.by_name.values()
    return Bucket(buffers, start + skipped, step, tuple(tensor.dtype for tensor in sources), weights_on_host, host_span)
