"""Attention with an additive bias, forward and backward, on tensors of [batch, length, heads, width].

`fused` is PyTorch's memory-efficient CUDA kernel. The plain functions serve wherever that does not.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ALIGNMENT = 8
"""The fused kernel wants every stride to be a multiple of this."""
MAX_BATCH = 65535
"""The fused kernel's batch is the third dimension of its grid."""

_LARGE = 256.0
_MASKED = -32768.0
_forward = torch._scaled_dot_product_efficient_attention
_backward = torch.ops.aten._efficient_attention_backward.default
_SHARED_STORAGE = {"shared_storage_dqdkdv": True} if "shared_storage_dqdkdv" in str(_backward._schema) else {}


class Fused(NamedTuple):
    """What the fused kernel returns. Its backward pass draws the dropout again from `seed` and `offset`."""

    output: Tensor
    logsumexp: Tensor
    seed: Tensor
    offset: Tensor


@functools.cache
def _fused_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    if device.type != "cuda" or torch.version.hip:
        return ()
    has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    return (torch.float32, torch.float16, *[torch.bfloat16] * has_bfloat16)


def can_fuse(like: Tensor, width: int) -> bool:
    return like.dtype in _fused_dtypes(like.device) and width % ALIGNMENT == 0 and like.numel() > 0


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def levelled(bias: Tensor) -> Tensor:
    """A bias with the same softmax that does not swamp the scores in float32, in rows that are aligned.

    Where a mask of -1e9 covers a whole row, the row's log-sum-exp would be off by up to 64, and the gradients by
    the exponential of that. Subtracting a large maximum is exact for the values near it, and the others weigh nothing.
    """
    length = bias.shape[-1]
    bias = bias.clamp(min=torch.finfo(bias.dtype).min).contiguous()
    bias.sub_(functional.hardshrink(bias.amax(-1, keepdim=True), _LARGE)).clamp_(min=_MASKED)
    return functional.pad(bias, (0, -length % ALIGNMENT))[..., :length] if length % ALIGNMENT else bias


def fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float = 0.0) -> Fused:
    """`bias` is [batch, heads, length, length], and may be expanded."""
    output, *rest = _forward(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, True, dropout, scale=scale)
    return Fused(output.transpose(1, 2), *rest)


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
    length, no_mask = grad.shape[1], 0
    arguments = (result.logsumexp, dropout, result.seed, result.offset, no_mask, for_bias)
    return tuple(
        _backward(grad, *qkv, bias, result.output, None, None, length, length, *arguments, scale=scale, **options)
    )


def fused_packed_backward(
    grad: Tensor, qkv: Tensor, bias: Tensor | None, result: Fused, scale: float, dropout: float, repeatable: bool
) -> Tensor:
    """The gradient of `qkv`, which is [batch, length, 3, heads, width]."""
    # Blocks that share out the keys add to the queries' gradient in the order in which they finish.
    options = _SHARED_STORAGE | {"num_splits_key": 1 if repeatable else None}
    *grads, _ = fused_backward(grad, qkv.unbind(2), bias, result, scale, dropout, for_bias=False, **options)
    return grads[0].as_strided(qkv.shape, qkv.stride()) if _SHARED_STORAGE else torch.stack(grads, 2)


def scores(q: Tensor, k: Tensor, biases: Sequence[Tensor], scale: float) -> Tensor:
    """[..., heads, queries, keys], in at least float32, as are the results below."""
    products = _by_head(q) @ _by_head(k).mT
    products.mul_(scale)
    for bias in biases:
        products.add_(bias)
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
