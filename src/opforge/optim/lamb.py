"""LAMB."""

from __future__ import annotations

from torch import Tensor
from typing_extensions import Unpack

from opforge.optim.base import CompiledOptimizer, Params
from opforge.optim.options import Options
from opforge.optim.updates import Slot, Stage, Update
from opforge.rules.lamb import SQUARES, lamb


class Lamb(CompiledOptimizer):
    """Adam for large batches: each tensor moves by `lr` times its own norm.

        update = m / (sqrt(v) + eps) + weight_decay * param    # m, v: Adam's corrected moments
        param = param - lr * norm(param) / norm(update) * update

    The ratio is 1 where either norm is 0. This follows You et al., arXiv:1904.00962; DeepSpeed's
    FusedLamb also clamps the ratio and corrects the bias outside it. `opforge.optim` describes the
    further options.
    """

    _update = Update(
        "lamb",
        lamb,
        hyperparameters=("lr", "betas", "eps", "weight_decay"),
        slots=(Slot("exp_avg", moment=1), Slot("exp_avg_sq", moment=2)),
        stages=(Stage(sums=SQUARES),),
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, options)
