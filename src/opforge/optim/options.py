"""The keys of a parameter group, and the values that they may have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

from opforge import scalars, tensors

ParamGroup = dict[str, Any]

FORMAT, FIRST_FORMAT = 2, 1
"""The versions of stored state with and without 8-bit tensors.

Each group has its own, because torch.distributed.checkpoint drops other keys.
"""


class Options(TypedDict, total=False):
    """The keywords that all our optimizers add to torch's."""

    max_grad_norm: float | None
    master_weights: bool
    stochastic_rounding: bool
    seed: int
    state_bits: Literal[8, 32] | None
    offload: Literal["cpu"] | None
    offload_gradients: bool


OFF: ParamGroup = {"max_grad_norm": None, "master_weights": False, "stochastic_rounding": False, "seed": 0}
"""The options that each group keeps, and the value that turns each of them off."""

OPTIONS = OFF | {"state_bits": None}
"""Format 2's option is in a group only if it is set: torch.distributed.checkpoint asks a checkpoint for every key."""

PLACEMENT = ("offload", "offload_gradients")
"""The options of the whole optimizer. They are not stored: a checkpoint does not decide where it is loaded to."""

_NOT_NEGATIVE = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "weight_decay": "weight_decay value",
    "momentum": "momentum value",
    "lr_decay": "lr_decay value",
    "initial_accumulator_value": "initial_accumulator_value value",
}
_FLAGS = ("amsgrad", "decoupled_weight_decay", "maximize", "nesterov")
# A scheduler that decays to zero can overshoot by a rounding error.
_LOWEST_LR = -1e-12


def is_zero(value: float | Tensor) -> bool:
    """A value on a GPU counts as nonzero, since reading it would stall the step."""
    return (not isinstance(value, Tensor) or value.is_cpu) and bool(value == 0)


def is_8_bit(group: ParamGroup) -> bool:
    return bool(group.get("state_bits") == 8)


def format_of(group: ParamGroup) -> int:
    return FORMAT if is_8_bit(group) else FIRST_FORMAT


def is_float32(group: ParamGroup) -> bool:
    """Whether 16-bit parameters get float32 moments and master weights."""
    return group.get("state_bits") == 32 or (bool(group["master_weights"]) and not is_8_bit(group))


def check_group(group: ParamGroup, names: Sequence[str], *, read_devices: bool = True) -> None:
    """Check the named hyperparameters and our options. Reading a value on a GPU would stall a step."""
    for name in names:
        if name in _NOT_NEGATIVE:
            value = _number(name, group[name], read_devices)
            if not (_LOWEST_LR if name == "lr" else 0) <= value < math.inf:
                raise ValueError(f"Invalid {_NOT_NEGATIVE[name]}: {group[name]} ({name} must be finite and >= 0)")
    if "betas" in names:
        if isinstance(group["betas"], str) or not hasattr(group["betas"], "__len__") or len(group["betas"]) != 2:
            raise ValueError(f"betas must be two numbers, not {group['betas']!r}")
        for index, beta in enumerate(group["betas"]):
            if not 0 <= _number(f"betas[{index}]", beta, read_devices) < 1:
                raise ValueError(f"Invalid beta parameter at index {index}: {beta} (betas must be in [0, 1))")
    if "dampening" in names and not math.isfinite(_number("dampening", group["dampening"], read_devices)):
        raise ValueError(f"Invalid dampening value: {group['dampening']}")
    _check_options(group)


def _number(name: str, value: Any, read_devices: bool) -> float:
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
        tensors.require_memory(name, value)
        return float(value.detach()) if value.is_cpu or read_devices else 0.0
    scalars.check_number(name, value)
    return float(value)


def _check_options(group: ParamGroup) -> None:
    for name in _FLAGS:
        scalars.check_flag(name, group.get(name))
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: autograd cannot see into the kernels. Use torch.optim")
    if not group.get("bias_correction", True):
        raise ValueError("bias_correction=False is not supported: opforge.optim always corrects the bias")
    _check_limit(group["max_grad_norm"])
    if not isinstance(seed := group["seed"], int) or not 0 <= seed < 2**64:
        raise ValueError(f"seed must be an int from 0 to 2**64 - 1, not {seed!r}")
    for name in ("master_weights", "stochastic_rounding"):
        if group[name] not in (True, False):
            raise TypeError(f"{name} must be True or False, not {group[name]!r}")
    if group["master_weights"] and group["stochastic_rounding"] and not is_8_bit(group):
        raise ValueError("master_weights and stochastic_rounding are alternatives: turn on one of them")
    if (bits := group.get("state_bits")) is not None and not (isinstance(bits, int) and bits in (8, 32)):
        raise ValueError(f"state_bits must be 8, 32 or None, not {bits!r}")
    if bits == 32 and group["stochastic_rounding"]:
        raise ValueError("state_bits=32 keeps float32 master weights, so turn stochastic_rounding off beside it")


def _check_limit(limit: object) -> None:
    is_number = type(limit) is float or (isinstance(limit, Real) and not isinstance(limit, bool))
    if limit is not None and not (is_number and limit > 0):  # type: ignore[operator]
        raise ValueError(f"max_grad_norm must be a positive number, inf to only measure, or None; got {limit!r}")


def check_parameters(group: ParamGroup) -> None:
    params = group["params"]
    if len(set(map(id, params))) != len(params):
        raise ValueError("a parameter group contains duplicate parameters, which would be updated twice")
    for dtype in {param.dtype for param in params}:
        check_dtype(group, dtype)


def check_dtype(group: ParamGroup, dtype: torch.dtype) -> None:
    if group["stochastic_rounding"] and dtype == torch.float16:
        raise ValueError(
            "stochastic_rounding is for bfloat16 parameters; for float16 use master_weights=True, or state_bits=8 alone"
        )
    if dtype.is_complex and is_8_bit(group):
        raise ValueError("state_bits=8 does not support complex parameters: give their group state_bits=32")


def common_max_grad_norm(groups: Sequence[ParamGroup]) -> float | None:
    limit: float | None = groups[0]["max_grad_norm"] if groups else None
    if limit is not None:
        _check_limit(limit)
    for group in groups:
        if group["max_grad_norm"] != limit:
            raise ValueError(
                "max_grad_norm clips all gradients together, so groups cannot differ in it: "
                f"{limit!r} and {group['max_grad_norm']!r}"
            )
    return limit
