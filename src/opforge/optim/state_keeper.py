"""Bring state into the form that the kernels take, whoever made it and whatever became of its parameter."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge import tensors
from opforge.old_torch import itemsize
from opforge.optim import recoding
from opforge.optim.batches import local
from opforge.optim.options import ParamGroup
from opforge.optim.state import State, StateSpec, StepCounts, beside_the_weights, converted, expected_shape, new_tensor
from opforge.rules.codecs import WEIGHTS, StoredTensor
from opforge.torch_internals import is_dtensor

States = MutableMapping[Tensor, State]
Changes = dict[str, Callable[[], object] | None]
"""Keys of the state, and what makes their new values. None removes a key."""
_Change = tuple[str, Callable[[], object] | None]
_RECODE = ""
"""In place of a key: the state has another form than the spec's, and what else it needs shows only after recoding."""


class Target(NamedTuple):
    """The form that a step needs."""

    spec: StateSpec
    group: ParamGroup
    device: torch.device
    is_offloaded: bool = False
    """If so, offload makes and moves the tensors itself."""
    sparse: tuple[str, ...] = ()
    """The tensors that start as sparse ones, and may stay so."""


class StateKeeper:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._layouts: dict[int, tuple[torch.dtype, object]] = {}
        """By id, each parameter's dtype and strides when its state was last known to suit them."""
        self._counts: set[int] = set()
        self._new_counts = StepCounts()
        self._undo: list[tuple[Tensor, State | None, State]] = []
        self._adapted: list[Tensor] = []

    def remember(self, params: Iterable[Tensor]) -> None:
        self._layouts.update((id(param), _layout(param)) for param in params)

    @contextlib.contextmanager
    def transaction(self, states: States) -> Iterator[None]:
        """An error undoes every `apply` inside."""
        try:
            yield
            self.remember(self._adapted)
        except BaseException:
            for param, state, contents in reversed(self._undo):
                if state is None:
                    states.pop(param, None)
                else:
                    state.clear()
                    states[param] = state
                    state.update(contents)
            raise
        finally:
            self._counts, self._new_counts, self._undo, self._adapted = set(), StepCounts(), [], []

    def is_ready(self, states: States, param: Tensor, target: Target) -> bool:
        is_as_before = self._layouts.get(id(param)) == _layout(param)
        return is_as_before and not any(self._changes(states.get(param) or {}, param, target))

    def plan(self, states: States, param: Tensor, target: Target) -> Changes:
        """Takes no memory. What cannot be mended is left for the launch's checks to name."""
        if self._layouts.get(id(param)) != _layout(param):
            self._adapted.append(param)
        state = states.get(param) or {}
        changes = dict(self._changes(state, param, target))
        self._counts.add(id(state.get("step")))
        return changes

    def apply(self, states: States, param: Tensor, target: Target, changes: Changes) -> None:
        state = states.get(param)
        self._undo.append((param, state, dict(state or {})))
        if state is None:
            state = states[param] = {}
        if _RECODE in changes:
            with torch.inference_mode(False), torch.no_grad():
                recoded = recoding.recoded(state, param, target.spec)
            state.clear()
            state.update(recoded)
            changes = dict(self._changes(state, param, target))
        needed = target.spec.required
        if 0 < len(lacking := [name for name in needed if state.get(name) is None]) < len(needed):
            self._warn(f"a parameter's state lacks {' and '.join(lacking)}, which starts afresh while the rest goes on")
        # An inference tensor could not be edited or loaded into later.
        with torch.inference_mode(False), torch.no_grad():
            for name, make in changes.items():
                if make:
                    state[name] = make()
                else:
                    state.pop(name, None)

    def _changes(self, state: State, param: Tensor, target: Target) -> Iterator[_Change]:
        spec, (dtype, strides) = target.spec, _layout(param)
        old_dtype, old_strides = self._layouts.get(id(param), (dtype, strides))
        if recoding.is_needed(state, param, spec):
            yield _RECODE, None
            return
        if spec.counters and (change := self._count(state, target)):
            yield change
        # These belong to weights that have since been converted.
        stale = beside_the_weights(old_dtype) if dtype != old_dtype else ()
        yield from ((stored.name, None) for stored in stale if stored.name in state)
        for moment in recoding.moments(spec) if spec.is_8_bit else ():
            if state.get(moment.codes) is None:
                order = functools.partial(recoding.block_order, param)
                yield moment.order, order if order() else None
        for stored in spec.tensors:
            value = state.get(stored.name)
            if value is None or (dtype != old_dtype and (stored.start == WEIGHTS or stored in stale)):
                make = functools.partial(new_tensor, stored, param, target.group, target.device)
                if stored.name in target.sparse:
                    make = functools.partial(_empty_sparse, stored, param, target.device)
                yield stored.name, None if target.is_offloaded else make
            elif isinstance(value, Tensor) and value.shape == expected_shape(stored, param):
                yield from _conversion(stored, value, param, target, dtype != old_dtype, strides != old_strides)

    def _count(self, state: State, target: Target) -> _Change | None:
        count = state.get("step")
        if target.spec.restarts_count(state):
            count = 0
        elif count is None:
            count = target.spec.implied_count(state)
        # Each parameter needs its own, because one launch adds to them all.
        elif _is_count(count, target.device) and id(count) not in self._counts:
            return None
        return "step", lambda: self._new_counts.new(_checked_count(count), target.device)


def _layout(param: Tensor) -> tuple[torch.dtype, object]:
    return param.dtype, tensors.is_strided(param) and param.stride()


def _is_count(count: object, device: torch.device) -> bool:
    if type(count) is not Tensor or count.dtype is not torch.float32 or count.device != device:
        return False
    return not (count.dim() or count.requires_grad or count.is_neg() or count.is_inference())


def _checked_count(count: Any) -> Any:
    """A count on a GPU is not read, which would stall the step."""
    is_tensor = isinstance(count, Tensor)
    if is_tensor:
        tensors.require_memory("the state's step", count)
    try:
        is_unread = is_tensor and not (count.is_cpu and tensors.has_address(count))
        is_valid = count.numel() == 1 if is_unread else 0 <= float(count.detach() if is_tensor else count) < math.inf
    except (RuntimeError, TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise ValueError(f"the state's step must be one number, 0 or more, not {count!r}")
    return count


def _conversion(
    stored: StoredTensor, value: Tensor, param: Tensor, target: Target, new_dtype: bool, new_strides: bool
) -> Iterator[_Change]:
    """A tensor that a kernel can use is kept, so that whoever assigned it sees it updated, as with torch."""
    if stored.holds_bits and value.dtype is not stored.dtype:
        raise TypeError(f"the state's {stored.name} must stay {stored.dtype}, but has been converted to {value.dtype}")
    if not (stored.holds_bits or value.is_floating_point() or value.is_complex()):
        return
    densifies = value.layout is not torch.strided and not (value.is_sparse and stored.name in target.sparse)
    if target.is_offloaded:
        yield from [(stored.name, value.to_dense)] * densifies
        return
    dtype = stored.dtype
    # More bits than ours do no harm, unless the noise is made for fewer.
    if (
        value.dtype is not dtype
        and value.element_size() > itemsize(dtype)
        and not (new_dtype or target.spec.uses_noise)
    ):
        dtype = value.dtype
    is_elsewhere = local(value).device != (local(param).device if is_dtensor(value) else target.device)
    if densifies or is_elsewhere or value.dtype is not dtype or new_strides:
        yield stored.name, functools.partial(converted, stored.name, value, param, dtype, target.device, densifies)


def _empty_sparse(stored: StoredTensor, param: Any, device: torch.device) -> Tensor:
    empty = torch.zeros_like(param.grad, dtype=stored.dtype, device=device)
    return empty.coalesce()
