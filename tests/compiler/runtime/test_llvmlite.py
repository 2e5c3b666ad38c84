"""Releases of llvmlite, and numba, which uses the same LLVM in the same process."""

import importlib.util

import pytest
from support.processes import run

STEP = """
import torch, opforge.optim
param = torch.ones(1000, dtype=torch.{}); param.grad = torch.ones_like(param)
opforge.optim.SGD([param], lr=0.25).step()
assert param.eq(0.75).all()
"""
NUMBA = """
import numba, numpy
assert numba.njit(lambda x: (x * 2).sum())(numpy.ones(9, "{}")) == 18
"""


@pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs numba, which ./dev matrix installs")
@pytest.mark.parametrize("order", [(NUMBA, STEP), (STEP, NUMBA)], ids=["numba first", "opforge first"])
def test_in_turns_with_numba(order):
    second = {NUMBA: "float64", STEP: "bfloat16"}
    code = "".join(part.format("float32") for part in order) + "".join(part.format(second[part]) for part in order)
    assert "eager" not in run("-c", code).stdout


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ("import sys; sys.modules['llvmlite'] = None", "llvmlite"),
        ("import llvmlite.binding as b; del b.create_pass_builder", "older than 0.44. Upgrade it, together with numba"),
        ("import llvmlite.binding as b; del b.create_mcjit_compiler", "'llvmlite.binding' has no attribute"),
        ("import llvmlite.binding as b; b.parse_assembly = lambda: None", "TypeError"),
    ],
    ids=["absent", "too old", "a name is gone", "a signature has changed"],
)
def test_with_an_unusable_llvmlite_the_eager_backend_says_why_once(damage, reason):
    output = run("-c", damage + STEP.format("float32") * 2).stdout
    assert output.count("eager PyTorch backend") == 1
    assert reason in output
