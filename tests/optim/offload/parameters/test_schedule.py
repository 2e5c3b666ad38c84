"""Which blocks travel, when, and how much memory that takes on each side."""

import gc
import weakref

import pytest
import torch
from support import gpus
from support.numerics import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import opforge
from opforge.host import free_memory
from opforge.optim import AdamW
from opforge.optim.offload.parameters import blocks, ring

LAYERS = 6


class Stack(nn.Module):
    """Its blocks are the entry (0), the layers (1 to 6) and the exit (7)."""

    def __init__(self, width=16):
        super().__init__()
        self.entry = nn.Linear(width, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)) for _ in range(LAYERS)
        )
        self.exit = nn.Linear(width, width)

    def forward(self, x, order=range(LAYERS), reentrant=None):
        x = self.entry(x)
        for layer in (self.layers[index] for index in order):
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        return self.exit(x).square().mean()


class Traffic:
    """The blocks that were copied to the GPU, those that were not on their way when used, and the most at a time."""

    def __init__(self, monkeypatch):
        self.copied, self.missed, self.most, alive = [], [], 0, weakref.WeakSet()
        start, fetch = ring._Buffer.__init__, ring.Ring.fetch

        def started(buffer, gpu, stream, block):
            start(buffer, gpu, stream, block)
            alive.add(buffer)
            self.copied.append(block.number)
            self.most = max(self.most, len(alive))

        def fetched(own, block, index):
            self.missed += [block.number] * (block not in own._buffers)
            return fetch(own, block, index)

        monkeypatch.setattr(ring._Buffer, "__init__", started)
        monkeypatch.setattr(ring.Ring, "fetch", fetched)

    def of(self, work):
        self.copied, self.missed = [], []
        work()
        return self.copied, self.missed


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_each_block_is_sent_ahead_once_for_each_pass(gpu, traffic, reentrant):
    model, x = opforge.offload_parameters(Stack(), gpu.device), torch.randn(3, 16, device=gpu.device)
    first, second = (traffic.of(lambda: model(x, reentrant=reentrant).backward()) for _ in range(2))
    # Backward starts with the blocks that are still there. It needs no weights of the entry, as the ring then learns.
    assert first == ([*range(8), 4, 3, 2, 1, 0], [0])
    assert second == ([*range(8), 4, 3, 2, 1], [0])
    assert traffic.most == ring.BUFFERS


def test_another_order_loses_its_prefetch_until_it_repeats(gpu, traffic):
    model, x = opforge.offload_parameters(Stack(), gpu.device), torch.randn(3, 16, device=gpu.device)
    first, second = (traffic.of(lambda: model(x, order=(4, 0, 3, 3, 1, 4)).backward())[1] for _ in range(2))
    assert len(first) > 3
    assert second == [0]


def test_gradients_leave_during_backward(gpu):
    model, seen = opforge.offload_parameters(Stack(), gpu.device), []
    x = torch.randn(3, 16, device=gpu.device, requires_grad=True)
    x.register_hook(lambda _: seen.extend(type(layer[0].weight.grad).__name__ for layer in model.layers))
    model(x).backward()
    assert seen == ["OffloadedGradient"] * LAYERS


def test_frozen_weights_travel_one_way_and_have_no_gradient_or_state(monkeypatch):
    gpu = gpus.Simulated().install(monkeypatch)
    model = opforge.offload_parameters(Stack(64).requires_grad_(False), gpu.device)
    trained, frozen = model.layers[2][0].weight.requires_grad_(), model.state_dict()
    del frozen["layers.2.0.weight"]
    optimizer, versions = AdamW(model.parameters(), offload="cpu"), [each._version for each in frozen.values()]
    gpu.allocated.clear()
    model(torch.randn(3, 64)).backward()
    assert gpu.allocated == [4 * trained.numel()]
    optimizer.step()
    assert list(optimizer.state) == [trained]
    assert [each._version for each in frozen.values()] == versions


def names_of(model, choice):
    names = {param: name.removesuffix(".weight") for name, param in model.named_parameters()}
    return [[names[param] for param in block] for block in blocks.split(model, choice)]


def test_blocks_are_found_or_named():
    model = Stack()
    expected = [["entry"], *([f"layers.{n}.0", f"layers.{n}.2"] for n in range(LAYERS)), ["exit"]]
    choices = None, "layers", model.layers, list(model.layers), nn.Sequential, "Sequential", iter(model.layers)
    assert [names_of(model, each) for each in choices] == [expected] * len(choices)
    assert names_of(model, ["layers.1"])[:4] == [["entry"], ["layers.0.0"], ["layers.0.2"], expected[2]]
    assert names_of(nn.ModuleList([model]), None)[1] == ["0.layers.0.0", "0.layers.0.2"]
    model.exit.weight = model.entry.weight
    assert names_of(model, None) == expected[:-1]


def test_too_little_host_memory_is_reported_before_any_is_taken(monkeypatch):
    gpu, model = gpus.Simulated().install(monkeypatch), Stack(512)
    free = [(1 << 20, "the machine")]
    monkeypatch.setattr(free_memory, "_limits", lambda: free)
    # Each block's old memory is freed once it is copied, so the largest block counts.
    with pytest.raises(MemoryError, match=r"offload_parameters needs 2\.0 MiB more .* has 1\.0 MiB left"):
        opforge.offload_parameters(model, gpu.device)
    assert (gpu.allocated, {type(each) for each in model.parameters()}) == ([], {nn.Parameter})

    free[0] = 20 << 20, "the machine"
    optimizer = AdamW(opforge.offload_parameters(model, gpu.device).parameters(), offload="cpu")
    gpu.allocated.clear()
    with pytest.raises(MemoryError, match=r"offload_parameters, with the state that .* needs 42\.0 MiB more"):
        model(torch.randn(3, 512)).backward()
    assert (gpu.allocated, optimizer.state) == ([], {})


@pytest.mark.posix
def test_weights_that_are_mapped_from_a_file_all_count(monkeypatch, tmp_path):
    gpu, model = gpus.Simulated().install(monkeypatch), Stack(512)
    torch.save(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(torch.load(tmp_path / "weights", mmap=True, weights_only=True), assign=True)
    monkeypatch.setattr(free_memory, "_limits", lambda: [(10 << 20, "the machine")])
    with pytest.raises(MemoryError, match=r"needs 14\.0 MiB more"):
        opforge.offload_parameters(model, gpu.device)


def test_the_host_memory_goes_with_the_model(gpu):
    model = opforge.offload_parameters(Stack(), gpu.device)
    optimizer = AdamW(model.parameters(), offload="cpu")
    model(torch.randn(3, 16, device=gpu.device)).backward()
    optimizer.step()
    model(torch.randn(3, 16, device=gpu.device))
    own_ring = weakref.ref(model.exit.weight._contents._source.ring)
    del model, optimizer
    # The first collection removes the hooks, which hold the parameters.
    gc.collect()
    gc.collect()
    assert own_ring() is None


@pytest.mark.parametrize("failing", range(13))
def test_an_iteration_is_retried_after_any_buffer_could_not_be_allocated(gpu, monkeypatch, failing):
    def train(model, retries):
        optimizer = AdamW(model.parameters(), max_grad_norm=0.1, offload="cpu")
        x = torch.ones(3, 16, device=gpu.device)
        if retries:
            with pytest.raises(torch.cuda.OutOfMemoryError):
                model(x).backward()
            model.zero_grad()
        model(x).backward()
        optimizer.step()
        return model.state_dict()

    calls, allocate = iter(range(100)), ring.torch.empty_like

    def allocating(*args, **kwargs):
        if next(calls) == failing:
            raise torch.cuda.OutOfMemoryError
        return allocate(*args, **kwargs)

    monkeypatch.setattr(ring.torch, "empty_like", allocating)
    resident, offloaded = Stack(), Stack()
    offloaded.load_state_dict(resident.state_dict())
    assert_same(train(opforge.offload_parameters(offloaded, gpu.device), True), train(resident.to(gpu.device), False))


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_the_gpu_holds_only_a_few_blocks_however_far_the_host_runs_ahead(autocast):
    model, x = Stack(2048), torch.randn(3, 2048, device="cuda")
    size, order = sum(each.numel() * 4 for each in model.layers[0].parameters()), [*range(LAYERS)] * 3
    assert gpus.peak_of(lambda: opforge.offload_parameters(model)) < size / 100

    def forward():
        torch.cuda._sleep(10**8)
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return model(x, order)

    # cuBLAS takes its workspace.
    forward()
    model.state_dict()
    assert gpus.peak_of(forward) < (ring.BUFFERS + 0.5) * size


@pytest.mark.gpu
def test_a_block_that_another_stream_reads_is_not_reused_under_it():
    model, x = Stack(512), torch.randn(3, 512, device="cuda")
    expected = model.cuda().entry(x).detach()
    opforge.offload_parameters(model)
    with torch.no_grad():
        model.entry(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            actual = model.entry(x)
        model(x)
    torch.cuda.synchronize()
    assert_same(actual, expected)
