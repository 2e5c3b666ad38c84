"""Whatever stops a step, every group has been stepped or none, and nothing is left behind."""

import contextlib
import itertools
import sys
import threading

import pytest
import torch
from support import faults, gpus
from support.numerics import assert_same, gradient, parameters, snapshot, step_together, twins
from support.processes import run

from opforge import optim
from opforge.compiler.runtime import plan
from opforge.ops import load
from opforge.optim.offload import buckets

CASES = {
    "plain": (optim.AdamW, {}),
    "clipped": (optim.AdamW, {"max_grad_norm": 0.5}),
    "stages": (optim.Lamb, {}),
    "sparse": (optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    "offload": (optim.AdamW, {"offload": "cpu"}),
}


@pytest.fixture(params=CASES)
def make(request, backend, monkeypatch):
    """Makes equal optimizers with three groups, of which the last needs a copy of its gradient."""
    cls, options = CASES[request.param]
    if request.param == "offload":
        monkeypatch.setattr(buckets, "size_for", lambda elements: 64)
        if backend.type == "cpu":
            gpus.Simulated().install(monkeypatch)

    def new(warm):
        torch.manual_seed(0)
        params = parameters(backend, shapes=[(5,), (4, 3), (6, 7)])
        params[2].grad = gradient(params[2].t()).t().t().contiguous().t()
        if request.param == "sparse":
            params[1].grad = params[1].grad.to_sparse(1)
        optimizer = cls([{"params": [param]} for param in params], **options)
        for _ in range(warm):
            optimizer.step()
        return optimizer

    return new


def _at_each_point(make, warm, fault, stride=1):
    """Yields how many steps each faulty call took. The optimizer must then go on as if nothing had happened."""
    expected = [snapshot(make(warm + steps)) for steps in range(3)]
    for point in itertools.count(0, stride):
        optimizer = make(warm)
        with fault(point) as struck:
            optimizer.step()
        if not struck:
            return
        taken = int(not torch.equal(optimizer.param_groups[0]["params"][0], expected[0][0][0]))
        assert_same(snapshot(optimizer), expected[taken])
        optimizer.step()
        assert_same(snapshot(optimizer), expected[taken + 1])
        yield taken


def _count_points(call):
    with faults.signal_at(-1):
        inner, count = sys.getprofile(), itertools.count()
        sys.setprofile(
            lambda frame, event, _: event == "call" and "opforge" in frame.f_code.co_filename and next(count)
        )
        call()
        sys.setprofile(inner)
    return 2 * next(count)


@pytest.mark.parametrize("warm", [0, 2])
def test_a_signal_at_any_point(make, warm):
    make(3)
    stride = _count_points(make(warm).step) // 12 | 1
    assert set(_at_each_point(make, warm, faults.signal_at, stride)) == {0, 1}


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.5}])
def test_a_signal_at_any_point_of_a_single_launch(device, options):
    def make(warm):
        torch.manual_seed(0)
        optimizer = optim.AdamW(parameters(device, shapes=[(3,), (5,)]), **options)
        for _ in range(warm):
            optimizer.step()
        return optimizer

    assert set(_at_each_point(make, 2, faults.signal_at)) == {0, 1}


def test_a_handler_that_saves_a_checkpoint_sees_a_whole_step(make):
    expected, seen = [snapshot(make(steps)) for steps in (2, 3)], []
    points = _count_points(make(2).step)
    for point in range(0, points, points // 6):
        optimizer = make(2)
        with faults.signal_at(point, lambda *_: seen.append(snapshot(optimizer))):  # noqa: B023
            optimizer.step()
    assert len(seen) >= 6
    for each in seen:
        assert_same(each, expected[not torch.equal(each[0][0], expected[0][0][0])])


@pytest.mark.parametrize("warm", [0, 2])
def test_no_memory_at_any_point_changes_nothing(make, warm):
    assert set(_at_each_point(make, warm, faults.no_memory_at)) == {0}


_UNDER_A_LIMIT = """
import resource, psutil, torch
from opforge import optim
from opforge.ops import load
small, large = (torch.zeros(size, size, requires_grad=True) for size in (2, 4000))
small.grad, large.grad = torch.ones_like(small), torch.ones_like(large).t()
optimizer = optim.Lion([{"params": [small]}, {"params": [large]}])
lists = [small.grad, large.grad], [small.detach(), large.detach()], [torch.zeros_like(each) for each in (small, large)]
for step in (optimizer.step, lambda: load("fused_lion").multi_tensor_lion(0, None, lists, 0.1, 0.9, 0.9, 1, 0.0)):
    step()
    before = small.clone()
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (30 << 20), -1))
    try:
        step()
    except RuntimeError:
        print(torch.equal(before, small))
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_under_a_real_limit_on_memory():
    assert run("-c", _UNDER_A_LIMIT).stdout.splitlines()[-2:] == ["True", "True"]


def test_no_thread_outlives_a_step(make):
    before = set(threading.enumerate())
    optimizer = make(2)
    assert set(threading.enumerate()) <= before
    assert optimizer.state


@pytest.mark.parametrize("what", ["first step", "state", "weights"])
def test_tensors_from_inference_mode(make, what):
    optimizer, expected = make(int(what != "first step")), make(3)
    with torch.inference_mode():
        for group in optimizer.param_groups[1:] if what != "first step" else ():
            (param,) = group["params"]
            if what == "state":
                optimizer.state[param].update({name: each.clone() for name, each in optimizer.state[param].items()})
            else:
                group["params"][0] = new = param.clone()
                new.grad, optimizer.state[new] = param.grad, optimizer.state.pop(param)
        if what == "first step":
            optimizer.step()
            assert not any(each.is_inference() for each in optimizer.state_dict()["state"][2].values())
    optimizer.step()
    optimizer.step()
    assert_same(snapshot(optimizer), snapshot(expected))


class _WithoutRoots(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if "sqrt" in function.name():
            raise NotImplementedError("no square roots")
        with torch._C._DisableTorchDispatch():
            result = function(*args, **kwargs or {})
            return torch.Tensor._make_subclass(cls, result) if type(result) is torch.Tensor else result


@pytest.mark.needs(torch="2.1")
def test_a_subclass_that_lacks_an_operator_in_the_last_group():
    first, last = parameters(shapes=[(3,)])[0], torch.Tensor._make_subclass(_WithoutRoots, torch.ones(3), True)
    last.grad, before = torch.ones(3), first.detach().clone()
    optimizer = optim.AdamW([{"params": [first]}, {"params": [last]}])
    with pytest.raises(NotImplementedError, match="no square roots"):
        optimizer.step()
    assert_same(first.detach(), before)
    assert not optimizer.state


def test_half_a_step_cannot_be_continued_or_saved(monkeypatch):
    """Only a fault of the device can cause one."""
    optimizer = optim.AdamW([{"params": [param]} for param in parameters(shapes=[(3,), (3,)])])
    optimizer.step()
    saved, calls, write = optimizer.state_dict(), iter([1, 0]), plan.Plan._write
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(plan.Plan, "_write", lambda *arguments: 1 / next(calls) and write(*arguments))
        optimizer.step()
    for use in (optimizer.step, optimizer.state_dict):
        with pytest.raises(RuntimeError, match="failed half way"):
            use()
    optimizer.load_state_dict(saved)
    optimizer.step()


def test_an_op_on_several_tensors_is_not_interrupted(backend):
    op = load("fused_lion").multi_tensor_lion
    for point in itertools.count(0, 29):
        grads = [torch.ones(2, 3, device=backend), torch.ones(3, 2, device=backend).t()]
        lists = grads, *([torch.zeros(2, 3, device=backend) for _ in grads] for _ in range(2))
        with faults.signal_at(point) as sent:
            op(0, None, lists, 1.0, 0.5, 0.5, 1, 0.0)
        assert torch.stack([*lists[1], *(-2 * each for each in lists[2])]).unique().tolist() in ([0], [-1])
        if not sent:
            break
    assert point


def _raise(*arguments):
    raise ZeroDivisionError


class _Subclass(optim.SGD):
    fails = False

    def step(self, closure=None):
        return _raise() if self.fails else super().step(closure)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this torch scales only on a GPU")
@pytest.mark.parametrize("where", ["pre hook", "post hook", "subclass", "setting"])
def test_a_step_that_raised_leaves_no_scale(device, where):
    param, scaler = torch.zeros(4, device=device, requires_grad=True), torch.amp.GradScaler(device.type)
    optimizer = _Subclass([param], lr=0.25, max_grad_norm=100.0)
    with contextlib.ExitStack() as fault:
        if "hook" in where:
            fault.enter_context(getattr(optimizer, f"register_step_{where.replace(' ', '_')}")(_raise))
        optimizer.fails, optimizer.param_groups[0]["lr"] = where == "subclass", "x" if where == "setting" else 0.25
        scaler.scale(param.sum()).backward()
        with pytest.raises((ZeroDivisionError, TypeError)):
            scaler.step(optimizer)
    optimizer.fails, optimizer.param_groups[0]["lr"], param.grad = False, 0.25, torch.ones_like(param)
    optimizer.step()
    assert param.tolist() == [-0.25 * (1 + (where == "post hook"))] * 4


def test_an_error_keeps_the_last_norm_and_the_states_own_dict(device):
    params = parameters(device, shapes=[(3,), (3,)])
    optimizer = optim.SGD(params, momentum=0.9, max_grad_norm=1.0)
    step_together(optimizer, optim.SGD(twins(params)))
    norm, state = optimizer.grad_norm, optimizer.state[params[0]]
    state["momentum_buffer"], params[1].grad = None, params[1].detach()
    with pytest.raises(ValueError, match="overlaps"):
        optimizer.step()
    assert optimizer.grad_norm is norm
    assert optimizer.state[params[0]] is state
    assert state == {"step": 1, "momentum_buffer": None}
