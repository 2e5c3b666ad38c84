"""transformer_inference's exports, against their formulas in float64 and under DeepSpeed's own Python."""

import re
from pathlib import Path

import pytest
import torch
from support.injection import STEPS, batch, inject, make
from support.layers import assert_near
from torch.nn import functional

from opforge import ops

op = ops.load("transformer_inference")
ABSENT = torch.empty(1)
SUFFIXES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


@pytest.fixture(params=SUFFIXES, ids=SUFFIXES.get)
def dtype(request):
    op.reset_cache()
    return request.param


def export(name, dtype):
    return getattr(op, f"{name}_{SUFFIXES[dtype]}")


def tensors(device, dtype, *shapes):
    """The tensors, and their float64 copies."""
    own = [(torch.randn(shape) / 2).to(device, dtype) for shape in shapes]
    return own, [each.double() for each in own]


def check(results, expected, steps=2):
    assert_near(dict(enumerate(results)), dict(enumerate(expected)), steps)


@pytest.mark.deepspeed
def test_no_export_is_missing():
    import deepspeed

    root = Path(deepspeed.__file__).parent
    if not (root / "ops" / "csrc").is_dir():
        pytest.skip("DeepSpeed's wheel for Windows has no C++ source")
    binding = (root / "ops/csrc/transformer/inference/csrc/pt_binding.cpp").read_text()
    native = re.findall(r'm\.def\(\s*"(\w+)"', binding)
    names = {name + suffix for name in native for suffix in (SUFFIXES.values() if name.endswith("_") else [""])}
    for source in [
        *(root / "ops/transformer/inference").rglob("*.py"),
        *(root / "model_implementations").rglob("*.py"),
    ]:
        names |= set(re.findall(r"inference(?:_cuda)?_module\.(\w+)", source.read_text()))
    assert len(names) > 65
    # No release calls this one, and its arguments are those of an older attention.
    assert names - set(vars(op)) == {"softmax_context_int8"}


@pytest.mark.parametrize("weights", ["plain", "transposed", "int8"])
def test_products(device, dtype, weights):
    shapes = (2, 3, 16), (2, 3, 16), (16, 24), (24, 16), (12, 16), (24,), (16,), (16,), (16,)
    (x, r, *matrices, b, xb, g, beta), exact = tensors(device, dtype, *shapes)
    scales, int8, transposed = [ABSENT] * 3, weights == "int8", weights == "transposed"
    matrices = [each if weights == "plain" else each.t().contiguous() for each in matrices]
    if int8:
        matrices = [torch.randint_like(each, -128, 128, dtype=torch.int8) for each in matrices]
        # As DeepSpeed's quantizer leaves them: the scales that count are the first four numbers.
        scales = [torch.rand(4, 3, device=device) / 100 for _ in matrices]
        for n, (matrix, scale) in enumerate(zip(matrices, scales, strict=True)):
            exact[2 + n] = (matrix.double().view(4, -1) * scale.view(-1)[:4, None]).view(matrix.shape).t()
        check([export("dequantize", dtype)(matrices[0], scales[0], 4)], [exact[2].t()], 1)
    (up, down, narrow), (s_up, s_down, s_narrow) = matrices, scales
    X, R, UP, DOWN, NARROW, B, XB, G, BETA = exact

    def norm(y):
        return functional.layer_norm(y, (16,), G, BETA, 0.1)

    def rms(y):
        return y * (y.square().mean(-1, keepdim=True) + 0.1).rsqrt() * G

    found = export("qkv_gemm", dtype)(x, up, s_up, b, g, beta, 0.1, True, int8, transposed)
    check(found, [norm(X) @ UP + B, norm(X)])
    check(export("rms_qkv_gemm", dtype)(x, up, s_up, g, 0.1, int8, transposed), [rms(X) @ UP, rms(X)])
    check([export("vector_matmul", dtype)(x, up, False, s_up, int8, transposed)], [X @ UP])
    found = export("fused_gemm_gelu", dtype)(x, up, s_up, b, down, s_down, int8, transposed)
    check([found], [functional.gelu(X @ UP + B, approximate="tanh") @ DOWN])
    for after, n in ((True, norm(X + R + XB)), (False, norm(R))):
        arguments = x, r, xb, up, down, b, g, beta, 0.1, True, after, s_up, s_down, int8, 2, transposed
        check(export("mlp_gemm", dtype)(*arguments), [(n @ UP + B).relu() @ DOWN, n])
    for kind, function in ((3, functional.gelu), (4, functional.silu)):
        found = export("rms_mlp_gemm", dtype)(x, r.clone(), up, narrow, g, 0.1, s_up, s_narrow, int8, kind, transposed)
        linear, gate = (rms(X + R) @ UP).chunk(2, -1)
        check(found, [(linear * function(gate)) @ NARROW, X + R], 4)


def test_sums_go_where_the_native_op_puts_them(device, dtype):
    (x, r, a, ab, b, coef), (X, R, A, AB, B, C) = tensors(device, dtype, *[(2, 3, 10)] * 3, (10,), (10,), (1, 20, 1))
    add = export("residual_add_bias", dtype)
    for first, call, expected in [
        (r, lambda r: add(x, r, a, ab, b, 2, True, True, True), (R + A + AB + B) / 2 + X),
        (r, lambda r: add(x, r, a, ab, b, 2, True, True, False), R + X + B),
        (r, lambda r: add(x, r, a, ab, b, 2, False, True, True), X + A + (R + B + AB) / 2),
        (r, lambda r: add(x, r, a, ab, b, 2, False, False, True), X + A + (R + B) / 2),
        (r, lambda r: op._vector_add(r, x, 0.25), R / 4 + X),
        (x, lambda x: op.moe_res_matmul(r, coef, x), R * C.view(-1)[:10] + X * C.view(-1)[10:]),
        (x, lambda x: export("bias_residual", dtype)(x, r, ABSENT), X + R),
        (x, lambda x: export("bias_add", dtype)(x, b), X + B),
        (x, lambda x: export("bias_relu", dtype)(x, b), (X + B).relu()),
        (x, lambda x: export("bias_gelu", dtype)(x, b), functional.gelu(X + B, approximate="tanh")),
    ]:
        own = first.clone()
        assert call(own) is own
        check([own], [expected], 1)
    check([export("einsum_sec_sm_ecm", dtype)(x, r[:, 0])], [torch.einsum("sec,sm->ecm", X, R[:, 0])])


def turned(x, start, channels, half):
    """[batch, heads, tokens, width] in float64, by complex multiplication."""
    angles = torch.arange(start, start + x.shape[2])[:, None] * 100.0 ** (
        -torch.arange(0, channels, 2).double() / channels
    )
    pairs = torch.arange(channels).view(2, -1) if half else torch.arange(channels).view(-1, 2).t()
    product = torch.complex(x[..., pairs[0]], x[..., pairs[1]]) * torch.exp(1j * angles).to(x.device)
    x = x.clone()
    x[..., pairs[0]], x[..., pairs[1]] = product.real, product.imag
    return x


def context(dtype, qkv, mask=ABSENT, rotary=-1, half=False, kv=-1, window=0, alibi=ABSENT, layer=0):
    arguments = rotary, half, not half, 4, kv, 0.5, True, bool(window), window, mask is ABSENT, layer, 1, alibi, 100.0
    return export("softmax_context", dtype)(qkv, mask, *arguments)


@pytest.mark.parametrize(
    ("rotary", "half", "kv", "window", "masks"),
    [(-1, False, 4, 0, ""), (8, True, 2, 0, "bool"), (4, False, 1, 3, "2d"), (-1, False, 4, 0, "alibi")],
)
def test_attention_over_a_growing_cache(each_schedule, dtype, rotary, half, kv, window, masks):
    (qkv, alibi), (QKV, ALIBI) = tensors(each_schedule, dtype, (2, 9, (4 + 2 * kv) * 8), (8, 1, 9))
    keeps = torch.tensor([[True] * 9, [True, False, False] + [True] * 6], device=each_schedule) | (not masks)
    q, k, v = QKV.unflatten(2, (-1, 8)).transpose(1, 2).split([4, kv, kv], 1)
    q, k = (turned(each, 0, rotary, half) for each in (q, k)) if rotary > 0 else (q, k)
    band = torch.ones(9, 9, dtype=torch.bool, device=each_schedule).tril().triu(1 - (window or 9))
    scores = q @ k.repeat_interleave(4 // kv, 1).mT / 4 + ALIBI.view(2, 4, 1, 9) * (masks == "alibi")
    weights = scores.masked_fill(~(band & keeps[:, None, None]), -torch.inf).softmax(-1)
    expected = (weights @ v.repeat_interleave(4 // kv, 1)).transpose(1, 2).flatten(2)
    for start, end in [(0, 5), (5, 6), *([(6, 9)] if masks else [(6, 7), (7, 8)])]:
        mask = (
            keeps[:, None, None, :end] if masks == "bool" else (~keeps[:, :end]).to(dtype) * -1e4 if masks else ABSENT
        )
        slopes = alibi[..., :end] if masks == "alibi" else ABSENT
        found = context(dtype, qkv[:, start:end].contiguous(), mask, rotary, half, kv, window, slopes)
        check(found, [expected[:, start:end], k[:, :, :end], v[:, :, :end]], 4)


def test_a_single_token_starts_a_sequence_if_the_mask_or_the_batch_says_so():
    qkv = torch.randn(2, 5, 96)
    for tokens, mask in ((qkv[:, :1], torch.zeros(2, 1)), (qkv[:1, :1], ABSENT)):
        context(torch.float32, qkv)
        assert context(torch.float32, tokens, mask)[1].shape[2] == 1
    with pytest.raises(ValueError, match="for a past of 5 tokens, but the cache has 0 for a batch of 2"):
        context(torch.float32, qkv[:, :1], torch.zeros(2, 6))


def test_a_repeated_prompt_goes_on_in_every_row():
    op.reset_cache()
    prompt, token = torch.randn(2, 5, 96), torch.randn(6, 1, 96)
    context(torch.float32, prompt)
    assert [each.shape for each in op.repeat_kv_cache_fp32(2, 3)] == [(6, 4, 5, 8)] * 2
    found = context(torch.float32, token)[0]
    check([found], [context(torch.float32, torch.cat([prompt.repeat_interleave(3, 0), token], 1))[0][:, 5:].double()])


@pytest.mark.parametrize("keys", [4, 7])
def test_softmax(device, dtype, keys):
    (scores, mask, alibi), (S, M, A) = tensors(device, dtype, (2, 3, 4, keys), (2, 1, 4, keys), (12, 1, keys))
    band = torch.ones(4, keys, dtype=torch.bool, device=device).tril(keys - 4).triu(keys - 6)
    expected = (S / 2 + M + A.view(2, 6, 1, keys)[:, 3:]).masked_fill(~band, -torch.inf).softmax(-1)
    assert export("softmax", dtype)(scores, mask, alibi, True, False, True, 3, False, 0.5, 3, 2) is scores
    check([scores], [expected])


def test_heads_for_diffusers_and_the_rotary_embedding(device, dtype):
    (x, y, w, b), (X, Y, W, B) = tensors(device, dtype, (2, 5, 80), (2, 7, 80), (80, 240), (240,))

    def heads(each):
        return each.unflatten(2, (2, 40)).transpose(1, 2)

    found = export("linear_layer", dtype)(x, w, b, True, True, 2, False, 1e4)
    check(found, [functional.pad(heads(each), (0, 24)) for each in (X @ W + B).chunk(3, 2)])
    check(export("pad_transform", dtype)(x, y, y, 2, False), [heads(X), heads(Y), heads(Y)], 0)
    padded = [functional.pad(heads(X), (0, 24)), *[functional.pad(heads(Y), (0, 24, 0, 121))] * 2]
    check(export("pad_transform", dtype)(x, y, y, 2, True), padded, 0)
    found = op.apply_rotary_pos_emb(x, -x, 16, 3, 2, True, 100.0)
    check(map(heads, found), [turned(heads(each), 3, 16, True) for each in (X, -X)])


def test_wrong_arguments_are_named():
    x, w, ones = torch.zeros(1, 2, 96), torch.zeros(8, 4), torch.ones(96)
    for error, message, call in [
        (TypeError, "the input of bias_add_fp16 has dtype torch.float32", lambda: op.bias_add_fp16(x, ones)),
        (ValueError, "weight has shape (8, 4), but must have (96, 4)", lambda: op.linear_layer_fp32(x, w, *[0] * 6)),
        (TypeError, "weight has dtype torch.float32", lambda: op.vector_matmul_fp32(x, w, False, ones, True, False)),
        (ValueError, "cannot be cut into 3 groups", lambda: op.dequantize_fp16(w.char(), ones, 3)),
        (ValueError, "activation 1 is not one of", lambda: op.gated_activation(x, ones, 1)),
        (ValueError, "4 heads of width 9 cannot share 3", lambda: context(torch.float32, x, kv=3)),
        (ValueError, "rotary_dim is 10, but must be even and at most 8", lambda: context(torch.float32, x, rotary=10)),
        (ValueError, "attn_mask has shape (3, 2), which", lambda: context(torch.float32, x, torch.zeros(3, 2))),
        (TypeError, "attn_mask has dtype torch.int32", lambda: context(torch.float32, x, torch.zeros(1, 2).int())),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            call()
    assert not x.any()


@pytest.mark.deepspeed
@pytest.mark.parametrize("name", ["gpt2", "gpt-neo", "gpt-j", "neox", "opt", "llama", "bert"])
def test_deepspeeds_own_layer_on_the_exports_does_what_the_adapter_does(accelerator, name):
    """Its GELU is always the tanh form."""
    model, _ = inject(make(name, **{"hidden_act": "gelu_new"} if name in ("neox", "bert") else {}))
    layer = [module for module in model.modules() if type(module).__name__.endswith("Inference")][-1]
    x, keeps = torch.randn(2, 9, 64, device=accelerator), batch([9, 6], "right")[1].to(accelerator)
    expected = layer(x, attention_mask=keeps)
    expected = expected[0] if isinstance(expected, tuple) else expected
    vars(layer).pop("_opforge_adapter")
    for start, end in [(0, 9)] if name == "bert" else [(0, 7), (7, 8), (8, 9)]:
        found = layer(x[:, start:end].clone(), attention_mask=keeps[:, :end])[0]
        is_real = keeps[:, start:end].bool()
        check([found[is_real]], [expected[:, start:end][is_real].double()], STEPS)


@pytest.mark.parametrize("left_out", [(6, 15), (15,)], ids=["0.9.3", "0.11.1"])
def test_softmax_context_takes_the_arguments_of_old_releases(left_out):
    op, absent = ops.load("transformer_inference"), torch.empty(1)
    arguments = torch.randn(2, 5, 96), absent, 8, True, False, 4, 4, 0.5, True, False, 1, False, 0, 1, absent, 10000.0
    expected = [part.clone() for part in op.softmax_context_fp32(*arguments)]
    found = op.softmax_context_fp32(*(each for place, each in enumerate(arguments) if place not in left_out))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
