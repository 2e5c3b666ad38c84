"""Look at an optimizer on its way into DeepSpeed's engine, which may change what it computes.

Under ZeRO offload, accelerate has by then put one of DeepSpeed's classes in its place, built on the
same parameter groups; for one of ours, the keys that we keep in those tell what the user asked for.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_RULES = {"DeepSpeedCPUAdam": "adam", "DeepSpeedCPUAdagrad": "adagrad", "DeepSpeedCPULion": "lion"}
_LOST_IN_A_SWAP = ("amsgrad", "maximize", "lr_decay", "initial_accumulator_value")
_PRECISION = ("master_weights", "stochastic_rounding", "state_bits")
# Other classes that compute the same as one of those, and whether they decouple the decay unless a group says so.
_KNOWN = {
    "torch.optim.adam.Adam": ("adam", False),
    "torch.optim.adamw.AdamW": ("adam", True),
    "torch.optim.adagrad.Adagrad": ("adagrad", False),
}
_KEEP_YOURS = 'Set "zero_force_ds_cpu_optimizer": false in the DeepSpeed config to keep yours'
# What the engine calls the wrappers that hand the optimizer flat partitions.
_FLATTENING = ("zero_optimization", "bf16")


def refuse_offloaded_models(module: ModuleType) -> None:
    """The engine adopts its model without telling torch, so `offload_parameters` cannot notice that itself."""
    engine = getattr(module, "DeepSpeedEngine", None)
    if engine is None or not hasattr(engine, "_configure_distributed_model"):
        return
    original = engine._configure_distributed_model

    @functools.wraps(original)
    def configure(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if offload := sys.modules.get("opforge.optim.offload.parameters.model"):
            offload.check_wrapping(self, "module", model)
        return original(self, model, *args, **kwargs)

    engine._configure_distributed_model = configure


def guard(module: ModuleType) -> None:
    engine = getattr(module, "DeepSpeedEngine", None)
    if engine is None or not hasattr(engine, "_do_optimizer_sanity_check"):
        return
    original = engine._do_optimizer_sanity_check

    @functools.wraps(original)
    def check(self: Any, optimizer: Any) -> Any:
        groups = [group for group in optimizer.param_groups if "opforge_rule" in group]
        if not groups:
            return original(self, optimizer)
        if any(group.get("max_grad_norm") is not None for group in groups):
            raise ValueError(
                "opforge: max_grad_norm cannot be used under DeepSpeed, where the optimizer may see only a "
                'part of the gradients or be replaced. Set "gradient_clipping" in the DeepSpeed config instead'
            )
        if is_ours(optimizer) and getattr(optimizer, "_offload", None):
            raise ValueError(
                'opforge: offload="cpu" cannot be used under DeepSpeed, which manages the optimizer\'s state itself. '
                'Set "offload_optimizer" in the DeepSpeed config instead'
            )
        if not is_ours(optimizer):
            _check_swap(optimizer, groups)
        elif not _needs_whole_tensors(optimizer):
            _allow_under_zero(type(optimizer))
        wrapper = original(self, optimizer)
        if is_ours(optimizer) and wrapper in _FLATTENING:
            _check_flattened(optimizer, groups)
        return wrapper

    engine._do_optimizer_sanity_check = check


def is_ours(optimizer: object) -> bool:
    return any(cls.__module__.startswith("opforge.") for cls in type(optimizer).__mro__)


def warn_about_swap(asked: Any, used: Any) -> None:
    """For an optimizer that is not ours. Without opforge such a run often died in the build, so it is on us to say."""
    if used is asked or is_ours(asked) or type(used).__name__ not in _RULES:
        return
    name, new_name = type(asked).__name__, type(used).__name__
    rule, decouples = _KNOWN.get(f"{type(asked).__module__}.{name}", (None, False))
    if type(asked).__module__.startswith("deepspeed.ops.adam."):
        rule, decouples = "adam", bool(getattr(asked, "adam_w_mode", True))
    known = {"opforge_rule": rule or name, "decoupled_weight_decay": decouples}
    if lost := sorted({change for group in asked.param_groups for change in _changes(used, known | group)}):
        warnings.warn(
            f"opforge: accelerate has replaced {name} with {new_name} for ZeRO offload, which drops "
            f"{', '.join(lost)}. {_KEEP_YOURS}",
            stacklevel=2,
        )


def _needs_whole_tensors(optimizer: Any) -> bool:
    """Whether one of our optimizers sums over each tensor before it updates it."""
    return bool(optimizer._update.stages)


def _allow_under_zero(cls: type) -> None:
    """ZeRO compares exact types, so it would refuse even our subclass of torch's AdamW."""
    supported = getattr(sys.modules.get("deepspeed.runtime.zero.utils"), "ZERO_SUPPORTED_OPTIMIZERS", [])
    if cls.__module__.startswith("opforge.") and cls not in supported:
        supported.append(cls)


def _check_swap(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    name = type(optimizer).__name__
    if lost := sorted({change for group in groups for change in _changes(optimizer, group)}):
        raise ValueError(
            f"opforge: the optimizer was replaced with {name} (accelerate does so under ZeRO offload), which "
            f"would drop {', '.join(lost)}. {_KEEP_YOURS}"
        )
    _warn_about_precision(groups, name)


def _changes(optimizer: Any, group: dict[str, Any]) -> Iterator[str]:
    if (rule := _RULES.get(type(optimizer).__name__)) is None:
        return
    if rule != group["opforge_rule"]:
        yield f"the {group['opforge_rule']} update"
    elif rule == "adam" and group.get("weight_decay") and group["decoupled_weight_decay"] != optimizer.adam_w_mode:
        yield f"decoupled_weight_decay={group['decoupled_weight_decay']}"
    yield from (name for name in _LOST_IN_A_SWAP if group.get(name))


def _check_flattened(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    if _needs_whole_tensors(optimizer):
        raise ValueError(
            f"opforge: {type(optimizer).__name__} needs the norm of each parameter, but with ZeRO or its bf16 "
            "optimizer DeepSpeed joins the parameters into flat partitions"
        )
    if any(group.get("state_bits") == 8 for group in groups):
        raise ValueError(
            "opforge: state_bits=8 cannot be used with ZeRO or DeepSpeed's bf16 optimizer, which keep float32 "
            "weights, and partition and save the state themselves"
        )
    if groups[0]["opforge_rule"] == "adagrad" and any(name in optimizer.defaults for name in _PRECISION):
        raise ValueError(
            "opforge: ZeRO replaces every Adagrad with torch's, and keeps float32 master weights itself. "
            "Remove master_weights and stochastic_rounding, and any state_bits"
        )


def _warn_about_precision(groups: list[dict[str, Any]], replacement: str) -> None:
    for name in _PRECISION:
        if any(group.get(name) for group in groups):
            warnings.warn(
                f"opforge: {name} has no effect, because the optimizer was replaced with {replacement}; "
                "ZeRO keeps float32 master weights itself",
                stacklevel=2,
            )
