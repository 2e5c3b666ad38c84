"""Wrap an update rule in what all our optimizers share, and trace it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import NamedTuple

import torch

from opforge.compiler import Graph, Reduction, Rule, Signature, trace
from opforge.compiler.vocabulary import Value, real, sum_of_squares, where
from opforge.rules.precision import current_master, round_stochastically

MASTER = "master_weight"


class Update(NamedTuple):
    """What one parameter group computes."""

    rule: Rule
    moments: tuple[str, ...]
    """The state tensors, under the names that the rule and the state_dict use."""
    flags: tuple[tuple[str, bool], ...] = ()
    """Arguments of the rule that are fixed when it is traced."""
    measures: bool = False
    """Whether the rule runs twice, the first time to return reductions."""


class Variant(NamedTuple):
    """Everything that decides the code of a step."""

    update: Update
    maximize: bool
    master_for: torch.dtype | None
    stochastic: bool

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.update.moments + ((MASTER,) if self.master_for else ())

    @property
    def cells(self) -> tuple[str, ...]:
        return ("step",) if self.tensors or self.stochastic else ()

    @property
    def state_names(self) -> tuple[str, ...]:
        return self.tensors + self.cells


@functools.cache
def step_graph(variant: Variant, scalars: tuple[str, ...], device_scalars: tuple[str, ...]) -> Graph:
    """Besides the rule's own scalars there may be `grad_factor` and `skip`, and the random keys.

    A caller that counts the steps itself passes the old count as the scalar `step`.
    """
    cells = () if "step" in scalars else variant.cells
    signature = Signature(("param", "grad", *variant.tensors), cells, scalars, device_scalars)
    return trace(variant.update.rule.__name__, functools.partial(_step, variant, bool(cells)), signature)


def _step(variant: Variant, counts: bool, **old: Value) -> Mapping[str, Value | float | Reduction]:
    rule, inputs = variant.update.rule, dict(old)
    inputs["step"] = step = old.get("step", real(0)) + 1
    if variant.maximize:
        inputs["grad"] = -inputs["grad"]
    if "grad_factor" in old:
        inputs["grad"] = inputs["grad"] * inputs.pop("grad_factor")
    if variant.master_for:
        inputs["param"] = current_master(inputs.pop(MASTER), old["param"], variant.master_for)
    keys = [inputs.pop(name) for name in ("seed_low", "seed_high", "tensor_id") if variant.stochastic]
    skip = inputs.pop("skip", None)
    if "step" not in inspect.signature(rule).parameters:
        del inputs["step"]

    results = rule(**inputs, **dict(variant.update.flags))
    new = {name: value for name, value in results.items() if isinstance(value, Value)}
    if not new:
        return results
    if variant.master_for:
        new[MASTER] = new["param"]
    if skip is not None:
        # Ahead of the rounding, which leaves a value that is already bfloat16 as it is.
        new = {name: where(skip != 0, old[name], value) for name, value in new.items()}
    if variant.stochastic:
        new = round_stochastically(new, *keys, step)
    if counts:
        new["step"] = step if skip is None else where(skip != 0, old["step"], step)
    return new


@functools.cache
def norm_graph(scaled: bool) -> Graph:
    def squares(grad: Value, grad_factor: Value | None = None) -> dict[str, Reduction]:
        # Unscaled first, because the square of a scaled gradient may overflow.
        return {"squares": sum_of_squares(grad if grad_factor is None else grad * grad_factor)}

    return trace("gradient norm", squares, Signature(("grad",), device_scalars=("grad_factor",) * scaled))
