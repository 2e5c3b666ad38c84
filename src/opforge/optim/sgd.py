"""SGD."""

from __future__ import annotations

import torch
from torch import Tensor
from typing_extensions import Unpack

from opforge.optim.base import CompiledOptimizer, Params
from opforge.optim.options import Options, ParamGroup, is_zero
from opforge.optim.updates import Slot, Update
from opforge.rules.sgd import sgd
from opforge.torch_internals import sparse_parts


def _flags(group: ParamGroup) -> dict[str, bool]:
    return {"decays": not is_zero(group["weight_decay"]), "nesterov": bool(group["nesterov"])}


def _rows(sparse: Tensor) -> int:
    return sparse_parts(sparse)[1].shape[0]


def _on_sparse_tensors(
    grad: Tensor,
    lr: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    momentum_buffer: Tensor | None = None,
    step: Tensor | None = None,
    **unused: object,
) -> tuple[Tensor, float, dict[str, Tensor]]:
    if momentum_buffer is None:
        return grad, -lr, {}
    is_first = dampening and step == 0 and not momentum_buffer.coalesce().values().any()
    grad = grad if grad.is_cuda else grad.coalesce()
    velocity = (momentum * momentum_buffer).add(grad, alpha=1 if is_first else 1 - dampening)
    # Unlike torch's, the buffer does not grow with each gradient that a row has had. Merging rows on a GPU waits
    # for the GPU, so there they are merged only when their number passes a power of two.
    if not grad.is_cuda or _rows(velocity).bit_length() > _rows(momentum_buffer).bit_length():
        velocity = velocity.coalesce()
    return grad.add(velocity, alpha=momentum) if nesterov else velocity, -lr, {"momentum_buffer": velocity}


class SGD(CompiledOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` in one pass over memory, with the same arguments and defaults.

    With momentum its state also has a `step`, which torch's class ignores. `opforge.optim`
    describes the further options.
    """

    _update = Update(
        "sgd",
        sgd,
        hyperparameters=("lr", "momentum", "dampening", "weight_decay"),
        slots=(Slot("momentum_buffer", when="momentum", set_by_first_step=True, moves_weights=True, moment=1),),
        flags=_flags,
        sparse_unless="weight_decay",
        linear=_on_sparse_tensors,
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
