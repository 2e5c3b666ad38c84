"""Turn a model's parameters into stand-ins, and keep its state_dict and its gradients on the host."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from opforge import torch_internals
from opforge.host import free_memory
from opforge.optim.offload import lacking_state_bytes, streams
from opforge.optim.offload.gradients.hooks import GradientHooks
from opforge.optim.offload.parameters import conflicts
from opforge.optim.offload.parameters.blocks import Choice, split
from opforge.optim.offload.parameters.placeholder import OffloadedTensor
from opforge.optim.offload.parameters.ring import Ring, offsets
from opforge.optim.offload.parameters.values import Place, Values
from opforge.tensors import size_in_bytes

Model = TypeVar("Model", bound=Module)


class _Transfers(NamedTuple):
    ring: Ring
    gradients: GradientHooks


_offloaded: WeakKeyDictionary[Module, _Transfers | None] = WeakKeyDictionary()
"""Every module of each offloaded model, so that its transfers last as long as any part of it. None on the CPU."""


def offload_parameters(
    model: Model, device: str | int | torch.device = "cuda", blocks: Choice | Iterable[Choice] | None = None
) -> Model:
    """Keep the model's weights and gradients in host memory, and compute with them on one GPU.

    Call this in place of `model.to(device)`. The results have the same bits as with the model in GPU memory.
    Train with an optimizer from `opforge.optim` that has `offload="cpu"`.

    Args:
        model: It is changed in place, and returned.
        device: The GPU. With "cpu" nothing has to move, so the same script runs without one.
        blocks: The modules whose weights go to the GPU together: modules, their classes, or the names of either. The
            default is the members of each outermost `ModuleList`. Each other weight travels by itself.
    """
    if not isinstance(model, Module):
        raise TypeError(f"offload_parameters needs a torch.nn.Module, not {type(model).__name__}")
    if _is_offloaded(model) or OffloadedTensor in map(type, model.parameters()):
        raise ValueError("offload_parameters has already been called on this model, or on a part of it")
    device = _resolved(torch.device(device))
    conflicts.check_modules(model)
    conflicts.check_parameters(dict(model.named_parameters()))
    members, transfers = split(model, blocks), None
    with torch_internals.outside_modes(), torch.inference_mode(False), torch.no_grad():
        if gpu := streams.gpu_for(device):
            moved = list(itertools.chain.from_iterable(members))
            _check_replaceable(model, set(moved))
            free_memory.require(_peak_bytes(members), "offload_parameters")
            transfers = _Transfers(Ring(gpu), GradientHooks("offload_parameters", lacking_state_bytes))
            for params in members:
                _move(params, transfers.ring)
            transfers.gradients.add(moved)
        model.to(device)
    _offloaded.update(dict.fromkeys(model.modules(), transfers))
    for module in model.modules():
        if OffloadedTensor in map(type, module.parameters(recurse=False)):
            torch_internals.after_state_dict(module, _save_from_host)
    model.register_forward_pre_hook(_before_forward)
    _add_global_hooks()
    return model


def _resolved(device: torch.device) -> torch.device:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"offload_parameters computes on a CUDA GPU or the CPU, not on {device}")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f'offload_parameters: torch sees no GPU {str(device)!r}. Pass device="cpu" to run without one')
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _check_replaceable(model: Module, params: set[Tensor]) -> None:
    for name, param in model.named_parameters():
        if param in params and not torch_internals.can_replace_in_place(param):
            raise ValueError(
                f"offload_parameters: something else refers to the parameter {name!r}, such as a view of it, "
                "an earlier output of the model or torch.compile. Call this right after loading the model"
            )


def _peak_bytes(blocks: list[list[Tensor]]) -> int:
    """Weights that torch allocated on the host are freed block by block. Those mapped from a file free nothing."""
    peak = taken = 0
    for params in blocks:
        taken += offsets(params)[-1]
        peak = max(peak, taken)
        taken -= sum(size_in_bytes(each) for each in params if each.is_cpu and each.untyped_storage().resizable())
    return peak


def _move(params: list[Tensor], ring: Ring) -> None:
    block = ring.add(params)
    for number, param in enumerate(params):
        values = Values(ring.gpu.device, Place(ring, block, number))
        stand_in = OffloadedTensor.of(values, torch.empty_like(param, device="meta"))
        stand_in.on_host().copy_(param)
        # The same object, so that tied weights stay tied and an optimizer that holds it still trains it.
        torch_internals.replace_in_place(param, Parameter(stand_in, param.requires_grad))


def _save_from_host(module: Module, saved: dict[str, Any], prefix: str, metadata: object) -> None:
    for name, param in module.named_parameters(prefix.removesuffix("."), recurse=False, remove_duplicate=False):
        # With `keep_vars`, the parameter itself is asked for.
        if (value := saved.get(name)) is not param and isinstance(value, OffloadedTensor):
            saved[name] = value.on_host()


@torch_internals.disable_dynamo
def _before_forward(model: Module, inputs: object) -> None:
    # A copy of the model has this hook too, and plain parameters.
    if model in _offloaded:
        conflicts.check_modules(model)
        if transfers := _offloaded[model]:
            transfers.ring.clear()


def _is_offloaded(model: Module) -> bool:
    return any(map(_offloaded.__contains__, model.modules()))


def check_wrapping(wrapper: Module, name: str, model: Module | None) -> None:
    """Raise if the model is offloaded and the wrapper would copy or shard its weights."""
    if model is not None and (error := conflicts.wrapper_error(type(wrapper))) and _is_offloaded(model):
        raise error


def _warn_about_other_optimizers(optimizer: Optimizer, *arguments: object) -> None:
    """Before their first step, which may well run out of GPU memory."""
    if not optimizer.state and any(
        "opforge_rule" not in group and OffloadedTensor in map(type, group["params"])
        for group in optimizer.param_groups
    ):
        warnings.warn(
            f"opforge: {type(optimizer).__name__} keeps its state on the GPU, and copies each of the weights of "
            'offload_parameters there and back, which is slow. Use an optimizer from opforge.optim, with offload="cpu"',
            stacklevel=1,
        )


@functools.cache
def _add_global_hooks() -> None:
    register_module_module_registration_hook(check_wrapping)
    register_optimizer_step_pre_hook(_warn_about_other_optimizers)
