"""fused_adam: Adam on a list of tensors, on the GPU or the CPU."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from opforge.ops.optimizers import graphs
from opforge.ops.optimizers.calls import CONVERSION_ERRORS, check_adam_scalars, check_numbers, update_lists

__all__ = ["multi_tensor_adam"]


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Mode 0 adds the decay to the gradient and mode 1 is AdamW. Upstream never reads `noop_flag` either."""
    if mode not in (0, 1):
        raise ValueError(f"fused_adam: mode must be 0 (Adam) or 1 (AdamW), not {mode!r}")
    corrects = bool(bias_correction)
    try:
        check_adam_scalars("fused_adam", step, beta1, beta2, corrects)
        graph = graphs.adam_update("fused_adam", mode == 1 or weight_decay == 0.0, corrects, False)
        update_lists(graph, tensor_lists, (step, lr, beta1, beta2, eps, weight_decay, 1.0))
    except CONVERSION_ERRORS:
        check_numbers("fused_adam", step=step, lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay)
        raise
