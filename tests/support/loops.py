"""Training loops that do all that real ones do, to compare each kind of offload with the model in GPU memory."""

import contextlib
import copy
import io
import math
import random
from dataclasses import dataclass

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opforge
from opforge import optim
from support.numerics import assert_same, snapshot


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

    def forward(self, x, loop, number, half_way):
        x = self.frozen(self.entry(x)) @ self.transposed + self.empty.sum()
        x.register_hook(half_way)
        for index in random.Random(number).choices(range(4), k=5) if loop.shuffles else (0, 1, 2, 3, 0):

            def layer(x, index=index):
                return torch.nn.functional.dropout(self.layers[index](x), 0.2 * loop.drops_out)

            x = x + (layer(x) if loop.reentrant is None else checkpoint(layer, x, use_reentrant=loop.reentrant)).tanh()
        return self.exit(self.seldom(x) if number % 3 == 1 else x).float().square().mean()


@dataclass(frozen=True)
class Loop:
    """What a training loop does. Most of it happens only in some iterations."""

    dtype: torch.dtype = torch.bfloat16
    limit: float | None = 0.5
    accumulates: int = 1
    reentrant: bool | None = None
    zeroes: str = "optimizer"
    autocast: torch.dtype | None = None
    drops_out: bool = False
    shuffles: bool = False
    """Whether layers are skipped, repeated and called in any order."""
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


SWITCHES = [name for name, value in vars(Loop()).items() if value is False]
LOOPS = {name: Loop(**{name: True}) for name in SWITCHES} | {
    "plain": Loop(),
    "float32": Loop(dtype=torch.float32),
    "float16": Loop(dtype=torch.float16),
    "autocast": Loop(dtype=torch.float32, autocast=torch.bfloat16, accumulates=2, edits_weights=True),
    "autocast, checkpoints": Loop(dtype=torch.float32, autocast=torch.bfloat16, reentrant=False, drops_out=True),
    "unclipped": Loop(limit=None),
    "accumulates": Loop(accumulates=3),
    "checkpoints": Loop(reentrant=False),
    "reentrant checkpoints": Loop(reentrant=True, accumulates=2),
    "model.zero_grad": Loop(zeroes="model", discards=True, runs_out_of_memory=True, accumulates=2),
    "zeroes in place": Loop(zeroes="in place", discards=True),
    "seldom zeroes": Loop(zeroes="seldom"),
    "everything": Loop(accumulates=2, reentrant=True, zeroes="model", **dict.fromkeys(SWITCHES, True)),
}


class TrainingRun:
    def __init__(self, loop, gpu, offload_parameters=False, **options):
        torch.manual_seed(0)
        self.loop, self.gpu, model = loop, gpu, Model().to(loop.dtype)
        self.model = opforge.offload_parameters(model, gpu.device) if offload_parameters else model.to(gpu.device)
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
            with torch.autocast(self.gpu.device.type, self.loop.autocast, enabled=bool(self.loop.autocast)):
                loss = self.model(self.inputs[(number + part) % 7], self.loop, number, half_way)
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
            used = [layer.weight for layer in model.layers if layer.weight.grad is not None]
            used[-1].grad.data = used[-1].grad.data + 0.01
            used[0].grad = used[0].grad.clone().flip(0)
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
            torch.save([each.state_dict() for each in (self.optimizer, self.scheduler, model)], file := io.BytesIO())
            self.optimizer = self.new_optimizer()
            saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            self.optimizer.load_state_dict(saved[0])
            self.scheduler.load_state_dict(saved[1])
            model.layers[0].reset_parameters()
            model.load_state_dict(saved[2])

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
