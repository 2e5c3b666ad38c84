"""One batch's launches. `prepare` or `repeat` checks them, and `ready` does all else that comes before the write."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.compiler import CallSite, Graph, Launch, gatherer
from opforge.optim import batches, graphs
from opforge.optim.batches import Batch
from opforge.optim.clipping import Clipping, Mode
from opforge.optim.graphs import Variant
from opforge.optim.state import State
from opforge.optim.updates import Stage
from opforge.torch_internals import mark_changed
from opforge.workspace import Workspace

Scalars = Mapping[str, float | Tensor]
States = Mapping[Tensor, State]


def _site() -> CallSite:
    return CallSite(optional="grad")


@dataclass
class BatchSites:
    """What is cached for a batch from one step to the next."""

    update: CallSite = field(default_factory=_site)
    stages: dict[Stage, CallSite] = field(default_factory=lambda: defaultdict(_site))
    norm: CallSite = field(default_factory=_site)
    checked: object = None
    capacity: int = 0
    """Both are a `SparseStep`'s."""
    _tensor_ids: tuple[list[int], Tensor] | None = None

    def tensor_ids(self, ids: list[int], device: torch.device) -> Tensor:
        if self._tensor_ids is None or self._tensor_ids[0] != ids:
            values = torch.tensor(ids, dtype=torch.float64, device="cpu")
            self._tensor_ids = ids, values.to(device, non_blocking=True) if device.type == "cuda" else values
        return self._tensor_ids[1]


class Settings(NamedTuple):
    """A group's hyperparameters, as one batch's kernels take them."""

    variant: Variant
    on_host: dict[str, float]
    on_device: dict[str, Tensor]
    """A number held on a GPU stays there, so that nothing waits and a CUDA graph sees it change."""

    @classmethod
    def of(cls, variant: Variant, scalars: Scalars) -> Settings:
        on_device = {
            name: value
            for name, value in scalars.items()
            if isinstance(value, Tensor) and (name == "tensor_id" or not value.is_cpu)
        }
        return cls(variant, {name: float(value) for name, value in scalars.items() if name not in on_device}, on_device)


class BatchStep:
    def __init__(self, sites: BatchSites, batch: Batch, settings: Settings) -> None:
        self.sites, self.batch, self.variant, self.settings = sites, batch, settings.variant, settings
        self._launches: list[Launch] = []

    def prepare(self, states: States, mode: Mode) -> None:
        calls = self._calls(self._operands(states, self.batch.grads), mode)
        self._launches = [site.prepare(graph, operands) for site, graph, operands in calls]

    def repeat(self, states: States, mode: Mode) -> bool:
        """`prepare`, with the parameters' gradients as they are now, if all tensors are like the last step's."""
        try:
            operands = self._current_operands(states)
        except (AttributeError, KeyError, RuntimeError, TypeError):
            return False
        for site, graph, own in self._calls(operands, mode):
            if not (launch := site.repeat(graph, own)):
                return False
            self._launches.append(launch)
        return True

    def expect(self, states: States, mode: Mode) -> bool:
        """Plan for `repeat` with any of the gradients missing, if the host stub can serve that."""
        calls = self._calls(self._operands(states, self.batch.grads), mode)
        return all(site.expect(graph, operands) for site, graph, operands in calls)

    def _current_operands(self, states: States) -> Sequence[Any]:
        # The state is looked up on every step: users and frameworks replace parts of it.
        if self.sites.update.has_stub and self.batch.spec.is_plain and type(states) in (dict, defaultdict):
            return gatherer()(tuple(self.batch.params), states, self.variant.state.names)
        return self._operands(states, batches.gradients(self.batch.params, self.batch.spec))

    def _operands(self, states: States, grads: Sequence[Tensor]) -> list[Tensor]:
        names = self.variant.state.names
        own: list[Any] = list(map(states.get, self.batch.params)) if names else []
        operands = [*self.batch.params, *grads]
        for name in names:
            operands += map(itemgetter(name), own)
        return self.batch.spec.plain(operands)

    def _calls(self, operands: Sequence[Any], mode: Mode) -> Iterator[tuple[CallSite, Graph, Sequence[Any]]]:
        """The update, which has the strictest checks, and then its stages and the gradients' norm."""
        variant, on_host, on_device = self.settings
        names, stages, count = [(*on_device, *mode.scalars)], variant.update.stages, len(self.batch.params)
        for stage in stages:
            names.append(names[-1] + stage.sums)
        yield self.sites.update, graphs.step_graph(variant, tuple(on_host), names[-1]), operands
        for stage, own in zip(stages, names, strict=False):
            yield self.sites.stages[stage], graphs.step_graph(variant, tuple(on_host), own), operands
        if mode.norm:
            yield self.sites.norm, mode.norm, operands[count : 2 * count]

    def gradient_squares(self, grad_factor: Tensor | None) -> Tensor:
        """The sum over this batch, on all ranks."""
        squares = self._launches[-1]((), [] if grad_factor is None else [grad_factor])["squares"]
        return self.batch.spec.sum_over_shards(squares.overall())

    @property
    def is_atomic(self) -> bool:
        """Whether `run` writes everything or nothing, whatever happens."""
        return self._launches[0].plan.is_atomic

    def run(self, clipping: Clipping | None) -> None:
        self._launches[0](*self._arguments(clipping))

    def ready(self, clipping: Clipping | None, workspace: Workspace) -> Callable[[], object]:
        """Return the function that writes."""
        plan, bound = self._launches[0]
        return plan.ready(bound, *self._arguments(clipping), workspace)

    def _arguments(self, clipping: Clipping | None) -> tuple[tuple[float, ...], list[Tensor]]:
        """Run the stages, which write nothing, and return the update's scalars and device scalars."""
        spec, (variant, on_host, on_device) = self.batch.spec, self.settings
        scalars = tuple(on_host.values())
        device_scalars = [*on_device.values(), *((clipping.grad_factor, clipping.skip) if clipping else ())]
        for number, stage in enumerate(variant.update.stages, 1):
            sums = self._launches[number](scalars, device_scalars)
            device_scalars += [spec.sum_over_shards(sums[name].per_tensor) for name in stage.sums]
        if spec.mesh is not None:
            mark_changed(self.batch.params)
        return scalars, device_scalars
