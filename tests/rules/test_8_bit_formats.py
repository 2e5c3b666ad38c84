"""The codecs of `state_bits=8`, each run alone with chosen noise."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import eight_bit
from support.numerics import assert_same

from opforge.compiler import CallSite, Signature, trace
from opforge.compiler.language.vocabulary import word
from opforge.optim.graphs import with_formats
from opforge.rules import precision
from opforge.rules.codecs import Blocks, Remainder, like_parameter

CODECS = {"exp_avg": Blocks(torch.uint8, is_signed=True), "exp_avg_sq": Blocks(torch.uint8, is_signed=False)}
HALVES = [torch.bfloat16, torch.float16]
each_moment = pytest.mark.parametrize("name", CODECS)


@functools.cache
def _graphs(codec, name):
    stored = codec.tensors(name, like_parameter, 0.0)
    signature = with_formats(Signature(("value", "noise", *(each.name for each in stored))), stored)

    def encode(value, noise, **_):
        return codec.encode(name, value, iter([word(noise)]))

    return trace("encode", encode, signature), trace(
        "decode", lambda **old: {"value": codec.decode(name, old)}, signature
    )


def round_trip(codec, name, values, noise, device="cpu"):
    """What is stored, and what opforge decodes from it."""
    stored = codec.tensors(name, like_parameter, 0.0)
    state = {each.name: torch.zeros(each.shape(values.shape), dtype=each.dtype, device=device) for each in stored}
    operands = [values.to(device, copy=True), noise.float().to(device), *state.values()]
    for graph in _graphs(codec, name):
        CallSite().prepare(graph, operands)(())
    return state, operands[0].cpu().double()


def noise_for(values):
    return torch.randint(1 << 20, values.shape)


@each_moment
@given(st.lists(st.floats(-(2.0**127), 2.0**127, width=32), min_size=1, max_size=200))
def test_any_finite_block_is_kept_to_a_step(name, numbers):
    values = torch.tensor(numbers) if name == "exp_avg" else torch.tensor(numbers).abs()
    state, decoded = round_trip(CODECS[name], name, values, noise_for(values))
    assert_same(decoded, eight_bit.moment(state, name))
    for actual, exact in zip(decoded.split(128), values.split(128), strict=True):
        eight_bit.assert_encodes(actual, exact, name)


@each_moment
def test_the_mean_over_all_noise_is_the_value(name, device):
    noise = torch.arange(1 << 20)
    for value in (1.0009, 0.99999, 1.8751, 0.3):
        values = torch.full((1 << 20,), value * (-1e-9 if name == "exp_avg" else 1e-18))
        decoded = round_trip(CODECS[name], name, values, noise, device)[1]
        assert decoded.mean().item() == pytest.approx(values[0].item(), rel=2**-22, abs=0)


@each_moment
def test_infinity_and_nan_stay_in_their_own_element(name, any_backend):
    clean = torch.rand(300) * torch.logspace(-30, 38, 300)
    values, noise, places = clean.clone(), noise_for(clean), [0, 130, 131, 298]
    clean[places], values[places] = 0, torch.tensor([torch.nan, torch.inf, -torch.nan, torch.nan])
    actual, expected = (round_trip(CODECS[name], name, each, noise, any_backend)[1] for each in (values, clean))
    assert not actual[places].isfinite().any()
    actual[places] = expected[places]
    assert_same(actual, expected)


def test_zero_stays_zero_but_a_small_second_moment_does_not_become_it(any_backend):
    values = torch.tensor([1.0, 1e-20, 0.0, *[0.0] * 200])
    first, second = (round_trip(CODECS[name], name, values, noise_for(values), any_backend)[1] for name in CODECS)
    assert not first[2:].any()
    assert 2**-32 < second[1] < 2**-31
    assert not second[128:].any()


@pytest.mark.parametrize(("octaves", "mantissa_bits"), [(3, 6), (7, 5), (15, 4), (31, 3)])
def test_second_moments_that_are_alike_get_more_bits(octaves, mantissa_bits):
    values = 1e-9 * 2 ** (octaves * torch.rand(1280))
    decoded = round_trip(CODECS["exp_avg_sq"], "exp_avg_sq", values, noise_for(values))[1]
    assert 0.5 < (decoded / values - 1).abs().max() * 2**mantissa_bits <= 1


def every_weight(dtype):
    return torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_weights_keep_24_bits_and_the_nearest_16(dtype, any_backend):
    values = every_weight(dtype).float() * (1 + torch.randn(1 << 16) / 100)
    state, decoded = round_trip(Remainder(dtype), "param", values, noise_for(values), any_backend)
    info, weights = torch.finfo(dtype), state["param"].cpu().double()
    assert_same(decoded, eight_bit.weights(state["param"], state))
    fits, gap_at_zero = ~(values.abs() > info.max), info.smallest_normal * info.eps
    torch.testing.assert_close(
        decoded[fits], values[fits].double(), rtol=info.eps / 256, atol=gap_at_zero, equal_nan=True
    )
    torch.testing.assert_close(weights, decoded, rtol=info.eps / 2, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [1.00001, -0.999999, 3e-6, -1e-8])
def test_weights_are_rounded_without_bias(dtype, value):
    values = torch.full((1 << 12,), value)
    decoded = round_trip(Remainder(dtype), "param", values, torch.arange(1 << 12))[1]
    assert decoded.mean().item() == pytest.approx(values[0].item(), rel=1e-12, abs=2**-36 * (dtype == torch.float16))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("remainder", [-128, -1, 1, 127])
def test_a_stale_remainder_leaves_every_weight_as_it_was_loaded(dtype, remainder, backend):
    def rule(value, weight, remainder):
        return {"value": precision.master_of(weight, remainder, dtype)}

    weights = every_weight(dtype).to(backend)
    remainders, masters = torch.full_like(weights, remainder, dtype=torch.int8), weights.float()
    graph = trace("master", rule, Signature(("value", "weight", "remainder"), codes=("remainder",)))
    CallSite().prepare(graph, [masters, weights, remainders])(())
    assert_same(masters.to(dtype), weights)
    assert not masters[weights == 0].any()
    assert_same(round_trip(Remainder(dtype), "param", masters, torch.zeros(1 << 16), backend)[0]["param"], weights)


def test_a_piece_of_a_tensor_counts_its_elements_past_2_to_the_32(each_schedule):
    def rule(low, high, first_low, first_high):
        return dict(zip(("low", "high"), precision.index_from((word(first_low), word(first_high))), strict=True))

    signature = Signature(("low", "high"), scalars=("first_low", "first_high"), codes=("low", "high"))
    low, high = torch.zeros(2, 100, dtype=torch.uint8, device=each_schedule)
    CallSite().prepare(trace("index", rule, signature), [low, high])((2**32 - 40, 3))
    exact = torch.arange(100) + (4 << 32) - 40
    assert_same([low, high], [(exact % 256).byte(), (exact >> 32).byte()])
