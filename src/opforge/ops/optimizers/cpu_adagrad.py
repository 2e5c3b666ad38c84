"""cpu_adagrad: Adagrad for ZeRO-Offload. As upstream, the functions return 0 and ignore a negative weight decay."""

from __future__ import annotations

from torch import Tensor

from opforge.compiler import elementwise
from opforge.ops.optimizers import graphs
from opforge.ops.optimizers.calls import CONVERSION_ERRORS, OptimizerTable, check_numbers, copying, with_copy

__all__ = ["adagrad_update", "adagrad_update_copy", "create_adagrad", "destroy_adagrad"]

_created = OptimizerTable[None]("cpu_adagrad")
destroy_adagrad = _created.destroy


def create_adagrad(optimizer_id: int, lr: float, eps: float, weight_decay: float, should_log: bool) -> int:
    _created[optimizer_id] = None
    return 0


def adagrad_update(
    optimizer_id: int,
    step: int,
    lr: float,
    eps: float,
    weight_decay: float,
    param: Tensor,
    grad: Tensor,
    exp_avg_sq: Tensor,
    copy: Tensor | None = None,
) -> int:
    """For a sparse gradient, DeepSpeed passes the values of the rows that it touches."""
    _created.require(optimizer_id)
    try:
        graph = graphs.adagrad_update(bool(weight_decay > 0), copy is not None)
        elementwise(
            "cpu_adagrad", with_copy("cpu_adagrad", (param, grad, exp_avg_sq), copy), (graph,), (lr, eps, weight_decay)
        )
    except CONVERSION_ERRORS:
        check_numbers("cpu_adagrad", lr=lr, eps=eps, weight_decay=weight_decay)
        raise
    return 0


adagrad_update_copy = copying("cpu_adagrad", adagrad_update, param_index=5)
