"""What one step leaves for the next, so that a repeated step runs no Python for each tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_

from torch import Tensor

from opforge.optim import batches
from opforge.optim.batch_step import BatchStep, Scalars, Settings, States
from opforge.optim.batches import Batch, BatchSpec
from opforge.optim.clipping import Mode
from opforge.optim.graphs import Variant
from opforge.optim.options import ParamGroup

ReadGroup = Callable[[ParamGroup, BatchSpec], tuple[Variant, Scalars]]
"""Checks the hyperparameters, and returns the variant that they choose and the rule's scalars."""


def _are_the_same(old: Sequence[object], new: Sequence[object]) -> bool:
    return len(old) == len(new) and all(map(is_, old, new))


def _may_change_in_place(value: object) -> bool:
    """A number on a GPU may, but only the kernel reads it."""
    if isinstance(value, tuple):
        return any(map(_may_change_in_place, value))
    return not (isinstance(value, float | int | str | None) or (isinstance(value, Tensor) and not value.is_cpu))


class CachedBatch:
    """A batch without its gradients, which the optimizer must not keep alive."""

    def __init__(self, step: BatchStep) -> None:
        self._kind, self._sites = type(step), step.sites
        self.batch = Batch(step.batch.spec, list(step.batch.params), [])
        self._tensor_ids = {name: ids for name, ids in step.settings.on_device.items() if name == "tensor_id"}
        self._settings: tuple[tuple[object, ...], Settings] | None = None
        """The group's keys and values when they were last checked, and what they came to."""

    def repeat(self, group: ParamGroup, read: ReadGroup, states: States, mode: Mode) -> BatchStep | None:
        contents = *group, *group.values()
        if self._settings and _are_the_same(self._settings[0], contents):
            settings = self._settings[1]
        else:
            variant, scalars = read(group, self.batch.spec)
            if variant.state.uses_noise != bool(self._tensor_ids):
                return None
            settings = Settings.of(variant, {**scalars, **self._tensor_ids})
            is_constant = not any(_may_change_in_place(group[name]) for name in variant.update.hyperparameters)
            self._settings = (contents, settings) if is_constant else None
        step = self._kind(self._sites, self.batch, settings)
        return step if step.repeat(states, mode) else None


class CachedGroup:
    def __init__(self, params: Sequence[Tensor], cached: list[CachedBatch]) -> None:
        self._params, self.batches = tuple(params), cached
        planned = {id(param) for each in cached for param in each.batch.params}
        self._unplanned = [param for param in params if id(param) not in planned]

    def holds(self, params: Sequence[Tensor]) -> bool:
        """Whether the group has the same parameters, and only those in the batches may have a gradient."""
        return _are_the_same(self._params, params) and not batches.any_gradient(self._unplanned)
