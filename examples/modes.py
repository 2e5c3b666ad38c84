"""Estimate the memory of each kind of offload, and choose the fastest that fits a card."""

from typing import NamedTuple

_GIB = 2**30
_SPARE = _GIB
"""For the libraries' workspaces, and the gaps in the allocator's memory."""
_ACTIVATIONS = 35
"""About how many numbers a layer keeps for backward, for each token and unit of width."""
_LOGIT_BYTES = 14
"""The logits, their float32 copy, its log-softmax and a gradient."""


class Mode(NamedTuple):
    name: str
    meaning: str
    gpu_bytes: float
    host_bytes: float

    def __str__(self):
        return f"{self.name} ({self.meaning}) needs about {self.gpu_bytes / _GIB:.1f} GiB on the GPU"


def estimate(model, tokens, state_bits, checkpoints):
    """From the fastest mode to the slowest. `tokens` is the number in a backward pass."""
    config, size = model.config.get_text_config(), model.dtype.itemsize
    count, layers = model.num_parameters(), config.num_hidden_layers
    weights, largest = count * size, max(each.numel() for each in model.parameters()) * size
    # Two moments, and for 16-bit weights either a float32 master or a byte of remainder.
    state = count * ((2.06 + (size == 2)) if state_bits == 8 else (8 + 4 * (size == 2)))
    row, logits = config.hidden_size * size, config.vocab_size * _LOGIT_BYTES
    # With checkpoints, the logits are gone by the time that a layer is computed again.
    a_token = layers * row + max(_ACTIVATIONS * row, logits) if checkpoints else layers * _ACTIVATIONS * row + logits
    always = _SPARE + tokens * a_token
    in_transit, ring = 4 * largest, 3 * max(largest, weights / layers)
    return [
        Mode("none", "all on the GPU", always + 2 * weights + state, 0),
        Mode("state", "the optimizer's state on the host", always + 2 * weights, state),
        Mode("gradients", "the gradients there too", always + weights + in_transit, state + weights),
        Mode("parameters", "the weights there too", always + ring + in_transit, state + 2 * weights),
    ]


def choose(modes, free):
    """The first mode that fits in `free` bytes, and why. Raises ValueError if there is none."""
    reasons = [f"The GPU has {free / _GIB:.1f} GiB free."]
    for mode in modes:
        if mode.gpu_bytes <= free:
            reasons.append(f"{mode} and {mode.host_bytes / _GIB:.1f} GiB on the host: it is the fastest that fits.")
            return mode, "\n  ".join(reasons)
        reasons.append(f"{mode}: too much.")
    raise ValueError("\n  ".join(reasons))
