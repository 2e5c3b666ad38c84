"""Optimizers x dtypes x backends against torch.optim, or the paper, in float64."""

import math

import pytest
import torch
from support.numerics import DTYPES, assert_rounds_to, assert_same, parameters, step_together, twins
from support.references import BASIC, CASES, pair

pytestmark = pytest.mark.filterwarnings("ignore:.*float16 moments")


def moments(state):
    return {name: value for name, value in state.items() if name != "step" and value is not None}


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_each_step_is_rounded_once(backend, case, dtype):
    params = parameters(backend, dtype)
    exact = twins(params, torch.float64, "cpu")
    ours, reference = pair(case, params, exact)
    for _ in range(3):
        step_together(ours, reference)
        for param, value in zip(params, exact, strict=True):
            state, exact_state = moments(ours.state.get(param, {})), moments(reference.state[value])
            assert state.keys() == exact_state.keys()
            for actual, wanted in [(param, value), *((state[name], exact_state[name]) for name in state)]:
                assert actual.dtype == dtype
                assert_rounds_to(actual, wanted, at_least=1)
                wanted.data.copy_(actual)


@pytest.mark.parametrize("case", BASIC)
def test_a_long_run_with_groups_gaps_and_a_schedule(any_backend, case):
    params = parameters(any_backend, shapes=[(7, 5), (300,), (), (41,)])
    exact = twins(params, torch.float64, "cpu")
    optimizers = pair(case, *([{"params": each[:2]}, {"params": each[2:3], "lr": 0.01}] for each in (params, exact)))
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.95) for each in optimizers]
    for step in range(30):
        if step == 10:
            for optimizer, each in zip(optimizers, (params, exact), strict=True):
                optimizer.param_groups[1]["params"].append(each[3])
        for number, (param, value) in enumerate(zip(params, exact, strict=True)):
            param.grad = None if (step + number) % 4 == 0 else torch.randn_like(param) + 5
            value.grad = None if param.grad is None else param.grad.to(value)
        if case == "adagrad" and step == 10:
            optimizers[1].state[exact[3]] = {"step": torch.tensor(0.0), "sum": torch.full_like(exact[3], 0.25)}
        for each in (*optimizers, *schedules):
            each.step()
    for param, value in zip(params, exact, strict=True):
        assert_rounds_to(param, value, steps=10, at_least=1)


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("lion", "lamb")])
def test_nan_and_inf_go_where_torch_puts_them(backend, case):
    special = torch.tensor([0, 1, math.inf, -math.inf, math.nan, 3e38])
    values, first, second = torch.cartesian_prod(special[:-1], special, special[:-1]).t().contiguous().to(backend)
    params = [torch.nn.Parameter(values)]
    expected = twins(params, device="cpu")
    optimizers = pair(case, params, expected)
    for grad in (first, second):
        params[0].grad, expected[0].grad = grad, grad.cpu()
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(params[0].cpu(), expected[0], equal_nan=True)


@pytest.mark.parametrize("case", ["adamw", "adam-amsgrad-maximize", "sgd", "adagrad"])
def test_complex_parameters(backend, case):
    if "amsgrad" in case and torch.__version__ < "2.1":
        pytest.skip("torch's own optimizer cannot do this")
    params = [torch.nn.Parameter(torch.randn(5, 7, dtype=torch.complex64, device=backend))]
    expected = twins(params, torch.complex128, "cpu")
    optimizers = pair(case, params, expected)
    for _ in range(3):
        params[0].grad = torch.randn_like(params[0]).conj()
        expected[0].grad = params[0].grad.resolve_conj().to(expected[0])
        for optimizer in optimizers:
            optimizer.step()
    assert_rounds_to(torch.view_as_real(params[0]), torch.view_as_real(expected[0]), steps=3)


@pytest.mark.parametrize("case", BASIC)
def test_mixed_layouts_dtypes_and_devices_in_one_group(device, case):
    params = parameters(device, shapes=[(2, 3, 4, 5), (6, 7), (9, 8)]) + parameters("cpu", torch.float64, [(5,)])
    params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    params[1].data = params[1].data.repeat(1, 2)[:, ::2]
    params[2].data = params[2].data.t().contiguous().t()
    exact = twins(params, torch.float64, "cpu")
    step_together(*pair(case, params, exact), steps=3)
    for param, value in zip(params, exact, strict=True):
        assert_rounds_to(param, value, steps=3)


@pytest.mark.parametrize("case", BASIC)
def test_a_tensor_rate_is_read_on_every_step(backend, case):
    params = parameters(backend)
    plain, (cls, arguments) = twins(params), BASIC[case]
    rate = torch.tensor(0.5, device=backend)
    optimizers = cls(params, **arguments | {"lr": rate}), cls(plain, **arguments)
    for value in (0.25, 0.125):
        rate.fill_(value)
        optimizers[1].param_groups[0]["lr"] = value
        step_together(*optimizers)
    assert_same(params, plain)
