"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from opforge.optim.base import CompiledOptimizer, Params
from opforge.optim.options import Options, ParamGroup, is_zero
from opforge.optim.updates import Slot, Update
from opforge.rules.adam import adam


def _flags(group: ParamGroup) -> dict[str, bool]:
    return {"decoupled": bool(group["decoupled_weight_decay"]) or is_zero(group["weight_decay"])}


def _from_bitsandbytes(group: ParamGroup) -> ParamGroup | None:
    """Its Adam decouples the decay too. Only AdEMAMix has an `alpha`."""
    return None if group.get("alpha") else {"decoupled_weight_decay": True, "amsgrad": False}


class Adam(CompiledOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` in one pass over memory, with the same arguments, defaults and state.

    `foreach`, `fused` and `capturable` are accepted and choose nothing; `differentiable` is refused.
    `opforge.optim` describes the further options.
    """

    _update = Update(
        "adam",
        adam,
        hyperparameters=("lr", "betas", "eps", "weight_decay"),
        slots=(
            Slot("exp_avg", moment=1),
            Slot("exp_avg_sq", moment=2),
            Slot("max_exp_avg_sq", when="amsgrad", moment=2),
        ),
        flags=_flags,
        from_bitsandbytes=_from_bitsandbytes,
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, options)


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`: `Adam` with the weight decay applied to the weights, not added to the gradient."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            **options,
        )

    def _reinterpreted(self, saved_groups: list[ParamGroup]) -> list[str]:
        coupled = any(group["weight_decay"] and not group.get("decoupled_weight_decay", True) for group in saved_groups)
        return ["the state_dict has decoupled_weight_decay=False, but its weight_decay is now decoupled"] * coupled

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # As in torch, an AdamW stays one when it loads the state of an Adam.
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
