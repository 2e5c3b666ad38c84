"""The elements behind an offloaded parameter and its views: what a storage is to a plain tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.optim.offload.parameters.ring import Block, Ring
from opforge.optim.offload.streams import flat


class Place(NamedTuple):
    ring: Ring
    block: Block
    number: int
    """Which of the block's weights."""


class Values:
    """They are in a block, or yet to be cast from other values, or else in host memory of their own.

    A cast is made again for each use, because autograd and autocast would otherwise keep a copy of the whole model on
    the GPU. It gets memory of its own just before it, or what it was cast from, is written to.
    """

    def __init__(self, device: torch.device, source: Place | Callable[[], Tensor] | Tensor) -> None:
        self.device, self._source = device, source
        self._casts: weakref.WeakSet[Values] = weakref.WeakSet()

    def cast(self, compute: Callable[[], Tensor]) -> Values:
        self._casts.add(cast := Values(self.device, compute))
        return cast

    def on_gpu(self) -> Tensor:
        """Flat, and only to be read."""
        if isinstance(source := self._source, Place):
            return source.ring.fetch(source.block, source.number)
        return source.to(self.device) if isinstance(source, Tensor) else flat(source())

    def on_host(self) -> Tensor:
        """Flat, and only to be read."""
        if isinstance(source := self._source, Place):
            return source.block.weights[source.number]
        if not isinstance(source, Tensor):
            source = self._source = self.on_gpu().cpu()
        return source

    def for_writing(self) -> Tensor:
        """`on_host`, once nothing else depends on what it holds."""
        for cast in list(self._casts):
            cast.on_host()
        self._casts.clear()
        if isinstance(self._source, Place):
            self._source.ring.release_host()
        return self.on_host()

    def successor(self) -> Values:
        """Hand the memory over to new values. These keep a copy, for the tensors that still refer to them."""
        copy = self.for_writing().clone()
        successor, self._source = Values(self.device, self._source), copy
        return successor
