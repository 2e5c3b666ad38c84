"""Lion."""

from __future__ import annotations

from torch import Tensor
from typing_extensions import Unpack

from opforge.optim.base import CompiledOptimizer, Params
from opforge.optim.options import Options, ParamGroup
from opforge.optim.updates import Slot, Update
from opforge.rules.lion import lion


def _from_bitsandbytes(group: ParamGroup) -> ParamGroup | None:
    """Its RMSprop and Adagrad have an epsilon, and its SGD has a dampening of zero in place of the second beta."""
    return {} if not group.get("eps") and group["betas"][1] else None


class Lion(CompiledOptimizer):
    """Moves each weight by `lr` against the sign of a blend of its momentum and gradient.

        param = param * (1 - lr * weight_decay) - lr * sign(beta1 * exp_avg + (1 - beta1) * grad)
        exp_avg = beta2 * exp_avg + (1 - beta2) * grad

    It keeps half of Adam's state, and wants a rate 3 to 10 times smaller. Unlike in DeepSpeed's
    kernels, sign(0) is 0. See Chen et al., arXiv:2302.06675, and `opforge.optim` for further options.
    """

    _update = Update(
        "lion",
        lion,
        hyperparameters=("lr", "betas", "weight_decay"),
        slots=(Slot("exp_avg", moment=1),),
        from_bitsandbytes=_from_bitsandbytes,
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}, options
        )
