"""Run each op that we serve on a small input, and check its answer.

Each module here has `SELF_TESTS`, by op name. A self-test raises ArithmeticError if the answer is wrong.
"""

from __future__ import annotations

from opforge import ops
from opforge.doctor.report.self_tests import fastgen, injection, io, layers, optimizers, quantizers, sparse_attention

SELF_TESTS = optimizers.SELF_TESTS | io.SELF_TESTS | quantizers.SELF_TESTS | layers.SELF_TESTS
SELF_TESTS |= sparse_attention.SELF_TESTS | injection.SELF_TESTS | fastgen.SELF_TESTS


def check(name: str, accelerator: str) -> str:
    """Return what ran the op, or raise."""
    SELF_TESTS[name](ops.load(name), ops.device_of(name, accelerator))
    order = "DeepSpeed's own op if that builds, and otherwise " if ops.obstacle(name, accelerator) else ""
    return order + ops.describe(name, accelerator)
