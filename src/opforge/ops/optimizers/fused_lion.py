"""fused_lion: Lion on a list of tensors, on the GPU or the CPU."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from opforge.ops.optimizers import graphs
from opforge.ops.optimizers.calls import CONVERSION_ERRORS, check_numbers, update_lists

__all__ = ["multi_tensor_lion"]


def multi_tensor_lion(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    step: int,
    weight_decay: float,
) -> None:
    try:
        update_lists(graphs.lion_update("fused_lion", False), tensor_lists, (lr, beta1, beta2, weight_decay))
    except CONVERSION_ERRORS:
        check_numbers("fused_lion", lr=lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay)
        raise
