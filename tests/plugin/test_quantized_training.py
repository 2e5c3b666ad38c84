"""ZeRO++ and deepspeed.linear through the real DeepSpeed, with no toolchain and no Triton."""

import inspect
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import processes
from support import quantization as reference
from support.numerics import assert_same
from support.quantization import FLOAT_FORMATS, exact

pytestmark = [
    pytest.mark.deepspeed,
    pytest.mark.skipif(not processes.deepspeed_is_at_least("0.14.5"), reason="too old"),
]
FROZEN = pytest.param(
    "frozen",
    marks=pytest.mark.skipif(
        not processes.deepspeed_is_at_least("0.20"), reason="this release quantizes the partition before it fills it"
    ),
)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def runs(request, tmp_path_factory):
    if os.name == "nt":
        pytest.skip("several ranks are not tested on Windows")
    path = tmp_path_factory.mktemp("quantized") / "results.pt"
    output = processes.launch("python", 1, "train_quantized.py", path, accelerator=request.param).stdout
    for op in ("quantizer", "fp_quantizer"):
        assert output.count(f"[opforge] {op}: compiled for the {'CPU' if request.param == 'cpu' else 'GPU'}") == 2
    return torch.load(path, weights_only=True)


@pytest.mark.engine
@pytest.mark.parametrize("job", ["weights", FROZEN])
def test_the_forward_pass_sees_each_ranks_partition_in_8_bits(runs, job):
    weight, seen = (exact(runs[job][name]).view(2, -1) for name in ("weight", "seen"))
    step, _ = reference.grid(weight, 8, symmetric=True)
    chosen = (seen / step).round()
    torch.testing.assert_close(seen, chosen * step, rtol=torch.finfo(torch.float16).eps, atol=0)
    assert (chosen - (weight / step).clamp(max=127)).abs().max() <= 0.5 + 128 * reference.ARITHMETIC


@pytest.mark.engine
def test_the_engine_reduces_gradients_in_4_bits(runs):
    plain, quantized = (exact(runs[job]["gradient"]) for job in ("plain", "gradients"))
    assert 0.01 < (quantized - plain).norm() / plain.norm() < 0.25


@pytest.mark.engine
@pytest.mark.parametrize("job", ["weights", FROZEN, "gradients", "lora 8", "lora 6"])
def test_training_learns(runs, job):
    losses = runs[job]["losses"]
    assert losses[-1] < 0.6 * losses[0]
    if job in ("weights", "gradients"):
        assert losses == pytest.approx(runs["plain"]["losses"], abs=0.02)


@pytest.mark.engine
@pytest.mark.parametrize(("job", "format"), [("lora 8", "E4M3"), ("lora 6", "E3M2")])
def test_lora_leaves_the_quantized_weight_alone(runs, job, format):
    assert_same(runs[job]["after"], runs[job]["before"])
    values, scales = reference.small_floats(runs[job]["after"], *FLOAT_FORMATS[format])
    assert_same(runs[job]["used"].flatten(), (values * scales).float().bfloat16().flatten())


class Cluster:
    """Ranks as threads that take turns, for DeepSpeed's own two-stage reduction."""

    def __init__(self, monkeypatch, nodes, devices):
        from deepspeed.runtime.comm import coalesced_collectives

        self.collectives, self.size, self._own, self._sent = (
            coalesced_collectives,
            nodes * devices,
            threading.local(),
            {},
        )
        self._barrier = threading.Barrier(self.size, timeout=60)
        self.groups = {f"local_{node}": range(node * devices, (node + 1) * devices) for node in range(nodes)}
        self.groups |= {f"global_{device}": range(device, self.size, devices) for device in range(devices)}
        dist = SimpleNamespace(get_world_size=lambda: self.size, get_rank=lambda: self._own.rank)
        monkeypatch.setattr(coalesced_collectives, "dist", dist)
        monkeypatch.setattr(coalesced_collectives, "all_to_all_single", self._all_to_all)
        accelerator = SimpleNamespace(device_count=lambda: devices)
        monkeypatch.setattr(coalesced_collectives, "get_accelerator", lambda: accelerator)

    def _all_to_all(self, output, tensor, group):
        self._sent[self._own.rank] = tensor.chunk(len(group))
        self._barrier.wait()
        output.copy_(torch.cat([self._sent[rank][group.index(self._own.rank)] for rank in group]))
        self._barrier.wait()

    def run(self, function):
        def as_rank(rank):
            self._own.rank = rank
            return function(rank)

        with ThreadPoolExecutor(self.size) as pool:
            return torch.cat(list(pool.map(as_rank, range(self.size))))


def _times_the_mean(devices):
    """Before 0.20 DeepSpeed divides the sum by the number of nodes alone."""
    return 1 if processes.deepspeed_is_at_least("0.20") else devices


@pytest.mark.parametrize(("nodes", "devices", "shape"), [(2, 4, (64, 40)), (3, 2, (21, 36))])
def test_each_rank_gets_its_part_of_the_mean_gradient(device, monkeypatch, nodes, devices, shape):
    cluster = Cluster(monkeypatch, nodes, devices)
    gradients = torch.randn(cluster.size, *shape).half().to(device)
    result = cluster.run(lambda rank: cluster.collectives.all_to_all_quant_reduce([gradients[rank]], cluster.groups)[0])

    # Half a step is lost in each stage, or a whole one at a group's top.
    rows = exact(gradients).view(nodes, devices, max(shape), -1)
    first = (rows.abs().amax(-1, keepdim=True) / 8).sum(1)
    second = (rows.sum(1).abs().amax(-1, keepdim=True) + first) / 8
    error = exact(result).view(max(shape), -1) / _times_the_mean(devices) - rows.mean((0, 1))
    bound = (first + second).sum(0) / cluster.size
    assert (error.abs() <= bound).all()
    assert error.norm() < 0.2 * rows.mean((0, 1)).norm()


def test_loco_makes_up_for_earlier_errors(device, monkeypatch):
    cluster = Cluster(monkeypatch, 2, 2)
    if not (reduce := getattr(cluster.collectives, "all_to_all_loco_quant_reduce", None)):
        pytest.skip("this release has no LoCo")
    gradients = torch.randn(4, 64, 32).half().to(device)
    params, options = [SimpleNamespace(grad=each) for each in gradients], {"err_beta": 0.0, "reset_T": 1000}
    steps = [exact(cluster.run(lambda rank: reduce([params[rank]], cluster.groups, options)[0])) for _ in range(8)]
    wanted = exact(gradients).mean(0).flatten() * _times_the_mean(2)
    assert (sum(steps) / 8 - wanted).norm() < (steps[0] - wanted).norm() / 3


@pytest.mark.parametrize("name", FLOAT_FORMATS)
def test_fp_quantize(device, name):
    from deepspeed.linear import QuantizationConfig
    from deepspeed.ops.fp_quantizer import FP_Quantize

    takes_config = "quantization_config" in inspect.signature(FP_Quantize).parameters
    quantizer = FP_Quantize(QuantizationConfig(group_size=136) if takes_config else 136)
    format, x = FLOAT_FORMATS[name], torch.randn(4, 3, 136).bfloat16().to(device)
    options = {"q_bits": 1 + sum(format), "q_mantisa_bits": format[1]}
    packed = quantizer.quantize(x, **options)
    reference.assert_float_quantized(x, packed, *format)
    expected = torch.mul(*reference.small_floats(packed, *format)).float().bfloat16().view(x.shape)
    assert_same(quantizer.dequantize(packed, **options), expected)
    indexes = torch.tensor([3, 1], dtype=torch.int32, device=device)
    assert_same(quantizer.selective_dequantize(packed, indexes, **options), expected[[3, 1]])
    # These releases fail to split the scales off, with any op.
    is_broken = processes.deepspeed_is_at_least("0.16.4") and not processes.deepspeed_is_at_least("0.16.8")
    if name == "E4M3" and not is_broken:
        data, scales = quantizer.quantize(x, return_meta_tensor=True)
        assert_same(quantizer.dequantize(data, scale=scales), expected)
        assert_same(quantizer.dequantize(data, scale=quantizer.get_scales()), expected)
        assert_same(exact(quantizer.get_scales()), reference.small_floats(packed, *format)[1])
