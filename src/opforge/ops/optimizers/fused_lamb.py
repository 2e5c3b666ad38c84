"""fused_lamb: DeepSpeed's variant of LAMB on one tensor, on the GPU or the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from opforge.compiler import elementwise
from opforge.ops.opaque import untraced
from opforge.ops.optimizers import graphs
from opforge.ops.optimizers.calls import CONVERSION_ERRORS, check_adam_scalars, check_numbers, shaped_like
from opforge.rules.lamb import SQUARES

__all__ = ["lamb"]


@untraced
def lamb(
    param: Tensor,
    copy: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    max_coeff: float,
    min_coeff: float,
    eps: float,
    grad_scale: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> Tensor:
    """Step on `grad / grad_scale`, fill `copy` unless it is empty, and return the trust ratio."""
    if mode not in (0, 1):
        raise ValueError(f"fused_lamb: mode must be 0 (eps inside the root) or 1 (outside), not {mode!r}")
    if not grad_scale:
        raise ValueError("fused_lamb: grad_scale must not be 0")
    try:
        check_adam_scalars("fused_lamb", step, beta1, beta2, bool(bias_correction))
        wants_copy = copy.numel() > 0 and not (copy.device == param.device and copy.is_set_to(param))
        copies = [shaped_like("fused_lamb", param, copy)] if wants_copy else []
        measuring, stepping = graphs.lamb_stages(mode == 0, bool(bias_correction), wants_copy)
        tensors = [param, grad, exp_avg, exp_avg_sq]
        measure = elementwise.prepare("fused_lamb", tensors, (measuring,))
        ratio = torch.empty(1, dtype=torch.float32, device=param.device)
        update = elementwise.prepare("fused_lamb", [*tensors, *copies, ratio], (stepping,))

        scalars = (step, lr, beta1, beta2, eps, weight_decay, min_coeff, max_coeff, 1 / float(grad_scale))
        sums = measure(scalars)
        update(scalars, [sums[name].per_tensor for name in SQUARES])
    except CONVERSION_ERRORS:
        check_numbers(
            "fused_lamb",
            step=step,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            weight_decay=weight_decay,
            max_coeff=max_coeff,
            min_coeff=min_coeff,
            grad_scale=grad_scale,
        )
        raise
    return ratio
