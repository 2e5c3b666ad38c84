"""Finish a state_dict of ours, and read ours, torch's, DeepSpeed's and bitsandbytes'. A load checks all first."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opforge.optim import bitsandbytes, options, recoding, sharded_scales
from opforge.optim.options import FORMAT, OFF, ParamGroup
from opforge.optim.state import State, beside_the_weights, spec_of, state_device
from opforge.optim.state_reader import StateReader
from opforge.optim.updates import Slot, Update
from opforge.torch_internals import is_dtensor

_CHOOSE_NOTHING = {"params", "foreach", "fused", "capturable", "differentiable"}
_MOST_KEYS_NAMED = 3
_PRECISION = ("state_bits", "master_weights", "stochastic_rounding")


@dataclass
class Converted:
    """Hides a parameter's state from `Optimizer.load_state_dict`, which would round masters to 16 bits."""

    state: State

    def __deepcopy__(self, memo: object) -> Converted:
        """torch 2.0 would copy all the state once more."""
        return self


class Loaded(NamedTuple):
    state_dict: dict[str, Any]
    """In the current format, with each parameter's state as `Converted`."""
    notes: list[str]
    """What will not be used as its writer meant it."""


def to_save(saved: dict[str, Any], groups: Sequence[ParamGroup], update: Update) -> dict[str, Any]:
    """Give each group of a new state_dict the oldest format that can hold it, and make the scales reshardable."""
    states = saved["state"]
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        saved_group["opforge_format"] = options.format_of(group)
        if not options.is_8_bit(group) and saved_group.pop("state_bits", None):
            saved_group["master_weights"] = True
        scales = {each.scales for each in recoding.moments(spec_of(update.slots, group, torch.float32))}
        remainder = beside_the_weights(torch.bfloat16)[1].name
        for key, param in zip(saved_group["params"], group["params"], strict=True):
            # The option may have been turned off since the last step.
            if own := (states.get(key) or {}).keys() & {*scales, remainder}:
                saved_group["opforge_format"] = FORMAT
            if own and is_dtensor(param):
                states[key] = states[key] | {n: sharded_scales.to_save(states[key][n], param) for n in own & scales}
    return saved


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
    from_bitsandbytes = bitsandbytes.wrote(states.values())
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        if len(saved_group["params"]) != len(group["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of optimizer's group"
            )
        if from_bitsandbytes:
            saved_group = bitsandbytes.group_for(update, saved_group)
        merged = _merge_group(saved_group, group, update.hyperparameters)
        new_groups.append(merged)
        notes += _foreign_settings(saved_group, group, update)
        present = [(key, param) for key, param in zip(merged["params"], group["params"], strict=True) if key in states]
        shared_step = _fused_adam_step(saved_group, [states[key] for key, _ in present])
        dtypes = {param.dtype for _, param in present}
        readers = {dtype: StateReader(update, known, merged, dtype, notes) for dtype in dtypes}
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
    if current.get("state_bits") not in (None, saved.get("state_bits")):
        merged |= {name: current[name] for name in _PRECISION}
    if saved.get("stochastic_rounding") or options.is_8_bit(saved):
        merged["seed"] = saved.get("seed", 0)
    if "bias_correction" in saved:
        merged.pop("step", None)
    merged["opforge_format"] = options.format_of(merged)
    options.check_group(merged, list(merged))
    options.check_parameters(merged | {"params": current["params"]})
    return merged


def _fused_adam_step(group: ParamGroup, states: list[State]) -> float | None:
    """DeepSpeed's FusedAdam counts a whole group's steps in the state of its last parameter."""
    if "bias_correction" not in group or "step" not in group:
        return None
    return max((float(state.get("step", 0)) for state in states), default=0) or float(group["step"])
