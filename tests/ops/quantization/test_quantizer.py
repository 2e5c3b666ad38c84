"""The quantizer op against float64."""

import logging
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import quantization as reference
from support.numerics import assert_same
from support.quantization import assert_fed_back, assert_quantized, awkward_groups, exact

from opforge import ops
from opforge.compiler.runtime import backends
from opforge.old_torch import itemsize

op = ops.load("quantizer")
KINDS = [op.Symmetric, op.Asymmetric]
FORMATS = [(bits, kind) for bits in (8, 4) for kind in KINDS]
# On a GPU these take every schedule: part of a warp, several warps, a whole block, and streaming.
SIZES = [1, 2, 7, 8, 30, 64, 100, 264, 1000, 4099, 8000, 16384, 40008]
each_format = pytest.mark.parametrize(("bits", "kind"), FORMATS)


def _round_trip(x, groups, bits, kind):
    data, params = op.quantize(x, groups, bits, kind)
    assert data.shape == (*x.shape[:-1], x.shape[-1] * bits // 8)
    assert data.device == params.device == x.device
    assert_quantized(x, data, params, bits, kind == op.Symmetric)
    back = op.dequantize(data, params, groups, bits, kind)
    assert_same(back, reference.dequantized(data, params, bits).view(x.shape))
    return data, params


@each_format
def test_round_trip_at_every_size(backend, bits, kind):
    for size in SIZES:
        _round_trip(awkward_groups(6, size, torch.float16, backend).flatten(), 10, bits, kind)


@pytest.mark.parametrize(
    ("bits", "kind", "dtype"), [(8, op.Asymmetric, torch.float32), (4, op.Symmetric, torch.bfloat16)]
)
def test_other_dtypes_are_read_by_value(any_backend, bits, kind, dtype):
    data, params = _round_trip(awkward_groups(297, 250, dtype, any_backend), 301, bits, kind)
    assert_same(
        op.dequantize_fp32(data, params, 301, bits, kind), reference.dequantized(data, params, bits, torch.float32)
    )


@given(st.data(), st.sampled_from(FORMATS), st.integers(1, 4), st.integers(1, 20))
def test_any_finite_values(data, format, groups, pairs):
    values = st.floats(width=16, allow_nan=False, allow_infinity=False)
    x = data.draw(st.lists(values, min_size=2 * groups * pairs, max_size=2 * groups * pairs))
    _round_trip(torch.tensor(x, dtype=torch.float16), groups, *format)


def test_ties_go_to_even_and_the_first_value_to_the_upper_nibble(backend):
    x = torch.tensor([-8, 8, 0.5, 1.5, 2.5, -0.5, -1.5, 6.5], dtype=torch.float16, device=backend)
    assert op.quantize(x, 1, 4, op.Symmetric)[0].view(torch.uint8).tolist() == [0x87, 0x02, 0x20, 0xE6]


@each_format
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_its_own_group(backend, bits, kind, bad):
    """Loss scaling finds an overflow only if it survives the quantized reduction."""
    x = torch.randn(3, 1000).half().to(backend)
    x[1, 777] = bad
    back = op.dequantize(*op.quantize(x, 3, bits, kind), 3, bits, kind)
    assert back.isfinite().sum(1).tolist() == [1000, 0, 1000]


@pytest.mark.parametrize("kind", KINDS)
def test_the_ends_of_float32_stay_finite(backend, kind):
    x = torch.tensor([[3e38, -3e38], [1e-40, -1e-42], [3e38, 2e38]], device=backend).repeat(1, 8)
    back = op.dequantize_fp32(*op.quantize(x, 3, 8, kind), 3, 8, kind)
    torch.testing.assert_close(back, x, rtol=1.01 / 128, atol=torch.finfo().smallest_normal)


def test_a_group_only_one_float32_wide(backend):
    x = torch.tensor([1 + 2**-23, 1 + 2**-22, 1, 1 + 2**-23], device=backend)
    data, _ = op.quantize(x, 2, 8, op.Asymmetric)
    assert data.tolist() == [-128, 0, 0, 127]


def test_one_shape_in_several_dtypes_and_layouts(backend):
    x = torch.randn(8, 8).half().to(backend)
    for each in [x, x.bfloat16(), x.T, x.float(), torch._neg_view(x), torch.nn.Parameter(x)] * 2:
        _round_trip(each, 4, 8, op.Symmetric)


def test_views_at_any_offset_and_with_gaps(backend):
    pool = torch.randn(2100).half().to(backend)
    for x in (pool[1:1025], pool[4:1028], pool[:2048:2], pool[:1024].view(32, 32).T, torch._neg_view(pool[:1024])):
        data, params = _round_trip(x, 4, 4, op.Symmetric)
        shifted = torch.cat([data.new_zeros(1), data.flatten()])[1:].view(data.shape)
        assert_same(op.dequantize(shifted, params, 4, 4, op.Symmetric), op.dequantize(data, params, 4, 4, op.Symmetric))


def test_numpy_integers_serve_as_counts(backend):
    _round_trip(torch.randn(4, 8).half().to(backend), np.int64(4), np.int64(4), op.Symmetric)


def test_no_groups_at_all(backend):
    data, params = op.quantize(torch.empty(0, 8, dtype=torch.float16, device=backend), 0, 4, op.Asymmetric)
    assert (data.shape, params.shape) == ((0, 4), (0, 2))
    assert op.dequantize(data, params, 0, 4, op.Asymmetric).shape == (0, 8)


@pytest.mark.parametrize(("cluster", "size"), [((1, 2, 4), 64), ((2, 3, 2), 40), ((1, 1, 1), 8), ((1, 3, 2), 5)])
def test_swizzle(backend, cluster, size):
    groups = 2 * math.prod(cluster) * 3
    x = awkward_groups(groups - 4, size, torch.float16, backend)
    for bits, kind in FORMATS[1:3]:
        data, params = op.swizzle_quant(x, groups, bits, kind, *cluster)
        assert data.shape == (x.numel() * bits // 8,)
        assert_quantized(reference.swizzled(x, *cluster), data, params, bits, kind == op.Symmetric)


REDUCTIONS = [
    (4, op.Symmetric, 8, 264, 6),
    (8, op.Asymmetric, 3, 50, 6),
    (4, op.Symmetric, 2, 15, 6),
    (4, op.Symmetric, 2, 24, 9),
]


def _parts(device, bits, kind, devices, size):
    x = awkward_groups(6 * devices - 4, size, torch.float16, device)
    return op.quantize(x.flatten(), 6 * devices, bits, kind)


@pytest.mark.parametrize(("bits", "kind", "devices", "size", "out_groups"), REDUCTIONS)
def test_reduction(backend, bits, kind, devices, size, out_groups):
    data, params = _parts(backend, bits, kind, devices, size)
    results = op.quantized_reduction(data, params, 6 * devices, out_groups, bits, kind, devices)
    assert (len(results[0]), len(results[1])) == (len(data) // devices, out_groups)
    assert_quantized(reference.summed_in_half(data, params, bits, devices), *results, bits, kind == op.Symmetric)


@pytest.mark.parametrize(
    ("bits", "kind", "dtype"), [(4, op.Symmetric, torch.float16), (8, op.Asymmetric, torch.bfloat16)]
)
def test_loco_swizzle(backend, bits, kind, dtype):
    x, error = awkward_groups(8, 1000, dtype, backend), torch.randn(12000).half().to(backend) / 8
    before, version = error.clone(), error._version
    results = op.loco_swizzle_quant(x, error, 0.75, 12, bits, kind, 1, 3, 2)
    assert_fed_back(reference.swizzled(x, 1, 3, 2), before, error, results, bits, kind == op.Symmetric)
    assert error._version > version


@pytest.mark.parametrize(("bits", "kind", "devices", "size", "out_groups"), REDUCTIONS[1:])
def test_loco_reduction(backend, bits, kind, devices, size, out_groups):
    data, params = _parts(backend, bits, kind, devices, size)
    error = torch.randn(6 * size).half().to(backend) / 8
    before = error.clone()
    results = op.loco_quantized_reduction(data, params, error, 0.75, 6 * devices, out_groups, bits, kind, devices)
    assert_fed_back(
        reference.summed_in_half(data, params, bits, devices), before, error, results, bits, kind == op.Symmetric
    )


def _assert_unsigned(function, data, scale, minimum, bits):
    codes = reference.unsigned_integers(data, len(scale), bits)
    expected = (exact((codes / exact(scale)).half()) + exact(minimum)).half()
    assert_same(function(data, scale, minimum, *codes.shape), expected)


@pytest.mark.parametrize("size", [8, 21, 100])
def test_experimental_int4(backend, size):
    data = torch.randint(256, (size * 3,), dtype=torch.uint8, device=backend)
    scale, minimum = (torch.rand(6, 1) * 20).half().to(backend), torch.randn(6, 1).half().to(backend)
    # A constant group.
    scale[0] = math.inf
    _assert_unsigned(op.dequantize_int4_to_half_experimental, data, scale, minimum, 4)


def test_experimental_int8_divides_exactly(backend):
    """Every byte by every significand, at a middling exponent and at both ends of float16."""
    patterns = torch.cat([torch.arange(0x800), torch.arange(0x3C00, 0x4000), torch.arange(0x7400, 0x7C01)])
    scale = patterns.short().view(torch.float16)[:, None].to(backend)
    data = torch.arange(256).byte().repeat(len(scale), 1).to(backend)
    _assert_unsigned(op.dequantize_int8_to_half_experimental, data, scale, torch.zeros_like(scale), 8)


def _fake_grid(x, bits, symmetric):
    """The values' places on the grid, its step, and its origin."""
    lowest = 0 if symmetric else x.amin(1, keepdim=True)
    span = 2 * x.abs().amax(1, keepdim=True) if symmetric else x.amax(1, keepdim=True) - lowest
    step = (span + 1e-5) / 2**bits
    return (x - lowest) / step, step, lowest


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 4112), (torch.float32, 77)])
def test_fake_quantizers(backend, dtype, size, symmetric, stochastic):
    function = getattr(op, f"ds_{'sr_' * stochastic}quantize{'_asym' * (not symmetric)}_fp{8 * itemsize(dtype)}")
    for bits in (2, 7):
        x = awkward_groups(3, size, dtype, backend)
        places, step, origin = _fake_grid(before := exact(x), bits, symmetric)
        assert function(x, 7, bits) is x
        top = 2 ** (bits - 1) - 1 if symmetric else 2**bits - stochastic
        chosen = ((exact(x) - origin) / step).round()
        largest, info = before.abs().amax(1, keepdim=True), torch.finfo(dtype)
        rounding = (info.eps / 2 + reference.ARITHMETIC) * largest + info.eps * info.smallest_normal
        assert ((exact(x) - (chosen * step + origin)).abs() <= rounding).all()
        slack = reference.ARITHMETIC * (2**bits + largest / step)
        assert ((chosen - places.clamp(max=top)).abs() <= (1 if stochastic else 0.5) + slack).all()


@pytest.mark.parametrize("name", ["ds_sr_quantize_fp32", "ds_sr_quantize_asym_fp32"])
def test_stochastic_fake_quantizers_are_unbiased_and_follow_the_seed(backend, name):
    x = torch.tensor([-1, 1, 0.03, -0.3, 0.26, -0.7, 0.1, 0.6], device=backend).repeat(100, 50)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(getattr(op, name)(x.clone(), 100, 3))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    assert not torch.equal(runs[0][0], runs[0][1])
    # Five standard deviations of the mean of 5000 draws, with a step of 0.25.
    assert (runs[0] - x).view(-1, 8).mean(0)[2:].abs().max() < 5 * 0.125 / math.sqrt(5000)


def test_fake_quantizing_one_long_group_with_gaps(backend):
    pool = torch.randn(100_001, 2, device=backend)
    expected = torch.stack([op.ds_quantize_fp32(pool[:, 0].clone(), 1, 4), pool[:, 1]], 1)
    op.ds_quantize_fp32(pool[:, 0], 1, 4)
    assert_same(pool, expected)
    assert len(pool[:, 0].unique()) <= 16


X, DATA, PARAMS = torch.ones(4, 6).half(), torch.ones(4, 6, dtype=torch.int8), torch.ones(4, 1)
S = op.Symmetric
MISTAKES = {
    "the input has dtype torch.float64": lambda: op.quantize(X.double(), 4, 8, S),
    "must be a tensor, not list": lambda: op.quantize([1.0], 1, 8, S),
    "must be a dense tensor": lambda: op.quantize(X.to_sparse(), 4, 8, S),
    r"elements \(24\) must be divisible by groups \(5\)": lambda: op.quantize(X, 5, 8, S),
    "groups must be positive": lambda: op.quantize(X, 0, 8, S),
    "groups must be a whole number": lambda: op.quantize(X, 1.5, 8, S),
    "an empty tensor cannot be divided": lambda: op.quantize(X[:0], 2, 8, S),
    "bits must be 4 or 8": lambda: op.quantize(X, 4, 6, S),
    "Symmetric or Asymmetric": lambda: op.quantize(X, 4, 8, "symmetric"),
    "last dimension must be even": lambda: op.quantize(X.view(8, 3), 4, 4, S),
    "data has dtype torch.float16": lambda: op.dequantize(X, PARAMS, 4, 8, S),
    "params has dtype torch.float16": lambda: op.dequantize(DATA, PARAMS.half(), 4, 8, S),
    "must have 8 for 4 asymmetric groups": lambda: op.dequantize(DATA, PARAMS, 4, 8, op.Asymmetric),
    "on one device": lambda: op.dequantize(DATA, PARAMS.to("meta"), 4, 8, S),
    r"groups \(4\) must be divisible by pipeline_size \* nodes": lambda: op.swizzle_quant(X, 4, 4, S, 1, 3, 1),
    "nodes must be positive": lambda: op.swizzle_quant(X, 4, 4, S, 1, -2, -2),
    r"groups \(4\) must be divisible by devices_per_node": lambda: op.quantized_reduction(DATA, PARAMS, 4, 1, 4, S, 3),
    "divisible by out_groups": lambda: op.quantized_reduction(DATA, PARAMS, 4, 5, 4, S, 2),
    "error_feedback has 6 elements": lambda: op.loco_swizzle_quant(X, X[0].clone(), 0.8, 4, 4, S, 1, 2, 2),
    "error overlaps x": lambda: op.loco_swizzle_quant(X, X, 0.8, 4, 4, S, 1, 2, 2),
    "scale has dtype torch.float32": lambda: op.dequantize_int8_to_half_experimental(DATA, PARAMS, PARAMS, 4, 6),
    "24 bytes are not 4 groups of 6": lambda: op.dequantize_int4_to_half_experimental(DATA, X[:, 0], X[:, 0], 4, 6),
    "the input has dtype torch.float32": lambda: op.ds_quantize_fp16(PARAMS, 1, 8),
    "bits must be at most 16": lambda: op.ds_quantize_fp16(X, 1, 32),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_and_change_nothing(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
    assert all((tensor == 1).all() for tensor in (X, DATA, PARAMS))


def test_freed_memory_is_refused_also_after_a_good_call():
    x = X.clone()
    op.quantize(x, 4, 8, S)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        op.quantize(x, 4, 8, S)


def test_the_eager_backend_says_so(use_backend, caplog):
    use_backend("eager")
    backends.announce_eager.cache_clear()
    with caplog.at_level(logging.WARNING, "opforge"):
        op.quantize(X, 4, 8, S)
    assert "because OPFORGE_BACKEND=eager is set" in caplog.text


def test_deepspeed_0_10_0_does_not_name_the_number_of_devices():
    quantized = op.quantize(torch.randn(8, 64).half(), 8, 4, op.Symmetric)
    arguments = (
        *(part.flatten() if n == 0 else part for n, part in enumerate(quantized)),
        8,
        2,
        4,
        op.Symmetric,
    )
    assert_same(op.quantized_reduction(*arguments), op.quantized_reduction(*arguments, 4))
