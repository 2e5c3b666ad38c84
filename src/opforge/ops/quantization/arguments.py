"""What quantizer and fp_quantizer share: the checks of their arguments, and the keys of stochastic rounding."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from opforge.ops.opaque import untraced

REALS = (torch.float16, torch.bfloat16, torch.float32)
BYTES = (torch.int8, torch.uint8)


def check_size(op: str, name: str, tensor: Tensor, expected: int, why: str) -> None:
    if tensor.numel() != expected:
        raise ValueError(f"{op}: {name} has {tensor.numel()} elements, but must have {expected} for {why}")


def positive(op: str, name: str, number: int) -> int:
    try:
        whole = operator.index(number)
    except TypeError:
        raise TypeError(f"{op}: {name} must be a whole number, not {number!r}") from None
    if whole < 1:
        raise ValueError(f"{op}: {name} must be positive, not {whole}")
    return whole


def exact_quotient(op: str, total: int, things: str, name: str, parts: int) -> int:
    """total / parts. DeepSpeed's kernels drop a remainder, and leave that much of their output unwritten."""
    if total == parts == 0:
        return 0
    if total % positive(op, name, parts):
        raise ValueError(f"{op}: the number of {things} ({total}) must be divisible by {name} ({parts})")
    return total // operator.index(parts)


@untraced
def random_keys() -> tuple[int, ...]:
    """From torch's CPU generator, so that torch.manual_seed repeats them and no GPU is waited for."""
    return tuple(torch.randint(1 << 32, (2,), device="cpu").tolist())
