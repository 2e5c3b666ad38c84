"""Stored state: resuming, crossing to and from torch, and opening what earlier releases saved."""

import copy
import io
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from support.numerics import assert_rounds_to, assert_same, parameters, snapshot, step_together, twins
from support.references import BASIC, CASES, REFERENCES

from opforge import optim

pytestmark = pytest.mark.filterwarnings("ignore:.*float16 moments")
OPTIONS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "master": (torch.float16, {"master_weights": True, "max_grad_norm": 1.0}),
    "stochastic": (torch.bfloat16, {"stochastic_rounding": True, "seed": 2**40 + 7, "max_grad_norm": 1.0}),
}


def stored(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("case", [*BASIC, "adam-amsgrad-maximize", "sgd-plain"])
def test_resuming_gives_the_bits_of_an_unbroken_run(device, case, option):
    (cls, arguments), (dtype, options) = CASES[case], OPTIONS[option]
    params = parameters(device, dtype)
    unbroken = cls(params, **arguments, **options)
    step_together(unbroken, steps=2)
    resumed = cls(twins(params))
    resumed.load_state_dict(stored(unbroken))
    assert_same(snapshot(resumed), snapshot(unbroken))
    step_together(unbroken, resumed, steps=2)
    assert_same(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("case", [case for case in CASES if case not in ("lion", "lamb")])
def test_crossing_with_torch(device, case, ours_first):
    cls, arguments = CASES[case]
    writer, reader = (cls, REFERENCES[cls])[:: 1 if ours_first else -1]
    params = parameters(device)
    exact = twins(params, torch.float64, "cpu")
    first, reference = writer(params, **arguments), REFERENCES[cls](exact, **arguments)
    step_together(first, reference, steps=2)
    second = reader(params, lr=1.0)
    second.load_state_dict(stored(first))
    step_together(second, reference, steps=2)
    for param, value in zip(params, exact, strict=True):
        assert_rounds_to(param, value, steps=4, at_least=1)


def test_options_can_be_turned_on_for_a_state_that_lacks_them():
    params = parameters(dtype=torch.bfloat16)
    for earlier in (torch.optim.AdamW(params), optim.AdamW(params)):
        step_together(earlier)
        optimizer = optim.AdamW(params, master_weights=True, max_grad_norm=1.0)
        optimizer.load_state_dict(stored(earlier))
        optimizer.step()
        assert optimizer.grad_norm > 0
        assert {name: value.dtype for name, value in optimizer.state[params[0]].items()} == dict.fromkeys(
            ("step", "exp_avg", "exp_avg_sq", "master_weight"), torch.float32
        )


def test_adamw_stays_decoupled():
    params = parameters()
    optimizer = optim.AdamW(params)
    with pytest.warns(UserWarning, match="its weight_decay is now decoupled"):
        optimizer.load_state_dict(optim.Adam(params, weight_decay=0.1).state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


def test_loaded_moments_take_their_parameters_layout():
    params = parameters(shapes=[(2, 3, 4, 5)])
    optimizer = optim.AdamW(params)
    optimizer.step()
    saved = stored(optimizer)
    params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    optimizer.load_state_dict(saved)
    assert optimizer.state[params[0]]["exp_avg"].stride() == params[0].stride()
    assert_same(optimizer.state[params[0]], saved["state"][0])


@pytest.mark.needs(torch="2.1")
def test_load_hooks_see_plain_state():
    optimizer, seen = optim.AdamW(parameters(dtype=torch.bfloat16), master_weights=True), []
    optimizer.step()
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(saved["state"][0]["master_weight"].dtype))
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append(own.state_dict()["state"][0]["exp_avg"].dtype))
    for _ in range(2):
        optimizer.load_state_dict(stored(optimizer))
    assert seen == [torch.float32] * 4


SPOILED = {
    "shape": (lambda saved: saved["state"][6].update(exp_avg=torch.zeros(257, 33)), r"\(257, 33\).*\(33, 257\)"),
    "missing moment": (lambda saved: saved["state"][6].pop("exp_avg_sq"), "lacks exp_avg_sq"),
    "step": (lambda saved: saved["state"][6].update(step=-3), "invalid step"),
    "count": (lambda saved: saved["param_groups"][0]["params"].pop(), "doesn't match the size"),
    "groups": (lambda saved: saved["param_groups"].pop(), "number of parameter groups"),
    "rate": (lambda saved: saved["param_groups"][0].update(lr=-1.0), "learning rate"),
    "beta": (lambda saved: saved["param_groups"][0].update(betas=(1.0, 0.9)), "beta"),
    "newer format": (lambda saved: saved["param_groups"][0].update(opforge_format=3), "upgrade opforge"),
    "other rule": (lambda saved: saved["param_groups"][0].update(opforge_rule="lamb"), "for lamb, not for adam"),
    "a model's": (lambda saved: saved.pop("state"), "has 'state' and 'param_groups'"),
}


@pytest.mark.parametrize("name", SPOILED)
def test_a_wrong_state_dict_changes_nothing(name):
    optimizer = optim.AdamW(parameters())
    optimizer.step()
    saved, (spoil, message) = stored(optimizer), SPOILED[name]
    optimizer.step()
    before, groups = snapshot(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


@pytest.mark.parametrize(("writer", "reader"), [(torch.optim.SGD, optim.Adam), (torch.optim.Adam, optim.Lion)])
def test_another_optimizers_state_is_refused(writer, reader):
    params = parameters()
    step_together(other := writer(params, lr=1e-3))
    with pytest.raises(ValueError, match="not for"):
        reader(params).load_state_dict(other.state_dict())


def _keys_as(convert):
    return lambda saved: saved.update(state={convert(key): state for key, state in saved["state"].items()})


@pytest.mark.parametrize(
    ("writer", "reader", "edit", "message"),
    [
        (torch.optim.Adamax, optim.Lion, None, "'exp_inf' is not used"),
        (torch.optim.NAdam, optim.Adam, None, "'mu_product' is not used"),
        (torch.optim.RAdam, optim.Adam, None, "has no amsgrad, so it seems to be another optimizer's"),
        (torch.optim.Adam, optim.Lamb, None, "the lamb update has no use for its amsgrad"),
        (optim.AdamW, optim.AdamW, _keys_as(str), r"state\['0', '1', '2' and 4 more\] is taken for"),
        (optim.AdamW, optim.AdamW, _keys_as(lambda key: key or 7), r"state\[7\] belongs to no parameter"),
        (optim.SGD, optim.SGD, lambda saved: saved["state"].update({1: {"step": 2**24 + 1}}), "step above"),
        (
            optim.AdamW,
            optim.AdamW,
            lambda saved: saved["state"][1].update(master_weight=torch.ones(1)),
            "'master_weight' is not used",
        ),
        (
            optim.AdamW,
            optim.AdamW,
            lambda saved: saved["state"][1].update(exp_avg=torch.ones(1).double()),
            "'exp_avg' is rounded from torch.float64 to torch.float32",
        ),
    ],
)
def test_state_that_is_dropped_or_reinterpreted_loads_with_a_warning(writer, reader, edit, message):
    params = parameters()
    step_together(source := writer(params))
    saved, optimizer = stored(source), reader(params)
    if edit:
        edit(saved)
    with warnings.catch_warnings(), pytest.raises(UserWarning):  # noqa: PT012
        warnings.simplefilter("error")
        optimizer.load_state_dict(saved)
    assert not optimizer.state
    with pytest.warns(UserWarning, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.state[params[1]]["step"] >= 1


@pytest.mark.parametrize("case", CASES)
def test_state_that_is_used_whole_loads_without_a_warning(case):
    (cls, arguments), params = CASES[case], parameters()
    for writer in {cls, getattr(torch.optim, cls.__name__, cls)}:
        source = writer([{"params": params, "name": "the user's own"}], **arguments)
        torch.optim.lr_scheduler.StepLR(source, 1)
        source.step()
        saved = stored(source)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            (optimizer := cls(params)).load_state_dict(saved)
        assert len(optimizer.state) == len(source.state)


@pytest.mark.parametrize("whole", [False, True])
def test_a_pickle_grows_linearly(whole):
    sizes = []
    for count in (100, 400):
        optimizer = optim.AdamW(parameters(shapes=[(1,)] * count))
        optimizer.step()
        # As release 0.1.0 stored them.
        saved = optimizer.state_dict()
        for state, step in zip(saved["state"].values(), torch.ones(count), strict=True):
            state["step"] = step
        optimizer = copy.deepcopy(optimizer) if whole else optimizer.load_state_dict(saved) or optimizer
        optimizer.step()
        sizes.append(len(pickle.dumps(optimizer if whole else optimizer.state_dict())))
    assert sizes[1] < 4.1 * sizes[0]


# Each entry has the weights, a state_dict, a gradient, and the weights and state after one more step.
# Never regenerate this file: add one for each new format.
RELEASED = torch.load(Path(__file__).parents[1] / "data" / "state_format_1.pt", weights_only=True)


@pytest.mark.parametrize("name", RELEASED)
def test_format_1_opens_whole_and_continues(name):
    entry = copy.deepcopy(RELEASED[name])
    params = [torch.nn.Parameter(weight) for weight in entry["weights"]]
    optimizer = getattr(optim, name.split()[0])(params)
    optimizer.load_state_dict(entry["state_dict"])
    assert_same(optimizer.state_dict()["state"], RELEASED[name]["state_dict"]["state"])
    assert optimizer.state_dict()["param_groups"][0].items() >= entry["state_dict"]["param_groups"][0].items()
    for param, grad in zip(params, entry["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    assert_same(snapshot(optimizer), entry["after"])
