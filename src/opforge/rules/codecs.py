"""How a value of an update is stored between steps: the tensors, and the rules that decode and encode it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from opforge.compiler.language.vocabulary import Value, dithered
from opforge.old_torch import itemsize
from opforge.rules import blocks
from opforge.rules.precision import current_master, joined, split

WEIGHTS = "param"
"""The name of the weights, in a rule and as a start value."""

Shape = Callable[[torch.Size], torch.Size]
"""From a parameter's shape to that of a tensor in its state."""
Start = float | str
"""A number, the name of the hyperparameter that holds it, or `WEIGHTS` for a copy of the weights."""


def like_parameter(shape: torch.Size) -> torch.Size:
    return shape


def per_block(shape: torch.Size) -> torch.Size:
    return torch.Size([-(-shape.numel() // blocks.SIZE)])


class StoredTensor(NamedTuple):
    name: str
    """Its key in the state_dict."""
    dtype: torch.dtype
    shape: Shape
    start: Start

    @property
    def holds_bits(self) -> bool:
        """True for codes and scales, which lose their meaning in another dtype."""
        return itemsize(self.dtype) == 1 or self.shape is per_block


@dataclass(frozen=True)
class Codec:
    """`name` is what the update rule calls the value. The methods' defaults store it as it is, under that name."""

    dtype: torch.dtype
    uses_noise: ClassVar[bool] = False
    is_8_bit: ClassVar[bool] = False

    def tensors(self, name: str, shape: Shape, start: Start) -> tuple[StoredTensor, ...]:
        """The tensors that hold a value of this shape, with start values that decode to `start`."""
        return (StoredTensor(name, self.dtype, shape, start),)

    def decode(self, name: str, stored: Mapping[str, Value]) -> Value:
        return stored[name]

    def encode(self, name: str, value: Value, noise: Iterator[Value]) -> dict[str, Value]:
        """The new contents of each of the `tensors`. With `uses_noise`, `noise` yields new random bits for each use."""
        return {name: value}


class Plain(Codec):
    """Rounds to the nearest value of the dtype."""


class MasterWeights(Codec):
    """Keeps a float32 copy of 16-bit weights, so that updates below their last bit add up."""

    _MASTER = "master_weight"

    def tensors(self, name: str, shape: Shape, start: Start) -> tuple[StoredTensor, ...]:
        return *super().tensors(name, shape, start), StoredTensor(self._MASTER, torch.float32, shape, start)

    def decode(self, name: str, stored: Mapping[str, Value]) -> Value:
        return current_master(stored[self._MASTER], stored[name], self.dtype)

    def encode(self, name: str, value: Value, noise: Iterator[Value]) -> dict[str, Value]:
        return {name: value, self._MASTER: value}


class StochasticRounding(Codec):
    """Rounds to one of the two neighbours in bfloat16, with odds that make the mean exact."""

    uses_noise = True

    def encode(self, name: str, value: Value, noise: Iterator[Value]) -> dict[str, Value]:
        return {name: dithered(value, next(noise))}


class Remainder(Codec):
    """Keeps 8 more bits of 16-bit weights, and rounds the last of them at random."""

    uses_noise = is_8_bit = True
    _REMAINDER = "weight_remainder"

    def tensors(self, name: str, shape: Shape, start: Start) -> tuple[StoredTensor, ...]:
        return *super().tensors(name, shape, start), StoredTensor(self._REMAINDER, torch.int8, shape, 0.0)

    def decode(self, name: str, stored: Mapping[str, Value]) -> Value:
        return joined(stored[name], stored[self._REMAINDER], self.dtype)

    def encode(self, name: str, value: Value, noise: Iterator[Value]) -> dict[str, Value]:
        return dict(zip((name, self._REMAINDER), split(value, next(noise), self.dtype), strict=True))


@dataclass(frozen=True)
class Blocks(Codec):
    """A byte for each element, and a scale for each block of them. A signed value must start at zero."""

    is_signed: bool
    uses_noise = is_8_bit = True

    def tensors(self, name: str, shape: Shape, start: Start) -> tuple[StoredTensor, ...]:
        codes, scales = self.names(name)
        return StoredTensor(codes, self.dtype, shape, 0.0), StoredTensor(scales, torch.float32, per_block, start)

    def decode(self, name: str, stored: Mapping[str, Value]) -> Value:
        decode = blocks.decode_signed if self.is_signed else blocks.decode_unsigned
        return decode(*map(stored.__getitem__, self.names(name)))

    def encode(self, name: str, value: Value, noise: Iterator[Value]) -> dict[str, Value]:
        encode = blocks.encode_signed if self.is_signed else blocks.encode_unsigned
        return dict(zip(self.names(name), encode(value, next(noise)), strict=True))

    @staticmethod
    def names(name: str) -> tuple[str, str]:
        """Neither is the slot's own name, under which torch's classes would take the codes for numbers."""
        return f"{name}_codes", f"{name}_scales"
