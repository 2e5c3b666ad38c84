"""Check a call once for each combination of shapes and options, and from then on only allocate and launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.compiler import backends, checks
from opforge.compiler.groups import cpu, cuda, eager, loose
from opforge.compiler.groups.graph import GroupGraph
from opforge.compiler.launch import mark_changed

_MOST_PLANS = 1 << 12
_Runner = Callable[[Sequence[Tensor], tuple[float, ...]], list[Tensor]]
_plans: dict[Hashable, _Runner] = {}
forget_plans = _plans.clear


class Work(NamedTuple):
    """What a call has to do. The graph's tensors are the caller's, followed by the new ones."""

    graph: GroupGraph
    groups: int
    size: int
    outputs: Sequence[tuple[Sequence[int], torch.dtype]] = ()
    """The shape and dtype of each new tensor."""
    scalars: tuple[float, ...] = ()
    """The graph's first scalars. The rest come with each call."""


class GroupCall:
    """Decorates a planner, which gets the tensors and then the options, checks them and describes the work.

    Its answer is remembered, so of the tensors it may use only the shapes and dtypes.
    """

    def __init__(self, planner: Callable[..., Work]) -> None:
        self._planner = planner

    def describe(self, op: str, tensors: tuple[Tensor, ...], options: tuple[Hashable, ...]) -> Work:
        """Check a call, and say what it would do. `op` is the name for errors, and the planner's first argument."""
        _check_tensors(op, tensors)
        return self._planner(op, *tensors, *options)

    def __call__(
        self, op: str, tensors: tuple[Tensor, ...], options: tuple[Hashable, ...], scalars: tuple[float, ...] = ()
    ) -> list[Tensor]:
        """Run, and return the new tensors."""
        key: list[Hashable] = [self, op, options]
        try:
            for tensor in tensors:
                key += type(tensor), tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous(), tensor.is_neg()
            plan = _plans[tuple(key)]
        except (KeyError, AttributeError, RuntimeError, TypeError):
            plan = None
        if plan is None:
            work = self.describe(op, tensors, options)
            plan = _loose_plan(op, work, tensors) if work.size % work.graph.granule else _Plan(op, work, tensors).run
            if len(_plans) >= _MOST_PLANS:
                forget_plans()
            _plans[tuple(key)] = plan
        return plan(tensors, scalars)


def _check_tensors(op: str, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: expected a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested or not checks.has_address(tensor):
            raise TypeError(f"{op}: tensors must be plain and dense, not sparse, nested or distributed")
        if tensor.device != tensors[0].device:
            raise ValueError(f"{op}: tensors must be on one device, but are on {tensors[0].device} and {tensor.device}")


def _loose_plan(op: str, work: Work, example: Sequence[Tensor]) -> _Runner:
    """For groups that end inside a byte: run on copies with a byte for each integer."""
    graph, formats = loose.loosened(work.graph, len(example))
    old, new = formats[: len(example)], formats[len(example) :]
    outputs = [
        ((*shape, format.granule) if format else shape, dtype)
        for (shape, dtype), format in zip(work.outputs, new, strict=True)
    ]
    plan = _Plan(op, work._replace(graph=graph, outputs=outputs), list(map(loose.spread, example, old)))
    return lambda tensors, scalars: list(
        map(loose.gather, plan.run(list(map(loose.spread, tensors, old)), scalars), new)
    )


class _Plan:
    def __init__(self, op: str, work: Work, tensors: Sequence[Tensor]) -> None:
        graph, groups, size, device = work.graph, work.groups, work.size, tensors[0].device
        if groups >= 1 << 31:
            raise ValueError(f"{op}: there must be fewer than 2**31 groups, not {groups}")
        self._op, self._work, self._names = op, work, list(graph.tensors)
        self._allocators = [_allocator(tuple(shape), dtype, device) for shape, dtype in work.outputs]
        self._spans = [tensor.nbytes for tensor in tensors]
        self._written = [index for index in range(len(tensors)) if self._names[index] in graph.written]
        self._copied = [index for index, tensor in enumerate(tensors) if not tensor.is_contiguous() or tensor.is_neg()]
        self._kernel: Callable[[list[int], tuple[float, ...]], None] | None = None
        if not groups * size or device.type == "meta":
            self._spans = [0] * len(tensors)
            self._kernel = lambda addresses, scalars: None
        elif reason := backends.reason_for_eager(device):
            backends.announce_eager(device, reason)
        elif device.type == "cpu":
            self._kernel = cpu.prepare(graph, groups, size)
        else:
            self._kernel = cuda.prepare(graph, groups, size, device.index)

    def run(self, given: Sequence[Tensor], scalars: tuple[float, ...]) -> list[Tensor]:
        tensors = given
        if self._copied:
            tensors = [tensor.detach().resolve_neg().contiguous() for tensor in given]
        addresses = []
        for tensor, span in zip(tensors, self._spans):  # noqa: B905 (the keyword would slow each call)
            if tensor.untyped_storage().nbytes() < span:
                raise RuntimeError(f"{self._op}: the memory of a tensor has been freed or shrunk")
            addresses.append(tensor.data_ptr())
        if self._written:
            self._check_overlap(addresses)
        outputs = []
        for allocate in self._allocators:
            outputs.append(output := allocate())
            addresses.append(output.data_ptr())

        work = self._work
        if self._kernel:
            self._kernel(addresses, work.scalars + scalars)
        else:
            eager.run(work.graph, work.groups, work.size, [*tensors, *outputs], work.scalars + scalars)
        for index in self._written:
            if index in self._copied:
                given[index].detach().copy_(tensors[index])
            mark_changed([given[index]])
        return outputs

    def _check_overlap(self, addresses: list[int]) -> None:
        for index in self._written:
            start, span = addresses[index], self._spans[index]
            for other, address in enumerate(addresses):
                if -span < start - address < self._spans[other] and other != index:
                    raise ValueError(f"{self._op}: {self._names[index]} overlaps {self._names[other]} in memory")


def _allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    usual = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    # What torch.compile's own code calls: it skips the parsing and dispatch that take most of torch.empty's time.
    quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if device.type != "cuda" or quick is None:
        return usual
    strides, index, current = torch.empty(shape, device="meta").stride(), device.index, torch._C._cuda_getDevice
    return lambda: quick(shape, strides, dtype) if current() == index else usual()
