"""Whole training loops give the same bits with offload as with `master_weights`, whatever the order of the streams."""

import contextlib
import copy
import io
import math
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import gpus
from support.numerics import assert_same, snapshot
from torch.utils.checkpoint import checkpoint

from opforge import optim

pytestmark = pytest.mark.filterwarnings("ignore:.*copied back", "ignore:.*reference cycle")


class Model(torch.nn.Module):
    """Has tied, frozen and seldom used parameters, and a layer that runs twice."""

    def __init__(self):
        super().__init__()
        self.entry, self.exit = torch.nn.Linear(24, 24), torch.nn.Linear(24, 24, bias=False)
        self.exit.weight = self.entry.weight
        self.layers = torch.nn.ModuleList(torch.nn.Linear(24, 24) for _ in range(4))
        self.seldom, self.frozen = torch.nn.Linear(24, 24), torch.nn.Linear(24, 24).requires_grad_(False)
        self.transposed = torch.nn.Parameter(torch.randn(24, 24).t() / 5)
        self.never, self.empty = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.ones(0))

    def forward(self, x, seldom, reentrant, half_way):
        x = self.frozen(self.entry(x)) @ self.transposed + self.empty.sum()
        x.register_hook(half_way)
        for layer in (*self.layers, self.layers[0]):
            x = x + (layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)).tanh()
        return self.exit(self.seldom(x) if seldom else x).float().square().mean()


@dataclass(frozen=True)
class Loop:
    """What a training loop does. Most of it happens only in some iterations."""

    dtype: torch.dtype = torch.bfloat16
    limit: float | None = 0.5
    accumulates: int = 1
    reentrant: bool | None = None
    zeroes: str = "optimizer"
    groups: bool = False
    schedules: bool = False
    unfreezes: bool = False
    clips_outside: bool = False
    edits_gradients: bool = False
    edits_weights: bool = False
    discards: bool = False
    overflows: bool = False
    runs_out_of_memory: bool = False
    resumes: bool = False
    side_stream: bool = False


_SWITCHES = [name for name, value in vars(Loop()).items() if value is False]
LOOPS = {name: Loop(**{name: True}) for name in _SWITCHES} | {
    "plain": Loop(),
    "float32": Loop(dtype=torch.float32),
    "float16": Loop(dtype=torch.float16),
    "unclipped": Loop(limit=None),
    "accumulates": Loop(accumulates=3),
    "checkpoints": Loop(reentrant=False),
    "reentrant checkpoints": Loop(reentrant=True, accumulates=2),
    "model.zero_grad": Loop(zeroes="model", discards=True, runs_out_of_memory=True, accumulates=2),
    "zeroes in place": Loop(zeroes="in place", discards=True),
    "seldom zeroes": Loop(zeroes="seldom"),
    "everything": Loop(accumulates=2, reentrant=True, zeroes="model", **dict.fromkeys(_SWITCHES, True)),
}


class TrainingRun:
    def __init__(self, loop, gpu, **options):
        torch.manual_seed(0)
        self.loop, self.gpu, self.model = loop, gpu, Model().to(gpu.device, loop.dtype)
        self.inputs = torch.randn(7, 5, 24).to(gpu.device, loop.dtype)
        limit = math.inf if loop.limit is None and options.get("offload_gradients") else loop.limit
        self.options = options | {"max_grad_norm": limit, "lr": 0.01}
        self.optimizer, self.norms = self.new_optimizer(), []

    def new_optimizer(self):
        params = list(self.model.parameters())
        groups = [{"params": params[::2], "lr": 0.02}, {"params": params[1::2], "weight_decay": 0, "amsgrad": True}]
        optimizer = optim.AdamW(groups if self.loop.groups else params, **self.options)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97 if self.loop.schedules else 1)
        return optimizer

    def zero(self):
        owner = self.model if self.loop.zeroes == "model" else self.optimizer
        owner.zero_grad(set_to_none=self.loop.zeroes != "in place")

    def backward(self, number, fails=False):
        def half_way(_):
            self.gpu.delay(number)
            if fails and self.gpu.device.type == "cuda":
                torch.empty(1 << 50, dtype=torch.uint8, device="cuda")
            if fails:
                raise torch.cuda.OutOfMemoryError

        for part in range(self.loop.accumulates):
            loss = self.model(self.inputs[(number + part) % 7], number % 3 == 1, self.loop.reentrant, half_way)
            self.gpu.delay(number)
            (loss * (math.nan if self.loop.overflows and number % 4 == 2 else 1)).backward()

    def iteration(self, number):
        loop, model = self.loop, self.model
        if loop.unfreezes and number == 2:
            model.frozen.requires_grad_(True)
        if loop.discards and number % 2:
            self.backward(number + 1)
            self.zero()
        if loop.runs_out_of_memory and number % 3 == 0:
            with pytest.raises(torch.cuda.OutOfMemoryError):
                self.backward(number, fails=True)
            self.zero()
        self.backward(number)
        self.gpu.delay(number)
        if loop.clips_outside:
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.05)
        if loop.edits_gradients:
            model.entry.weight.grad.data.mul_(0.5)
            model.layers[1].weight.grad.data = model.layers[1].weight.grad.data + 0.01
            model.layers[2].weight.grad = model.layers[2].weight.grad.clone().flip(0)
        if loop.edits_weights and number % 2:
            model.layers[3].weight.data[number % 24] = 0.125
            model.entry.weight.data = model.entry.weight.data * 0.75
        self.optimizer.step()
        self.scheduler.step()
        if loop.limit:
            self.norms.append(self.optimizer.grad_norm)
        if loop.zeroes != "seldom" or number % 3 == 0:
            self.zero()
        if loop.resumes and number % 4 == 1:
            torch.save([self.optimizer.state_dict(), self.scheduler.state_dict()], file := io.BytesIO())
            self.optimizer = self.new_optimizer()
            saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            self.optimizer.load_state_dict(saved[0])
            self.scheduler.load_state_dict(saved[1])

    def train(self, iterations):
        elsewhere = self.loop.side_stream and self.gpu.device.type == "cuda"
        if elsewhere:
            torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()) if elsewhere else contextlib.nullcontext():
            for number in range(iterations):
                self.iteration(number)
            return copy.deepcopy((snapshot(self.optimizer), [norm.cpu() for norm in self.norms]))


def check(loop, gpu, offload, iterations, **precision):
    expected = TrainingRun(loop, gpu, **precision or {"master_weights": True}).train(iterations)
    actual = TrainingRun(loop, gpu, **offload, **precision).train(iterations)
    if gpu.device.type == "cuda":
        torch.cuda.synchronize()
    assert_same(actual, expected)
    assert all(weight.isfinite().all() for weight in actual[0][0])


@pytest.mark.parametrize("name", LOOPS)
def test_the_same_bits_as_without_offload(name, gpu, offload, monkeypatch):
    stepped = gpus.count_elements(monkeypatch)
    check(LOOPS[name], gpu, offload, gpus.iterations(gpu))
    assert min(stepped.values()) > 0


@pytest.mark.parametrize(
    ("name", "stochastic"), [("everything", False), ("everything", True), ("float32", False), ("float16", False)]
)
def test_8_bit_state_has_the_same_bits_too(name, stochastic, gpu, offload, monkeypatch):
    stepped = gpus.count_elements(monkeypatch)
    check(LOOPS[name], gpu, offload, gpus.iterations(gpu), state_bits=8, stochastic_rounding=stochastic)
    assert stepped["gpu"] > 0
    # The weights and gradients are more to copy than the state, unless that has a remainder and AMSGrad's maximum.
    assert (stepped["cores"] > 0) == (offload["offload_gradients"] or (LOOPS[name].groups and not stochastic))


@settings(max_examples=16, phases=[Phase.generate])
@given(
    switches=st.sets(st.sampled_from(_SWITCHES)),
    base=st.sampled_from(["accumulates", "reentrant checkpoints", "zeroes in place"]),
    gradients=st.booleans(),
    speed=st.sampled_from([0.3, 0.6, 1.0]),
    seed=st.integers(0, 1000),
    bucket=st.sampled_from([97, 576, 5000]),
    precision=st.sampled_from([{}, {"state_bits": 8}]),
)
def test_any_order_of_the_streams_and_any_bucket_size(switches, base, gradients, speed, seed, bucket, precision):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("opforge.optim.offload.buckets.size_for", lambda elements: bucket)
        gpu = gpus.Simulated(speed, seed).install(monkeypatch)
        loop = replace(LOOPS[base], **dict.fromkeys(switches, True))
        check(loop, gpu, {"offload": "cpu", "offload_gradients": gradients}, 3, **precision)


def test_the_same_script_runs_with_no_gpu(offload):
    check(LOOPS["everything"], gpus.Simulated(), offload, 4)
