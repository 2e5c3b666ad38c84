"""cpu_adam: the optimizer behind ZeRO-Offload.

The updates all start with `(optimizer_id, step, lr, beta1, beta2, eps, weight_decay, bias_correction,
param, grad, exp_avg, exp_avg_sq)`. As upstream, they return 0 and ignore a negative weight decay.
"""

from __future__ import annotations

from torch import Tensor

from opforge.compiler import elementwise
from opforge.ops.optimizers import graphs
from opforge.ops.optimizers.calls import (
    CONVERSION_ERRORS,
    OptimizerTable,
    check_adam_scalars,
    check_numbers,
    copying,
    with_copy,
)
from opforge.scalars import check_flag

__all__ = [
    "adam_block_numel",
    "adam_copy_supported",
    "adam_grad_scale_supported",
    "adam_rollback",
    "adam_update",
    "adam_update_copy",
    "adam_update_scaled",
    "adam_update_scaled_copy",
    "create_adam",
    "destroy_adam",
]

_decoupled = OptimizerTable[bool]("cpu_adam")
destroy_adam = _decoupled.destroy


def create_adam(
    optimizer_id: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    adamw_mode: bool,
    should_log: bool,
) -> int:
    """Only `adamw_mode` is kept: each update passes its own hyperparameters."""
    check_flag("cpu_adam: adamw_mode", adamw_mode)
    _decoupled[optimizer_id] = bool(adamw_mode)
    return 0


def adam_update(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad_scale: float = 1.0,
    copy: Tensor | None = None,
) -> int:
    """Take one step on `grad * grad_scale`, and write the new weights to `copy` in the same pass."""
    try:
        decoupled = _decoupled[optimizer_id] or weight_decay <= 0.0
        check_adam_scalars("cpu_adam", step, beta1, beta2, bias_correction)
        graph = graphs.adam_update("cpu_adam", decoupled, bias_correction, copy is not None)
        scalars = step, lr, beta1, beta2, eps, 0.0 if weight_decay < 0.0 else weight_decay, grad_scale
        tensors = param, grad, exp_avg, exp_avg_sq
        elementwise("cpu_adam", tensors if copy is None else with_copy("cpu_adam", tensors, copy), (graph,), scalars)
    except CONVERSION_ERRORS:
        check_numbers(
            "cpu_adam",
            step=step,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            weight_decay=weight_decay,
            bias_correction=bias_correction,
            grad_scale=grad_scale,
        )
        raise
    return 0


adam_update_scaled = adam_update_scaled_copy = adam_update
adam_update_copy = copying("cpu_adam", adam_update, param_index=8)


def adam_rollback(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
) -> int:
    """Undo the update that had the same arguments."""
    try:
        weight_decay = max(weight_decay, 0.0)
        decoupled = _decoupled[optimizer_id] or weight_decay == 0
        check_adam_scalars("cpu_adam", step, beta1, beta2, bias_correction)
        if decoupled and lr * weight_decay == 1:
            raise ValueError("cpu_adam: a step with lr * weight_decay = 1 erased the weights and cannot be undone")
        graph = graphs.adam_rollback(decoupled, bias_correction)
        elementwise(
            "cpu_adam", (param, grad, exp_avg, exp_avg_sq), (graph,), (step, lr, beta1, beta2, eps, weight_decay)
        )
    except CONVERSION_ERRORS:
        check_numbers(
            "cpu_adam",
            step=step,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            weight_decay=weight_decay,
            bias_correction=bias_correction,
        )
        raise
    return 0


def adam_grad_scale_supported() -> bool:
    return True


def adam_copy_supported() -> bool:
    return True


def adam_block_numel() -> int:
    """A tensor may be cut anywhere: an element's result does not depend on its position."""
    return 1
