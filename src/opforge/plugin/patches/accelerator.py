"""accelerate, and so the Trainer: clip float16 gradients that are still scaled, and notice a swapped optimizer."""

from __future__ import annotations

import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from opforge.plugin import chosen_optimizer
from opforge.plugin.patches import engine

# These have their own way to clip.
_OTHER_ENGINES = ("DEEPSPEED", "MEGATRON_LM", "XLA")


def patch(module: ModuleType) -> None:
    accelerator = getattr(module, "Accelerator", None)
    for name, wrap in (("clip_grad_norm_", _clipping_scaled_gradients), ("_prepare_deepspeed", _noticing_a_swap)):
        if original := getattr(accelerator, name, None):
            setattr(accelerator, name, functools.wraps(original)(wrap(original)))


def _noticing_a_swap(original: Callable[..., Any]) -> Callable[..., Any]:
    def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        started = getattr(getattr(self, "deepspeed_engine_wrapped", None), "engine", None)
        for asked in args:
            if isinstance(asked, torch.optim.Optimizer) and (used := getattr(started, "basic_optimizer", None)):
                engine.warn_about_swap(asked, used)
        return result

    return prepare


def _clipping_scaled_gradients(original: Callable[..., Any]) -> Callable[..., Any]:
    """The Trainer calls this on every step, if only to log the norm, and accelerate first unscales the gradients.

    GradScaler refuses that for float16, where small ones would become zero. Our step unscales them in float32.
    """

    def clip(self: Any, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        if chosen_optimizer():
            _warn_if_chosen_too_late()
        optimizers = getattr(self, "_optimizers", [])
        scaled = list(filter(_keeps_gradients_scaled, optimizers))
        if not scaled or not _has_grad_scaler(self):
            return original(self, parameters, max_norm, norm_type)
        self.unscale_gradients([optimizer for optimizer in optimizers if optimizer not in scaled])
        still_scaled = {param for optimizer in scaled for group in optimizer.param_groups for param in group["params"]}
        params = [parameters] if isinstance(parameters, Tensor) else parameters
        grads = [(param.grad, param in still_scaled) for param in params if param.grad is not None]
        return _clip(grads, self.scaler, float(max_norm), float(norm_type))

    return clip


def _warn_if_chosen_too_late() -> None:
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer and not hasattr(trainer.get_optimizer_cls_and_kwargs, "__wrapped__"):
        warnings.warn("OPFORGE_OPTIMIZER is not used, because it was set after the Trainer was imported", stacklevel=1)


def has_whole_gradients(state: Any) -> bool:
    """Whether, under this accelerator or its state, the parameters' gradients are all that a norm needs."""
    is_fsdp1 = state.distributed_type == "FSDP" and not getattr(state, "is_fsdp2", False)
    return not is_fsdp1 and state.distributed_type not in _OTHER_ENGINES


def _has_grad_scaler(accelerator: Any) -> bool:
    is_scaled = accelerator.native_amp and accelerator.mixed_precision == "fp16" and accelerator.scaler
    return bool(is_scaled) and has_whole_gradients(accelerator)


def unwrapped(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _keeps_gradients_scaled(optimizer: Any) -> bool:
    optimizer = unwrapped(optimizer)
    if not engine.is_ours(optimizer) or not optimizer._unscales():
        return False
    return any(param.dtype == torch.float16 for group in optimizer.param_groups for param in group["params"])


@torch.no_grad()
def _clip(grads: list[tuple[Tensor, bool]], scaler: Any, limit: float, order: float) -> Tensor:
    """`clip_grad_norm_` for gradients of which some are scaled. It returns their norm without the scale."""
    if not grads:
        return torch.zeros(())
    scale = scaler.scale(torch.ones((), device=grads[0][0].device))
    # In float32, because the norm of scaled gradients is often past float16's range.
    norms = torch.stack([_norm(grad, order).to(scale.device) for grad, _ in grads])
    scaled = [is_scaled for _, is_scaled in grads]
    norms /= scale if all(scaled) else torch.where(torch.tensor(scaled, device=scale.device), scale, 1.0)
    total: Tensor = torch.linalg.vector_norm(norms, order)
    if limit < math.inf:
        factor = (limit / (total + 1e-6)).clamp(max=1.0)
        for grad, _ in grads:
            grad.mul_(factor.to(grad.device))
    return total


def _norm(grad: Tensor, order: float) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else grad
    norm: Any = torch.linalg.vector_norm(values, order, dtype=torch.promote_types(grad.dtype, torch.float32))
    whole: Tensor = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
    return whole
