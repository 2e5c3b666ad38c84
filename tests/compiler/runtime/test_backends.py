"""The choice of backend and threads."""

import importlib.util
import os
import re

import pytest
import torch
from support.processes import run

from opforge import optim
from opforge.compiler import describe
from opforge.compiler.runtime import backends

CPU = torch.device("cpu")
STEP = """
import torch, opforge.optim
param = torch.zeros(1 << 21, device={!r}); param.grad = torch.ones_like(param)
optimizer = opforge.optim.SGD([param], lr=1.0)
def step():
    before = param[-1].item()
    optimizer.step()
    assert param[-1].item() == param[0].item() == before - 1
step(); step()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_step():
    fork = "import os, signal\nif not os.fork(): signal.alarm(20); step(); os._exit(0)\nassert os.wait()[1] == 0"
    run("-c", STEP.format("cpu") + fork, OPFORGE_THREADS=2)


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("triton_first", [True, False])
def test_beside_tritons_llvm(triton_first):
    triton = "\nimport torch; assert torch.compile(lambda x: x * 2 + 1)(torch.ones(9, device='cuda')).sum() == 27\n"
    code = triton + STEP.format("cuda") if triton_first else STEP.format("cuda") + triton + STEP.format("cpu")
    assert "eager" not in run("-c", code, toolchain=True, accelerator="cuda").stdout


def test_describe(device, monkeypatch):
    assert describe(device).startswith(f"compiled for the {'CPU' if device == CPU else 'GPU'}")
    assert "does not generate code for meta" in describe(torch.device("meta"))
    monkeypatch.setenv("OPFORGE_BACKEND", "eager")
    assert describe(device) == "eager PyTorch, because OPFORGE_BACKEND=eager is set"


def test_float64_says_why_it_is_eager(caplog):
    backends.announce_eager.cache_clear()
    param = torch.zeros(3, dtype=torch.float64)
    param.grad = torch.ones_like(param)
    optim.SGD([param]).step()
    assert "float64" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"), [("OPFORGE_BACKEND", "triton"), ("OPFORGE_THREADS", "0"), ("OPFORGE_THREADS", "many")]
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        describe(CPU)


STEPS = """
import torch, opforge.optim
params = [torch.zeros(3) for _ in range(2)]
optimizer = opforge.optim.SGD(params, lr=1.0)
for step in range(4):
    params[0].grad, params[1].grad = torch.ones(3), torch.ones(3) if step % 2 else None
    optimizer.step()
assert [param[0].item() for param in params] == [-4, -2]
"""


def test_where_the_stub_cannot_check_python_does_and_says_so_once():
    output = run("-c", "import torch; del torch._neg_view" + STEPS).stdout
    assert output.count("checking tensors in Python") == 1
    assert "_neg_view" in output


def test_opforge_debug_prints_plans_and_ir():
    output = run("-c", STEPS, OPFORGE_DEBUG=1).stdout
    assert "sgd: plan\nentries: 2 of (param, grad) on cpu" in output
    assert "checked by: the host stub" in output
    assert "define void @work(" in output


def test_each_kernel_is_named_once_at_info():
    output = run("-c", "import logging; logging.basicConfig(level='INFO')" + STEP.format("cpu") * 2).stdout
    assert len(re.findall(r"sgd: compiled for the CPU .* in \d+ ms", output)) == 1
