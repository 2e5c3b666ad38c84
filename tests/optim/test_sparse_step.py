"""Sparse gradients step the rows that torch steps, and no others."""

import copy
import io
import warnings

import pytest
import torch
from support import gpus
from support.numerics import assert_rounds_to, assert_same, gradient, parameters, snapshot, twins
from support.references import REFERENCES

from opforge import optim
from opforge.tensors import size_in_bytes

CASES = {
    "sgd": (optim.SGD, {"lr": 0.1, "maximize": True}),
    "momentum": (optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}),
    "nesterov": (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    "adagrad": (optim.Adagrad, {"lr": 0.1, "lr_decay": 0.1, "eps": 0}),
}


def sparse_like(param, count, dimensions=1):
    """With repeated indices, and none in the first row."""
    indices = torch.stack([torch.randint(1, min(size, 20), (count,)) for size in param.shape[:dimensions]])
    values = gradient(torch.empty(count, *param.shape[dimensions:], dtype=param.dtype)).abs()
    return torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=True).to(param.device)


def step_all(optimizers, counts, dimensions=1):
    """The first parameter of each gets a sparse gradient, or none for a count of None."""
    lists = [optimizer.param_groups[0]["params"] for optimizer in optimizers]
    for count in counts:
        table, *others = lists[0]
        grads = [None if count is None else sparse_like(table, count, dimensions), *map(gradient, others)]
        for optimizer, params in zip(optimizers, lists, strict=True):
            for param, grad in zip(params, grads, strict=True):
                param.grad = None if grad is None else grad.to(param.device, param.dtype, copy=True)
            optimizer.step()


@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.parametrize("case", CASES)
def test_against_torch(backend, case, dimensions):
    (cls, arguments), params = CASES[case], parameters(backend, shapes=[(30, 4, 3), (11,)])
    params[0].data[0] = torch.tensor([torch.inf, -0.0, torch.nan])
    if cls is optim.Adagrad and dimensions < 3 and torch.__version__ < "2.1":
        pytest.skip("torch's own optimizer fails on an empty gradient")
    exact, first_row = twins(params, torch.float64, "cpu"), params[0][0].detach().clone()
    optimizers = cls(params, **arguments), REFERENCES[cls](exact, **arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*made dense")
        step_all(optimizers, [3, 4, 0, None, 25, 1], dimensions)
    assert_same(params[0][0].view(torch.int32), first_row.view(torch.int32))
    for param, value in zip(params, exact, strict=True):
        assert_rounds_to(param, value, steps=6)
    for name, value in optimizers[1].state[exact[0]].items():
        # Without momentum, torch 2.2 keeps None for the buffer.
        if value is not None:
            assert_rounds_to(optimizers[0].state[params[0]][name].to_dense(), value.to_dense().double(), steps=6)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.5}, {"offload": "cpu"}])
@pytest.mark.parametrize("case", CASES)
def test_options_give_what_they_give_with_dense_gradients(device, case, options, monkeypatch):
    if device.type == "cpu":
        gpus.Simulated().install(monkeypatch)
    (cls, arguments), params = CASES[case], parameters(device, torch.bfloat16, [(30, 4), (11,)])
    arguments = arguments | {"eps": 1e-3} if cls is optim.Adagrad else arguments
    sparse, dense = (cls(each, **arguments, **options, master_weights=True) for each in (params, twins(params)))
    for count in (5, 9, None, 3, 7):
        params[0].grad = gradient(params[0]) if count is None else sparse_like(params[0], count).coalesce()
        dense.param_groups[0]["params"][0].grad = params[0].grad.to_dense()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*momentum is dense")
            sparse.step()
        dense.step()
        torch.testing.assert_close(snapshot(sparse), snapshot(dense), check_device=False)


@pytest.mark.parametrize("case", CASES)
def test_no_tensor_of_the_tables_size_is_made(case):
    (cls, arguments), params = CASES[case], [torch.zeros(200_000, 4, requires_grad=True)]
    optimizer = cls(params, **arguments, max_grad_norm=1.0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step_all([optimizer], [50, 60, 70])
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert 0 < max(sizes) < size_in_bytes(params[0]) / 50


def test_the_momentum_does_not_grow_with_the_number_of_steps(device):
    params = parameters(device, shapes=[(3000, 4)])
    exact = twins(params, torch.float64, "cpu")
    optimizers = optim.SGD(params, lr=0.1, momentum=0.5), torch.optim.SGD(exact, lr=0.1, momentum=0.5)
    for _ in range(40):
        step_all(optimizers, [9])
        # `sparse_like` draws from 19 rows.
        assert optimizers[0].state[params[0]]["momentum_buffer"]._nnz() < 2 * 19
        assert_rounds_to(params[0], exact[0], steps=6)
        exact[0].data.copy_(params[0])


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
def test_a_step_in_inference_mode_leaves_a_momentum_that_can_be_edited(device, options):
    params = parameters(device, shapes=[(30, 4)])
    optimizer, plain = (optim.SGD(each, lr=0.1, momentum=0.9, **options) for each in (params, twins(params)))
    for count in (5, 6):
        params[0].grad = plain.param_groups[0]["params"][0].grad = sparse_like(params[0], count)
        with torch.inference_mode():
            optimizer.step()
        plain.step()
        for each in (optimizer, plain):
            each.state_dict()["state"][0]["momentum_buffer"].mul_(2)
    torch.testing.assert_close(snapshot(optimizer), snapshot(plain))


@pytest.mark.parametrize("writer", [optim.SGD, torch.optim.SGD])
@pytest.mark.parametrize("reader", [optim.SGD, torch.optim.SGD])
def test_a_sparse_momentum_is_saved_and_loaded(device, writer, reader):
    params = parameters(device, shapes=[(30, 4)])
    step_all([unbroken := writer(params, lr=0.1, momentum=0.9)], [5, 6])
    torch.save(unbroken.state_dict(), file := io.BytesIO())
    resumed = reader(twins(params), lr=0.1)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    step_all([unbroken, resumed], [4, 7])
    assert resumed.state_dict()["state"][0]["momentum_buffer"].is_sparse
    torch.testing.assert_close(snapshot(resumed)[0], snapshot(unbroken)[0])


def test_a_gradient_that_is_not_finite_skips_the_step(device):
    params = parameters(device, torch.bfloat16, [(30, 4)])
    step_all([optimizer := optim.SGD(params, momentum=0.9, max_grad_norm=1.0, stochastic_rounding=True)], [5])
    before, params[0].grad = snapshot(optimizer), sparse_like(params[0], 9) * torch.inf
    optimizer.step()
    assert optimizer.step_skipped
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("cls", [optim.SGD, optim.Adagrad])
def test_weight_decay_makes_the_gradient_dense_and_says_so(device, cls):
    params = parameters(device, shapes=[(30, 4)])
    step_all([sparse := cls(params, lr=0.1)], [5, 5])
    dense, sparse.param_groups[0]["weight_decay"] = copy.deepcopy(sparse), 0.1
    dense.param_groups[0]["weight_decay"], dense.param_groups[0]["params"][0].grad = 0.1, params[0].grad.to_dense()
    with pytest.warns(UserWarning, match="made dense.*weight_decay"):
        sparse.step()
    dense.step()
    assert_same(snapshot(sparse), snapshot(dense))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda table, other, state: state.update(sum=state["sum"][:5]), "sum has shape"),
        (lambda table, other, state: state.update(sum=1.0), "sum must be a floating-point tensor"),
        (lambda table, other, state: state.update(sum=other.detach()), "overlaps"),
        (lambda table, other, state: setattr(table, "data", other.data), "overlaps"),
        (lambda table, other, state: state["sum"].untyped_storage().resize_(0), "has been freed"),
    ],
)
def test_bad_tensors_are_refused_by_name(device, spoil, message):
    params = parameters(device, shapes=[(30, 4), (30, 4)])
    step_all([optimizer := optim.Adagrad(params)], [5, 5])
    spoil(*params, optimizer.state[params[0]])
    before = twins(params)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        optimizer.step()
    assert_same(params, before)
