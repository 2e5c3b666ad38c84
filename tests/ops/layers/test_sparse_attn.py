"""Block-sparse products, softmax and attention against dense ones in float64, on any layout."""

import functools
import gc
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import sparse
from support.layers import ATTENTION, assert_near
from support.numerics import assert_same
from torch.utils.checkpoint import checkpoint

from opforge import ops
from opforge.ops.layers import sparse_layout

OP = ops.load("sparse_attn")
MASKS = ("rpe", "key_padding_mask", "attn_mask")
MODES = list(itertools.product(("add", "mul"), repeat=2))
# Before 2.2, torch's products on the CPU lack float16, and round their sums to bfloat16.
DTYPES = [torch.float32, *[torch.bfloat16, torch.float16] * (torch.__version__ >= "2.2")]
# Each of DeepSpeed's three steps rounds its result, in both directions, and the scores are up to about 4.
THREE_STEPS = 4 * ATTENTION


@st.composite
def layouts(draw, square=False):
    """Random blocks over a diagonal, at times with a global row and column, an empty row or a shared pattern."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    heads, rows = draw(st.integers(1, 3)), draw(st.integers(2, 24))
    columns = rows if square else draw(st.integers(2, 9))
    layout = (torch.rand(heads, rows, columns) < draw(st.sampled_from([0.03, 0.3, 1]))) | torch.eye(
        rows, columns
    ).bool()
    if draw(st.booleans()):
        layout[:, 0] = layout[:, :, -1] = True
    if draw(st.booleans()):
        layout[0, -1] = False
    return (layout[:1].repeat(heads, 1, 1) if draw(st.booleans()) else layout).long()


def _use_parts_of(monkeypatch, elements):
    for name in ("_CPU_ELEMENTS", "_GPU_ELEMENTS"):
        monkeypatch.setattr(sparse_layout, name, elements)


def _random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def _qkv(*shape, dtype=torch.float32):
    return {name: _random(*shape, dtype=dtype) for name in ("query", "key", "value")}


def _modes(modes):
    return dict(zip(("key_padding_mask_mode", "attn_mask_mode"), modes, strict=True))


def _in_three_steps(layout, block, query, key, value, **masks):
    scores = OP.MatMul(layout, block, "sdd", trans_b=True)(query, key)
    return OP.MatMul(layout, block, "dsd")(OP.Softmax(layout, block)(scores, query.shape[-1] ** -0.5, **masks), value)


def _in_one_pass(layout, block, *arguments, **inputs):
    return OP.attention(OP.BlockLayout(layout, block), *arguments, **inputs)


# In much smaller blocks the masks leave most queries one key, and their gradients are only the rounding of zero.
_BLOCKS, _PART_SIZES = st.sampled_from([7, 8, 16]), st.sampled_from([1, 5000, 1 << 20])


@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
@pytest.mark.parametrize(("trans_a", "trans_b"), list(itertools.product((False, True), repeat=2)))
@settings(max_examples=10)
@given(layouts(), _BLOCKS, st.integers(1, 20), st.sampled_from(DTYPES), _PART_SIZES)
def test_matmul(device, monkeypatch, mode, trans_a, trans_b, layout, block, free, dtype, part_size):
    _use_parts_of(monkeypatch, part_size)
    transposed = {"sdd": False, "dsd": trans_a, "dds": trans_b}[mode]
    sizes = [size * block for size in layout.shape[1:]][:: -1 if transposed else 1]
    sizes.insert({"sdd": 1, "dsd": 2, "dds": 0}[mode], free)
    inputs = {}
    for name, kind, matrix, flag in zip("ab", mode[1:], (sizes[:2], sizes[1:]), (trans_a, trans_b), strict=True):
        dense = _random(2, len(layout), *matrix[:: -1 if flag else 1], dtype=dtype)
        inputs[name] = sparse.to_sparse(dense, layout, block) if kind == "s" else dense

    def reference(a, b):
        a, b = (
            sparse.to_dense(x, layout, block) if kind == "s" else x for x, kind in zip((a, b), mode[1:], strict=True)
        )
        product = (a.mT if trans_a else a) @ (b.mT if trans_b else b)
        return sparse.to_sparse(product, layout, block) if mode == "sdd" else product

    sparse.assert_same_function(OP.MatMul(layout, block, mode, trans_a, trans_b), reference, inputs, device, 1)


def test_matmul_takes_fewer_dimensions_and_a_batch_of_one():
    layout, a, b = torch.tensor([[1, 0, 1], [0, 1, 0]]), _random(8, 5), _random(5, 12)
    blocks = OP.MatMul(layout, 4, "sdd")(a, b)
    torch.testing.assert_close(blocks, sparse.to_sparse((a @ b)[None, None], layout[None], 4)[0])
    many = _random(3, 1, 12, 7)
    torch.testing.assert_close(OP.MatMul(layout, 4, "dsd")(blocks, many), (a @ b * sparse.elements(layout, 4)) @ many)


def test_matmul_has_second_derivatives():
    a, b = (_random(1, 1, 4, 3, dtype=torch.float64).requires_grad_() for _ in range(2))
    assert torch.autograd.gradgradcheck(OP.MatMul(torch.tensor([[1, 1], [0, 1]]), 2, "sdd", trans_b=True), (a, b))


_SOME_MASKS = st.sets(st.sampled_from(MASKS)).map(sorted)


@given(layouts(), _BLOCKS, _SOME_MASKS, st.sampled_from(MODES), st.sampled_from(DTYPES), _PART_SIZES)
def test_softmax(device, monkeypatch, layout, block, names, modes, dtype, part_size):
    _use_parts_of(monkeypatch, part_size)
    shape = (2, len(layout), *(size * block for size in layout.shape[1:]))
    inputs = {"x": _random(2, int(layout.sum()), block, block, dtype=dtype)}

    def own(x, **masks):
        x = x.clone()
        assert OP.Softmax(layout, block)(x, 0.4, **masks, **_modes(modes)) is x
        return x

    def reference(x, **masks):
        weights = sparse.softmax(sparse.to_dense(x, layout, block) * 0.4, layout, block, **masks, modes=modes)
        return sparse.to_sparse(weights, layout, block)

    sparse.assert_same_function(
        own, reference, inputs | sparse.random_masks(names, modes, shape, dtype), device, ATTENTION
    )


@pytest.mark.parametrize(("function", "steps"), [(_in_one_pass, ATTENTION), (_in_three_steps, THREE_STEPS)])
@given(layouts(square=True), _BLOCKS, _SOME_MASKS, st.sampled_from(MODES), st.sampled_from(DTYPES), _PART_SIZES)
def test_attention(device, monkeypatch, function, steps, layout, block, names, modes, dtype, part_size):
    _use_parts_of(monkeypatch, part_size)
    heads, length = len(layout), layout.shape[1] * block
    inputs = _qkv(2, heads, length, 16, dtype=dtype) | sparse.random_masks(
        names, modes, (2, heads, length, length), dtype
    )
    own = functools.partial(function, layout, block, **_modes(modes))
    sparse.assert_same_function(
        own, functools.partial(sparse.attention, layout, block, modes=modes), inputs, device, steps
    )


def _banded(blocks, heads=2, with_global=True):
    layout = (torch.arange(blocks)[:, None] - torch.arange(blocks)).abs() <= 1
    layout[0] |= with_global
    layout[:, 0] |= with_global
    return layout.repeat(heads, 1, 1)


BOTH = pytest.mark.parametrize("function", [_in_one_pass, _in_three_steps])


@BOTH
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *(("rpe", shape) for shape in [(3, 2, 40, 40), (3, 1, 40, 40), (1, 2, 1, 40), (40, 40)]),
        *(("attn_mask", shape) for shape in [(1, 1, 40, 40), (1, 40, 40), (3, 1, 40, 40)]),
        *(("key_padding_mask", shape) for shape in [(3, 1, 1, 40), (3, 1, 40), (1, 40), (40,)]),
    ],
    ids=str,
)
def test_masks_broadcast(device, function, is_shared, name, shape):
    layout, modes = _banded(5), ("add", "add")
    layout[1, 2, 4] = not is_shared
    inputs = _qkv(3, 2, 40, 5) | {name: _random(*shape[::-1]).permute(*reversed(range(len(shape))))}
    own, reference = (functools.partial(each, layout, 8) for each in (function, sparse.attention))
    own, reference = functools.partial(own, **_modes(modes)), functools.partial(reference, modes=modes)
    sparse.assert_same_function(own, reference, inputs, device, ATTENTION)


@BOTH
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("low", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_finite_mask_over_a_whole_row_hides_nothing_and_uncovers_no_absent_block(device, function, dtype, low):
    layout, mask = _banded(8, with_global=False), torch.zeros(1, 128)
    mask[:, 48:] = low
    # The queries from 64 on see only padding.
    equivalent = mask.repeat(128, 1).index_fill_(0, torch.arange(64, 128), 0).double()
    own = functools.partial(function, layout, 16, key_padding_mask=mask.to(device))
    reference = functools.partial(sparse.attention, layout, 16, rpe=equivalent)
    steps = ATTENTION if function is _in_one_pass else THREE_STEPS
    sparse.assert_same_function(own, reference, _qkv(1, 2, 128, 16, dtype=dtype), device, steps)


def test_a_float32_bias_keeps_its_differences_beside_bfloat16(device):
    """As ALiBi is often written: a slope times the key's position."""
    layout, rpe = _banded(16), torch.arange(256.0).view(1, 1, 1, -1) * 0.7
    own, reference = (functools.partial(each, layout, 16) for each in (_in_one_pass, sparse.attention))
    own, reference = functools.partial(own, rpe=rpe.to(device)), functools.partial(reference, rpe=rpe.double())
    sparse.assert_same_function(own, reference, _qkv(1, 2, 256, 16, dtype=torch.bfloat16), device, ATTENTION)


@BOTH
@pytest.mark.parametrize(
    ("batch", "layout"), [(0, _banded(3)), (2, torch.zeros(2, 3, 3))], ids=["no batch", "no blocks"]
)
def test_nothing_to_do(device, function, batch, layout):
    inputs = [_random(batch, 2, 24, 8).to(device).requires_grad_() for _ in range(3)]
    result = function(layout, 8, *inputs)
    assert_same([result, *torch.autograd.grad(result.sum(), inputs)], [torch.zeros(batch, 2, 24, 8)] * 4)


@BOTH
def test_under_autocast_checkpointing_and_after_inference_mode(device, function):
    layout, inputs = _banded(6), [_random(1, 2, 48, 8).to(device).requires_grad_() for _ in range(3)]
    own = functools.partial(function, layout, 8)
    if function is _in_one_pass:
        with torch.inference_mode():
            own = functools.partial(OP.attention, OP.BlockLayout(layout, 8))
            own(*inputs)
    expected = own(*(tensor.bfloat16() for tensor in inputs))
    with torch.autocast(device.type, torch.bfloat16):
        result = checkpoint(own, *inputs, use_reentrant=False)
    assert_same(result, expected)
    found, wanted = (dict(enumerate(torch.autograd.grad(each.sum(), inputs))) for each in (result, expected))
    assert_near({n: grad.bfloat16() for n, grad in found.items()}, {n: grad.double() for n, grad in wanted.items()}, 1)


def _peak_bytes(step, device):
    if device.type == "cuda":
        step()
        # Or earlier tests' tensors could be freed during the step, and be taken off its peak.
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        # The allocator rounds a request up by as much as a megabyte.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.skipif(torch.__version__ < "2.4", reason="the profiler's events have other fields")
@pytest.mark.parametrize("in_one_pass", [True, False])
def test_memory_grows_with_the_blocks_even_with_global_rows_and_columns(device, monkeypatch, in_one_pass):
    _use_parts_of(monkeypatch, 1 << 16)

    def peak(blocks):
        layout, inputs = _banded(blocks), [_random(1, 2, 32 * blocks, 8).to(device).requires_grad_() for _ in range(3)]
        own = functools.partial(OP.attention, OP.BlockLayout(layout, 32))
        own = own if in_one_pass else functools.partial(_in_three_steps, layout, 32)
        mask = torch.zeros(1, 32 * blocks, device=device)
        return _peak_bytes(lambda: torch.autograd.grad(own(*inputs, key_padding_mask=mask).sum(), inputs), device)

    short, long = peak(64), peak(256)
    assert long < 4.2 * short
    assert long < 2 * 8192**2 * 4 / 8


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"query": _random(2, 3, 24, 8)},
            ValueError,
            r"query has shape \(2, 3, 24, 8\), but must have \(2, 2, 24, 8\)",
        ),
        ({"key": _random(2, 2, 16, 8)}, ValueError, "key has shape"),
        ({"value": _random(2, 24, 8)}, ValueError, r"value has shape .* must be \[batch, heads, length, width\]"),
        ({"value": _random(2, 2, 24, 8).half()}, TypeError, "value has dtype torch.float16"),
        ({"query": _random(2, 2, 24, 8).long()}, TypeError, "query has dtype torch.int64"),
        ({"key": _random(2, 2, 24, 8).to("meta")}, ValueError, "key is on meta"),
        ({"rpe": _random(2, 24, 24)}, ValueError, r"rpe has shape \(2, 24, 24\)"),
        ({"rpe": _random(24, 24).to("meta")}, ValueError, "rpe is on meta"),
        ({"attn_mask": _random(32, 32)}, ValueError, "attn_mask has shape"),
        ({"key_padding_mask": _random(2, 1, 24, 24)}, ValueError, r"key_padding_mask has shape .* \[batch, keys\]"),
        ({"key_padding_mask": _random(3, 24)}, ValueError, "key_padding_mask has shape"),
        ({"key_padding_mask": _random(2, 24) > 0}, TypeError, "set key_padding_mask_mode='mul'"),
        ({"attn_mask_mode": "multiply"}, ValueError, "attn_mask_mode must be 'add' or 'mul'"),
    ],
)
def test_attention_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        _in_one_pass(_banded(3), 8, **(_qkv(2, 2, 24, 8) | change))


def test_the_steps_name_a_bad_argument_before_they_write():
    layout, x, dense = _banded(3), _random(2, 18, 8, 8), _random(2, 2, 24, 5)
    softmax, before = OP.Softmax(layout, 8), x.clone()
    for call, error, message in [
        (lambda: OP.MatMul(layout, 8, "sss"), NotImplementedError, "mode must be"),
        (lambda: OP.MatMul(layout * 2, 8, "sdd"), ValueError, "only zeros and ones"),
        (lambda: OP.MatMul(layout[None], 8, "sdd"), ValueError, "layout has shape"),
        (lambda: OP.Softmax(layout, 0), ValueError, "block must be a positive"),
        (lambda: OP.MatMul(layout, 8, "sdd")(dense, dense), ValueError, r"b has shape .* must have \(2, 2, 5, 24\)"),
        (lambda: OP.MatMul(layout, 8, "dsd")(x[:, 1:], dense), ValueError, r"a has shape \(2, 17, 8, 8\)"),
        (lambda: OP.MatMul(layout, 8, "dsd")(x, dense[:, :1]), ValueError, r"b has shape \(2, 1, 24, 5\)"),
        (lambda: OP.MatMul(layout, 8, "dds")(dense, x), ValueError, r"a has shape .* must have \(2, 2, 24, 24\)"),
        (lambda: OP.MatMul(layout, 8, "dsd")(x, dense.half()), TypeError, "b has dtype torch.float16"),
        (lambda: softmax(x[:, 1:]), ValueError, r"x has shape \(2, 17, 8, 8\)"),
        (lambda: softmax(x, attn_mask=_random(24, 23)), ValueError, "attn_mask has shape"),
        (lambda: softmax(x, "0.1"), TypeError, "scale must be a number"),
        (lambda: softmax(x[:1].expand(2, -1, -1, -1)), ValueError, "x overlaps itself"),
        (lambda: softmax(x.detach().requires_grad_()), RuntimeError, "cannot be a leaf"),
        (lambda: softmax(x.detach().requires_grad_()[:1]), RuntimeError, "cannot be a leaf"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_same(x, before)
