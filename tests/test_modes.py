"""No mode of torch's reaches the tensors that we make, and no address is taken from a tensor that has no memory."""

import functools
import inspect
import types

import pytest
import torch
from support import faults, gpus
from support.numerics import assert_same, parameters, snapshot
from support.processes import run
from torch._subclasses import FakeTensorMode

from opforge import ops, optim
from opforge.doctor.report.self_tests import SELF_TESTS
from opforge.experimental import kernel

OPTIMIZERS = {
    "clipped": (optim.AdamW, {"max_grad_norm": 0.5, "stochastic_rounding": True}),
    "stages": (optim.Lamb, {"master_weights": True}),
    "sparse": (optim.Adagrad, {"master_weights": True}),
    "offload": (optim.AdamW, {"max_grad_norm": 0.5, "offload": "cpu"}),
}


@pytest.mark.parametrize("mode", faults.MODES)
@pytest.mark.parametrize("case", OPTIMIZERS)
def test_an_optimizer_under_a_mode(backend, case, mode, monkeypatch):
    if backend.type == "cpu":
        gpus.Simulated().install(monkeypatch)
    (cls, options), results = OPTIMIZERS[case], []
    for context in (faults.MODES[mode], torch.enable_grad):
        torch.manual_seed(0)
        params = parameters(backend, torch.bfloat16, [(5, 3), (4, 4)])
        params[1].grad = params[1].grad.to_sparse(1) if case == "sparse" else params[1].grad.t()
        with context():
            optimizer = cls(params, **options)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.step()
            optimizer.step()
        results.append([snapshot(optimizer), optimizer.grad_norm, optimizer.step_skipped])
    assert_same(*results)


def _under(mode, thing):
    """An op's module, or one of its classes' objects, whose functions run under the mode."""

    def call(function, *args, **kwargs):
        with mode():
            result = function(*args, **kwargs)
        return _under(mode, result) if inspect.isclass(function) else result

    if callable(thing):
        return functools.partial(call, thing)
    members = {name: getattr(thing, name) for name in dir(thing) if not name.startswith("_")}
    return types.SimpleNamespace(
        **{name: functools.partial(call, each) if callable(each) else each for name, each in members.items()}
    )


@pytest.mark.parametrize("mode", faults.MODES)
@pytest.mark.parametrize("name", ops.SERVED)
def test_an_op_under_a_mode(backend, name, mode):
    has_torch_ops = ops.SERVED[name].modules[0].startswith(("layers", "inference"))
    if has_torch_ops and (mode in ("dispatch", "function") or name == "spatial_inference"):
        # These ops are made of torch's operators, which such modes are meant to see.
        mode = "device"
    # Reflow's ops take only host tensors.
    device = torch.device("cpu") if name.startswith("reflow") else backend
    assert SELF_TESTS[name](_under(faults.MODES[mode], ops.load(name)), device) is None


_FIRST_USE = """
import logging, torch
from torch._subclasses import FakeTensorMode
from opforge import optim
logging.basicConfig()
param = torch.zeros(3, requires_grad=True)
param.grad = torch.ones(3)
with FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"):
    optim.SGD([param], lr=1.0, max_grad_norm=9.0).step()
print(param.tolist())
"""


@pytest.mark.slow
def test_the_first_step_of_a_process_under_a_mode():
    output = run("-c", _FIRST_USE).stdout
    assert "[-1.0, -1.0, -1.0]" in output.splitlines()
    assert "WARNING:opforge" not in output


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
@pytest.mark.needs(torch="2.1")
def test_fake_parameters_get_fake_state(options):
    """As when a tool estimates a run's memory."""
    with FakeTensorMode():
        optimizer = optim.AdamW(parameters(shapes=[(3, 2)]), **options)
        optimizer.step()
        optimizer.step()
    (state,) = optimizer.state.values()
    assert {type(each).__name__ for each in state.values()} == {"FakeTensor"}


def _fake(tensor):
    return FakeTensorMode().from_tensor(tensor)


def _freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


WITHOUT_MEMORY = [_fake, _freed, lambda tensor: tensor.to("meta")]


@pytest.mark.parametrize("spoil", WITHOUT_MEMORY)
@pytest.mark.parametrize("name", ["grad_scale", "found_inf", "lr"])
def test_a_number_that_has_no_memory_is_refused(backend, name, spoil):
    optimizer = optim.AdamW(parameters(backend, shapes=[(3,)]))
    optimizer.step()
    before, settings = snapshot(optimizer), optimizer.param_groups[0] if name == "lr" else vars(optimizer)
    settings[name] = spoil(torch.ones((), device=backend))
    with pytest.raises((RuntimeError, TypeError)):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_a_symbolic_zero_can_be_read_but_not_written(backend):
    add = kernel(lambda total, term: {"total": total + term + 1})
    real, zeros = torch.ones(5, device=backend), torch._efficientzerotensor(5, device=backend)
    for _ in range(2):
        add(real, zeros)
    with pytest.raises(RuntimeError, match="memory of total"):
        add(zeros, real)
    assert real.tolist() == [3] * 5


@pytest.mark.parametrize("spoil", [*WITHOUT_MEMORY, lambda tensor: torch._efficientzerotensor(tensor.shape)])
@pytest.mark.posix
def test_no_file_is_read_into_a_tensor_that_has_no_memory(spoil, tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(4096))
    handle, tensor = ops.load("async_io").aio_handle(), spoil(torch.ones(1024))
    with pytest.raises((TypeError, ValueError), match="the buffer"):
        handle.sync_pread(tensor, path)
    assert not handle.is_pinned(tensor)
    assert not handle.free_cpu_locked_tensor(tensor)
