"""DS4Sci_EvoformerAttention on our op, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import layers
from support.layers import ATTENTION, assert_near, exact
from support.numerics import DTYPES, assert_same
from torch.utils._python_dispatch import TorchDispatchMode

from opforge.ops.layers import evoformer_attn, evoformer_paths

pytestmark = [pytest.mark.deepspeed, pytest.mark.needs(deepspeed="0.11")]
BIASES = [(), ("bias1",), ("bias2",), ("bias1", "bias2")]


@pytest.fixture(params=layers.PATHS)
def device(request, monkeypatch):
    from deepspeed.accelerator import get_accelerator

    # On a machine with a GPU the wrapper refuses tensors on the CPU.
    monkeypatch.setattr(get_accelerator(), "on_accelerator", lambda tensor: True)
    return layers.choose_path(request.param, monkeypatch)


def make_inputs(shape, device="cpu", dtype=torch.float32, biases=BIASES[-1]):
    batch, rows, length, heads, _ = shape
    shapes = {"bias1": (batch, rows, 1, 1, length), "bias2": (batch, 1, heads, length, length)}
    shapes = dict.fromkeys("qkv", shape) | {name: shapes[name] for name in biases}
    inputs = {name: torch.randn(shape, device=device).to(dtype).requires_grad_() for name, shape in shapes.items()}
    return inputs, torch.randn(shape, device=device).to(dtype)


def results(output, inputs, grad):
    leaves = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    grads = torch.autograd.grad(output, list(leaves.values()), grad.to(output))
    return {"output": output, **dict(zip(leaves, grads, strict=True))}


def ours(inputs, grad):
    from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention

    biases = [inputs.get("bias1"), inputs.get("bias2")]
    return results(DS4Sci_EvoformerAttention(inputs["q"], inputs["k"], inputs["v"], biases), inputs, grad)


def reference(inputs, grad):
    inputs = {name: exact(tensor).requires_grad_(tensor.requires_grad) for name, tensor in inputs.items()}
    q, k, v, *biases = inputs.values()
    return results(layers.attention(q, k, v, biases), inputs, grad)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("biases", BIASES, ids="+".join)
def test_matches_float64(device, dtype, biases):
    inputs = make_inputs((2, 3, 37, 2, 32), device, dtype, biases)
    assert_near(ours(*inputs), reference(*inputs), ATTENTION)


@settings(max_examples=20)
@given(
    shape=st.tuples(
        st.integers(1, 4), st.integers(1, 5), st.integers(17, 70), st.integers(1, 3), st.sampled_from([3, 8, 24, 64])
    ),
    budget=st.sampled_from([1, 1 << 12, 1 << 15, 1 << 18, 1 << 20]),
    biases=st.sampled_from(BIASES[::-1]),
    frozen=st.sampled_from(["", "bias1", "bias2"]),
)
def test_any_size_and_any_division_into_parts(device, monkeypatch, shape, budget, biases, frozen):
    torch.manual_seed(0)
    for name in ("_LEAST_WORKSPACE_BYTES", "_FORWARD_SCORES", "_CPU_SCORES", "_GPU_SCORES"):
        monkeypatch.setattr(evoformer_paths, name, budget)
    inputs, grad = make_inputs(shape, device, biases=biases)
    if frozen in inputs:
        inputs[frozen].requires_grad_(False)
    assert_near(ours(inputs, grad), reference(inputs, grad), ATTENTION)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("hide", [-1e9, -torch.inf])
@pytest.mark.parametrize("name", ["bias1", "bias2"])
def test_masks_even_over_whole_rows(device, dtype, hide, name):
    """Padding gives such rows. A mask that is the same for every key changes nothing."""
    inputs, grad = make_inputs((1, 3, 70, 2, 8), device, dtype)
    hidden = torch.rand_like(inputs[name]) < 0.5
    hidden.view(-1, 70)[0, :65], hidden.view(-1, 70)[0, 65], hidden.view(-1, 70)[1] = True, False, True
    huge, moderate = (torch.where(hidden, value, 0.0).to(dtype).requires_grad_() for value in (hide, -1e4))
    assert_near(ours(inputs | {name: huge}, grad), reference(inputs | {name: moderate}, grad), ATTENTION)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_large_biases_are_not_rounded_together(device, dtype):
    inputs, grad = make_inputs((1, 2, 24, 2, 32), device, dtype)
    inputs["bias1"].data += 100
    assert_near(ours(inputs, grad), reference(inputs, grad), ATTENTION)


def test_constant_inputs_and_views(device):
    inputs, grad = make_inputs((2, 2, 20, 2, 8), device)
    inputs["q"].data[0], inputs["k"].data[1, 0], inputs["v"].data[1, 1] = 0, 1, 2
    for name, tensor in inputs.items():
        inputs[name] = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    grad, before = grad[:1, :1].expand(grad.shape), {name: tensor.clone() for name, tensor in inputs.items()}
    with torch.autocast(device.type):
        found = ours(inputs, grad)
    assert_near(found, reference(inputs, grad), ATTENTION)
    assert_same(inputs, before)


@pytest.mark.parametrize("shape", [(5, 1, 19, 2, 8), (3, 4, 19, 1, 16), (2, 45, 17, 1, 8)])
def test_each_sample_has_its_own_bias(device, monkeypatch, shape):
    monkeypatch.setattr(evoformer_paths, "_LEAST_WORKSPACE_BYTES", 0)
    monkeypatch.setattr(evoformer_paths, "_FORWARD_SCORES", 1500)
    inputs = make_inputs(shape, device, torch.bfloat16)
    assert_near(ours(*inputs), reference(*inputs), ATTENTION)


@pytest.mark.parametrize("leading", [(3,), (2, 1, 2)])
@pytest.mark.needs(deepspeed="0.12")
def test_any_leading_dimensions_without_biases(device, leading):
    inputs = {name: torch.randn(*leading, 18, 2, 8, device=device, requires_grad=True) for name in "qkv"}
    grad = torch.randn_like(inputs["q"])
    assert_near(ours(inputs, grad), reference(inputs, grad), ATTENTION)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias1", "bias2"])
def test_nan_is_not_hidden(device, name):
    inputs, grad = make_inputs((1, 2, 20, 1, 8), device, torch.float16)
    inputs[name].data.view(-1)[3] = torch.nan
    assert ours(inputs, grad)["q"].isnan().any()


def test_lse_is_the_log_sum_exp(device):
    inputs, _ = make_inputs((1, 2, 20, 2, 8), device)
    q, k, _, bias1, bias2 = (tensor.double() for tensor in inputs.values())
    output, lse = torch.empty_like(inputs["q"]), torch.empty(2, 2, 32, device=device)
    evoformer_attn.attention(*inputs.values(), output, lse)
    expected = (torch.einsum("bnqhd,bnkhd->bnhqk", q, k) / 8**0.5 + bias1 + bias2).logsumexp(-1)
    assert_near({"lse": lse[..., :20]}, {"lse": expected[0]}, ATTENTION)


def test_the_outputs_may_hold_anything_before(device):
    inputs, grad = make_inputs((2, 3, 20, 2, 8), device)
    found = {name: torch.full_like(tensor, torch.nan) for name, tensor in {"output": grad, **inputs}.items()}
    (q, k, v, *biases), (output, *grads) = inputs.values(), found.values()
    lse = torch.full((6, 2, 32), torch.nan, device=device)
    evoformer_attn.attention(q, k, v, *biases, output, lse)
    evoformer_attn.attention_bwd(grad, q, k, v, output, lse, lse.clone(), *biases, *grads)
    assert_near(found, reference(inputs, grad), ATTENTION)


@pytest.mark.slow
def test_under_torch_compile(device):
    from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention

    inputs, grad = make_inputs((1, 2, 20, 2, 8), device)
    q, k, v, *biases = inputs.values()
    # This also loads the op: torch 2.2 cannot trace DeepSpeed's builder.
    expected = ours(inputs, grad)
    output = torch.compile(DS4Sci_EvoformerAttention, backend="aot_eager")(q, k, v, biases)
    assert_same(results(output, inputs, grad), expected)


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.nbytes = max(self.nbytes, tensor.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(("shape", "biases"), [((1, 48, 160, 2, 8), BIASES[-1]), ((1, 1, 1536, 1, 8), ("bias1",))])
@pytest.mark.parametrize("device", [path for path in layers.PATHS if path != "imitated"], indirect=True)
@pytest.mark.needs(deepspeed="0.12")
def test_never_holds_the_whole_matrix(device, monkeypatch, shape, biases):
    monkeypatch.setattr(evoformer_paths, "_LEAST_WORKSPACE_BYTES", 0)
    monkeypatch.setattr(evoformer_paths, "_GPU_SCORES", evoformer_paths._CPU_SCORES)
    inputs, grad = make_inputs(shape, device, biases=biases)
    with LargestTensor() as largest:
        ours(inputs, grad)
    assert grad.numel() * grad.element_size() <= largest.nbytes <= 4 * shape[1] * shape[3] * shape[2] ** 2 / 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("shape", [(1, 128, 301, 4, 32), (2, 96, 256, 8, 8), (1, 40000, 17, 1, 8), (8, 1, 200, 4, 48)])
def test_sizes_of_real_models(dtype, shape):
    inputs, grad = make_inputs(shape, "cuda", dtype)
    assert_near(ours(inputs, grad), reference(inputs, grad), ATTENTION)


BAD_CALLS = [
    ("q", torch.Tensor.long, TypeError, "q has dtype torch.int64"),
    ("k", torch.Tensor.half, TypeError, "k has dtype torch.float16, but must have torch.float32"),
    ("bias1", torch.Tensor.half, TypeError, "bias1 has dtype torch.float16"),
    ("bias2", torch.Tensor.bool, TypeError, "bias2 has dtype torch.bool"),
    ("v", lambda v: v[:, :, :19], ValueError, r"v has shape \(1, 2, 19, 2, 8\), but must have \(1, 2, 20, 2, 8\)"),
    ("q", lambda q: q[0], ValueError, r"must be \[batch, rows, length, heads, width\]"),
    ("bias1", lambda bias: bias[:, :1], ValueError, r"bias1 has shape .* must have \(1, 2, 1, 1, 20\)"),
    ("bias2", lambda bias: bias[:, :, :1], ValueError, r"bias2 has shape .* must have \(1, 1, 2, 20, 20\)"),
    ("k", lambda k: k.to("meta"), ValueError, "k is on meta"),
    ("lse", lambda lse: lse[..., :20], ValueError, r"lse has shape .* must have \(2, 2, 32\)"),
]


@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD_CALLS)
def test_bad_inputs_are_named_before_anything_is_written(name, spoil, error, message):
    inputs, grad = make_inputs((1, 2, 20, 2, 8))
    inputs |= {"o": torch.zeros_like(grad), "lse": torch.zeros(2, 2, 32)}
    with pytest.raises(error, match=message):
        evoformer_attn.attention(**inputs | {name: spoil(inputs[name])})
    assert not inputs["o"].any()
