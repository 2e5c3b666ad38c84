"""Attention with an additive bias, forward and backward, on tensors of [batch, length, heads, width].

`fused` is one of the CUDA kernels that PyTorch ships. The plain functions serve wherever those do not.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from opforge.ops.layers import biases, kernels
from opforge.torch_internals import aten_operator, chosen_attention_kernel, parameters_of

MAX_BATCH = 65535
"""The fused kernel's batch is the third dimension of its grid."""
SHORT = 128
"""Up to this length, cuDNN costs the host more than it saves the GPU."""

efficient_kernel = aten_operator("_efficient_attention_forward", "fused attention")
_backward = aten_operator("_efficient_attention_backward", "fused attention")
efficient_by_head = aten_operator("_scaled_dot_product_efficient_attention", "fused attention")
flash_kernel = aten_operator("_flash_attention_forward", "FastGen's fused attention")
_cudnn_kernel = aten_operator("_scaled_dot_product_cudnn_attention", "cuDNN's attention")
_cudnn_backward = aten_operator("_scaled_dot_product_cudnn_attention_backward", "cuDNN's attention")
# The efficient kernel's operators have gained arguments since torch 2.1.
NO_LONGEST_KEYS = (None,) * ("max_seqlen_k" in parameters_of(efficient_kernel))
_NO_RAGGED_BATCH = (None, None, None, *NO_LONGEST_KEYS)
_SHARED_STORAGE = {"shared_storage_dqdkdv": True} if "shared_storage_dqdkdv" in parameters_of(_backward) else {}


def _takes(operator: Any, names: str) -> bool:
    """Whether its parameters start with these, which we pass by position."""
    return parameters_of(operator)[: len(names.split())] == names.split()


_QKV, _RAGGED, _NOISE = "query key value", "cu_seqlens_q cu_seqlens_k max_seqlen_q", "philox_seed philox_offset"
_FORWARD = f"{_QKV} bias {_RAGGED} {'max_seqlen_k' * len(NO_LONGEST_KEYS)} dropout_p custom_mask_type"
_BACKWARD = f"grad_out_ {_QKV} bias out {_RAGGED} max_seqlen_k logsumexp dropout_p {_NOISE} custom_mask_type"
_BY_HEAD = f"{_QKV} attn_bias compute_log_sumexp dropout_p is_causal"
_CUDNN_BACKWARD = f"grad_out {_QKV} out logsumexp {_NOISE} attn_bias cum_seq_q cum_seq_k max_q max_k dropout_p"
HAS_EFFICIENT_KERNEL = all(
    map(_takes, (efficient_kernel, _backward, efficient_by_head), (_FORWARD, _BACKWARD, _BY_HEAD))
)
_HAS_CUDNN_KERNEL = _takes(_cudnn_kernel, _BY_HEAD) and _takes(_cudnn_backward, _CUDNN_BACKWARD)
_log = logging.getLogger("opforge")
_NOT_CAUSAL = 0
_CUDNN = 3


class Fused(NamedTuple):
    """What a fused kernel returns. Its backward pass draws the dropout again from `seed` and `offset`."""

    output: Tensor
    logsumexp: Tensor
    seed: Tensor
    offset: Tensor
    of_cudnn: tuple[Any, ...] = ()


@functools.cache
def _fused_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    if device.type != "cuda" or torch.version.hip:
        return ()
    if not HAS_EFFICIENT_KERNEL:
        _log.warning(
            "opforge's attention takes more time and memory, because it cannot call the fused kernel of torch %s",
            torch.__version__,
        )
        return ()
    has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    return (torch.float32, torch.float16, *[torch.bfloat16] * has_bfloat16)


def can_fuse(like: Tensor, width: int) -> bool:
    return like.dtype in _fused_dtypes(like.device) and width % biases.CHANNELS == 0 and like.numel() > 0


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def stabilized(bias: Tensor) -> Tensor:
    """A bias with the same softmax but small enough to add to the scores in float32, in aligned rows.

    Where a mask of -1e9 covers a whole row, the row's log-sum-exp would be off by up to 64, and the gradients by
    the exponential of that. Subtracting a large maximum is exact for the values near it, and the rest have weight 0.
    """
    length = bias.shape[-1]
    if 0 < bias.numel() < biases.MOST_ELEMENTS and kernels.runs_on(bias):
        bias = biases.stabilized(bias)
        return bias[..., :length] if length % biases.CHANNELS else bias
    bias = bias.clamp(min=torch.finfo(bias.dtype).min).contiguous()
    bias.sub_(functional.hardshrink(bias.amax(-1, keepdim=True), biases.LARGE)).clamp_(min=biases.MASKED)
    return functional.pad(bias, (0, -length % biases.CHANNELS))[..., :length] if length % biases.CHANNELS else bias


def fused(qkv: Sequence[Tensor], bias: Tensor | None, scale: float, dropout: float = 0.0) -> Fused:
    """The memory-efficient kernel. `bias` is [batch, heads, length, length], and may be expanded."""
    return Fused(*efficient_kernel(*qkv, bias, *_NO_RAGGED_BATCH, dropout, _NOT_CAUSAL, True, scale=scale)[:4])


def fastest(qkv: Sequence[Tensor], bias: Tensor | None, scale: float, dropout: float) -> Fused:
    """cuDNN's kernel where torch itself would choose it. Its gradients differ from run to run."""
    if qkv[0].shape[1] <= SHORT or not _HAS_CUDNN_KERNEL:
        return fused(qkv, bias, scale, dropout)
    by_head = [tensor.transpose(1, 2) for tensor in qkv]
    # torch leaves out the checks on the backward pass unless a gradient is wanted.
    with torch.enable_grad():
        q, k, v = (tensor.detach().requires_grad_() for tensor in by_head)
        choice = chosen_attention_kernel(q, k, v, bias, dropout) if q.is_cuda else None
    if choice != _CUDNN:
        return fused(qkv, bias, scale, dropout)
    output, logsumexp, *lengths, seed, offset, _ = _cudnn_kernel(*by_head, bias, True, dropout, scale=scale)
    return Fused(output.transpose(1, 2), logsumexp, seed, offset, tuple(lengths))


def fused_backward(
    grad: Tensor,
    qkv: Sequence[Tensor],
    bias: Tensor | None,
    result: Fused,
    scale: float,
    dropout: float = 0.0,
    *,
    for_bias: bool = False,
    **options: int | None,
) -> tuple[Tensor, ...]:
    """The gradients of q, k, v and, if asked for, the bias."""
    length, seed, offset = grad.shape[1], result.seed, result.offset
    # A CUDA graph leaves these on the GPU. Outside a capture, the operator reads them on the host.
    if dropout and seed.is_cuda and not torch.cuda.is_current_stream_capturing():
        seed, offset = seed.cpu(), offset.cpu()
    arguments = (None, None, length, length, result.logsumexp, dropout, seed, offset, _NOT_CAUSAL)
    return tuple(_backward(grad, *qkv, bias, result.output, *arguments, for_bias, scale=scale, **options))


def fused_packed_backward(
    grad: Tensor, qkv: Tensor, bias: Tensor | None, result: Fused, scale: float, dropout: float, repeatable: bool
) -> Tensor:
    """The gradient of `qkv`, which is [batch, length, 3, heads, width]."""
    if result.of_cudnn:
        by_head = [tensor.transpose(1, 2) for tensor in (grad, *qkv.unbind(2), result.output)]
        state = result.logsumexp, result.seed, result.offset, bias, *result.of_cudnn
        found = _cudnn_backward(*by_head, *state, dropout, False, scale=scale)
        return torch.stack([tensor.transpose(1, 2) for tensor in found], 2)
    # Blocks that split the keys among them add to the queries' gradient in the order in which they finish.
    options = _SHARED_STORAGE | {"num_splits_key": 1 if repeatable else None}
    *grads, _ = fused_backward(grad, qkv.unbind(2), bias, result, scale, dropout, for_bias=False, **options)
    return grads[0].as_strided(qkv.shape, qkv.stride()) if _SHARED_STORAGE else torch.stack(grads, 2)


def scores(q: Tensor, k: Tensor, terms: Sequence[Tensor], scale: float) -> Tensor:
    """[..., heads, queries, keys], in at least float32, as are the results below."""
    products = _by_head(q) @ _by_head(k).mT
    products.mul_(scale)
    for term in terms:
        products.add_(term)
    return products


def mix(weights: Tensor, v: Tensor) -> Tensor:
    return (weights @ _by_head(v)).transpose(-2, -3)


def plain_backward(
    grad: Tensor, qkv: Sequence[Tensor], weights: Tensor, scale: float, dropped: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the scores. `weights` is the softmax, and `dropped` what dropout made of it."""
    q, k, v = qkv
    used = weights if dropped is None else dropped
    grad_scores = (_by_head(grad) @ _by_head(v).mT).mul_(used)
    grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
    return mix(grad_scores, k).mul_(scale), mix(grad_scores.mT, q).mul_(scale), mix(used.mT, grad), grad_scores


def _by_head(tensor: Tensor) -> Tensor:
    return widened(tensor).transpose(-2, -3)
