"""The fp_quantizer op against float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import quantization as reference
from support.numerics import assert_same
from support.quantization import FLOAT_FORMATS, assert_float_quantized, awkward_groups

from opforge import ops

op = ops.load("fp_quantizer")
each_format = pytest.mark.parametrize("format", FLOAT_FORMATS.values(), ids=FLOAT_FORMATS)


def _quantize(x, size, format, stochastic=False):
    bits = 1 + sum(format)
    out = torch.full((x.numel() // size, size * bits // 8 + 4), 0xA5, dtype=torch.uint8, device=x.device)
    assert op.quantize(out, x, size, stochastic, bits, format[1]) is out
    return out


def _dequantize(packed, size, format, dtype=torch.bfloat16):
    out = torch.full((len(packed), size), 12345, dtype=dtype, device=packed.device)
    op.dequantize(out, packed, size, format[1], format[0])
    return out


def _round_trip(x, size, format):
    packed = _quantize(x, size, format)
    assert_float_quantized(x, packed, *format)
    assert_same(
        _dequantize(packed, size, format, x.dtype),
        torch.mul(*reference.small_floats(packed, *format)).float().to(x.dtype),
    )
    return packed


@each_format
def test_round_trip_at_every_size(backend, format):
    for size in (8, 24, 136, 520, 2056, 20008):
        _round_trip(awkward_groups(9, size, torch.bfloat16, backend), size, format)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "E5M2"), (torch.float32, "E3M2")])
def test_other_dtypes(any_backend, dtype, name):
    _round_trip(awkward_groups(200, 512, dtype, any_backend), 512, FLOAT_FORMATS[name])


@given(
    st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=23, max_size=23), st.sampled_from([*FLOAT_FORMATS])
)
def test_any_finite_values(values, name):
    _round_trip(torch.tensor([*values, 2.0**-90]).bfloat16(), 24, FLOAT_FORMATS[name])


@each_format
def test_every_code_and_every_tie(backend, format):
    bits, table = 1 + sum(format), reference.magnitudes(*format)
    packed = reference.every_code(bits, 0.25).to(backend)
    values = _dequantize(packed, 2**bits, format, torch.float32)
    assert_same(values[0], torch.cat([table, -table]).float() / 4)
    assert_same(_quantize(values, 2**bits, format), packed)
    ties = torch.cat([(table[:-1] + table[1:]) / 2, table[-1:]])
    away_from_zero = torch.cat([table[1:], table[-1:]])
    packed = _quantize(torch.cat([ties, -ties]).float().to(backend), 2**bits, format)
    assert_same(reference.small_floats(packed, *format)[0][0], torch.cat([away_from_zero, -away_from_zero]))


def test_the_ranges_are_deepspeeds():
    assert [reference.magnitudes(*format)[-1] for format in FLOAT_FORMATS.values()] == [6, 28, 480, 114688, 510]


@each_format
def test_extremes(backend, format):
    x = torch.randn(6, 24).bfloat16().to(backend)
    x[0, 3], x[1, 23], x[2, 0], x[3], x[4] = math.nan, math.inf, -math.inf, 3e38, 1e-39
    back = _dequantize(_quantize(x, 24, format), 24, format)
    assert back.isfinite().sum(1).tolist() == [0, 0, 0, 24, 24, 24]
    torch.testing.assert_close(back[3:5], x[3:5], rtol=0, atol=torch.finfo().smallest_normal)


@pytest.mark.parametrize("name", ["E2M1", "E4M3"])
def test_stochastic_rounding_is_unbiased(backend, name):
    format, draws = FLOAT_FORMATS[name], 4000
    x = torch.tensor([1, -0.9, 0.71, 0.3, -0.05, 0.011, 1e-5, 0], device=backend).bfloat16().repeat(draws // 8, 8)
    packed = _quantize(x, 64, format, stochastic=True)
    assert_float_quantized(x, packed, *format, nearest=False)
    assert not torch.equal(packed, _quantize(x, 64, format, stochastic=True))
    values, scale = reference.small_floats(packed, *format)
    table, wanted = reference.magnitudes(*format), reference.exact(x[0, :8]) / scale[0]
    gaps = table.diff()[(torch.searchsorted(table, wanted.abs()) - 1).clamp(0, len(table) - 2)]
    assert ((values.view(draws, 8).mean(0) - wanted).abs() < 5 * gaps / 2 / math.sqrt(draws)).all()


def test_the_signatures_of_older_releases(backend):
    x = torch.randn(4, 24).bfloat16().to(backend)
    packed = op.quantize(x, 24, False, 12, 4)
    assert packed.dtype == torch.int8
    assert_same(packed.view(torch.uint8), _quantize(x, 24, (4, 7)))
    assert_same(_dequantize(packed, 24, (7, 4)), _dequantize(packed, 24, (4, 7)))


def test_views_at_any_offset_and_with_gaps(backend):
    x, format = torch.randn(100).bfloat16().to(backend)[3:99], FLOAT_FORMATS["E4M3"]
    packed = _round_trip(x, 24, format)
    for pitch, start in ((28, 1), (31, 2)):
        pool = torch.zeros(start + 4 * pitch + 5, dtype=torch.uint8, device=backend)
        rows = pool[start:-5].view(4, pitch)[:, :28]
        op.quantize(rows, x, 24, False, 8, 3)
        assert_same(rows, packed)
        assert_same(_dequantize(rows, 24, format), _dequantize(packed, 24, format))
        assert not rows.zero_().any()
        assert not pool.any()


def _select(packed, indexes, format):
    out = torch.zeros(len(indexes), 3, 24, dtype=torch.bfloat16, device=packed.device)
    op.selective_dequantize(
        out, packed, torch.tensor(indexes, dtype=torch.int32, device=packed.device), 24, *format[::-1]
    )
    return out


@pytest.mark.parametrize("name", ["E3M2", "E4M3"])
def test_selective(backend, name):
    format = FLOAT_FORMATS[name]
    packed = _quantize(awkward_groups(11, 24, torch.bfloat16, backend), 24, format)
    whole = _dequantize(packed, 24, format).view(5, 3, 24)
    for indexes in ([4, 0, 4, 2, 1, 3, 3], []):
        assert_same(_select(packed, indexes, format), whole[indexes])
    if backend.type == "cuda":
        assert _select(packed, [5, 1, -1], format).isnan().flatten(1).sum(1).tolist() == [72, 0, 72]
    else:
        for index in (5, -1):
            with pytest.raises(IndexError, match=f"index {index} is out of range for 5 slices"):
                _select(packed, [1, index], format)


def test_get_scales_is_a_view():
    rows = torch.tensor([[1.5], [2.5], [3.5]]).view(torch.uint8)
    scales = op.get_scales(rows, 2)
    rows[1] = 0
    assert_same(scales, torch.tensor([[1.5], [0]]))


X, OUT, INDEXES = torch.ones(4, 16).bfloat16(), torch.ones(4, 20, dtype=torch.uint8), torch.zeros(4, dtype=torch.int32)
MISTAKES = {
    "the input has dtype torch.float64": lambda: op.quantize(OUT, X.double(), 16, False, 8, 3),
    "out has dtype torch.float32": lambda: op.quantize(OUT.float(), X, 16, False, 8, 3),
    "out has 80 elements, but must have 112": lambda: op.quantize(OUT, X, 16, False, 12, 7),
    "group_size must be divisible by 8": lambda: op.quantize(OUT, X, 4, False, 8, 3),
    "group_size must be positive": lambda: op.quantize(OUT, X, 0, False, 8, 3),
    r"\(64\) must be divisible by group_size \(24\)": lambda: op.quantize(OUT, X, 24, False, 8, 3),
    "no format of 8 bits with a mantissa of 4": lambda: op.quantize(OUT, X, 16, False, 8, 4),
    "takes": lambda: op.quantize(OUT, X),
    "packed overlaps x": lambda: op.quantize(X.view(torch.uint8).flatten()[:80], X, 16, False, 8, 3),
    "the quantized tensor has 60 elements": lambda: op.dequantize(X, OUT[:3], 16, 3, 4),
    "out has dtype torch.int32": lambda: op.dequantize(X.int(), OUT, 16, 3, 4),
    "indexes has dtype torch.int64": lambda: op.selective_dequantize(X, OUT, INDEXES.long(), 16, 3, 4),
    "one dimension": lambda: op.selective_dequantize(X, OUT, INDEXES.view(2, 2), 16, 3, 4),
    "divisible by the number of indexes": lambda: op.selective_dequantize(X, OUT, INDEXES[:3], 16, 3, 4),
    "divisible by the bytes for one index": lambda: op.selective_dequantize(X, OUT[:3], INDEXES[:2], 16, 3, 4),
    "does not have 5 rows": lambda: op.get_scales(OUT, 5),
    "return_meta_tensor": lambda: op.get_scales(None, 4),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_and_change_nothing(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
    assert (X == 1).all()
    assert (OUT == 1).all()


def test_the_arguments_of_deepspeed_0_16_4():
    x, scales = torch.randn(3, 32).bfloat16(), torch.ones(3, 1)
    expected = op.quantize(torch.empty(3, 28, dtype=torch.uint8), x, 32, False, 6, 2)
    assert_same(op.quantize(torch.empty_like(expected), x, scales, 28, False, 6, 2), expected)
    op.dequantize(usual := torch.empty_like(x), expected, 32, 2, 3)
    op.dequantize(found := torch.empty_like(x), expected, scales, 32, 2, 3)
    assert_same(found, usual)
