"""Decide, on the device, by what factor to multiply the gradients and whether to step at all."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from opforge.compiler import Dispatcher, Graph, Input, Rows, Work, entry_cell, trace_groups
from opforge.compiler.language.vocabulary import Value
from opforge.optim import graphs
from opforge.rules.clipping import clipping
from opforge.tensors import require_memory

_RESULTS = {"grad_factor": torch.float64, "skip": torch.float64, "skipped": torch.bool, "grad_norm": torch.float32}


class Mode(NamedTuple):
    """How clipping and GradScaler change a step's kernels."""

    scalars: tuple[str, ...]
    """The device scalars through which the decision reaches them."""
    norm: Graph | None


@functools.cache
def mode(clips: bool, unscales: bool, may_skip: bool) -> Mode:
    return Mode(
        ("grad_factor", "skip") * (clips or unscales or may_skip), graphs.norm_graph(unscales) if clips else None
    )


class Measured(Protocol):
    def gradient_squares(self, grad_factor: Tensor | None) -> Tensor: ...


class Clipping(NamedTuple):
    """The decision for one step. It includes GradScaler's unscaling and skipping."""

    grad_factor: Tensor
    skip: Tensor
    """For the kernels, as a number."""
    skipped: Tensor
    grad_norm: Tensor | None


def decide(
    steps: Sequence[Measured], max_grad_norm: float | None, grad_scale: Tensor | None, found_inf: Tensor | None
) -> Clipping:
    """`grad_scale` and `found_inf` are what GradScaler leaves on the optimizer."""
    if grad_scale is not None:
        require_memory("grad_scale", grad_scale)
    if isinstance(found_inf, Tensor):
        require_memory("found_inf", found_inf)
    unscale = None if grad_scale is None else grad_scale.reshape(()).reciprocal().double()
    overflowed = None if found_inf is None else torch.as_tensor(found_inf).reshape(()) != 0
    if max_grad_norm is None:
        skipped = torch.tensor(False) if overflowed is None else overflowed
        factor = torch.ones_like(skipped, dtype=torch.float64) if unscale is None else unscale
        return Clipping(factor, skipped.double(), skipped, None)

    first, *others = [step.gradient_squares(unscale) for step in steps] or [torch.tensor(0.0, dtype=torch.float64)]
    squares = sum((each.to(first.device) for each in others), first)
    tensors = squares, *(each.to(squares.device) for each in (unscale, overflowed) if each is not None)
    return Clipping(*_decide("max_grad_norm", tensors, (unscale is not None, overflowed is not None), (max_grad_norm,)))


@Dispatcher
def _decide(op: str, *arguments: Any) -> Work:
    return Work(_decision_graph(*arguments[-2:]), outputs=[((), dtype) for dtype in _RESULTS.values()])


@functools.cache
def _decision_graph(unscales: bool, may_skip: bool) -> Graph:
    def rule(group: Value, limit: Value, **cells: Rows) -> None:
        norm, factor, skip = clipping(cells["squares"][0, 0], limit)
        factor = factor * cells["unscale"][0, 0] if unscales else factor
        skip = skip | cells["overflowed"][0, 0] if may_skip else skip
        for name, value in zip(_RESULTS, (factor, skip, skip, norm), strict=True):
            cells[name][0, 0] = value

    given = {"squares": torch.float64, "unscale": torch.float64 if unscales else None}
    dtypes = given | {"overflowed": torch.bool if may_skip else None} | _RESULTS
    inputs: dict[str, Input] = {name: entry_cell(dtype) for name, dtype in dtypes.items() if dtype}
    return trace_groups("clipping", rule, inputs | {"limit": "real"}, "any")
