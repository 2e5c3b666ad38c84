"""Adagrad."""

from __future__ import annotations

import torch
from torch import Tensor
from typing_extensions import Unpack

from opforge.optim.base import CompiledOptimizer, Params
from opforge.optim.options import Options, ParamGroup, is_8_bit, is_zero
from opforge.optim.updates import Slot, Update
from opforge.rules.adagrad import adagrad


def _flags(group: ParamGroup) -> dict[str, bool]:
    return {"decays": not is_zero(group["weight_decay"])}


class Adagrad(CompiledOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad` in one pass over memory, with the same arguments, defaults and state.

    `opforge.optim` describes the further options.
    """

    _update = Update(
        "adagrad",
        adagrad,
        hyperparameters=("lr", "lr_decay", "eps", "weight_decay"),
        slots=(Slot("sum", start="initial_accumulator_value", moment=2),),
        flags=_flags,
        sparse_unless="weight_decay",
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, options)
        # torch's class has its state from the start, and `share_memory` counts on that.
        if not self._offload:
            self._create_state()

    def share_memory(self) -> None:
        if any(map(is_8_bit, self.param_groups)):
            raise ValueError("state_bits=8 cannot share memory: processes that race would part codes from their scales")
        super().share_memory()
