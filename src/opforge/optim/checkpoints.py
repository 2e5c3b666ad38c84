"""Read a state_dict of ours, of torch's or of DeepSpeed's. All is checked before anything is replaced."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.optim import options
from opforge.optim.options import FORMAT, OFF, ParamGroup
from opforge.optim.state import State, StepCounts, beside_the_weights, converted, spec_of, state_device, state_spec
from opforge.optim.updates import Slot, Update
from opforge.rules.codecs import like_parameter

_CHOOSE_NOTHING = {"params", "foreach", "fused", "capturable", "differentiable"}
_MOST_KEYS_NAMED = 3
_LAST_EXACT_COUNT = 2**24


@dataclass
class Converted:
    """Hides a parameter's state from `Optimizer.load_state_dict`, which would round masters to 16 bits."""

    state: State


class Loaded(NamedTuple):
    state_dict: dict[str, Any]
    """In the current format, with each parameter's state as `Converted`."""
    notes: list[str]
    """What will not be used as its writer meant it."""


def convert(
    saved: dict[str, Any], groups: Sequence[ParamGroup], update: Update, known: Sequence[Slot], offloaded: bool
) -> Loaded:
    """`known` has the slots of all optimizers."""
    if "state" not in saved or "param_groups" not in saved:
        raise ValueError(f"an optimizer's state_dict has 'state' and 'param_groups'; this has {list(saved)}")
    if len(saved["param_groups"]) != len(groups):
        raise ValueError("loaded state dict has a different number of parameter groups")
    notes: list[str] = []
    states, new_groups = _by_parameter(saved, notes), []
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        if len(saved_group["params"]) != len(group["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of optimizer's group"
            )
        merged = _merge_group(saved_group, group, update.hyperparameters)
        new_groups.append(merged)
        notes += _foreign_settings(saved_group, group, update)
        present = [(key, param) for key, param in zip(merged["params"], group["params"], strict=True) if key in states]
        shared_step = _fused_adam_step(saved_group, [states[key] for key, _ in present])
        dtypes = {param.dtype for _, param in present}
        readers = {dtype: _StateReader(update, known, merged, dtype, notes) for dtype in dtypes}
        for key, param in present:
            state = states[key] if shared_step is None or not states[key] else states[key] | {"step": shared_step}
            states[key] = Converted(readers[param.dtype].read(key, state, param, state_device(param, offloaded)))
    options.common_max_grad_norm(new_groups)
    return Loaded(saved | {"state": states, "param_groups": new_groups}, list(dict.fromkeys(notes)))


def _by_parameter(saved: dict[str, Any], notes: list[str]) -> dict[Any, Any]:
    """The states under the keys that the groups list. JSON, for one, turns a dict's keys into text."""
    states, keys = dict(saved["state"]), {key for group in saved["param_groups"] for key in group["params"]}
    lacking = {str(key): key for key in keys if key not in states}
    if renamed := [key for key in states if key not in keys and str(key) in lacking]:
        states |= {lacking[str(key)]: states.pop(key) for key in renamed}
        notes.append(
            f"the state_dict's state{_listed(renamed)} is taken for the parameter that is listed with that name"
        )
    if strays := [key for key in states if key not in keys]:
        notes.append(f"the state_dict's state{_listed(strays)} belongs to no parameter of its groups, and is not used")
    return {key: {} if state is None and key in keys else state for key, state in states.items()}


def _listed(keys: list[object]) -> str:
    more = len(keys) - _MOST_KEYS_NAMED
    return f"[{', '.join(map(repr, keys[:_MOST_KEYS_NAMED]))}{f' and {more} more' * (more > 0)}]"


@functools.cache
def _settings_of_torch() -> set[str]:
    classes = (each for each in vars(torch.optim).values() if inspect.isclass(each))
    return {name for cls in classes for name in inspect.signature(cls).parameters} - _CHOOSE_NOTHING


def _foreign_settings(saved: ParamGroup, current: ParamGroup, update: Update) -> Iterator[str]:
    """A group that is not ours shows only by its keys which optimizer wrote it."""
    if "opforge_rule" in saved:
        return
    # DeepSpeed's FusedAdam is an Adam with `bias_correction` in place of `amsgrad`.
    of_deepspeed = {"max_coeff", "min_coeff", *["bias_correction"] * ("amsgrad" not in current)}
    if unused := sorted((_settings_of_torch() | of_deepspeed) & saved.keys() - current.keys()):
        yield f"the state_dict is another optimizer's: the {update.name} update has no use for its {', '.join(unused)}"
    elif "bias_correction" not in saved:
        for name in (slot.when for slot in update.slots if slot.when and slot.when not in saved):
            yield f"the state_dict has no {name}, so it seems to be another optimizer's; it is used for {update.name}"


def _merge_group(saved: ParamGroup, current: ParamGroup, required: Sequence[str]) -> ParamGroup:
    version, rule = saved.get("opforge_format", FORMAT), current["opforge_rule"]
    if not isinstance(version, int) or not 1 <= version <= FORMAT:
        raise ValueError(
            f"the state_dict has opforge_format {version!r} and this release reads up to {FORMAT}: upgrade opforge"
        )
    if saved.get("opforge_rule", rule) != rule:
        raise ValueError(f"the state_dict is for {saved['opforge_rule']}, not for {rule}")
    if missing := [name for name in required if name not in saved]:
        raise ValueError(f"the state_dict is not for {rule}: its groups lack {', '.join(missing)}")
    # As in torch, saved hyperparameters win. But an option that the user has just turned on stays on.
    merged = current | saved
    merged |= {name: current[name] for name, off in OFF.items() if saved.get(name, off) == off}
    if saved.get("stochastic_rounding"):
        merged["seed"] = saved.get("seed", 0)
    if "bias_correction" in saved:
        merged.pop("step", None)
    merged["opforge_format"] = FORMAT
    options.check_group(merged, list(merged))
    options.check_parameters(merged | {"params": current["params"]})
    return merged


def _fused_adam_step(group: ParamGroup, states: list[State]) -> float | None:
    """DeepSpeed's FusedAdam counts a whole group's steps in the state of its last parameter."""
    if "bias_correction" not in group or "step" not in group:
        return None
    return max((float(state.get("step", 0)) for state in states), default=0) or float(group["step"])


class _StateReader:
    """Checks and converts the saved state of one group's parameters of one dtype."""

    def __init__(
        self, update: Update, known: Sequence[Slot], group: ParamGroup, dtype: torch.dtype, notes: list[str]
    ) -> None:
        self._update, self._declared, self._notes = update, spec_of(update.slots, group, dtype), notes
        self._counts = StepCounts()
        used = state_spec(update.slots, group, dtype)
        required = [slot for slot in used.codecs if not slot.set_by_first_step]
        self._required = [tensor.name for slot in required for tensor in used.tensors_of(slot)]
        # torch saves no count for an update whose slots are all set by the first step.
        if not all(slot.set_by_first_step for slot in update.slots):
            self._required.insert(0, "step")

        own = {slot.name for slot in update.slots}
        others = spec_of(tuple(slot for slot in known if slot.name not in own), group, dtype)
        # Only a slot that another optimizer always has proves that the state is that optimizer's.
        self._foreign = {tensor.name for slot in others.codecs if not slot.when for tensor in others.tensors_of(slot)}
        tensors = *others.tensors, *beside_the_weights(dtype), *self._declared.tensors
        self._tensors = {tensor.name: tensor for tensor in tensors}

    def read(self, key: object, saved: State, param: Tensor, device: torch.device) -> State:
        state = {name: value for name, value in saved.items() if value is not None}
        if not state:
            return state
        where = f"the state_dict's state[{key!r}]"
        if missing := [name for name in self._required if name not in state]:
            raise ValueError(f"{where} lacks {', '.join(missing)}: it is not for this optimizer and its settings")
        if foreign := sorted(self._foreign & state.keys()):
            raise ValueError(f"{where} has {', '.join(foreign)}: it is not for {self._update.name}")
        if "step" not in state:
            state["step"] = self._declared.implied_count(state)
        step = torch.as_tensor(state["step"], dtype=torch.float64)
        if step.numel() != 1 or not (step.is_meta or 0 <= float(step) < math.inf):
            raise ValueError(f"{where} has an invalid step: {state['step']}")
        if not step.is_meta and float(step) > _LAST_EXACT_COUNT:
            self._notes.append("a step above 2**24 is rounded to float32, and counts no further")
        state["step"] = self._counts.new(state["step"], device)
        for name in state.keys() - {"step", *self._declared.tensor_names}:
            self._notes.append(f"the state_dict's {name!r} is not used by this optimizer with these parameters")

        for name, value in state.items():
            if stored := self._tensors.get(name):
                shape = stored.shape(param.shape)
                if not isinstance(value, Tensor) or value.shape != shape:
                    found = (
                        f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"type {type(value).__name__}"
                    )
                    wanted = "its parameter has" if stored.shape is like_parameter else "must have"
                    raise ValueError(f"{where}[{name!r}] has {found}, but {wanted} shape {tuple(shape)}")
                state[name] = converted(name, value, param, stored.dtype, device)
                if torch.promote_types(value.dtype, stored.dtype) != stored.dtype:
                    self._notes.append(f"the state_dict's {name!r} is rounded from {value.dtype} to {stored.dtype}")
            elif name != "step" and isinstance(value, Tensor):
                state[name] = value.to(device)
        return state
