"""Read the state that bitsandbytes' optimizers save, without that package."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from opforge import tensors
from opforge.optim.options import ParamGroup
from opforge.optim.state import State, values_for
from opforge.optim.updates import Update

_WRAPPED = "__bnb_optimizer_quant_state__"
_BLOCK_SIZES = (256, 2048)
"""The second is that of older releases."""
_CHUNK = 1 << 20
_ONLY_FOR_ADEMAMIX = ("alpha", "t_alpha", "t_beta3")


def wrote(states: Iterable[Any]) -> bool:
    return any(isinstance(state, dict) and ("state1" in state or _WRAPPED in state) for state in states)


def group_for(update: Update, saved: ParamGroup) -> ParamGroup:
    """The saved group as one of ours."""
    implied = update.from_bitsandbytes(saved) if update.from_bitsandbytes and "betas" in saved else None
    if implied is None:
        raise ValueError(f"the state_dict is for an optimizer of bitsandbytes that does not take {update.name}'s steps")
    unused = {*_ONLY_FOR_ADEMAMIX, "eps"}.difference(update.hyperparameters)
    return {name: value for name, value in saved.items() if name not in unused} | implied


def in_float32(where: str, saved: State, param: Tensor, update: Update) -> State:
    """One parameter's state under our names. bitsandbytes numbers the moments as `Slot.moment` does."""
    state = {name: value for name, value in saved.items() if name != _WRAPPED}
    state |= saved[_WRAPPED] if isinstance(saved.get(_WRAPPED), dict) else {}
    slots = {slot.moment: slot.name for slot in update.slots if not slot.when}
    # Its LAMB and LARS have the norm of the update beside the moments.
    if "unorm_vec" in state or [n for n in (1, 2) if f"state{n}" in state] != list(slots):
        raise ValueError(f"{where} has bitsandbytes' {', '.join(state)}: it is not for {update.name}")
    for number, name in slots.items():
        codes, levels, scales = (state.pop(f"{key}{number}", None) for key in ("state", "qmap", "absmax"))
        if not isinstance(codes, Tensor) or codes.shape != param.shape:
            raise ValueError(
                f"{where}['state{number}'] must be a tensor of its parameter's shape, {tuple(param.shape)}"
            )
        # Its kernels go through memory as if it were contiguous, whatever the strides say.
        codes = values_for(codes.device, name, codes).permute(tensors.dense_order(codes) or [*range(codes.dim())])
        if codes.is_floating_point() and scales is None:
            state[name] = codes.reshape(param.shape)
        else:
            moving = state[slots[1]].view(-1) if number == 2 else None
            state[name] = _decoded(f"{where}['state{number}']", codes.flatten(), levels, scales, moving).view(
                param.shape
            )
    return state


def _decoded(subject: str, codes: Tensor, levels: Any, scales: Any, first_moment: Tensor | None) -> Tensor:
    """A second moment that was rounded to zero beside a `first_moment` is raised, or the weight would jump."""
    is_valid = codes.dtype == torch.uint8 and all(map(_is_finite_vector, (levels, scales))) and len(levels) == 256
    sizes = [size for size in _BLOCK_SIZES if is_valid and len(scales) == -(-len(codes) // size)]
    if not sizes:
        raise ValueError(
            f"{subject} is damaged: it needs uint8 codes, a qmap of 256 values and an absmax for each block"
        )
    levels, scales = (each.to(codes.device, torch.float32) for each in (levels, scales))
    values = torch.empty(len(codes), dtype=torch.float32, device=codes.device)
    least = torch.where(levels > 0, levels, 1).min() / 2
    for start in range(0, len(codes), _CHUNK):
        part = slice(start, start + _CHUNK)
        own = levels[codes[part].int()]
        if first_moment is not None:
            own = torch.where((own == 0) & (first_moment[part] != 0), least, own)
        own_scales = scales[start // sizes[0] : (start + _CHUNK) // sizes[0]]
        values[part] = own * own_scales.repeat_interleave(sizes[0])[: len(own)]
    return values


def _is_finite_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 1 and value.is_floating_point() and bool(value.isfinite().all())
