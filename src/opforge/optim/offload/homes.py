"""Where offloaded state lives: in columns of pinned memory, one per name, so that a bucket is a range of each."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.optim.batches import Batch, is_dtensor, local
from opforge.optim.graphs import MASTER, Variant
from opforge.optim.offload.link import Link, flat
from opforge.optim.state import State, starts_counting_again
from opforge.storage import room

PURPOSE = 'offload="cpu"'
# Loaded state moves in a home at a time, so that it is never all held twice.
_HOME_ELEMENTS = 1 << 28
_COPY_ELEMENTS = 1 << 23
_ALIGNMENT = 64


class HostState(dict[str, Any]):
    """A parameter's state, which stays on the host: Lightning assigns a GPU copy of each tensor after loading."""

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and value.is_cuda:
            value, old = value.cpu(), self.get(name)
            if isinstance(old, Tensor) and old.dtype == value.dtype and torch.equal(local(old), local(value)):
                return
        super().__setitem__(name, value)


def plain_states(saved: dict[str, Any]) -> dict[str, Any]:
    """A state_dict that names no class of ours."""
    states = {key: dict(state) if isinstance(state, HostState) else state for key, state in saved["state"].items()}
    return saved | {"state": states}


class Home(NamedTuple):
    columns: dict[str, Tensor]
    is_pinned: bool


class Place(NamedTuple):
    """A parameter's range of a home, and the tensors that show it in the optimizer's state."""

    home: Home
    start: int
    tensors: dict[str, Tensor]
    addresses: list[int]
    layout: tuple[object, ...]

    def holds(self, state: Mapping[str, Any]) -> bool:
        # Frameworks replace state tensors, and repoint them through `.data`.
        is_shown = all(map(operator.is_, map(state.get, self.tensors), self.tensors.values()))
        return is_shown and _addresses(self.tensors) == self.addresses


def _addresses(tensors: Mapping[str, Tensor]) -> list[int]:
    return [(each if type(each) is Tensor else local(each)).data_ptr() for each in tensors.values()]


def _layout(weights: Tensor) -> tuple[object, ...]:
    return weights.dtype, weights.shape, weights.stride()


class Homes:
    def __init__(self) -> None:
        self._places: dict[Tensor, Place] = {}

    def __getitem__(self, param: Tensor) -> Place:
        return self._places[param]

    def release_stale(self, states: Mapping[Tensor, State]) -> None:
        """Let go of the memory of state that has been replaced. It is never reused: a state_dict may still show it."""
        self._places = {param: place for param, place in self._places.items() if place.holds(states.get(param, {}))}

    def homeless(self, batch: Batch, names: tuple[str, ...]) -> list[Tensor]:
        rows = zip(batch.params, map(self._places.get, batch.params), batch.kind.plain(batch.params), strict=True)
        return [
            param
            for param, place, own in rows
            if not place or tuple(place.tensors) != names or place.layout != _layout(own)
        ]

    @torch.no_grad()
    def house(
        self,
        link: Link,
        params: Sequence[Tensor],
        variant: Variant,
        start: float,
        states: MutableMapping[Tensor, State],
    ) -> None:
        """Move in what state the parameters have, and make the rest; `start` is the first value of a moment."""
        for members in _households(params):
            for param, place in zip(members, _build(link, members, variant), strict=True):
                if variant.tensors:
                    states[param] = _moved_in(param, states.get(param, {}), place, start)
                self._places[param] = place


def _households(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    ends = itertools.accumulate(local(param).numel() for param in params)
    for _, pairs in itertools.groupby(zip(params, ends, strict=True), lambda pair: pair[1] // _HOME_ELEMENTS):
        yield [param for param, _ in pairs]


def _build(link: Link, params: list[Tensor], variant: Variant) -> Iterator[Place]:
    dtype = torch.float32 if variant.master_for else params[0].dtype
    *starts, length = itertools.accumulate((local(param).numel() for param in params), initial=0)
    pitch = -(-length * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    room.require(pitch * len(variant.tensors), PURPOSE)
    block = link.allocate(pitch * len(variant.tensors))
    offsets = {name: number * pitch for number, name in enumerate(variant.tensors)}
    home = Home({name: block.tensor(dtype, length, offset) for name, offset in offsets.items()}, block.is_pinned)
    for param, start in zip(params, starts, strict=True):
        count, skipped = local(param).numel(), start * dtype.itemsize
        tensors = {name: _shaped(block.tensor(dtype, count, at + skipped), param) for name, at in offsets.items()}
        yield Place(home, start, tensors, _addresses(tensors), _layout(local(param)))


@torch.inference_mode(False)
def _shaped(elements: Tensor, param: Any) -> Tensor:
    tensor = elements.as_strided(local(param).shape, local(param).stride()).detach()
    if not is_dtensor(param):
        return tensor
    # A shard on the host of a mesh of GPUs, as in FSDP2's own offload. `from_local` would move it back.
    spec = dataclasses.replace(param._spec, tensor_meta=param._spec.tensor_meta._replace(dtype=tensor.dtype))
    shard: Tensor = type(param)(tensor, spec, requires_grad=False)
    return shard


def _moved_in(param: Tensor, state: State, place: Place, start: float) -> HostState:
    new = HostState({"step": 0} | state)
    for name, tensor in place.tensors.items():
        target = local(tensor)
        if name in state:
            if not isinstance(state[name], Tensor) or local(state[name]).shape != target.shape:
                raise ValueError(f"the state's {name} must be a tensor of its parameter's shape, {tuple(param.shape)}")
            target.copy_(local(state[name]))
        elif name == MASTER:
            # Widened on the GPU, and in pieces so that it takes little memory there.
            for part, weights in zip(
                *(flat(each).split(_COPY_ELEMENTS) for each in (target, local(param))), strict=True
            ):
                part.copy_(weights.float())
        elif start:
            target.fill_(start)
        new[name] = tensor
    if starts_counting_again(state, place.tensors):
        new["step"] = 0
    return new
