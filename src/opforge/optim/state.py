"""The state of each parameter: which tensors it has, and making and converting them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opforge import tensors
from opforge.host.threads import cached_property
from opforge.old_torch import itemsize
from opforge.optim import options
from opforge.optim.batches import local
from opforge.optim.options import ParamGroup
from opforge.optim.updates import Slot
from opforge.rules import codecs
from opforge.rules.codecs import WEIGHTS, Codec, StoredTensor, like_parameter

State = dict[str, Any]

HALVES = (torch.bfloat16, torch.float16)
_COUNTS_PER_BUFFER = 16


@dataclass(frozen=True, eq=False)
class StateSpec:
    """How some slots, and the weights, are stored for one dtype of parameter under one group's options."""

    codecs: dict[Slot, Codec]
    weights_codec: Codec

    def tensors_of(self, slot: Slot) -> tuple[StoredTensor, ...]:
        return self.codecs[slot].tensors(slot.name, slot.shape, slot.start)

    @cached_property
    def tensors(self) -> tuple[StoredTensor, ...]:
        """All that is in the state but the step count: the slots' tensors, and then those kept beside the weights."""
        of_slots = (tensor for slot in self.codecs for tensor in self.tensors_of(slot))
        return *of_slots, *_beside_the_weights(self.weights_codec)

    @cached_property
    def tensor_names(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.tensors)

    @cached_property
    def uses_noise(self) -> bool:
        return any(codec.uses_noise for codec in (self.weights_codec, *self.codecs.values()))

    @cached_property
    def is_8_bit(self) -> bool:
        return any(codec.is_8_bit for codec in (self.weights_codec, *self.codecs.values()))

    @cached_property
    def counters(self) -> tuple[str, ...]:
        """As in torch, an update that keeps nothing has no count either, unless the noise depends on it."""
        return ("step",) if self.tensors or self.uses_noise else ()

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.tensor_names + self.counters

    @cached_property
    def required(self) -> tuple[str, ...]:
        """What torch would find in any state that is not empty. It has no count if the first step sets all slots."""
        slots = [slot for slot in self.codecs if not (slot.when or slot.set_by_first_step)]
        return ("step",) * bool(slots) + tuple(tensor.name for slot in slots for tensor in self.tensors_of(slot))

    @cached_property
    def _set_by_first_step(self) -> tuple[str, ...]:
        return tuple(tensor.name for slot in self.codecs if slot.set_by_first_step for tensor in self.tensors_of(slot))

    def restarts_count(self, state: State) -> bool:
        """Whether completing the state adds a slot that the rule sets only in step 1."""
        return any(state.get(name) is None for name in self._set_by_first_step)

    def implied_count(self, state: State) -> int:
        """For state that has none: if a slot is there that the first step sets, that step has been taken."""
        return int(any(state.get(name) is not None for name in self._set_by_first_step))

    def lacking_bytes(self, state: State, param: Tensor) -> int:
        """How much memory the tensors that are yet to be made will take on this rank."""
        shape, lacking = local(param).shape, (each for each in self.tensors if state.get(each.name) is None)
        return sum(each.shape(shape).numel() * itemsize(each.dtype) for each in lacking)


def state_spec(slots: Sequence[Slot], group: ParamGroup, dtype: torch.dtype) -> StateSpec:
    """For the slots that the group uses. It is the same object for the same slots and codecs."""
    return spec_of(tuple(slot for slot in slots if slot.is_used(group)), group, dtype)


def spec_of(slots: tuple[Slot, ...], group: ParamGroup, dtype: torch.dtype) -> StateSpec:
    """For all these slots, whether or not the group uses them."""
    stochastic = bool(group["stochastic_rounding"]) and dtype == torch.bfloat16
    return _choose_codecs(
        slots, dtype, dtype in HALVES and options.is_float32(group), stochastic, options.is_8_bit(group)
    )


@functools.cache
def _choose_codecs(
    slots: tuple[Slot, ...], dtype: torch.dtype, float32: bool, stochastic: bool, in_8_bits: bool
) -> StateSpec:
    for_weights: Codec
    for_slots: Codec
    for_weights = for_slots = codecs.StochasticRounding(dtype) if stochastic else codecs.Plain(dtype)
    if float32 or (in_8_bits and dtype in HALVES and not stochastic):
        for_weights = codecs.MasterWeights(dtype) if float32 else codecs.Remainder(dtype)
        for_slots = codecs.Plain(torch.float32)
    chosen = {slot: (in_8_bits and blocks_for(slot)) or slot.codec or for_slots for slot in slots}
    return StateSpec(chosen, for_weights)


def blocks_for(slot: Slot) -> codecs.Blocks | None:
    """Its codec under `state_bits=8`, if that applies to it."""
    return codecs.Blocks(torch.uint8, is_signed=slot.moment == 1) if slot.moment and not slot.codec else None


def _beside_the_weights(codec: Codec) -> Iterator[StoredTensor]:
    return (tensor for tensor in codec.tensors(WEIGHTS, like_parameter, WEIGHTS) if tensor.name != WEIGHTS)


@functools.cache
def beside_the_weights(dtype: torch.dtype) -> tuple[StoredTensor, ...]:
    """The master weights and the remainder. Saved state may have either with its option off."""
    return *_beside_the_weights(codecs.MasterWeights(dtype)), *_beside_the_weights(codecs.Remainder(dtype))


def expected_shape(stored: StoredTensor, param: Tensor) -> torch.Size:
    """Only a tensor of a DTensor's own shape is a DTensor too. The others belong to this rank's shard."""
    return param.shape if stored.shape is like_parameter else stored.shape(local(param).shape)


def start_number(stored: StoredTensor, group: ParamGroup) -> float:
    """For a tensor that does not start as the weights."""
    return float(group[stored.start] if isinstance(stored.start, str) else stored.start)


def new_tensor(stored: StoredTensor, param: Tensor, group: ParamGroup, device: torch.device) -> Tensor:
    if stored.start == WEIGHTS:
        tensors.require_memory("a parameter", local(param))
        return param.detach().to(device, stored.dtype, copy=True)
    start = start_number(stored, group)
    value = complex(start, start) if stored.dtype.is_complex else start
    if stored.shape is like_parameter:
        return torch.full_like(param, value, dtype=stored.dtype, device=None if device == param.device else device)
    return torch.full(expected_shape(stored, param), value, dtype=stored.dtype, device=device)


def values_for(device: torch.device, name: str, value: Tensor) -> Tensor:
    """A tensor of the state, in a form that can be copied to the device."""
    tensors.require_memory(f"the state's {name}", local(value))
    if value.is_meta and device.type != "meta":
        raise ValueError(f"the state's {name} is on the meta device, so it has no values to give to {device}")
    # torch can lose the sign of a negated view in a copy between devices that also converts it.
    return value.resolve_neg() if value.is_neg() else value


def converted(
    name: str, value: Tensor, param: Tensor, dtype: torch.dtype, device: torch.device, densifies: bool = False
) -> Tensor:
    """In the parameter's layout, so that no step has to copy it. Offload changes the layout itself."""
    value = values_for(device, name, value)
    value = value.detach() if value.requires_grad else value
    value = value.to_dense() if densifies else value
    if not tensors.is_strided(value) or value.shape != param.shape or device != param.device:
        return value.to(device, dtype)
    if value.stride() == param.stride():
        return value.to(device, dtype)
    return torch.empty_like(param, dtype=dtype).copy_(value)


class StepCounts:
    """Makes float32 scalars beside the rest of the state, where a kernel that skips a step can leave them alone.

    A few share a buffer, so that a step has fewer objects to check. Not all do: pickle stores it again for each view.
    """

    def __init__(self) -> None:
        self._spare: dict[torch.device, list[Tensor]] = {}

    def new(self, count: Any, device: torch.device) -> Tensor:
        if not self._spare.get(device):
            self._spare[device] = [*torch.zeros(_COUNTS_PER_BUFFER, dtype=torch.float32, device=device).unbind()][::-1]
        view = self._spare[device].pop()
        if isinstance(count, Tensor):
            return view.copy_(local(count).detach().reshape(()))
        return view.fill_(float(count)) if count else view


def state_device(param: Tensor, offloaded: bool) -> torch.device:
    return torch.device("cpu") if offloaded and not param.is_meta else param.device
