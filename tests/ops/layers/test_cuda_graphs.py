"""Replayed calls give the bits of direct ones. Without a GPU, a replay runs the function again on its buffer."""

import math
import threading
import time

import pytest
import torch
from support import layers
from support.numerics import assert_same
from support.transformer import DROPOUT, make_batch, make_layer, ours
from torch.utils.checkpoint import checkpoint

from opforge.ops import graph_capture
from opforge.ops.layers import cuda_graphs, packing
from opforge.tensors import size_in_bytes

WAITS = 3


class StandIn(cuda_graphs._Stream):
    idle, delay = True, 0

    def is_idle(self):
        return self.idle

    def wait(self):
        pass

    def has_room(self, nbytes):
        return True

    def record(self, work):
        recorded = work()

        def replay():
            time.sleep(self.delay)
            for output, new in zip(recorded[0], [each.clone() for each in work()[0]], strict=True):
                output.copy_(new)

        return replay, recorded


@pytest.fixture
def replays(monkeypatch):
    """A list that gets an item for each replay, but for the trials of a capture."""
    made, capture = [], cuda_graphs._capture

    def counting(stream, function, inputs, seconds):
        graph = capture(stream, function, inputs, seconds if getattr(stream, "delay", 0) else math.inf)
        return graph and (lambda *arguments: made.append(graph) or graph(*arguments))

    monkeypatch.setattr(cuda_graphs, "_capture", counting)
    monkeypatch.setattr(cuda_graphs, "_WAITS_BEFORE_CAPTURE", WAITS)
    monkeypatch.setattr(graph_capture, "_streams", {})
    return made


@pytest.fixture
def stand_in(monkeypatch):
    stream = StandIn(torch.device("cpu"))
    monkeypatch.setattr(graph_capture, "stream_of", lambda device, kind: stream)
    return stream


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        monkeypatch.setattr(cuda_graphs._Stream, "is_idle", lambda self: True)
        return torch.device("cuda", 0)
    request.getfixturevalue("stand_in")
    layers.imitate_fused_kernel(monkeypatch)
    layers.use_own_kernels(monkeypatch)
    # The CPU's allocator aligns to less than a GPU's.
    monkeypatch.setattr(cuda_graphs, "ALIGNMENT", 64)
    return torch.device("cpu")


def assert_replays_change_nothing(monkeypatch, replays, train):
    def outcome(setting):
        monkeypatch.setenv("OPFORGE_CUDA_GRAPHS", setting)
        torch.manual_seed(1)
        return train()

    direct = outcome("0")
    assert not replays
    assert_same(outcome("1"), direct)
    assert replays


@pytest.mark.deepspeed
@pytest.mark.parametrize("pre_norm", [True, False], ids=["pre", "post"])
@pytest.mark.parametrize("fp16", [False, True], ids=["fp32", "fp16"])
@pytest.mark.parametrize("frugal", [False, True], ids=["plain", "checkpointed"])
def test_layers_share_graphs_and_keep_every_bit(device, replays, monkeypatch, pre_norm, fp16, frugal):
    """The lengths alternate and grow, so graphs of several sizes take turns in one pool."""
    if fp16 and device.type == "cpu" and torch.__version__ < "2.2":
        pytest.skip("torch has no float16 products here, and its checkpoint() leaves its hooks behind on an error")
    flags = dict.fromkeys(("normalize_invertible", "gelu_checkpoint"), frugal)
    stack = [make_layer(device, pre_layer_norm=pre_norm, fp16=fp16, **DROPOUT, **flags) for _ in range(3)]
    weights = [param for layer in stack for param in layer.parameters()]

    def train():
        found = []
        for length in (16, 16, 43, 16, 43, 43, 16):
            x, mask, grad = make_batch(stack[0], length=length)
            y = x
            for layer in stack:
                y = checkpoint(layer, y, mask, use_reentrant=False) if frugal else layer(y, mask)
            found += [y, *torch.autograd.grad(y, [x, *weights], grad.clone()), torch.rand(4, device=device)]
        return found

    assert_replays_change_nothing(monkeypatch, replays, train)
    assert len(set(replays)) == 4


@pytest.mark.deepspeed
def test_a_replayed_forward_pass_can_have_a_direct_backward_pass(device, replays, monkeypatch):
    layer = make_layer(device, **DROPOUT)

    def train():
        for _ in range(WAITS + 2):
            ours(layer, *make_batch(layer))
        x, mask, grad = make_batch(layer)
        output = layer(x, mask)
        with pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
            found = torch.autograd.grad(output, [x, *layer.parameters()], grad)
        assert counter.get_total_flops()
        return found

    assert_replays_change_nothing(monkeypatch, replays, train)


@pytest.mark.deepspeed
def test_a_graph_from_inference_mode_serves_outside_it(device, replays, monkeypatch):
    layer = make_layer(device).eval()

    def evaluate():
        found = []
        for mode in [torch.inference_mode] * (WAITS + 1) + [torch.no_grad]:
            x, mask, _ = make_batch(layer)
            with mode():
                found.append(layer(x, mask))
        return found

    assert_replays_change_nothing(monkeypatch, replays, evaluate)


@pytest.mark.gpu
@pytest.mark.deepspeed
def test_a_graph_does_not_outlast_a_change_of_precision_or_enter_the_users_own(replays, monkeypatch):
    monkeypatch.setattr(cuda_graphs._Stream, "is_idle", lambda self: True)
    layer = make_layer("cuda", 256, 4, 512)

    def train():
        found = []
        for allowed in [True] * (WAITS + 2) + [False] * (WAITS + 2):
            monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
            found += ours(layer, *make_batch(layer)).values()
        x, mask, _ = make_batch(layer)
        with torch.no_grad():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                output = layer(x, mask)
            x.mul_(2)
        graph.replay()
        return [*found, output.clone()]

    assert_replays_change_nothing(monkeypatch, replays, train)


@pytest.mark.deepspeed
@pytest.mark.parametrize("biases", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.needs(deepspeed="0.12")
def test_evoformer_attention_keeps_every_bit(device, replays, monkeypatch, biases):
    from deepspeed.accelerator import get_accelerator
    from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention

    monkeypatch.setattr(get_accelerator(), "on_accelerator", lambda tensor: True)

    def new(*shape):
        return torch.randn(shape, device=device).bfloat16().requires_grad_()

    def train():
        found = []
        for _ in range(WAITS + 2):
            q, k, v, grad = (new(2, 3, 21, 2, 16) for _ in range(4))
            both = new(2, 3, 1, 1, 21), new(2, 1, 2, 21, 21)
            own = [bias if is_used else None for bias, is_used in zip(both, biases, strict=True)]
            output = DS4Sci_EvoformerAttention(q, k, v, own)
            found += output, *torch.autograd.grad(output, [q, k, v, *(b for b in own if b is not None)], grad)
        return found

    assert_replays_change_nothing(monkeypatch, replays, train)
    assert len(set(replays)) == 2


def doubled(settings, x):
    return (2 * x,)


def double_often(x):
    for _ in range(3 * WAITS):
        assert_same(cuda_graphs.run(lambda: doubled(None, x), doubled, None, [x])[0], 2 * x)


def aligned_tensor():
    memory = torch.randn(256)
    return memory[-memory.data_ptr() % packing.ALIGNMENT // 4 :][:64]


@pytest.mark.parametrize("obstacle", [None, "busy", "slow", "large", "misaligned", "strided", "thread"])
def test_only_calls_that_gain_by_it_are_replayed(stand_in, replays, monkeypatch, obstacle):
    x = {"misaligned": aligned_tensor()[1:], "strided": aligned_tensor()[::2]}.get(obstacle, aligned_tensor())
    stand_in.idle, stand_in.delay = obstacle != "busy", 0.05 * (obstacle == "slow")
    if obstacle == "large":
        monkeypatch.setattr(cuda_graphs, "_MOST_BYTES", size_in_bytes(x))
    if obstacle == "thread":
        (thread := threading.Thread(target=double_often, args=[x])).start()
        thread.join()
    else:
        double_often(x)
    assert len(replays) == (0 if obstacle else 2 * WAITS)


def test_a_capture_that_runs_out_of_memory_says_so(stand_in, replays, monkeypatch, caplog):
    def record(work):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(stand_in, "record", record)
    double_often(aligned_tensor())
    assert (replays, caplog.text.count("no memory is left for a graph")) == ([], 1)


def test_another_value_of_the_switch_is_refused(monkeypatch):
    monkeypatch.setenv("OPFORGE_CUDA_GRAPHS", "off")
    with pytest.raises(ValueError, match="OPFORGE_CUDA_GRAPHS must be 0, 1 or unset, not 'off'"):
        double_often(aligned_tensor())


def test_packing_keeps_values_layouts_and_shared_memory():
    base = torch.randn(6, 5)
    nest = (base.t(), (None, base[2:, 1], torch.Size([1, 2])), torch.tensor([True, False]).expand(3, 2), torch.empty(0))
    buffer, unpack = packing.pack(nest, base.device)
    copy = torch.cat([buffer, buffer])[len(buffer) :]
    buffer.zero_()
    transposed, (none, column, size), expanded, empty = unpack(copy)
    assert_same([transposed, column, expanded, empty], [nest[0], nest[1][1], *nest[2:]])
    assert (none, size, expanded.stride(), len(buffer)) == (None, torch.Size([1, 2]), (0, 1), 2 * packing.ALIGNMENT)
    column.zero_()
    assert not transposed[1, 2:].any()
