"""Being a torch optimizer: arguments, hooks, copies, and errors that change nothing."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
from support.numerics import assert_same, parameters, snapshot, step_together, twins
from support.references import BASIC

from opforge import compiler, optim
from opforge.tensors import size_in_bytes

ALL = [getattr(optim, name) for name in optim.__all__]
FROM_TORCH = [optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad]


@pytest.mark.parametrize("cls", FROM_TORCH)
@pytest.mark.needs(torch="2.2")
def test_a_subclass_with_torchs_arguments(cls):
    theirs = getattr(torch.optim, cls.__name__)
    assert issubclass(cls, theirs)
    ours = inspect.signature(cls).parameters
    for position, (name, parameter) in enumerate(inspect.signature(theirs).parameters.items()):
        assert (ours[name].default, ours[name].kind) == (parameter.default, parameter.kind)
        assert parameter.kind == parameter.KEYWORD_ONLY or list(ours)[position] == name
    assert issubclass(cls, torch.optim.AdamW) == (cls is optim.AdamW)


@pytest.mark.parametrize("cls", ALL)
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lr": -0.1}, ValueError, "learning rate"),
        ({"lr": float("nan")}, ValueError, "learning rate"),
        ({"lr": "1e-3"}, TypeError, "lr must be a number"),
        ({"lr": torch.ones(2)}, ValueError, "lr must be 1-element"),
        ({"weight_decay": -1}, ValueError, "weight_decay"),
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm"),
        ({"seed": -1}, ValueError, "seed"),
        ({"master_weights": "yes"}, TypeError, "master_weights"),
        ({"master_weights": True, "stochastic_rounding": True}, ValueError, "alternatives"),
    ],
)
def test_bad_values_are_refused_in_the_constructor_and_in_a_group(cls, arguments, error, message):
    with pytest.raises(error, match=message):
        cls(parameters(), **arguments)
    optimizer = cls(parameters())
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": parameters(), **arguments})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("cls", "arguments", "error", "message"),
    [
        *((cls, {"betas": (0.9, 1.0)}, ValueError, "beta parameter at index 1") for cls in (optim.Adam, optim.Lion)),
        (optim.Lamb, {"betas": (0.9,)}, ValueError, "betas must be two numbers"),
        (optim.SGD, {"nesterov": True}, ValueError, "Nesterov"),
        *((cls, {"differentiable": True}, ValueError, "differentiable") for cls in FROM_TORCH),
        (optim.AdamW, {"master_weight": True}, TypeError, "unexpected keyword argument 'master_weight'"),
    ],
)
def test_refused_by_name(cls, arguments, error, message):
    with pytest.raises(error, match=message):
        cls(parameters(), **arguments)


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_duplicates_and_unequal_limits_are_refused():
    params = parameters()
    with pytest.raises(ValueError, match="duplicate"):
        optim.AdamW(params + params[:1])
    for order in (1, -1):
        groups = [{"params": params[:1]}, {"params": params[1:], "max_grad_norm": 2.0}][::order]
        with pytest.raises(ValueError, match="max_grad_norm clips all gradients together"):
            optim.AdamW(groups, max_grad_norm=1.0)
    with pytest.raises(ValueError, match="stochastic_rounding is for bfloat16"):
        optim.AdamW(parameters(dtype=torch.float16), stochastic_rounding=True)


def _sparse_gradient(group):
    group["params"][-1].grad = group["params"][-1].grad.to_sparse()


def _short_gradient(group):
    group["params"][-1].grad.data = group["params"][-1].grad.data[1:]


def _shared_memory(group):
    group["params"][-1].grad = group["params"][-1].detach()


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_sparse_gradient, "sparse gradients"),
        (_short_gradient, "sizes must match"),
        (_shared_memory, "overlaps"),
        (lambda group: group.update(lr=-1.0), "learning rate"),
    ],
)
def test_an_error_in_the_last_group_changes_nothing(backend, spoil, message, warm):
    optimizer = optim.AdamW([{"params": parameters(backend)}, {"params": parameters(backend)}])
    step_together(optimizer, steps=warm)
    before = snapshot(optimizer)
    spoil(optimizer.param_groups[1])
    with pytest.raises((ValueError, RuntimeError), match=message):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
    assert bool(optimizer.state) == warm


def _move_data(state, name):
    state[name].data = state[name].data.clone()


def _replace(state, name):
    state[name] = state[name].clone()


def _plain_number(state, name):
    state["step"] = int(state["step"])


@pytest.mark.parametrize("change", [_move_data, _replace, _plain_number])
def test_state_that_someone_else_has_moved(device, change):
    params = parameters(device)
    optimizer, untouched = optim.AdamW(params), optim.AdamW(twins(params))
    step_together(optimizer, untouched)
    for state in optimizer.state.values():
        for name in state:
            change(state, name)
    step_together(optimizer, untouched, steps=2)
    assert_same(snapshot(optimizer), snapshot(untouched))


@pytest.mark.parametrize(
    "shrink", [lambda state: state.update(exp_avg=state["exp_avg"][:3]), lambda state: state["exp_avg"].resize_(3)]
)
def test_state_of_the_wrong_size_is_refused(device, shrink):
    optimizer = optim.AdamW(parameters(device, shapes=[(5,), (999,)]))
    step_together(optimizer, steps=2)
    shrink(list(optimizer.state.values())[1])
    with pytest.raises(ValueError, match=r"exp_avg\[1\] has shape \(3,\)"):
        optimizer.step()


def test_a_parameter_that_changes_its_dtype(device):
    params = parameters(device)
    optimizer = optim.SGD(params, lr=0.5, stochastic_rounding=True)
    step_together(optimizer, steps=2)
    params[-1].grad, params[-1].data = None, torch.ones_like(params[-1], dtype=torch.bfloat16)
    params[-1].grad = torch.full_like(params[-1], 2**-9)
    optimizer.step()
    assert params[-1].unique().tolist() == [1 - 2**-8, 1]


def test_step_counts_are_on_the_device_and_stay_where_they_are(device):
    params = parameters(device)
    optimizer = optim.AdamW([{"params": params[:2]}, {"params": params[2:]}])
    params[3].grad = None
    optimizer.step()
    first = optimizer.state[params[0]]["step"]
    step_together(optimizer)
    steps = [optimizer.state[param]["step"] for param in params]
    assert [step.item() for step in steps] == [2, 2, 2, 1, 2, 2, 2]
    assert steps[0] is first
    assert {(step.dtype, step.device, step.shape) for step in steps} == {(torch.float32, device, ())}


@pytest.mark.parametrize("cls", ALL)
def test_closures_and_hooks(cls):
    param, calls = torch.nn.Parameter(torch.ones(3)), []
    optimizer = cls([param])
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        (loss := param.sum()).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 3
    assert calls == ["before", "closure", "after"]
    assert (param < 1).all()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
@pytest.mark.parametrize("case", BASIC)
def test_copies_continue_alike_and_apart(device, case, clone):
    cls, arguments = BASIC[case]
    optimizer = cls(parameters(device, torch.bfloat16), **arguments, master_weights=True, max_grad_norm=1.0)
    step_together(optimizer)
    duplicate = clone(optimizer)
    step_together(optimizer, duplicate, steps=2)
    assert_same(snapshot(duplicate), snapshot(optimizer))
    assert duplicate._step_supports_amp_scaling
    assert type(optimizer)(parameters(), **{k: v for k, v in optimizer.defaults.items() if "decoupled" not in k})


def test_inside_torch_compile():
    params = parameters()
    optimizer, expected = optim.AdamW(params), optim.AdamW(twins(params))
    torch.compile(optimizer.step, backend="eager")()
    expected.step()
    assert_same(snapshot(optimizer), snapshot(expected))


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.float16, {}, "underflow"),
        (torch.bfloat16, {}, "second moment cannot decay"),
        (torch.float16, {"master_weights": True}, None),
        (torch.bfloat16, {"stochastic_rounding": True}, None),
        (torch.float32, {}, None),
    ],
)
def test_16_bit_moments_get_one_warning(dtype, options, message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step_together(optim.AdamW([{"params": parameters(dtype=dtype)} for _ in range(2)], **options), steps=2)
    assert [message in str(warning.message) for warning in caught] == [True] * bool(message)


@pytest.mark.parametrize("options", [{}, {"master_weights": True, "max_grad_norm": 1.0}, {"stochastic_rounding": True}])
@pytest.mark.filterwarnings("ignore:.*float16 moments")
def test_a_step_allocates_nothing_of_a_tensors_size(backend, options):
    params = parameters(backend, torch.bfloat16, [(3_000_000,)])
    optimizer = optim.AdamW(params, **options)
    optimizer.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        optimizer.step()
        control = params[0].new_empty(12345, dtype=torch.uint8)
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert max(sizes) >= size_in_bytes(control)
    # The interpreter sets memory aside for a chunk of each temporary, whatever the tensor's size.
    large = [size for size in sizes if size > size_in_bytes(params[0]) / 10]
    assert len(large) == ("eager" in compiler.describe(backend))
