"""Take each gradient from its parameter as soon as autograd has stored it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from opforge.host import free_memory
from opforge.old_torch import after_accumulating, itemsize
from opforge.optim.offload import buckets, streams
from opforge.optim.offload.batch import check_layout, in_layout_of
from opforge.optim.offload.gradients.placeholder import OffloadedGradient
from opforge.optim.offload.gradients.transfer import GradientBuffer, GradientOffloader
from opforge.optim.offload.parameters.placeholder import OffloadedTensor
from opforge.optim.offload.pipeline import Pipelines
from opforge.tensors import has_address


class GradientHooks:
    """The hooks refer to this weakly, so gradients stay on the GPU again once the optimizer or the model is gone."""

    def __init__(
        self, feature: str, state_bytes: Callable[[set[Tensor]], int], pipelines: Pipelines | None = None
    ) -> None:
        self._feature, self._state_bytes, self._pipelines = feature, state_bytes, pipelines
        self._handles: dict[Tensor, RemovableHandle] = {}
        self._offloaders: dict[torch.device, GradientOffloader | None] = {}
        weakref.finalize(self, _remove, self._handles).atexit = False

    def add(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param not in self._handles and param.is_leaf and (param.requires_grad or _can_be_unfrozen(param)):
                # torch adds a hook only to a tensor that requires a gradient, but keeps it if that changes.
                was_trained = param.requires_grad
                try:
                    self._handles[param] = after_accumulating(param.requires_grad_(), _weakly(self))
                finally:
                    param.requires_grad_(was_trained)

    def take(self, param: Tensor) -> None:
        gradient = param.grad
        # An OffloadedGradient has added the new gradient already. One with a graph is kept for another backward pass.
        if gradient is None or not has_address(gradient) or gradient.is_sparse or gradient.requires_grad:
            return
        if param.device not in self._offloaders:
            gpu = streams.gpu_for(param.device)
            self._offloaders[param.device] = GradientOffloader(gpu) if gpu else None
        if (offloader := self._offloaders[param.device]) is None or not param.numel():
            return
        buffer = offloader.buffer(param, gradient.dtype) or self._allocate(offloader, param, gradient.dtype)
        buffer.generation += 1
        offloader.enqueue(buffer, in_layout_of(param, gradient), adds=False)
        param.grad = OffloadedGradient.of(weakref.ref(param), offloader, buffer)

    def _allocate(self, offloader: GradientOffloader, first: Tensor, dtype: torch.dtype) -> GradientBuffer:
        alike = [param for param in self._handles if (param.device, param.dtype) == (first.device, first.dtype)]
        params = [each for each in alike if each is first or (each.requires_grad and not offloader.buffer(each, dtype))]
        for param in params:
            if type(param) is not OffloadedTensor:
                check_layout(param)
        elements = sum(map(Tensor.numel, params))
        needed = elements * itemsize(dtype) + self._state_bytes(set(params))
        free_memory.require(needed, f"{self._feature}, with the state that the step will make,")
        if self._pipelines is not None:
            self._pipelines[offloader.gpu].reserve_host(min(buckets.size_for(elements), elements), [first.dtype])
        return offloader.allocate(params, dtype)[id(first)]


def _can_be_unfrozen(param: Tensor) -> bool:
    return param.is_floating_point() and not param.is_inference()


def _weakly(hooks: GradientHooks) -> Callable[[Tensor], None]:
    reference = weakref.ref(hooks)

    def hook(param: Tensor) -> None:
        if alive := reference():
            alive.take(param)

    return hook


def _remove(handles: dict[Tensor, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()
