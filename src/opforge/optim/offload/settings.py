"""The combinations that offload refuses."""

from __future__ import annotations

import torch

from opforge.optim.options import Options, ParamGroup, is_8_bit, is_float32
from opforge.optim.updates import Update
from opforge.torch_internals import is_dtensor


def wants_offload(optimizer: str, update: Update, options: Options) -> bool:
    target, gradients = options.get("offload"), options.get("offload_gradients", False)
    if target not in (None, "cpu"):
        raise ValueError(f'offload must be "cpu" or None, not {target!r}')
    if gradients not in (True, False):
        raise TypeError(f"offload_gradients must be True or False, not {gradients!r}")
    if target is None:
        if gradients:
            raise ValueError('offload_gradients needs offload="cpu"')
        return False
    if update.stages:
        raise ValueError(
            f'{optimizer} does not support offload="cpu": it needs the norm of a whole tensor before it updates it'
        )
    _check_precision({"master_weights": True, "stochastic_rounding": False, **options})
    return True


def _check_precision(group: ParamGroup) -> None:
    if is_8_bit(group):
        return
    if group["stochastic_rounding"]:
        raise ValueError(
            'offload="cpu" keeps float32 master weights, so it cannot be used with stochastic_rounding, '
            "unless state_bits=8"
        )
    if not is_float32(group):
        raise ValueError('offload="cpu" implies master_weights, which cannot be turned off unless state_bits is set')


def check_group(group: ParamGroup, gradients: bool) -> None:
    _check_precision(group)
    if not gradients:
        return
    if group["max_grad_norm"] is None:
        raise ValueError(
            "offload_gradients takes the gradients away from outside clipping, so it needs max_grad_norm: "
            'the limit, or float("inf") for none'
        )
    if any(map(is_dtensor, group["params"])):
        raise ValueError(
            'offload_gradients does not support FSDP2 or other DTensor parameters: use offload="cpu" alone'
        )
    if has_several_ranks():
        raise ValueError(
            "offload_gradients is for one process: DDP and FSDP need the gradients on the GPU to average them. "
            'Use offload="cpu" alone'
        )


def has_several_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
