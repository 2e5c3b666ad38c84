"""One layer's keys and values, in a buffer that has room for more tokens."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.ops.arguments import check_like
from opforge.ops.inference.injection.linear import OP
from opforge.torch_internals import storage_users

Past = Sequence[Tensor]
"""Keys and values, each [batch, heads, tokens, width]."""

_STEP = 256
_all: weakref.WeakSet[KVCache] = weakref.WeakSet()


def rounded_up(tokens: int, least_step: int) -> int:
    """By a quarter at most, once it is large."""
    step = max(least_step, 1 << max(tokens.bit_length() - 3, 0))
    return -(-tokens // step) * step


def capacity_for(tokens: int) -> int:
    return rounded_up(tokens, _STEP)


def release_all() -> None:
    """Views that a caller still holds stay valid."""
    for cache in _all:
        cache.release()


class KVCache:
    """The caller owns the state: it gets views, and hands them back as the past of its next call.

    If they are the latest views, new tokens are appended in place. Any other past is copied in, so that beam search
    and interleaved sequences are right. Memory is never overwritten while someone holds a view of it.
    """

    def __init__(self) -> None:
        self.release()
        _all.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return KVCache, ()

    def release(self) -> None:
        self.buffer: Tensor | None = None
        """[2, batch, heads, capacity, width]."""
        self.identity: tuple[object, ...] = ()
        """Equal for buffers that a kernel cannot tell apart."""
        self._parts: Past = ()
        self._own_users: int | None = 0
        self._empty()

    def _empty(self) -> None:
        self.latest: Past = ()
        self.length, self._is_rest_finite = 0, False

    def holds(self, past: Past) -> bool:
        if self.latest and past[0] is self.latest[0] and past[1] is self.latest[1]:
            return True
        return _describe(past) == _describe(self.latest)

    def advance_to(self, length: int) -> tuple[Tensor, Tensor]:
        """Once the buffer has that many tokens."""
        views = self._parts[0].narrow(2, 0, length), self._parts[1].narrow(2, 0, length)
        self.length, self.latest = length, views
        return views

    def ready_for_mask(self, batch: int, length: int, keys: int) -> bool:
        """Whether it has this length, and room for so many keys. A mask can hide only finite ones."""
        if self.buffer is None or self.length != length or self.buffer.shape[1] != batch or self.buffer.shape[3] < keys:
            return False
        if not self._is_rest_finite:
            self.buffer[:, :, :, length:].zero_()
            self._is_rest_finite = True
        return True

    def open(self, past: Past | None, like: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
        """A buffer that starts with the past, and has room for keys of this `shape` in all."""
        (batch, heads, tokens, width), buffer = shape, self.buffer
        kind = batch, heads, width, like.dtype, like.device
        fits = buffer is not None and self.identity[2:] == kind and buffer.shape[3] >= tokens
        if fits and buffer is not None and past and self.holds(past):
            return buffer
        for name, tensor in zip(("the past keys", "the past values"), past or (), strict=False):
            check_like(OP, name, tensor, like, (batch, heads, past[0].shape[-2] if past else 0, width))
        self._empty()
        if not fits or buffer is None or self._own_users is None or storage_users(buffer) != self._own_users:
            del buffer
            buffer = self._allocate(like, (2, batch, heads, capacity_for(tokens), width))
            self.identity = buffer.data_ptr(), buffer.shape[3], *kind
        for part, tensor in zip(self._parts, past or (), strict=False):
            part.narrow(2, 0, tensor.shape[2]).copy_(tensor)
        return buffer

    def _allocate(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        self.release()
        # It will also be written outside inference mode.
        with torch.inference_mode(False):
            self.buffer = torch.empty(shape, dtype=like.dtype, device=like.device)
            self._parts = self.buffer[0], self.buffer[1]
        self._own_users = storage_users(self.buffer)
        return self.buffer


def _describe(past: Past) -> list[object]:
    return [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in past]
