"""Convert a parameter's state to 8 bits, from them, and between memory layouts, one tensor at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge import tensors
from opforge.compiler import CallSite, Graph, Signature, trace
from opforge.compiler.language.vocabulary import Value, word
from opforge.old_torch import empty_permuted
from opforge.optim.batches import local
from opforge.optim.graphs import with_formats
from opforge.optim.state import HALVES, State, StateSpec, beside_the_weights, blocks_for, values_for
from opforge.rules import blocks, precision
from opforge.rules.codecs import WEIGHTS, Blocks, StoredTensor, like_parameter, per_block
from opforge.torch_internals import dtensor_like, is_dtensor

Order = tuple[int, ...] | None
"""The dimensions from outermost to innermost, in which elements are cut into blocks. None is the usual order."""


class Moment(NamedTuple):
    """A slot that can be stored in blocks, and its keys in the state."""

    codec: Blocks
    is_in_blocks: bool
    """Whether the spec has it so."""
    name: str
    codes: str
    scales: str
    order: str
    """Holds an unusual `Order`. The codes' strides could be lost on the way through a file."""


def block_order(param: Tensor) -> Order:
    """That of the parameter's memory, which is how a kernel goes through it."""
    weights = local(param)
    order = tensors.is_strided(weights) and not weights.is_contiguous() and tensors.dense_order(weights)
    return tuple(order) if order else None


@functools.cache
def moments(spec: StateSpec) -> tuple[Moment, ...]:
    return tuple(
        Moment(codec, codec == used, slot.name, *codec.names(slot.name), f"{slot.name}_order")
        for slot, used in spec.codecs.items()
        if (codec := blocks_for(slot))
    )


@functools.cache
def _other_forms(spec: StateSpec) -> frozenset[str]:
    names = {name for each in moments(spec) for name in (each.name, each.codes, each.scales)}
    if (dtype := spec.weights_codec.dtype) in HALVES:
        master, remainder = beside_the_weights(dtype)
        names |= {remainder.name, *[master.name] * spec.is_8_bit}
    return frozenset(names.difference(spec.tensor_names))


def is_needed(state: State, param: Tensor, spec: StateSpec) -> bool:
    if not _other_forms(spec).isdisjoint(state):
        return True
    return spec.is_8_bit and any(
        (state.get(each.codes) is None) != (state.get(each.scales) is None)
        or (state.get(each.codes) is not None and state.get(each.order) != block_order(param))
        for each in moments(spec)
    )


def recoded(state: State, param: Tensor, spec: StateSpec) -> State:
    """The state in the spec's form. New tensors are on the devices of those that they were made from."""
    new, order = {name: value for name, value in state.items() if value is not None}, block_order(param)
    for moment in moments(spec):
        keys = moment.name, moment.codes, moment.scales, moment.order
        value, codes, scales, old_order = (new.pop(key, None) for key in keys)
        # Codes and scales mean nothing without each other. Numbers beside them have been assigned since.
        has_both = codes is not None and scales is not None and value is None
        if has_both and moment.is_in_blocks and old_order == order:
            new |= {moment.codes: codes, moment.scales: scales}
        elif (value := decoded(moment, codes, scales, param, old_order) if has_both else value) is not None:
            new |= _encoded(moment, value, param, order) if moment.is_in_blocks else {moment.name: value}
        if order and moment.codes in new:
            new[moment.order] = order
    if param.dtype in HALVES:
        _recode_weights(new, param, spec)
    return new


def _recode_weights(state: State, param: Tensor, spec: StateSpec) -> None:
    master, remainder = beside_the_weights(param.dtype)
    old = {name: state.pop(name) for name in _other_forms(spec) & state.keys()}
    to_remainder, to_master = _weight_graphs(param.dtype)
    if master.name in old and remainder in spec.tensors:
        state[remainder.name] = _run(to_remainder, remainder.dtype, param, None, {master.name: old[master.name]})
    if remainder.name in old and master in spec.tensors and master.name not in state:
        sources = {remainder.name: old[remainder.name], WEIGHTS: param}
        state[master.name] = _run(to_master, master.dtype, param, None, sources)


def decoded(moment: Moment, codes: Tensor, scales: Tensor, param: Tensor, order: Order) -> Tensor:
    """In float32. `scales` has one for each block, or else one for each element in the parameter's shape."""
    graph = _decoding(moment.codec, scales.shape == local(param).shape)
    return _run(graph, torch.float32, param, order, {moment.codes: codes}, scales)


def _encoded(moment: Moment, value: Any, param: Tensor, order: Order) -> dict[str, Tensor]:
    device = local(value).device if isinstance(value, Tensor) else None
    scales = torch.empty(per_block(local(param).shape), dtype=torch.float32, device=device)
    codes = _run(_encoding(moment.codec), moment.codec.dtype, param, order, {moment.name: value}, scales)
    return {moment.codes: codes, moment.scales: scales}


def _run(
    graph: Graph, dtype: torch.dtype, param: Tensor, order: Order, sources: Mapping[str, Any], *scales: Tensor
) -> Tensor:
    """Run a graph on a new tensor of the parameter's shape, the sources and the scales, and return that tensor."""
    shape = local(param).shape
    for name, source in sources.items():
        if not isinstance(source, Tensor) or local(source).shape != shape:
            raise ValueError(f"the state's {name} must be a tensor of its parameter's shape, {tuple(param.shape)}")
    parts = {name: local(source).detach() for name, source in sources.items()}
    device, dimensions = next(iter(parts.values())).device, order or tuple(range(len(shape)))
    result = empty_permuted(shape, dimensions, dtype=dtype, device=device)
    operands = [result, *(values_for(device, name, part).to_dense().to(device) for name, part in parts.items())]
    operands = [each.permute(*dimensions) if order else each for each in operands]
    CallSite().prepare(graph, [*operands, *(each.to(device) for each in scales)])(())
    return dtensor_like(param, result) if is_dtensor(param) else result


def _traced(rule: Callable[..., Mapping[str, Value]], names: Sequence[str], stored: Sequence[StoredTensor]) -> Graph:
    return trace("converting the state", rule, with_formats(Signature(tuple(names)), stored))


@functools.cache
def _decoding(codec: Blocks, scale_for_each: bool) -> Graph:
    codes, scales = codec.tensors("value", like_parameter, 0.0)
    stored = [codes] if scale_for_each else [codes, scales]
    return _traced(lambda **old: {"value": codec.decode("value", old)}, ("value", codes.name, scales.name), stored)


@functools.cache
def _encoding(codec: Blocks) -> Graph:
    def rule(value: Value, **unused: Value) -> dict[str, Value]:
        return codec.encode("value", value, itertools.repeat(word(blocks.NEAREST)))

    codes, scales = stored = codec.tensors("value", like_parameter, 0.0)
    return _traced(rule, (codes.name, "value", scales.name), stored)


@functools.cache
def _weight_graphs(dtype: torch.dtype) -> tuple[Graph, Graph]:
    """From a master weight to a remainder, which needs no weights, so that they may be loaded later; and back."""

    def to_remainder(remainder: Value, master: Value) -> dict[str, Value]:
        return {"remainder": precision.remainder_of(master, dtype)}

    def to_master(master: Value, remainder: Value, weight: Value) -> dict[str, Value]:
        return {"master": precision.master_of(weight, remainder, dtype)}

    stored = [beside_the_weights(dtype)[1]._replace(name="remainder")]
    return _traced(to_remainder, ("remainder", "master"), stored), _traced(
        to_master, ("master", "remainder", "weight"), stored
    )
