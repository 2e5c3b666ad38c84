"""Wrap an update rule in its codecs and in what all our optimizers share, and trace it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from opforge.compiler import Graph, Reduction, Signature, trace
from opforge.compiler.language.vocabulary import Value, element_index, real, sum_of_squares, where, word
from opforge.old_torch import itemsize
from opforge.optim.options import ParamGroup
from opforge.optim.state import StateSpec, state_spec
from opforge.optim.updates import Update
from opforge.rules import blocks
from opforge.rules.codecs import WEIGHTS, StoredTensor, per_block
from opforge.rules.precision import index_from, multiples, random_words

_NOISE_KEYS = ("seed_low", "seed_high", "tensor_id")
FIRST_INDEX = ("first_index_low", "first_index_high")
"""Scalars for an entry that is a part of a tensor: where in the tensor it starts, which the noise depends on."""


class Variant(NamedTuple):
    """Everything that decides the code of a step."""

    update: Update
    flags: tuple[tuple[str, bool], ...]
    maximize: bool
    state: StateSpec


def variant_of(update: Update, group: ParamGroup, dtype: torch.dtype) -> Variant:
    flags = tuple(update.flags(group).items())
    return Variant(update, flags, bool(group.get("maximize")), state_spec(update.slots, group, dtype))


@functools.cache
def step_graph(variant: Variant, scalars: tuple[str, ...], device_scalars: tuple[str, ...]) -> Graph:
    """Besides the rule's own scalars there may be `grad_factor` and `skip`, the noise's keys and earlier stages' sums.

    A caller that counts the steps itself passes the old count as the scalar `step`.
    """
    cells = () if "step" in scalars else variant.state.counters
    signature = Signature((WEIGHTS, "grad", *variant.state.tensor_names), cells, scalars, device_scalars)
    is_stage = any(name not in device_scalars for stage in variant.update.stages for name in stage.sums)
    rule = functools.partial(_step, variant, bool(cells))
    return trace(variant.update.name, rule, with_formats(signature, variant.state.tensors), reduces=is_stage)


def with_formats(signature: Signature, stored: Sequence[StoredTensor]) -> Signature:
    """Say which of its tensors are the codes and scales of 8-bit state."""
    codes = tuple(each.name for each in stored if itemsize(each.dtype) == 1)
    scales = tuple(each.name for each in stored if each.shape is per_block)
    return dataclasses.replace(signature, codes=codes, scales=scales, group_size=blocks.SIZE * bool(scales))


def _step(variant: Variant, counts: bool, **old: Value) -> Mapping[str, Value | float | Reduction]:
    rule, state = variant.update.rule, variant.state
    codecs = {WEIGHTS: state.weights_codec} | {slot.name: codec for slot, codec in state.codecs.items()}
    inputs = {name: value for name, value in old.items() if name not in state.tensor_names}
    inputs |= {name: codec.decode(name, old) for name, codec in codecs.items()}
    inputs["step"] = step = old.get("step", real(0)) + 1
    if variant.maximize:
        inputs["grad"] = -inputs["grad"]
    if "grad_factor" in old:
        inputs["grad"] = inputs["grad"] * inputs.pop("grad_factor")
    noise = _noise(state, inputs) if state.uses_noise else iter(())
    skip = inputs.pop("skip") != 0 if "skip" in inputs else None
    if "step" not in inspect.signature(rule).parameters:
        del inputs["step"]

    results = rule(**inputs, **dict(variant.flags))
    if any(isinstance(result, Reduction) for result in results.values()):
        return results
    new: dict[str, Value] = {}
    # The codecs draw their noise in the order of the rule's results, so that order is part of the stored format.
    for name, result in results.items():
        if name not in codecs or isinstance(result, Reduction):
            raise TypeError(f"rule {variant.update.name} returns {name!r}, which is not one of {', '.join(codecs)}")
        new |= codecs[name].encode(name, real(result), noise)
    if counts:
        new["step"] = step
    # After encoding, so that a skipped step keeps what is stored even where encoding it again would change it.
    return new if skip is None else {name: where(skip, old[name], value) for name, value in new.items()}


def _noise(state: StateSpec, inputs: dict[str, Value]) -> Iterator[Value]:
    """Takes the noise's keys out of the inputs."""
    first = [word(inputs.pop(name)) for name in FIRST_INDEX if name in inputs]
    index = index_from((first[0], first[1])) if first else element_index()
    words = random_words(index, *map(inputs.pop, _NOISE_KEYS), inputs["step"])
    return multiples(words) if state.is_8_bit else words


@functools.cache
def norm_graph(scaled: bool) -> Graph:
    def squares(grad: Value, grad_factor: Value | None = None) -> dict[str, Reduction]:
        # Unscaled first, because the square of a scaled gradient may overflow.
        return {"squares": sum_of_squares(grad if grad_factor is None else grad * grad_factor)}

    return trace("gradient norm", squares, Signature(("grad",), device_scalars=("grad_factor",) * scaled))
