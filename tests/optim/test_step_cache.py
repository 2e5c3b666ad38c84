"""A repeated step skips the planning, and gives what a planned one gives, whatever has changed in between."""

import gc
import random

import pytest
import torch
from support.kernels import python_calls
from support.numerics import ODD_SHAPES, assert_same, gradient, parameters, snapshot, step_together, twins
from torch.multiprocessing.reductions import StorageWeakRef

from opforge import optim

CASES = {
    "plain": (optim.AdamW, {}, [torch.float32]),
    "no state": (optim.SGD, {}, [torch.float32]),
    "mixed": (optim.AdamW, {"master_weights": True, "max_grad_norm": 1.0}, [torch.float32, torch.bfloat16]),
    "stages and noise": (optim.Lamb, {"stochastic_rounding": True, "max_grad_norm": 1.0}, [torch.bfloat16]),
}


def _groups(params):
    return [{"params": params[:-2]}, {"params": params[-2:-1], "lr": 0.02}, {"params": params[-1:]}]


def _give_gradients(chance, *lists):
    for first, *others in zip(*lists, strict=True):
        first.grad = gradient(first) if chance() else None
        for other in others:
            other.grad = None if first.grad is None else first.grad.clone()


def _planned_step(optimizer):
    optimizer._planner._cached = None
    optimizer.step()


@pytest.mark.parametrize("case", CASES)
def test_any_set_of_gradients_gives_the_bits_of_a_planned_step(each_schedule, case):
    (cls, options, dtypes), draw = CASES[case], random.Random(0).random
    params = [param for dtype in dtypes for param in parameters(each_schedule, dtype, ODD_SHAPES[:-1])]
    # An entry that has to be copied, between the others.
    params.insert(2, torch.nn.Parameter(torch.randn(6, 4).to(each_schedule, dtypes[0])[:, ::2]))
    copies = twins(params)
    repeated, planned = (cls(_groups(each), lr=0.01, **options) for each in (params, copies))
    for step in range(14):
        _give_gradients(lambda: step != 9 and draw() < 0.5, params, copies)  # noqa: B023
        repeated.step()
        _planned_step(planned)
        assert_same([snapshot(repeated), repeated.grad_norm], [snapshot(planned), planned.grad_norm])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("share", [1.0, 0.5])
def test_python_does_not_run_for_each_tensor(device, case, share):
    (cls, options, dtypes), draw, counts = CASES[case], random.Random(0).random, []
    # Both are enough to be shared among threads, which takes a call to ask for their number.
    for count in (80, 160):
        params = [param for dtype in dtypes for param in parameters(device, dtype, [(3,)] * count)]
        optimizer = cls([*params, torch.zeros(2, dtype=torch.int8)], **options)
        for step in range(4):
            _give_gradients(lambda: step == 0 or draw() < share, params)  # noqa: B023
            optimizer.param_groups[0]["lr"] *= 0.9
            with python_calls() as calls:
                optimizer.step()
        counts.append(len(calls))
    assert counts[0] == counts[1]


def _swap_parameters(optimizer):
    params = optimizer.param_groups[0]["params"]
    params[0], params[1] = params[1], params[0]


def _thaw(optimizer):
    frozen = optimizer.param_groups[0]["params"][-1]
    frozen.grad = torch.ones_like(frozen)


def _replace_state(optimizer):
    state = optimizer.state[optimizer.param_groups[0]["params"][0]]
    state["exp_avg"] = state["exp_avg"] * 3


CHANGES = {
    "rate": lambda optimizer: optimizer.param_groups[0].update(lr=0.5),
    "rate in place": lambda optimizer: optimizer.param_groups[1]["lr"].mul_(9),
    "betas in place": lambda optimizer: optimizer.param_groups[2]["betas"].__setitem__(0, 0.1),
    "flag": lambda optimizer: optimizer.param_groups[0].update(maximize=True),
    "slot": lambda optimizer: optimizer.param_groups[0].update(amsgrad=True),
    "seed": lambda optimizer: optimizer.param_groups[0].update(seed=5),
    "codec": lambda optimizer: optimizer.param_groups[0].update(stochastic_rounding=False, master_weights=True),
    "clipping": lambda optimizer: [group.update(max_grad_norm=0.1) for group in optimizer.param_groups],
    "order": _swap_parameters,
    "fewer parameters": lambda optimizer: optimizer.param_groups[0]["params"].pop(0),
    "fewer groups": lambda optimizer: optimizer.param_groups.pop(0),
    "first gradient": _thaw,
    "state": _replace_state,
    "no state": lambda optimizer: optimizer.state.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_followed(device, change):
    results = []
    for step in (optim.AdamW.step, _planned_step):
        torch.manual_seed(0)
        params = parameters(device, torch.bfloat16, [(9,)] * 5)
        params[2].grad = None
        groups = [{"params": params[:3]}, {"params": params[3:4], "lr": torch.tensor(0.1)}]
        optimizer = optim.AdamW([*groups, {"params": params[4:], "betas": [0.9, 0.99]}], 0.1, stochastic_rounding=True)
        for number in range(5):
            if number == 3:
                CHANGES[change](optimizer)
                params[4].grad.neg_()
            step(optimizer)
        results.append((params, snapshot(optimizer)))
    assert_same(*results)


def test_a_setting_that_goes_wrong_is_refused_only_where_there_is_a_gradient(device):
    params = parameters(device, shapes=[(3,), (3,)])
    optimizer = optim.AdamW([{"params": [param]} for param in params])
    step_together(optimizer, steps=3)
    optimizer.param_groups[1]["lr"], before = -1.0, snapshot(optimizer)
    with pytest.raises(ValueError, match="learning rate"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
    params[1].grad = None
    optimizer.step()
    assert optimizer.state[params[0]]["step"] == 4


def test_parameters_that_share_memory_may_take_turns(device):
    weights = torch.zeros(4, device=device)
    first, second = torch.nn.Parameter(weights), torch.nn.Parameter(weights)
    optimizer = optim.SGD([first, second], lr=1.0)
    for step in range(4):
        first.grad, second.grad = [torch.ones_like(weights), None][:: 1 if step % 2 else -1]
        optimizer.step()
    first.grad = second.grad = torch.ones_like(weights)
    with pytest.raises(ValueError, match="overlaps"):
        optimizer.step()
    assert weights.tolist() == [-4] * 4


def test_no_gradient_outlives_zero_grad(device):
    params = parameters(device, shapes=[(3,), (3,)])
    optimizer = optim.AdamW(params, max_grad_norm=1.0)
    gc.disable()
    try:
        for missing in (False, False, True, True):
            _give_gradients(iter([True, not missing]).__next__, params)
            optimizer.step()
            storage = StorageWeakRef(params[0].grad.untyped_storage())
            optimizer.zero_grad()
            assert storage.expired()
    finally:
        gc.enable()
