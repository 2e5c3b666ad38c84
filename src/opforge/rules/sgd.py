"""Stochastic gradient descent, with momentum as in torch.optim (after Sutskever et al., 2013)."""

from __future__ import annotations

import math

from opforge.compiler.language.vocabulary import Value, where


def sgd(
    param: Value,
    grad: Value,
    step: Value,
    lr: Value,
    momentum: Value,
    dampening: Value,
    weight_decay: Value,
    momentum_buffer: Value | None = None,
    *,
    decays: bool,
    nesterov: bool,
) -> dict[str, Value]:
    if decays:
        grad = grad + weight_decay * param
    if momentum_buffer is None:
        return {"param": param - lr * grad}
    # The first gradient enters undamped. torch has no count, so a buffer that someone has filled is used at any count.
    # Nothing equals NaN. Joining two comparisons instead makes a bfloat16 step a quarter slower on AVX2.
    is_first = momentum_buffer == where(step == 1, 0.0, math.nan)
    velocity = where(is_first, grad, momentum * momentum_buffer + (1 - dampening) * grad)
    direction = grad + momentum * velocity if nesterov else velocity
    return {"param": param - lr * direction, "momentum_buffer": velocity}
