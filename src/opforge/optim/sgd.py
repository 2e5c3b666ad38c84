"""SGD."""

from __future__ import annotations

import torch
from torch import Tensor
from typing_extensions import Unpack

from opforge.optim.base import CompiledOptimizer, Params
from opforge.optim.options import Options, ParamGroup, is_zero
from opforge.optim.updates import Slot, Update
from opforge.rules.sgd import sgd


def _flags(group: ParamGroup) -> dict[str, bool]:
    return {"decays": not is_zero(group["weight_decay"]), "nesterov": bool(group["nesterov"])}


class SGD(CompiledOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` in one pass over memory, with the same arguments and defaults.

    With momentum its state also has a `step`, which torch's class ignores. `opforge.optim`
    describes the further options.
    """

    _update = Update(
        "sgd",
        sgd,
        hyperparameters=("lr", "momentum", "dampening", "weight_decay"),
        slots=(Slot("momentum_buffer", when="momentum", set_by_first_step=True, moves_weights=True),),
        flags=_flags,
        sparse_unless="weight_decay",
        is_linear=True,
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, options)
        # Only here, as in torch: a group may do without momentum, and a schedule may take it to zero.
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
