"""DeepSpeed's optimizer classes on our ops."""

import inspect
import re

import pytest
import torch
from support import references
from support.numerics import assert_rounds_to, assert_same, parameters, step_together, twins

from opforge import optim

pytestmark = pytest.mark.deepspeed
RATES = {"lr": 0.05, "weight_decay": 0.1}


@pytest.fixture
def classes(monkeypatch, request):
    from deepspeed.accelerator import get_accelerator
    from deepspeed.ops import adagrad, adam, lamb

    if not torch.cuda.is_available():
        # Up to 0.14.0 it assumes a GPU even then, for a flag that no op reads.
        monkeypatch.setattr(type(get_accelerator()), "IntTensor", torch.IntTensor)

    found = vars(adagrad) | vars(adam) | vars(lamb)
    return found | vars(pytest.importorskip("deepspeed.ops.lion")) if "Lion" in request.node.name else found


CASES = [
    ("DeepSpeedCPUAdam", {}, torch.optim.AdamW),
    ("DeepSpeedCPUAdam", {"adamw_mode": False}, torch.optim.Adam),
    ("FusedAdam", {}, torch.optim.AdamW),
    ("FusedAdam", {"adam_w_mode": False}, torch.optim.Adam),
    ("DeepSpeedCPUAdagrad", {}, torch.optim.Adagrad),
    ("DeepSpeedCPULion", {"betas": (0.9, 0.99)}, references.Lion),
    ("FusedLion", {"betas": (0.9, 0.99)}, references.Lion),
]


@pytest.mark.parametrize(("name", "arguments", "reference"), CASES)
def test_matches_float64(classes, device, name, arguments, reference):
    if "CPU" in name and device.type != "cpu":
        pytest.skip("a host optimizer")
    params = parameters(device)
    exact = twins(params, torch.float64)
    step_together(classes[name](params, **RATES, **arguments), reference(exact, **RATES), steps=4)
    for param, value in zip(params, exact, strict=True):
        assert_rounds_to(param, value, steps=4)


@pytest.mark.parametrize(
    ("key", "value"),
    [("lr", "1e-5"), ("lr", (0.1,)), ("weight_decay", "0.1"), ("eps", (1e-30, 1e-3))],
)
@pytest.mark.parametrize("name", sorted({name for name, _, _ in CASES} | {"FusedLamb"}))
def test_a_wrong_setting_is_named_with_its_value(classes, backend, name, key, value, monkeypatch):
    if ("CPU" in name and backend.type != "cpu") or ("Lion" in name and key == "eps"):
        pytest.skip("it has no such case")
    monkeypatch.setattr("cpuinfo.get_cpu_info", dict)
    params = parameters(backend, shapes=[(3,), (5,)])
    before, optimizer = twins(params), classes[name](params, **{key: value})
    with pytest.raises(TypeError, match=f"{key} must be a number, not {re.escape(repr(value))}"):
        optimizer.step()
    assert_same(params, before)


def test_sparse_adagrad(classes):
    embedding = torch.nn.Embedding(50, 7, sparse=True)
    exact = embedding.weight.detach().double()
    optimizer, reference = (
        classes["DeepSpeedCPUAdagrad"](embedding.parameters(), lr=0.05),
        torch.optim.Adagrad([exact], lr=0.05),
    )
    for rows in ([1, 7, 7, 30], [0, 7, 49]):
        embedding.zero_grad()
        embedding(torch.tensor(rows)).sin().sum().backward()
        embedding.weight.grad = embedding.weight.grad.coalesce()
        exact.grad = embedding.weight.grad.to_dense().double()
        optimizer.step()
        reference.step()
    assert_rounds_to(embedding.weight, exact, steps=2)


def test_the_copying_step(classes):
    params = parameters(shapes=[(9001,)])
    optimizer, copy = classes["DeepSpeedCPUAdam"](params), torch.zeros(9001, dtype=torch.bfloat16)
    arguments = inspect.signature(optimizer.step).parameters
    if "bf16_copy" in arguments:
        optimizer.step(
            grad_scale=0.5, bf16_copy=(1000, lambda _, start, count: copy[start : start + count], lambda *_: None)
        )
    elif "fp16_param_groups" in arguments:
        optimizer.step(fp16_param_groups=(copy := copy.half()))
    else:
        pytest.skip("this DeepSpeed has no copying step")
    assert_same(copy, params[0].detach().to(copy.dtype))


@pytest.mark.parametrize("name", ["DeepSpeedCPUAdam", "FusedAdam"])
def test_our_adamw_continues_from_their_state_dict(classes, name):
    params = parameters()
    exact = twins(params, torch.float64)
    theirs, reference = classes[name](params, **RATES), torch.optim.AdamW(exact, **RATES)
    step_together(theirs, reference, steps=3)
    ours = optim.AdamW(params)
    ours.load_state_dict(theirs.state_dict())
    step_together(ours, reference, steps=2)
    for param, value in zip(params, exact, strict=True):
        assert_rounds_to(param, value, steps=5)
    with pytest.raises(ValueError, match="bias_correction=False"):
        ours.load_state_dict(classes[name](params, bias_correction=False).state_dict())
