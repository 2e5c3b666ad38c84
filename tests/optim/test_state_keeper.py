"""State that someone else has made or edited, and parameters that change under an optimizer."""

import copy
import warnings

import pytest
import torch
from support import gpus
from support.numerics import assert_rounds_to, assert_same, gradient, parameters, snapshot, step_together, twins
from support.references import BASIC, CASES, pair

from opforge import optim

pytestmark = pytest.mark.filterwarnings("ignore:.*float16 moments", "ignore:.*is rounded from", "ignore:.*is not used")
SHAPES = [(4, 3, 2, 2), (5, 4)]


@pytest.fixture(params=["resident", "offloaded"])
def placement(request, backend, monkeypatch):
    if request.param == "offloaded" and backend.type == "cpu":
        gpus.Simulated().install(monkeypatch)
    return {"offload": "cpu"} if request.param == "offloaded" else {}


def _tensors(state):
    return [name for name in state if name != "step"]


def _in_another_layout(state):
    state.update({name: state[name].transpose(0, 1).contiguous().transpose(0, 1) for name in _tensors(state)})


def _refilled(state):
    for name in _tensors(state):
        state[name].fill_(0.5)
    if "step" in state:
        state["step"].zero_()


EDITS = {
    "assigned": lambda state: state.update({name: torch.full_like(state[name], 0.25) for name in _tensors(state)}),
    "in place, with the count reset": _refilled,
    "through data": lambda state: [setattr(state[name], "data", state[name] * 2) for name in _tensors(state)],
    "another layout": _in_another_layout,
    "negated view": lambda state: state.update({name: torch._neg_view(-state[name]) for name in _tensors(state)}),
    "count": lambda state: state.update(step=torch.tensor(7.0, dtype=torch.float64)),
    "cleared": dict.clear,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("case", ["adamw", "sgd", "lion"])
def test_edited_state_is_used_as_torch_uses_it(backend, placement, case, edit):
    params = parameters(backend, shapes=SHAPES)
    exact = twins(params, torch.float64, "cpu")
    ours, theirs = pair(case, params, exact, **placement)
    step_together(ours, theirs, steps=2)
    EDITS[edit](ours.state[params[1]])
    EDITS[edit](theirs.state[exact[1]])
    step_together(ours, theirs, steps=2)
    for param, value in zip(params, exact, strict=True):
        assert_rounds_to(param, value, steps=4)


@pytest.mark.parametrize("warm", [0, 2])
@pytest.mark.parametrize(
    "state",
    [
        lambda like: {"momentum_buffer": torch.full_like(like, 3)},
        lambda like: {"momentum_buffer": torch.zeros_like(like)},
        lambda like: {"momentum_buffer": None},
        lambda like: {"momentum_buffer": None, "step": 5},
        lambda like: {"momentum_buffer": torch.full_like(like, 3), "step": None, "a note": "the user's own"},
    ],
)
def test_sgd_state_in_torchs_layout(backend, placement, state, warm):
    params = parameters(backend, shapes=SHAPES)
    exact = twins(params, torch.float64, "cpu")
    ours, theirs = pair("sgd", params, exact, **placement)
    step_together(ours, theirs, steps=warm)
    ours.state[params[0]], theirs.state[exact[0]] = state(params[0]), state(exact[0])
    step_together(ours, theirs, steps=2)
    assert_rounds_to(params[0], exact[0], steps=4)


@pytest.mark.parametrize("case", [case for case in CASES if case != "sgd-plain"])
def test_the_whole_state_of_torchs_class_is_taken_over(device, case):
    params = parameters(device, shapes=SHAPES)
    copies = twins(params)
    ours, theirs = pair(case, params, copies)
    step_together(theirs, steps=2)
    for param, other in zip(params, copies, strict=True):
        param.data.copy_(other)
    ours.state = {param: copy.deepcopy(theirs.state[other]) for param, other in zip(params, copies, strict=True)}
    step_together(ours, theirs)
    torch.testing.assert_close(params, copies)


def test_an_assigned_tensor_is_updated_in_place_even_if_it_is_wider(backend):
    (param,) = parameters(backend, torch.bfloat16, [(3, 2)])
    optimizer, buffer = optim.SGD([param], momentum=0.5), torch.full((2, 3), 1 + 2**-20, device=backend).t()
    optimizer.state[param] = {"momentum_buffer": buffer}
    param.grad.zero_()
    optimizer.step()
    assert buffer.unique().tolist() == [0.5 + 2**-21]


def test_a_count_that_all_share_is_counted_once(device):
    params = parameters(device, shapes=[(3,)] * 3)
    optimizer = optim.AdamW(params)
    step_together(optimizer, steps=2)
    for state in optimizer.state.values():
        state["step"] = optimizer.state[params[0]]["step"]
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [3] * 3


@pytest.mark.parametrize("name", ["step", "exp_avg_sq"])
def test_a_part_that_starts_afresh_is_named(backend, placement, name):
    params = parameters(backend, shapes=SHAPES)
    optimizer = optim.AdamW(params, **placement)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step()
        optimizer.state[params[1]] = None
        optimizer.step()
    optimizer.state[params[0]][name] = None
    with pytest.warns(UserWarning, match=f"state lacks {name},"):
        optimizer.step()


def _freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("step", lambda old: -1, "step must be one number"),
        ("step", lambda old: "many", "step must be one number"),
        ("step", lambda old: torch.ones(2), "step must be one number"),
        ("exp_avg", lambda old: 0.0, "exp_avg.* must be a tensor"),
        ("exp_avg", lambda old: old[1:], "exp_avg.* shape"),
        ("exp_avg", lambda old: old.to("meta"), "exp_avg is on the meta device"),
        ("exp_avg", lambda old: _freed(old.half()), "memory of the state's exp_avg has been freed"),
    ],
)
def test_state_that_cannot_be_used_is_refused_by_name(backend, placement, name, value, message):
    params = parameters(backend, shapes=SHAPES)
    optimizer = optim.AdamW(params, **placement)
    optimizer.step()
    before, state = snapshot(optimizer), optimizer.state[params[1]]
    old, state[name] = state[name], value(state[name])
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        optimizer.step()
    state[name] = old
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("options", [{}, {"master_weights": True}, {"stochastic_rounding": True}])
@pytest.mark.parametrize("case", ["adamw", "adagrad"])
@pytest.mark.parametrize(
    ("old", "new"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16), (torch.float64, torch.float32)],
    ids=str,
)
@pytest.mark.parametrize("has_gradient", [True, False])
def test_state_follows_a_new_dtype_as_if_it_were_loaded(device, case, options, old, new, has_gradient):
    (cls, arguments), params = BASIC[case], parameters(device, old, SHAPES) + parameters(device, new, SHAPES[:1])
    optimizer = cls(params, **arguments, **options)
    step_together(optimizer, steps=2)
    for param in params:
        param.grad, param.data = None, param.data.to(new)
    loaded = cls(copies := twins(params), **arguments, **options)
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for state in list(loaded.state.values())[:2]:
        state.pop("master_weight", None)
    for number in (0, 2) if not has_gradient else ():
        params[number].grad = copies[number].grad = gradient(params[number])
        optimizer.step()
        loaded.step()
    step_together(optimizer, loaded, steps=2)
    assert_same(snapshot(optimizer), snapshot(loaded))


def test_offloaded_state_follows_a_new_dtype(backend, placement):
    params = parameters(backend, torch.bfloat16, SHAPES)
    optimizers = optim.AdamW(params, master_weights=True, **placement), optim.AdamW(twins(params), master_weights=True)
    for dtype in (torch.bfloat16, torch.float32, torch.float16):
        for param in (param for each in optimizers for param in each.param_groups[0]["params"]):
            param.grad, param.data = None, param.data.to(dtype)
        step_together(*optimizers, steps=2)
        assert ("master_weight" in optimizers[0].state[params[0]]) == (dtype != torch.float32)
        torch.testing.assert_close(*map(snapshot, optimizers), check_device=False)


@pytest.mark.parametrize("change", [lambda t: t.to(memory_format=torch.channels_last), lambda t: torch._neg_view(-t)])
def test_another_layout_changes_no_value(backend, placement, change):
    params = parameters(backend, shapes=SHAPES)
    optimizer, untouched = optim.AdamW(params, **placement), optim.AdamW(twins(params), **placement)
    step_together(optimizer, untouched, steps=2)
    params[0].data = change(params[0].data)
    if placement and params[0].is_neg():
        with pytest.raises(ValueError, match="negated view"):
            optimizer.step()
        assert_same(snapshot(optimizer), snapshot(untouched))
        return
    step_together(optimizer, untouched, steps=2)
    assert_same(snapshot(optimizer), snapshot(untouched))
    assert optimizer.state[params[0]]["exp_avg"].stride() == params[0].stride()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"offload": "cpu"}])
@pytest.mark.parametrize("case", ["adamw", "adagrad", "sgd"])
def test_state_follows_to_another_device_and_back(case, options):
    (cls, arguments), params = BASIC[case], parameters(dtype=torch.bfloat16, shapes=SHAPES)
    moved, still = (cls(each, **arguments, master_weights=True, **options) for each in (params, twins(params)))
    for device in ("cuda", "cpu", "cuda"):
        for param in params:
            param.grad, param.data = None, param.data.to(device)
        step_together(moved, still, steps=2)
        assert_same(snapshot(moved), snapshot(still))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"offload": "cpu"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_negated_view_on_another_device_keeps_its_sign(options, dtype):
    params = parameters("cuda", shapes=SHAPES)
    edited, plain = (optim.Lion(each, **options) for each in (params, twins(params)))
    for param, twin in zip(params, plain.param_groups[0]["params"], strict=True):
        moment = gradient(param).to("cuda" if options else "cpu", dtype)
        edited.state[param]["exp_avg"] = torch._neg_view(-moment.transpose(0, 1).contiguous().transpose(0, 1))
        plain.state[twin]["exp_avg"] = moment
    step_together(edited, plain, steps=2)
    assert_same(snapshot(edited), snapshot(plain))


def test_a_freed_parameter_is_refused_before_its_master_is_made(backend, placement):
    (param,) = parameters(backend, torch.bfloat16, [(1000,)])
    optimizer = optim.AdamW([_freed(param)], master_weights=True, **placement)
    with pytest.raises(RuntimeError, match="has been freed"):
        optimizer.step()
    assert not optimizer.state
