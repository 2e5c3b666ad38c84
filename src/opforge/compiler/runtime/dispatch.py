"""The two ways to find a plan again: the one that a caller made last, or any of an op's that fits the tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from opforge.compiler.language.graph import Graph
from opforge.compiler.runtime import eager
from opforge.compiler.runtime.eager import Tensors
from opforge.compiler.runtime.plan import Plan, Scalars
from opforge.compiler.runtime.stub import Bound
from opforge.compiler.runtime.unpacked import UnpackedPlan
from opforge.compiler.runtime.work import Work
from opforge.torch_internals import outside_modes, set_frame_hook

_Options = tuple[Hashable, ...]
_MOST_KEYS, _MOST_PLANS_PER_KEY = 1 << 12, 8
_plans: dict[Hashable, list[Plan]] = {}
forget_plans = _plans.clear


class Reduced(NamedTuple):
    """The result of a reduction, left on the device as float64."""

    op: str
    per_tensor: Tensor

    def overall(self) -> Tensor:
        return eager.reduce_in_order(self.op, self.per_tensor)


class Launch(NamedTuple):
    """A plan with the tensors that it has checked."""

    plan: Plan
    bound: Bound

    def __call__(self, scalars: Sequence[float], device_scalars: Tensors = ()) -> dict[str, Reduced]:
        """Run the rule, and return its reductions by name."""
        plan, bound = self
        if not (reductions := plan.work.graph.reductions) and not device_scalars:
            plan.launch(bound, tuple(scalars), ())
            return {}
        results = zip(reductions.items(), plan.run(bound, scalars, device_scalars), strict=True)
        return {name: Reduced(node.detail, values) for (name, node), values in results}


class CallSite:
    """Remembers the last launch of a graph of many entries. `Plan` explains `operands` and `optional`."""

    def __init__(self, optional: str | None = None) -> None:
        self._plan: Plan | None = None
        self._optional = optional

    @property
    def has_stub(self) -> bool:
        """Whether the host stub checks the tensors of the current plan."""
        return self._plan is not None and self._plan.has_stub

    def prepare(self, graph: Graph, operands: Tensors) -> Launch:
        """Check and compile, changing nothing."""
        if launch := self.repeat(graph, operands):
            return launch
        self._plan = plan = Plan(graph.name, Work(graph), operands, self._optional)
        return Launch(plan, plan.first_bound(operands))

    def repeat(self, graph: Graph, operands: Sequence[Any]) -> Launch | None:
        """`prepare`, but only for tensors with the types, dtypes, devices, sizes and strides of last time."""
        plan = self._plan
        if plan is None or plan.work.graph is not graph:
            return None
        bound = plan.bind(operands) or plan.check(operands)
        return bound and Launch(plan, bound)

    def expect(self, graph: Graph, operands: Tensors) -> bool:
        """Plan for `repeat`, with stand-ins for the optional tensors. Return whether the host stub will take it."""
        plan = Plan(graph.name, Work(graph), operands, self._optional, stand_ins=True)
        if plan.has_stub:
            self._plan = plan
        return plan.has_stub


class Dispatcher:
    """Decorates a planner, which gets an op's name, its tensors and its options, checks them and describes the work.

    The answer is remembered, so of the tensors it may use only the types, dtypes, devices, sizes and strides.
    """

    def __init__(self, planner: Callable[..., Work]) -> None:
        self.planner = planner

    def __call__(self, op: str, tensors: Tensors, options: _Options = (), scalars: Scalars = ()) -> list[Tensor]:
        """Run a graph that has no reductions or device scalars, and return the new tensors."""
        hook = set_frame_hook(None)
        try:
            try:
                known = _plans[self, op, options, tensors[0].numel()]
            except (KeyError, AttributeError, RuntimeError, TypeError):
                known = []
            for plan in known:
                if bound := plan.bind(tensors):
                    return plan.launch(bound, scalars, ())
            plan, bound = self._plan(op, tensors, options, known)
            return plan.launch(bound, scalars, ())
        finally:
            set_frame_hook(hook)

    def prepare(self, op: str, tensors: Tensors, options: _Options = ()) -> Launch:
        """Check and compile, changing nothing."""
        known = _plans.get((self, op, options, tensors[0].numel()), []) if isinstance(tensors[0], Tensor) else []
        return Launch(*self._plan(op, tensors, options, known))

    def _plan(self, op: str, tensors: Tensors, options: _Options, known: list[Plan]) -> tuple[Plan, Bound]:
        with outside_modes(tensors):
            for plan in known:
                if bound := plan.bind(tensors) or plan.check(tensors):
                    return plan, bound
            work = self.planner(op, *tensors, *options)
            plan = (UnpackedPlan if work.size % work.graph.granule else Plan)(op, work, tensors)
        if len(_plans) >= _MOST_KEYS:
            forget_plans()
        _plans[self, op, options, tensors[0].numel()] = [plan, *known][:_MOST_PLANS_PER_KEY]
        return plan, plan.first_bound(tensors)


elementwise = Dispatcher(lambda op, *arguments: Work(arguments[-1]))
"""For a graph of many entries, given as the last option. Other options only keep different callers' plans apart."""
