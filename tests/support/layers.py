"""Float64 references for the layer ops, and stand-ins that take their paths for the GPU on the CPU."""

import math

import pytest
import torch

from opforge.compiler.runtime import backends
from opforge.old_torch import itemsize
from opforge.ops.layers import attention as kernels
from opforge.ops.layers import kernels as own_kernels
from support import simulated_gpu

PATHS = ["plain", "imitated", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-plain"))]

# Errors are measured element by element, in units of the dtype's epsilon times the tensor's largest value.
# A block is about ten rounded steps deep in each direction; attention alone is three.
BLOCK, ATTENTION = 8, 2
# In float32 the sums themselves are rounded too, and the GPU's attention kernel keeps 21 bits of each product.
_FLOAT32_SUMS = 8


def assert_near(results, references, steps):
    assert results.keys() == references.keys()
    for name, exact in references.items():
        result, exact = results[name].detach().cpu(), exact.detach().cpu()
        eps = torch.finfo(result.dtype).eps * (_FLOAT32_SUMS if itemsize(result.dtype) >= 4 else 1)
        allowed = steps * eps * exact.abs().max().item()
        torch.testing.assert_close(
            result.double(), exact, rtol=0, atol=allowed, msg=lambda text, n=name: f"{n}: {text}"
        )


def exact(tensor):
    return tensor.detach().double().requires_grad_()


def attention(q, k, v, biases, factors=1):
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) / math.sqrt(q.shape[-1]) + sum(biases)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1) * factors, v)


def bert_block(x, mask, weights, heads, pre_norm, eps, factors=(1, 1, 1)):
    """`weights` has DeepSpeed's names, and `factors` is what the three dropouts multiply by."""

    def linear(x, name):
        return x @ weights[f"{name}w"].T + weights[f"{name}b"]

    def norm(x, name):
        centred = x - x.mean(-1, keepdim=True)
        return (
            centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt() * weights[f"{name}w"] + weights[f"{name}b"]
        )

    def attend(x):
        q, k, v = (part.unflatten(-1, (heads, -1)) for part in linear(x, "attn_qkv").chunk(3, -1))
        return linear(attention(q, k, v, [mask], factors[0]).flatten(2), "attn_o") * factors[1]

    def feed_forward(x):
        x = linear(x, "inter_")
        return linear(x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), "output_") * factors[2]

    if pre_norm:
        x = x + attend(norm(x, "norm_"))
        return x + feed_forward(norm(x, "attn_n"))
    x = norm(x + attend(x), "attn_n")
    return norm(x + feed_forward(x), "norm_")


def _check_layout(*tensors):
    for tensor in (tensor for tensor in tensors if tensor is not None):
        strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
        assert tensor.stride(-1) == 1
        assert not any(number % 8 for number in (*strides, tensor.storage_offset()))


def _kernel_scores(q, k, bias, scale):
    return q.float() @ k.float().mT * scale + (0 if bias is None else bias.float())


def _kernel_factors(shape, dropout, seed):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout) / (1 - dropout)


def use_own_kernels(monkeypatch):
    """On the CPU too, with the GPU's schedules."""
    gpu = simulated_gpu.get()
    monkeypatch.setattr(backends, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(own_kernels, "runs_on", lambda tensor: tensor.element_size() <= 4)


def imitate_fused_kernel(monkeypatch):
    """Take the GPU's path on the CPU, with the kernel's demands on layout and its float32 log-sum-exp."""

    def forward(q, k, v, bias, *rest, scale):
        dropout = rest[-3]
        _check_layout(q, k, v, bias)
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        scores, seed = _kernel_scores(q, k, bias, scale), torch.randint(2**31, ())
        assert bias is None or (bias.shape, bias.dtype) == (scores.shape, q.dtype)
        output = scores.softmax(-1) * _kernel_factors(scores.shape, dropout, seed) @ v.float()
        lse = torch.nn.functional.pad(scores.logsumexp(-1), (0, -q.shape[2] % 32), value=math.inf)
        return output.to(q.dtype).transpose(1, 2).contiguous(), lse, seed, seed

    def backward(grad, q, k, v, bias, output, *rest, scale, num_splits_key=None, shared_storage_dqdkdv=False):
        _check_layout(grad, q, k, v, bias, output)
        assert output.is_contiguous()
        lse, dropout, seed, _, _, for_bias = rest[4:]
        dtype, length = q.dtype, q.shape[1]
        grad, q, k, v, output = (tensor.transpose(1, 2).float() for tensor in (grad, q, k, v, output))
        weights = (_kernel_scores(q, k, bias, scale) - lse[..., :length, None]).exp()
        factors = _kernel_factors(weights.shape, dropout, seed if dropout else 0)
        scores = weights * (grad @ v.mT * factors - (grad * output).sum(-1, keepdim=True))
        grads = [scores @ k * scale, scores.mT @ q * scale, (weights * factors).mT @ grad]
        grads = [tensor.transpose(1, 2).to(dtype).contiguous() for tensor in grads]
        grads = torch.stack(grads, 2).unbind(2) if shared_storage_dqdkdv else grads
        return *grads, torch.nn.functional.pad(scores.to(dtype), (0, -length % 16))[..., :length] if for_bias else None

    monkeypatch.setattr(kernels, "_fused_dtypes", lambda device: (torch.float32, torch.float16, torch.bfloat16))
    monkeypatch.setattr(kernels, "efficient_kernel", forward)
    monkeypatch.setattr(kernels, "_backward", backward)


def choose_path(name, monkeypatch):
    """Return the device for one of PATHS."""
    monkeypatch.setattr(kernels, "SHORT", 0)
    monkeypatch.setenv("OPFORGE_CUDA_GRAPHS", "0")
    if name == "imitated":
        imitate_fused_kernel(monkeypatch)
        use_own_kernels(monkeypatch)
    if name == "cuda-plain":
        monkeypatch.setattr(kernels, "_fused_dtypes", lambda device: ())
    return torch.device("cuda", 0) if name.startswith("cuda") else torch.device("cpu")
