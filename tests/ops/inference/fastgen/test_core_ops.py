"""inference_core_ops and ragged_ops, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.layers import assert_near
from support.numerics import assert_rounds_to, assert_same
from torch.nn import functional

from opforge.ops.inference.fastgen import core_ops, fp6, ragged_ops
from opforge.tensors import size_in_bytes

FUNCTIONS = [lambda x: functional.gelu(x, approximate="tanh"), torch.relu, functional.silu]


def tensors(device, *shapes, dtype=torch.float16):
    made = [torch.randn(shape).to(device, dtype) for shape in shapes]
    return made, [tensor.double() for tensor in made]


@pytest.mark.parametrize("tokens", [(5,), (2, 3), (0,)])
def test_linear(device, tokens):
    (x, weight, out), (exact_x, exact_weight, _) = tensors(device, (*tokens, 24), (8, 24), (*tokens, 8))
    core_ops.blas_linear(out, x, weight)
    assert_rounds_to(out, exact_x @ exact_weight.T, neighbours=True)


def test_a_gate_of_one_output_fills_the_first_of_eight_columns(device):
    (x, weight), (exact_x, exact_weight) = tensors(device, (3, 24), (1, 24))
    core_ops.blas_linear(out := x.new_zeros(3, 8), x, weight)
    assert_rounds_to(out, functional.pad(exact_x @ exact_weight.T, (0, 7)), neighbours=True)


@pytest.mark.parametrize("kind", range(3))
def test_activations(device, kind):
    (x, bias, out), (exact_x, exact_bias, _) = tensors(device, (3, 48), (48,), (3, 24))
    total = exact_x + exact_bias
    core_ops.gated_activation(out, x, bias, kind + 3)
    assert_rounds_to(out, FUNCTIONS[kind](total[:, ::2]) * total[:, 1::2])
    core_ops.bias_activation(x, None, 6)
    core_ops.bias_activation(x, bias, kind)
    assert_rounds_to(x, FUNCTIONS[kind](total))


def test_norms_take_their_arguments_in_upstreams_order(device):
    (x, y, gamma, beta, out, total), exact = tensors(device, (3, 40), (3, 40), (40,), (40,), (3, 40), (3, 40))
    stored = (x + y).double()

    def layer_norm(x):
        return functional.layer_norm(x, (40,), *exact[2:4], 0.1)

    def rms_norm(x):
        return x / (x.square().mean(1, keepdim=True) + 0.1).sqrt() * exact[2]

    core_ops.layer_norm(out, x, gamma, beta, 0.1)
    assert_rounds_to(out, layer_norm(exact[0]))
    core_ops.rms_norm(out, x, gamma, 0.1)
    assert_rounds_to(out, rms_norm(exact[0]))
    core_ops.post_layer_norm(out, x, y, gamma, beta, 0.1)
    assert_rounds_to(out, layer_norm(exact[0] + exact[1]))
    core_ops.rms_pre_norm(out, total, y, x, gamma, 0.1)
    assert_rounds_to(torch.stack([out, total]), torch.stack([rms_norm(stored), stored]))
    core_ops.pre_layer_norm(x, out, x, y, gamma, beta, 0.1)
    assert_rounds_to(torch.stack([out, x]), torch.stack([layer_norm(stored), stored]))


X, VECTOR, WEIGHT = torch.ones(3, 8).half(), torch.ones(8).half(), torch.ones(8, 8).half()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: core_ops.blas_linear(out, X[:, :4], WEIGHT), r"the input has shape \(3, 4\)"),
        (lambda out: core_ops.blas_linear(out, X[:2], WEIGHT), r"the output has shape \(3, 8\)"),
        (lambda out: core_ops.blas_linear(out, X.float(), WEIGHT), "the input has dtype torch.float32"),
        (lambda out: core_ops.blas_linear(out, X.to("meta"), WEIGHT), "the input is on meta"),
        (lambda out: core_ops.blas_linear(out, out, WEIGHT), "overlaps"),
        (lambda out: core_ops.bias_activation(out, VECTOR, 5), "the activation is 5"),
        (lambda out: core_ops.bias_activation(out, VECTOR[:4], 1), r"bias has shape \(4,\)"),
        (lambda out: core_ops.gated_activation(out, X, None, 5), r"the output has shape \(3, 8\)"),
        (lambda out: core_ops.layer_norm(out, X, VECTOR, None, 1e-5), "beta must be a tensor"),
        (lambda out: core_ops.rms_pre_norm(out, out, X, None, VECTOR, 1e-5), "residual must be a tensor"),
        (lambda out: core_ops.rms_pre_norm(out, out, X, X, VECTOR, 1e-5), "two tensors"),
    ],
)
def test_bad_arguments_change_nothing(call, message):
    out = torch.zeros_like(X)
    with pytest.raises((TypeError, ValueError), match=message):
        call(out)
    assert not out.any()


def six_bit_values():
    sizes = [(m / 4 if e == 0 else 1 + m / 4) * 2.0 ** (max(e, 1) - 3) for e in range(8) for m in range(4)]
    return torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64)


def test_fp6_holds_every_value(each_schedule):
    weight = torch.stack([six_bit_values()[torch.randperm(64)] for _ in range(5)]).half()
    parts = [part.to(each_schedule) for part in core_ops.preprocess_weight(weight)]
    assert sum(size_in_bytes(part) for part in parts) == weight.numel() * 6 // 8
    (scales, out), (exact_scales, _) = tensors(each_schedule, (5, 1), (64, 5))
    core_ops.cuda_wf6af16_linear(out, torch.eye(64).to(out), *parts, scales, None, 5, 64, 64, 1)
    assert_rounds_to(out.T, weight.double() * exact_scales.cpu())


def test_fp6_quantizes_to_the_nearest_value():
    weight = torch.randn(6, 64).half() * torch.tensor([1, 1e-2, 100, 0, 1, 1e-4]).half()[:, None]
    values, scales = fp6.quantized(weight)
    scaled = weight.double() / scales
    assert_same((values - scaled).abs(), (scaled[..., None] - six_bit_values()).abs().amin(-1))
    assert values.abs().amax(1).tolist() == [28, 28, 28, 0, 28, 28]
    x, out = torch.randn(3, 64).half(), torch.empty(3, 6).half()
    core_ops.cuda_wf6af16_linear(out, x, *core_ops.preprocess_weight(values), scales, None, 6, 3, 64, 1)
    assert_near({"out": out}, {"out": x.double() @ (values.double() * scales).T}, 1)


def test_fp6_refuses_what_it_cannot_hold():
    for value in (0.3, 30, torch.nan):
        with pytest.raises(ValueError, match="6 bits do not hold"):
            core_ops.preprocess_weight(torch.full((2, 4), value).half())
    with pytest.raises(ValueError, match="not finite"):
        fp6.quantized(WEIGHT * torch.inf)
    native_parts = [part.flatten() for part in core_ops.preprocess_weight(WEIGHT)]
    with pytest.raises(ValueError, match="packed by DeepSpeed's own op"):
        core_ops.cuda_wf6af16_linear(X.clone(), X, *native_parts, VECTOR, None, 8, 3, 8, 1)


@settings(max_examples=20)
@given(
    shape=st.lists(st.integers(0, 4), max_size=3),
    dtype=st.sampled_from([torch.uint8, torch.bfloat16, torch.int64]),
    offset=st.sampled_from([0, 8, 256]),
)
def test_views_alias_the_buffer(shape, dtype, offset):
    example = torch.randint(1, 99, shape).to(dtype).permute(tuple(range(len(shape)))[::-1])
    buffer = torch.zeros(offset + size_in_bytes(example), dtype=torch.uint8)
    ragged_ops.allocate_view_on(example, buffer, offset).copy_(example)
    view = ragged_ops.allocate_view_like(tuple(example.shape), example.stride(), example, buffer, offset)
    assert_same(view, example)
    assert view.stride() == example.stride()
    assert not buffer[:offset].any()
    with pytest.raises(ValueError, match="lie in the buffer"):
        ragged_ops.allocate_view_on(example, buffer, offset + 8)


def test_a_view_takes_a_parameter():
    param, buffer = torch.nn.Parameter(torch.randn(3)), torch.zeros(12, dtype=torch.uint8)
    ragged_ops.allocate_view_on(param, buffer, 0).copy_(param)
    assert_same(buffer.view(torch.float32), param.detach())


def test_a_host_buffer_is_pinned_for_a_gpu(device):
    host = ragged_ops.allocate_fast_host_buffer(torch.ones(3, 2, dtype=torch.int64, device=device))
    assert_same(host, torch.zeros(3, 2, dtype=torch.int64))
    assert (host.is_cpu, device.type == "cpu" or host.is_pinned()) == (True, True)
