"""The step of a parameter with a sparse gradient: gather its rows, run the usual kernel on them, and put them back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opforge import tensors
from opforge.optim.batch_step import BatchStep, States
from opforge.optim.clipping import Clipping, Mode
from opforge.optim.graphs import Variant
from opforge.optim.state import State
from opforge.optim.updates import LinearRule
from opforge.tensors import size_in_bytes
from opforge.torch_internals import coalesced_tensor, sparse_parts
from opforge.workspace import Workspace, writing_to

_EXACT = ({torch.float32}, {torch.float64})
_FEWEST_ROWS = 128


def sparse_names(variant: Variant) -> tuple[str, ...]:
    """The state's tensors that are kept sparse, as torch keeps them."""
    spec = variant.state
    return tuple(tensor.name for slot in spec.codecs if slot.moves_weights for tensor in spec.tensors_of(slot))


def can_step_rows(variant: Variant, state: State, grad: Tensor) -> bool:
    """A momentum that is dense may move any row."""
    buffers = (state.get(name) for name in sparse_names(variant))
    return grad.sparse_dim() > 0 and all(
        each is None or (isinstance(each, Tensor) and each.is_sparse and each.sparse_dim() == grad.sparse_dim())
        for each in buffers
    )


class SparseStep(BatchStep):
    """Its batch has one parameter."""

    def prepare(self, states: States, mode: Mode) -> None:
        self._look_up(states)
        op, names = self.variant.update.name, ("param", *self.variant.state.names)
        for name, tensor in zip(names, self._stored, strict=True):
            if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
                raise TypeError(f"{op}: {name} must be a floating-point tensor, not {tensor!r}")
            if name != "step" and tensor.shape != self._grad.shape:
                raise ValueError(f"{op}: {name} has shape {tuple(tensor.shape)} and grad has {tuple(self._grad.shape)}")
            tensors.require_memory(name, tensor)
        self.sites.checked = self._description()
        self._gather(mode)

    def repeat(self, states: States, mode: Mode) -> bool:
        try:
            self._look_up(states)
            if not self._grad.is_sparse or self._description() != self.sites.checked:
                return False
        except (AttributeError, KeyError, RuntimeError, TypeError):
            return False
        self._gather(mode)
        return True

    def written(self) -> list[Tensor]:
        return [tensor for tensor in self._stored if not tensor.is_sparse]

    def _look_up(self, states: States) -> None:
        (param,), names = self.batch.params, self.variant.state.names
        self._state = (states.get(param) or {}) if names else {}
        self._grad: Any = param.grad
        self._stored = [param.detach(), *map(self._state.__getitem__, names)]

    def _description(self) -> object:
        """All that `prepare` and the planner have checked."""
        return self.variant, [
            (t.dtype, t.device, t.shape, t.sparse_dim() if t.is_sparse else (t.data_ptr(), t.stride()))
            for t in (self._grad, *self._stored)
        ]

    def _gather(self, mode: Mode) -> None:
        weights, (variant, _, on_device) = self._stored[0], self.settings
        # For 16-bit weights, torch would round the rate, and the sum after each term.
        dtypes = {self._grad.dtype, weights.dtype, *(each.dtype for each in self._stored if each.is_sparse)}
        is_plain = not (mode.scalars or on_device) and dtypes in _EXACT and tensors.is_dense(weights)
        self._linear = variant.update.linear if is_plain else None
        if self._linear:
            return
        with torch.no_grad():
            sparse = {0: self._grad.coalesce()}
            sparse |= {n: t.to(weights.device).coalesce() for n, t in enumerate(self._stored) if t.is_sparse}
            self._indices, places = _union([sparse_parts(each)[0] for each in sparse.values()], weights.shape)
            capacity = self._capacity(rows := self._indices.shape[1])
            spread = {
                n: _spread(sparse_parts(each)[1], own, capacity)
                for (n, each), own in zip(sparse.items(), places, strict=True)
            }
            padded = pad(self._indices, (0, capacity - rows))
            self._rows = [
                spread[n] if each.is_sparse else _select(each, padded).to(weights.device)
                for n, each in enumerate(self._stored)
            ]
        operands = self.batch.spec.plain([self._rows[0], spread[0], *self._rows[1:]])
        self._launches = [site.prepare(graph, own) for site, graph, own in self._calls(operands, mode)]

    def _capacity(self, rows: int) -> int:
        """The copies have spare rows, so that one plan serves while the number of rows varies."""
        if not rows <= self.sites.capacity <= 2 * rows + _FEWEST_ROWS:
            self.sites.capacity = rows + rows // 2 + min(rows, _FEWEST_ROWS)
        return self.sites.capacity

    @property
    def is_atomic(self) -> bool:
        return bool(self._linear) and not self.variant.state.names

    def run(self, clipping: Clipping | None) -> None:
        self.ready(clipping, Workspace(is_shared=False))()

    def _ready_linear(self, rule: LinearRule, workspace: Workspace) -> Callable[[], object]:
        (weights, *stored), (variant, on_host, _) = self._stored, self.settings
        state = {name: each.to(weights.device) for name, each in zip(variant.state.names, stored, strict=True)}
        grad = self._grad.detach() if self._grad.requires_grad else self._grad
        change, factor, new = rule(-grad if variant.maximize else grad, **on_host, **dict(variant.flags), **state)
        new = {name: _editable(value.to(self._state[name].device)) for name, value in new.items()}
        # torch may make the values contiguous, and scale them.
        values = sparse_parts(change)[1]
        workspace.set_aside(weights.device, 2 * size_in_bytes(values) * (values.is_cuda or not values.is_contiguous()))

        def write() -> None:
            with writing_to([weights]):
                weights.add_(change, alpha=factor)
            if state:
                self._state.update(new)
                self._state["step"].add_(1)

        return write

    def ready(self, clipping: Clipping | None, workspace: Workspace) -> Callable[[], object]:
        if self._linear:
            return self._ready_linear(self._linear, workspace)
        super().run(clipping)
        rows, copies, replaced = self._indices.shape[1], list[tuple[Tensor, Tensor, Tensor]](), {}
        for name, target, new in zip(("param", *self.variant.state.names), self._stored, self._rows, strict=True):
            indices, new = self._indices.to(target.device), (new[:rows] if new.dim() else new).to(target.device)
            if target.is_sparse:
                replaced[name] = _editable(coalesced_tensor(indices, new, target.shape))
            else:
                copies.append((target, indices, new))
        return functools.partial(self._scatter, copies, replaced)

    def _scatter(self, copies: list[tuple[Tensor, Tensor, Tensor]], replaced: State) -> None:
        with writing_to(target for target, _, _ in copies):
            for target, indices, new in copies:
                if not target.dim():
                    target.copy_(new)
                elif len(indices) == 1:
                    target.index_copy_(0, indices[0], new)
                else:
                    target.index_put_(tuple(indices), new)
        self._state.update(replaced)


def _editable(state: Tensor) -> Tensor:
    """A tensor from inference mode could not be changed in place outside it, as torch's class would change it."""
    if not state.is_inference():
        return state
    with torch.inference_mode(False):
        return state.clone()


def _select(tensor: Tensor, indices: Tensor) -> Tensor:
    """A copy of the rows, or of a step count."""
    if not tensor.dim():
        return tensor.clone()
    indices = indices.to(tensor.device)
    return tensor.index_select(0, indices[0]) if len(indices) == 1 else tensor[tuple(indices)]


def _union(parts: Sequence[Tensor], shape: Sequence[int]) -> tuple[Tensor, Sequence[Tensor | None]]:
    """The sorted indices that any of the coalesced parts has, and the place of each part's among them."""
    if len(parts) == 1:
        return parts[0], [None]
    together = torch.cat(list(parts), 1)
    keys = together[0]
    for dimension in range(1, len(together)):
        keys = keys * shape[dimension] + together[dimension]
    unique, places = torch.unique(keys, return_inverse=True)
    is_flat = len(together) == 1
    indices = (
        unique[None] if is_flat else together.new_empty(len(together), len(unique)).index_copy_(1, places, together)
    )
    return indices, places.split_with_sizes([part.shape[1] for part in parts])


def _spread(values: Tensor, places: Tensor | None, capacity: int) -> Tensor:
    """Rows of zeros, with the values at their places, or at the start."""
    rows = values.new_zeros((capacity, *values.shape[1:]))
    if places is None:
        rows[: len(values)] = values
        return rows
    return rows.index_copy_(0, places, values)
