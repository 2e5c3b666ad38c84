"""cpu_lion: Lion for ZeRO-Offload. As upstream, the functions return 0 and ignore a negative weight decay."""

from __future__ import annotations

from torch import Tensor

from opforge.compiler import elementwise
from opforge.ops.optimizers import graphs
from opforge.ops.optimizers.calls import CONVERSION_ERRORS, OptimizerTable, check_numbers, copying, with_copy

__all__ = ["create_lion", "destroy_lion", "lion_update", "lion_update_copy"]

_created = OptimizerTable[None]("cpu_lion")
destroy_lion = _created.destroy


def create_lion(optimizer_id: int, lr: float, beta1: float, beta2: float, weight_decay: float, should_log: bool) -> int:
    _created[optimizer_id] = None
    return 0


def lion_update(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    copy: Tensor | None = None,
) -> int:
    _created.require(optimizer_id)
    try:
        graph, tensors = (
            graphs.lion_update("cpu_lion", copy is not None),
            with_copy("cpu_lion", (param, grad, exp_avg), copy),
        )
        elementwise("cpu_lion", tensors, (graph,), (lr, beta1, beta2, max(weight_decay, 0.0)))
    except CONVERSION_ERRORS:
        check_numbers("cpu_lion", lr=lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay)
        raise
    return 0


lion_update_copy = copying("cpu_lion", lion_update, param_index=6)
