"""What `.grad` is and does under `offload_gradients`."""

import copy
import gc
import io
import math
import warnings
import weakref

import pytest
import torch
from support import gpus
from support.numerics import assert_same, snapshot

from opforge import optim
from opforge.optim.offload.gradients import transfer
from opforge.optim.offload.gradients.placeholder import OffloadedGradient

pytestmark = pytest.mark.filterwarnings("ignore:.*copied back", "ignore:.*reference cycle")
OFFLOADED = {"offload": "cpu", "offload_gradients": True}


class Training:
    def __init__(self, gpu, **options):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*(torch.nn.Linear(20, 20) for _ in range(8))).to(gpu.device)
        self.inputs, self.weight = torch.randn(3, 20).to(gpu.device), self.model[0].weight
        self.optimizer = optim.AdamW(self.model.parameters(), max_grad_norm=math.inf, **options)

    def loss(self):
        return self.model(self.inputs).square().sum()

    def backward(self, **options):
        self.loss().backward(**options)
        return self


def two(gpu):
    return Training(gpu, **OFFLOADED).backward(), Training(gpu, master_weights=True).backward()


def assert_same_step(*trainings):
    for training in trainings:
        training.optimizer.step()
    assert_same(*(snapshot(training.optimizer) for training in trainings))


@pytest.mark.needs(torch="2.1")
def test_gradients_are_let_go_of_during_backward(gpu):
    training, seen, most = Training(gpu), [], []
    for param in training.model.parameters():
        param.register_post_accumulate_grad_hook(lambda param: seen.append(weakref.ref(param.grad)))
        param.register_post_accumulate_grad_hook(lambda _: most.append(sum(each() is not None for each in seen)))
    training.optimizer = optim.AdamW(training.model.parameters(), max_grad_norm=1.0, **OFFLOADED)
    training.backward()
    assert all(type(param.grad) is OffloadedGradient for param in training.model.parameters())
    assert max(most) <= 12 < len(seen)
    assert [each() for each in seen] == [None] * 16


def test_it_reads_as_the_gradient(gpu):
    offloaded, plain = two(gpu)
    torch.save(offloaded.weight.grad, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    grad = offloaded.weight.grad
    for value in (grad.clone(), grad.detach() + 0, grad.data * 1, copy.deepcopy(grad), saved):
        assert type(value) is torch.Tensor
        assert_same(value, plain.weight.grad)
    assert "on the host" in repr(grad)


def test_the_trainers_clipping_to_infinity_copies_nothing_back(gpu):
    offloaded, plain = two(gpu)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        norms = [torch.nn.utils.clip_grad_norm_(each.model.parameters(), math.inf) for each in (offloaded, plain)]
    torch.testing.assert_close(*norms)
    assert_same_step(offloaded, plain)


def test_outside_clipping_is_honoured_with_a_warning(gpu):
    offloaded, plain = two(gpu)
    with pytest.warns(UserWarning, match="max_grad_norm"):
        torch.nn.utils.clip_grad_norm_(offloaded.model.parameters(), 0.25)
    torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.25)
    torch.testing.assert_close(offloaded.weight.grad.clone(), plain.weight.grad)
    offloaded.optimizer.step()
    torch.testing.assert_close(offloaded.optimizer.grad_norm.item(), 0.25, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda grad: grad.add_(torch.ones_like(grad), alpha=2),
        lambda grad: grad.add_(grad),
        lambda grad: torch.neg(grad.clone(), out=grad),
        lambda grad: torch._foreach_div_([grad], 3),
        lambda grad: torch._foreach_zero_([grad]),
        lambda grad: grad.zero_().add_(1),
    ],
)
def test_writes_reach_the_step(gpu, edit):
    offloaded, plain = two(gpu)
    for training in (offloaded, plain):
        edit(training.weight.grad)
    assert_same_step(offloaded, plain)


def test_a_tensor_that_was_added_may_change_afterwards(gpu):
    offloaded, plain = two(gpu)
    for training in (offloaded, plain):
        training.model[0].bias.grad += (noise := torch.ones(20, device=gpu.device))
        noise.zero_()
    assert_same_step(offloaded, plain)


@pytest.mark.parametrize("view", [lambda grad: grad[0], lambda grad: grad.view(-1), lambda grad: grad.t_()])
def test_views_are_refused_because_a_write_would_be_lost(gpu, view):
    with pytest.raises(RuntimeError, match="offload_gradients has moved this gradient"):
        view(two(gpu)[0].weight.grad)


def test_an_old_gradient_does_not_show_the_new_one(gpu):
    training = two(gpu)[0]
    old = training.weight.grad
    training.model.zero_grad()
    training.backward()
    with pytest.raises(RuntimeError, match="reused this gradient's memory"):
        old.clone()


def test_autograd_grad_and_create_graph(gpu):
    offloaded, plain = two(gpu)
    for training in (offloaded, plain):
        torch.autograd.grad(training.loss(), [training.weight])
        training.backward(create_graph=True)
        assert training.weight.grad.requires_grad
    assert_same_step(offloaded, plain)


def test_a_compiled_model_accumulates(gpu):
    offloaded, plain = two(gpu)
    for training in (offloaded, plain):
        training.model = torch.compile(training.model, backend="aot_eager")
        training.backward()
    assert_same_step(offloaded, plain)


def test_moving_the_model_takes_the_gradients_along(gpu):
    offloaded, plain = two(gpu)
    offloaded.model.to(gpu.device)
    assert type(offloaded.weight.grad) is OffloadedGradient
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        offloaded.model.to("cpu", torch.float64)
    assert_same(offloaded.weight.grad, plain.weight.grad.double())


def test_another_optimizer_can_take_over(gpu):
    offloaded, plain = two(gpu)
    offloaded.optimizer = optim.AdamW(offloaded.model.parameters(), max_grad_norm=math.inf, offload="cpu")
    gc.collect()
    assert_same_step(offloaded, plain)
    offloaded.model.zero_grad()
    assert type(offloaded.backward().weight.grad) is torch.Tensor


def test_a_gradient_lost_to_an_error_is_not_stepped(monkeypatch, small_buckets):
    gpu = gpus.Simulated().install(monkeypatch)
    offloaded, plain = two(gpu)
    with monkeypatch.context() as patch:
        patch.setattr(gpus.Stream, "submit", lambda stream, work: 1 / (work.__name__ != "work") and work())
        with pytest.raises(ZeroDivisionError):
            offloaded.backward()
    with pytest.raises(RuntimeError, match="a gradient was lost"):
        offloaded.optimizer.step()
    offloaded.model.zero_grad()
    assert_same_step(offloaded.backward(), plain)


@pytest.mark.parametrize("seed", range(20))
def test_two_transfers_with_one_gradient_keep_their_order(seed, monkeypatch, small_buckets):
    training = Training(gpus.Simulated(0.5, seed).install(monkeypatch), **OFFLOADED).backward()
    grad = training.weight.grad.zero_()
    for amount in (1.0, 2.0, 4.0):
        grad += torch.full((20, 20), amount)
    assert_same(grad.clone(), torch.full((20, 20), 7.0))


def test_few_transfers_are_under_way(monkeypatch, small_buckets):
    gpu, held = gpus.Simulated().install(monkeypatch), []
    send = transfer.GradientOffloader._send
    monkeypatch.setattr(
        transfer.GradientOffloader, "_send", lambda self: (send(self), held.append(len(self._transfers)))
    )
    Training(gpu, **OFFLOADED).backward()
    assert held == [1, 2, 2, 2]


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this torch has no GradScaler for the CPU")
@pytest.mark.parametrize("unscales_first", [False, True])
def test_grad_scaler_is_refused(gpu, unscales_first):
    training, scaler = Training(gpu, **OFFLOADED), torch.amp.GradScaler(gpu.device.type)
    scaler.scale(training.loss()).backward()
    with pytest.raises(RuntimeError, match="cannot be used with GradScaler"):
        (scaler.unscale_ if unscales_first else scaler.step)(training.optimizer)


def test_a_model_that_is_dropped_with_its_gradients_is_freed(gpu):
    model = torch.nn.Linear(8, 8).to(gpu.device)
    optimizer = optim.AdamW(model.parameters(), max_grad_norm=1, offload="cpu", offload_gradients=True)
    model(torch.ones(8, device=gpu.device)).sum().backward()
    weight = weakref.ref(model.weight)
    del model, optimizer
    gc.collect()
    gc.collect()
    assert weight() is None


def test_the_first_gradient_of_an_unfrozen_parameter_is_offloaded_too(gpu):
    model = torch.nn.Linear(8, 8).to(gpu.device).requires_grad_(False)
    optimizer = optim.AdamW(model.parameters(), max_grad_norm=1, offload="cpu", offload_gradients=True)
    assert not any(param.requires_grad for param in optimizer.param_groups[0]["params"])
    model.requires_grad_()(torch.ones(8, device=gpu.device)).sum().backward()
    assert type(model.weight.grad).__name__ == "OffloadedGradient"
