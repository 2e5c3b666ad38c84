"""Gradients, groups and settings as training loops leave them."""

import copy

import pytest
import torch
from support import gpus
from support.numerics import assert_rounds_to, assert_same, parameters, snapshot, step_together, twins
from support.references import BASIC, pair

from opforge import optim


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 100.0}, {"offload": "cpu", "max_grad_norm": 100.0}])
@pytest.mark.parametrize("case", ["adamw", "sgd"])
def test_a_symbolic_zero_is_a_gradient_of_zeros(backend, case, options, monkeypatch):
    if backend.type == "cpu":
        gpus.Simulated().install(monkeypatch)
    (cls, arguments), params = BASIC[case], parameters(backend, shapes=[(5, 2), (3,)])
    symbolic, plain = (cls(each, **arguments, **options) for each in (params, twins(params)))
    for _ in range(2):
        params[0].grad = torch._efficientzerotensor(params[0].shape, device=backend)
        plain.param_groups[0]["params"][0].grad.zero_()
        for optimizer in (symbolic, plain) * 2:
            optimizer.step()
        step_together(symbolic, plain)
    assert_same(snapshot(symbolic), snapshot(plain))


GROUPS = {
    "the defaults": lambda optimizer, params: {**optimizer.defaults, "params": params},
    "a copy": lambda optimizer, params: {**optimizer.param_groups[0], "params": tuple(params)},
    "only parameters": lambda optimizer, params: {"params": iter(params)},
}


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("first", ["step", "state_dict", "load_state_dict"])
@pytest.mark.parametrize("case", BASIC)
def test_a_group_appended_by_hand_is_like_an_added_one(case, group, first):
    (cls, arguments), params = BASIC[case], parameters(dtype=torch.bfloat16, shapes=[(5,), (6,)])
    copies = twins(params)
    by_hand, added = (cls(each[:1], **arguments, max_grad_norm=1.0, master_weights=True) for each in (params, copies))
    step_together(by_hand, added)
    by_hand.param_groups[0]["max_grad_norm"] = added.param_groups[0]["max_grad_norm"] = 0.5
    by_hand.param_groups.append(GROUPS[group](by_hand, params[1:]))
    added.add_param_group({"params": copies[1:]})
    if first == "state_dict":
        assert by_hand.state_dict()["param_groups"] == added.state_dict()["param_groups"]
    elif first == "load_state_dict":
        by_hand.load_state_dict(copy.deepcopy(added.state_dict()))
    by_hand.step()
    added.step()
    assert_same(snapshot(by_hand), snapshot(added))


def test_the_groups_of_torchs_class():
    params = parameters()
    exact = twins(params, torch.float64)
    ours, theirs = pair("adamw", params[:1], exact)
    ours.param_groups = pair("adamw", params[:1], params)[1].param_groups
    step_together(ours, theirs, steps=2)
    assert_rounds_to(params[-1], exact[-1], steps=2)


@pytest.mark.parametrize(
    "changes", [{"momentum": 0}, {"nesterov": True}, {"weight_decay": 0, "maximize": True}, {"lr": torch.tensor(0.25)}]
)
def test_sgd_settings_changed_and_changed_back(backend, changes):
    params = parameters(backend, shapes=[(40,)])
    exact = twins(params, torch.float64, "cpu")
    optimizers = pair("sgd", params, exact)
    for settings in (changes, {name: optimizers[0].defaults[name] for name in changes}) * 2:
        for optimizer in optimizers:
            optimizer.param_groups[0].update(settings)
        step_together(*optimizers, steps=2)
    assert_rounds_to(params[0], exact[0], steps=8)


def test_nesterov_with_a_momentum_that_has_become_zero_is_loaded():
    optimizer = optim.SGD([{"params": parameters(), "momentum": 0}], momentum=0.9, nesterov=True)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["momentum"] == 0


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this torch scales only on a GPU")
def test_grad_scaler_learns_of_a_change_to_float16(device):
    param, scaler = torch.zeros(4, device=device, requires_grad=True), torch.amp.GradScaler(device.type, 8.0)
    optimizer = optim.SGD([param], lr=0.25, master_weights=True)
    param.data = param.data.half()
    scaler.scale(param.float().sum()).backward()
    scaler.step(optimizer)
    assert param.tolist() == [-0.25] * 4


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lr", "1e-5", r"lr must be a number, not '1e-5'.*YAML"),
        ("lr", (0.1,), r"lr must be a number, not \(0.1,\).*comma"),
        ("eps", (1e-30, 1e-3), r"eps must be a number, not \(1e-30, 0.001\)"),
        ("weight_decay", None, "weight_decay must be a number, not None"),
        ("betas", ("0.9", 0.9), r"betas\[0\] must be a number, not '0.9'"),
        ("betas", ".9", "betas must be two numbers, not '.9'"),
        ("max_grad_norm", [1.0], r"max_grad_norm .* \[1.0\]"),
        ("max_grad_norm", "1e0", "max_grad_norm .* '1e0'"),
        ("maximize", "false", "maximize must be True or False, not 'false'"),
        ("amsgrad", (False,), r"amsgrad must be True or False, not \(False,\)"),
    ],
)
def test_a_wrong_setting_is_named_with_its_value(name, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.AdamW(parameters(), **{name: value})
    optimizer = optim.AdamW(parameters())
    step_together(optimizer, steps=2)
    before, optimizer.param_groups[0][name] = snapshot(optimizer), value
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
