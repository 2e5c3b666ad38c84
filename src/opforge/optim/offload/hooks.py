"""Take each gradient from its parameter as soon as autograd has stored it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from opforge.compiler import checks
from opforge.optim.offload import link
from opforge.optim.offload.parking import Bay, Parking
from opforge.optim.offload.placeholder import ParkedGradient
from opforge.optim.offload.shares import check_layout, in_layout_of
from opforge.storage import room


class Hooks:
    """The parameters know it only weakly, so their gradients stay on the GPU again once the optimizer is gone."""

    def __init__(self, state_bytes: Callable[[set[Tensor]], int]) -> None:
        self._state_bytes = state_bytes
        self._handles: dict[Tensor, RemovableHandle] = {}
        self._parkings: dict[torch.device, Parking | None] = {}
        weakref.finalize(self, _remove, self._handles).atexit = False

    def watch(self, params: Iterable[Tensor]) -> None:
        """A frozen parameter cannot have a hook. Once thawed, it keeps its gradient until the step that notices."""
        for param in params:
            if param.requires_grad and param.is_leaf and param not in self._handles:
                self._handles[param] = param.register_post_accumulate_grad_hook(_weakly(self))

    def take(self, param: Tensor) -> None:
        gradient = param.grad
        # A parked one has already taken in the new gradient. One with a graph is wanted for another backward pass.
        if gradient is None or not checks.has_address(gradient) or gradient.is_sparse or gradient.requires_grad:
            return
        if param.device not in self._parkings:
            reach = link.link_to(param.device)
            self._parkings[param.device] = Parking(reach) if reach else None
        if (parking := self._parkings[param.device]) is None or not param.numel():
            return
        bay = parking.bay(param, gradient.dtype) or self._build(parking, param, gradient.dtype)
        bay.ticket += 1
        parking.deposit(bay, in_layout_of(param, gradient), adds=False)
        param.grad = ParkedGradient.of(weakref.ref(param), parking, bay)

    def _build(self, parking: Parking, first: Tensor, dtype: torch.dtype) -> Bay:
        alike = [param for param in self._handles if (param.device, param.dtype) == (first.device, first.dtype)]
        params = [each for each in alike if each is first or (each.requires_grad and not parking.bay(each, dtype))]
        for param in params:
            check_layout(param)
        needed = sum(map(Tensor.numel, params)) * dtype.itemsize + self._state_bytes(set(params))
        room.require(needed, "offload_gradients, with the state that the step will make,")
        return parking.build(params, dtype)[first]


def _weakly(hooks: Hooks) -> Callable[[Tensor], None]:
    reference = weakref.ref(hooks)

    def hook(param: Tensor) -> None:
        if alive := reference():
            alive.take(param)

    return hook


def _remove(handles: dict[Tensor, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()
