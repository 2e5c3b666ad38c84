"""Allocate offloaded state in pinned memory: a flat buffer for each state tensor's name, and a slice per parameter."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.host import free_memory
from opforge.old_torch import itemsize
from opforge.optim.batches import Batch, local
from opforge.optim.offload.streams import Gpu, flat
from opforge.optim.options import ParamGroup
from opforge.optim.state import State, StateSpec, start_number, values_for
from opforge.rules import blocks
from opforge.rules.codecs import WEIGHTS, like_parameter
from opforge.torch_internals import dtensor_like, is_dtensor

PURPOSE = 'offload="cpu"'
# Loaded state is copied one allocation of about this size at a time, so that it is never all held twice.
_ALLOCATION_ELEMENTS = 1 << 28
_COPY_ELEMENTS = 1 << 23
_ALIGNMENT = 64


class HostState(dict[str, Any]):
    """A parameter's state, which stays on the host: Lightning assigns a GPU copy of each tensor after loading."""

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and value.is_cuda:
            value, old = value.cpu(), self.get(name)
            is_alike = isinstance(old, Tensor) and old.dtype == value.dtype and not (old.is_sparse or value.is_sparse)
            if is_alike and torch.equal(local(old), local(value)):
                return
        super().__setitem__(name, value)


def plain_states(saved: dict[str, Any]) -> dict[str, Any]:
    """A state_dict that names no class of ours."""
    states = {key: dict(state) if isinstance(state, HostState) else state for key, state in saved["state"].items()}
    return saved | {"state": states}


class StateBuffers(NamedTuple):
    """One allocation. A bucket is the same range of elements in each of its buffers."""

    by_name: dict[str, Tensor]
    spans: tuple[int, ...]
    """For each buffer, how many elements one of its values stands for. A scale stands for a block."""
    granule: int
    """Each parameter starts at a multiple of this, and so does each bucket."""
    is_pinned: bool


class StateSlice(NamedTuple):
    """A parameter's range of the buffers, and the views of it that are in the optimizer's state."""

    buffers: StateBuffers
    start: int
    tensors: dict[str, Tensor]
    addresses: list[int]
    layout: tuple[object, ...]

    def holds(self, state: Mapping[str, Any]) -> bool:
        # Frameworks replace state tensors, and repoint them through `.data`.
        is_same = all(map(operator.is_, map(state.get, self.tensors), self.tensors.values()))
        return is_same and _addresses(self.tensors) == self.addresses


def _addresses(tensors: Mapping[str, Tensor]) -> list[int]:
    return [(each if type(each) is Tensor else local(each)).data_ptr() for each in tensors.values()]


def _layout(weights: Tensor) -> tuple[object, ...]:
    return weights.dtype, weights.shape, weights.stride()


class StateAllocator:
    def __init__(self) -> None:
        self._slices: dict[Tensor, StateSlice] = {}

    def __getitem__(self, param: Tensor) -> StateSlice:
        return self._slices[param]

    def release_stale(self, states: Mapping[Tensor, State]) -> None:
        """Release the memory of state that has been replaced. It is never reused: a state_dict may refer to it."""
        self._slices = {
            param: state_slice
            for param, state_slice in self._slices.items()
            if state_slice.holds(states.get(param) or {})
        }

    def unallocated(self, batch: Batch, names: tuple[str, ...]) -> list[Tensor]:
        triples = zip(batch.params, map(self._slices.get, batch.params), batch.spec.plain(batch.params), strict=True)
        return [
            param
            for param, state_slice, own in triples
            if not state_slice or tuple(state_slice.tensors) != names or state_slice.layout != _layout(own)
        ]

    @torch.no_grad()
    def allocate(
        self,
        gpu: Gpu,
        params: Sequence[Tensor],
        spec: StateSpec,
        group: ParamGroup,
        states: MutableMapping[Tensor, State],
    ) -> None:
        """Copy in the state that the parameters have, and initialize the rest."""
        for members in _allocation_batches(params):
            for param, state_slice in zip(members, _build(gpu, members, spec), strict=True):
                if spec.tensors:
                    states[param] = _filled(param, states.get(param, {}), state_slice, spec, group)
                self._slices[param] = state_slice


def _allocation_batches(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    ends = itertools.accumulate(local(param).numel() for param in params)
    for _, pairs in itertools.groupby(zip(params, ends, strict=True), lambda pair: pair[1] // _ALLOCATION_ELEMENTS):
        yield [param for param, _ in pairs]


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _build(gpu: Gpu, params: list[Tensor], spec: StateSpec) -> Iterator[StateSlice]:
    spans = tuple(1 if stored.shape is like_parameter else blocks.SIZE for stored in spec.tensors)
    granule, counts = max(spans, default=1), [local(param).numel() for param in params]
    *starts, length = itertools.accumulate((rounded_up(count, granule) for count in counts), initial=0)
    columns = list(zip(spec.tensors, spans, strict=True))
    sizes = (rounded_up(length // span * itemsize(stored.dtype), _ALIGNMENT) for stored, span in columns)
    *offsets, size = itertools.accumulate(sizes, initial=0)
    free_memory.require(size, PURPOSE)
    block = gpu.allocate(size)

    def views(start: int, count: int) -> dict[str, Tensor]:
        return {
            stored.name: block.tensor(stored.dtype, -(-count // span), offset + start // span * itemsize(stored.dtype))
            for (stored, span), offset in zip(columns, offsets, strict=True)
        }

    buffers = StateBuffers(views(0, length), spans, granule, block.is_pinned)
    for param, start, count in zip(params, starts, counts, strict=True):
        tensors = views(start, count)
        tensors |= {stored.name: _shaped(tensors[stored.name], param) for stored, span in columns if span == 1}
        yield StateSlice(buffers, start, tensors, _addresses(tensors), _layout(local(param)))


@torch.inference_mode(False)
def _shaped(elements: Tensor, param: Any) -> Tensor:
    tensor = elements.as_strided(local(param).shape, local(param).stride()).detach()
    # The shard of a mesh of GPUs is on the host, as in FSDP2's own offload.
    return dtensor_like(param, tensor) if is_dtensor(param) else tensor


def _filled(param: Tensor, state: State, state_slice: StateSlice, spec: StateSpec, group: ParamGroup) -> HostState:
    new = HostState(state)
    for stored in spec.tensors:
        name = stored.name
        target = local(state_slice.tensors[name])
        if name in state:
            if not isinstance(state[name], Tensor) or local(state[name]).shape != target.shape:
                whose = "its parameter's" if stored.shape is like_parameter else "this"
                raise ValueError(
                    f"the state's {name} must be a tensor of {whose} shape, {tuple(state_slice.tensors[name].shape)}"
                )
            target.copy_(local(values_for(target.device, name, state[name])))
        elif stored.start == WEIGHTS:
            # Converted on the GPU, and in pieces so that it takes little memory there.
            pieces = (flat(each).split(_COPY_ELEMENTS) for each in (target, local(param)))
            for part, weights in zip(*pieces, strict=True):
                part.copy_(weights.to(stored.dtype))
        elif start := start_number(stored, group):
            target.fill_(start)
        new[name] = state_slice.tensors[name]
    return new
