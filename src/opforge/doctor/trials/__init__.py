"""Run each op that we serve on a small input, and check its answer.

Each module here has `TRIALS`, by op name. A trial raises ArithmeticError if the answer is wrong.
"""

from __future__ import annotations

from opforge import ops
from opforge.doctor.trials import layers, optimizers, plumbing, quantizers

TRIALS = optimizers.TRIALS | plumbing.TRIALS | quantizers.TRIALS | layers.TRIALS


def check(name: str, accelerator: str) -> str:
    """Return what ran the op, or raise."""
    TRIALS[name](ops.load(name), ops.device_of(name, accelerator))
    return ops.describe(name, accelerator)
