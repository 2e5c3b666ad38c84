"""Check one parameter's saved state, and convert it to the form and the device that the optimizer has for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.optim import bitsandbytes, recoding, sharded_scales
from opforge.optim.batches import local
from opforge.optim.options import ParamGroup
from opforge.optim.state import State, StepCounts, beside_the_weights, converted, expected_shape, spec_of, values_for
from opforge.optim.updates import Slot, Update
from opforge.rules.codecs import StoredTensor, like_parameter, per_block

_LAST_EXACT_COUNT = 2**24


class StateReader:
    """For one group's parameters of one dtype. Their state may be in 8 bits or not, whatever the group says."""

    def __init__(
        self, update: Update, known: Sequence[Slot], group: ParamGroup, dtype: torch.dtype, notes: list[str]
    ) -> None:
        self._update, self._declared, self._notes = update, spec_of(update.slots, group, dtype), notes
        self._counts = StepCounts()
        self._required = [slot for slot in update.slots if slot.is_used(group) and not slot.set_by_first_step]
        # torch saves no count for an update whose slots are all set by the first step.
        self._requires_step = not all(slot.set_by_first_step for slot in update.slots)

        own = {slot.name for slot in update.slots}
        others = tuple(slot for slot in known if slot.name not in own)
        forms = [spec_of(others + update.slots, group | {"state_bits": bits}, dtype) for bits in (None, 8)]
        self._forms = {
            slot: [[each.name for each in form.tensors_of(slot)] for form in forms] for slot in forms[0].codecs
        }
        # Only a slot that another optimizer always has proves that the state is that optimizer's.
        self._foreign = {name for slot in others if not slot.when for form in self._forms[slot] for name in form}
        tensors = *forms[1].tensors, *forms[0].tensors, *beside_the_weights(dtype), *self._declared.tensors
        self._tensors = {tensor.name: tensor for tensor in tensors}

    def read(self, key: object, saved: State, param: Tensor, device: torch.device) -> State:
        state = {name: value for name, value in saved.items() if value is not None}
        if not state:
            return state
        where = f"the state_dict's state[{key!r}]"
        if bitsandbytes.wrote([state]):
            state = bitsandbytes.in_float32(where, state, param, self._update)
        self._check_names(where, state)
        for name in self._tensors.keys() & state.keys():
            _check_tensor(f"{where}[{name!r}]", state[name], self._tensors[name], param)
        for moment in recoding.moments(self._declared):
            _read_blocks(where, state, moment, param)
        state = recoding.recoded(state, param, self._declared)
        state["step"] = self._count(where, state, device)

        orders = (moment.order for moment in recoding.moments(self._declared))
        for name in state.keys() - {"step", *self._declared.tensor_names, *orders}:
            self._notes.append(f"the state_dict's {name!r} is not used by this optimizer with these parameters")
        for name, value in state.items():
            if stored := self._tensors.get(name):
                state[name] = converted(name, value, param, stored.dtype, device)
                if torch.promote_types(value.dtype, stored.dtype) != stored.dtype:
                    self._notes.append(f"the state_dict's {name!r} is rounded from {value.dtype} to {stored.dtype}")
            elif name != "step" and isinstance(value, Tensor):
                state[name] = value.to(device)
        return state

    def _check_names(self, where: str, state: State) -> None:
        missing = ["step"] * (self._requires_step and "step" not in state)
        for slot in self._update.slots:
            plain, in_blocks = self._forms[slot]
            is_in_blocks = plain != in_blocks and any(name in state for name in in_blocks)
            if is_in_blocks or slot in self._required:
                missing += [name for name in (in_blocks if is_in_blocks else plain) if name not in state]
        if missing:
            raise ValueError(f"{where} lacks {', '.join(missing)}: it is not for this optimizer and its settings")
        if foreign := sorted(self._foreign & state.keys()):
            raise ValueError(f"{where} has {', '.join(foreign)}: it is not for {self._update.name}")

    def _count(self, where: str, state: State, device: torch.device) -> Tensor:
        count = state.get("step", self._declared.implied_count(state))
        step = torch.as_tensor(count, dtype=torch.float64)
        if step.numel() != 1 or not (step.is_meta or 0 <= float(step) < math.inf):
            raise ValueError(f"{where} has an invalid step: {count}")
        if not step.is_meta and float(step) > _LAST_EXACT_COUNT:
            self._notes.append("a step above 2**24 is rounded to float32, and counts no further")
        return self._counts.new(count, device)


def _check_tensor(subject: str, value: Any, stored: StoredTensor, param: Tensor) -> None:
    shape, are_scales = expected_shape(stored, param), stored.shape is per_block
    if are_scales and isinstance(value, Tensor) and 1 < value.dim() <= param.dim() + 1:
        value, shape = local(value), sharded_scales.saved_shape(local(param).shape, value.dim() - 1)
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"type {type(value).__name__}"
        wanted = "its parameter has" if stored.shape is like_parameter else "must have"
        raise ValueError(f"{subject} has {found}, but {wanted} shape {tuple(shape)}")
    if stored.holds_bits and (value.dtype != stored.dtype or value.is_sparse):
        raise ValueError(f"{subject} must be a dense tensor of {stored.dtype}, but has been converted to {value.dtype}")
    if are_scales and not value.is_meta:
        value = values_for(value.device, stored.name, value)
        if (value.signbit() | ~value.isfinite()).any():
            raise ValueError(f"{subject} is damaged: a scale is negative or not finite")


def _read_blocks(where: str, state: State, moment: recoding.Moment, param: Tensor) -> None:
    """Check the order of a moment's blocks, and undo what saving did to a DTensor's scales."""
    if (order := state.get(moment.order)) is not None:
        is_list = isinstance(order, list | tuple) and all(type(each) is int for each in order)
        if not is_list or sorted(order) != [*range(param.dim())]:
            raise ValueError(f"{where}[{moment.order!r}] must list each of its parameter's dimensions, not {order!r}")
        state[moment.order] = tuple(order)
    if moment.name not in state and moment.scales in state and state[moment.scales].dim() > 1:
        shape = local(param).shape
        scales = sharded_scales.from_saved(f"{where}[{moment.scales!r}]", local(state.pop(moment.scales)), shape)
        if scales.shape == per_block(shape):
            state[moment.scales] = scales
        else:
            state[moment.name] = recoding.decoded(moment, state.pop(moment.codes), scales, param, None)
