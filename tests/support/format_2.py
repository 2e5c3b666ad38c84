"""Wrote tests/data/state_format_2.pt and bitsandbytes_state.pt. Never write them again: add files for new formats."""

import copy

import torch

from support.eight_bit import MODES
from support.numerics import parameters, snapshot, step_together
from support.references import BASIC
from support.released import DATA


def _weights(params):
    return [param.detach().clone() for param in params]


def write_ours():
    """Each entry has the weights, a state_dict, the optimizer itself, a gradient, and all after one more step."""
    entries = {}
    for case, mode in [*((case, "bfloat16") for case in BASIC), *(("adamw", mode) for mode in MODES)]:
        (cls, arguments), (dtype, options) = BASIC[case], MODES[mode]
        params = parameters(dtype=dtype, shapes=[(131,), (9, 15)])
        params[1].data = params[1].data.t().contiguous().t()
        step_together(optimizer := cls(params, **arguments, **options, seed=7), steps=3)
        entry = {"weights": _weights(params), "state_dict": copy.deepcopy(optimizer.state_dict())}
        entry["optimizer"] = copy.deepcopy(optimizer)
        step_together(optimizer)
        entries[f"{cls.__name__} {mode}"] = entry | {"grads": [p.grad for p in params], "after": snapshot(optimizer)}
    torch.save(entries, DATA / "state_format_2.pt")


def write_bitsandbytes():
    """From bitsandbytes 0.51.0 on the CPU: the weights, its state_dict, a gradient, and its weights after that step."""
    from bitsandbytes import optim as peers

    entries, settings = {}, {"lr": 0.01, "weight_decay": 0.5, "min_8bit_size": 100}
    for name, arguments in {
        **{name: {} for name in ("Adam8bit", "AdamW8bit", "Lion8bit", "RMSprop8bit", "AdEMAMix8bit")},
        "SGD8bit": {"momentum": 0.9},
        "LAMB8bit": {},
    }.items():
        params = parameters(shapes=[(2, 256) if name == "AdEMAMix8bit" else (3, 100), (5,)])
        step_together(optimizer := getattr(peers, name)(params, **settings, **arguments), steps=5)
        entry = {"weights": _weights(params), "state_dict": copy.deepcopy(optimizer.state_dict())}
        step_together(optimizer)
        entries[name] = entry | {"grads": [param.grad for param in params], "after": _weights(params)}
    torch.save(entries, DATA / "bitsandbytes_state.pt")
