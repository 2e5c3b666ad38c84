"""Self-attention of new tokens over a past, with masks in the forms that models pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opforge.host.threads import cached_property
from opforge.old_torch import scaled_attention
from opforge.ops.arguments import check_device, check_tensor
from opforge.ops.inference.injection import heads as head_kernels
from opforge.ops.inference.injection.heads import Heads
from opforge.ops.inference.injection.kv_cache import KVCache, Past
from opforge.ops.inference.injection.linear import OP
from opforge.ops.inference.injection.token_weights import token_weights
from opforge.ops.layers.attention import can_fuse, efficient_by_head

_ALIGNMENT = 16


def masked(dtype: torch.dtype) -> float:
    """A masked key's bias. With -inf, a row of padding would get NaN, which would spread to every other row.

    Some models' scores pass 1e5, and torch's kernel multiplies the bias by log2(e).
    """
    return max(torch.finfo(dtype).min, -1e30)


def combined(terms: Sequence[Tensor]) -> Tensor | None:
    if len(terms) < 2:
        return terms[0] if terms else None
    return functools.reduce(torch.add, terms).clamp_(min=masked(terms[0].dtype))


def additive(name: str, mask: Tensor, like: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    """A bias that broadcasts to [batch, heads, queries, keys]. In a boolean mask, False hides a key."""
    check_tensor(OP, name, mask)
    check_device(OP, name, mask, like.device)
    given, mask = tuple(mask.shape), mask[:, None, None] if mask.dim() == 2 else mask
    fits = mask.dim() == 4 and all(size in (1, wanted) for size, wanted in zip(mask.shape[:3], shape, strict=False))
    if not fits or mask.shape[3] < shape[3]:
        raise ValueError(f"{OP}: {name} has shape {given}, which does not fit [batch, heads, queries, keys] = {shape}")
    # Some releases of transformers add columns.
    mask = mask.narrow(3, 0, shape[3])
    if mask.dtype == torch.bool:
        return torch.full_like(mask, masked(like.dtype), dtype=like.dtype).masked_fill_(mask, 0)
    if not mask.is_floating_point():
        raise TypeError(f"{OP}: {name} has dtype {mask.dtype}, but must be boolean or hold additive terms")
    return mask.to(like.dtype).clamp(min=masked(like.dtype))


class Span:
    """What the layers of one forward pass share: where its tokens lie, their bias and their rotary angles."""

    def __init__(
        self,
        like: Tensor,
        keys: int,
        bias: Tensor | None,
        is_causal: bool,
        angles: Tensor | None = None,
        end: Tensor | None = None,
    ) -> None:
        """`like` is [batch, tokens, ...], and they are the last of so many `keys`.

        For a graph, `end` has on the device how many keys are not padding. Several tokens are then a prompt.
        """
        self.tokens, self.keys, self.bias, self.angles, self._end = like.shape[1], keys, bias, angles, end
        self.is_causal = is_causal and self.tokens > 1
        self._dtype, self._device, self._biases = like.dtype, like.device, dict[int, Tensor | None]()

    @cached_property
    def start(self) -> Tensor:
        """The first token's place."""
        if self._end is not None and self.tokens == 1:
            return self._end - 1
        return torch.full((1,), self.keys - self.tokens, dtype=torch.int32, device=self._device)

    def bias_within(self, window: int) -> Tensor | None:
        """With the keys hidden that are ahead, or a `window` or more behind. None is for torch's `is_causal`."""
        window = window if window < self.keys else 0
        if window not in self._biases:
            self._biases[window] = self._limited(window)
        return self._biases[window]

    def _limited(self, window: int) -> Tensor | None:
        is_banded = self.is_causal or window > 0
        needs_bias = window or (self.tokens < self.keys if self.is_causal else self._end is not None)
        if self.bias is None and not needs_bias:
            return None
        outer = (1, 1, 1) if self.bias is None else self.bias.shape[:3]
        shape = (*outer[:2], self.tokens if is_banded else outer[2], self.keys + -self.keys % _ALIGNMENT)
        bias = torch.zeros(shape, dtype=self._dtype, device=self._device).narrow(3, 0, self.keys)
        if self.bias is not None:
            bias.copy_(self.bias)
        places = torch.arange(self.keys, dtype=torch.int32, device=self._device)
        if is_banded:
            behind = places[: self.tokens, None] + self.start - places
            # torch's kernel needs a finite score among each row's first keys.
            bias = bias.masked_fill_(behind >= window, masked(self._dtype)) if window else bias
            return bias.masked_fill_(behind < 0, -math.inf)
        return bias if self._end is None else bias.masked_fill_(places >= self._end, -math.inf)


def attend(q: Tensor, k: Tensor, v: Tensor, span: Span, scale: float, window: int = 0) -> Tensor:
    """From [batch, heads, tokens, width] to [batch, tokens, heads * width]."""
    (batch, heads, tokens, width), groups, bias = q.shape, q.shape[1] // k.shape[1], span.bias_within(window)
    is_causal = span.is_causal and bias is None
    if groups > 1 and tokens == 1 and (bias is None or bias.shape[1] == 1):
        q = q.reshape(batch, -1, groups, width)
    elif groups > 1:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    if can_fuse(q, width):
        # torch may prefer cuDNN's kernel, which makes a plan for every new length.
        bias = None if bias is None else bias.expand(*q.shape[:3], span.keys)
        mixed = efficient_by_head(q, k, v, bias, False, 0.0, is_causal, scale=scale)[0]
    else:
        mixed = scaled_attention(q, k, v, bias, is_causal=is_causal, scale=scale)
    result: Tensor = (mixed if tokens == 1 else mixed.transpose(1, 2)).reshape(batch, tokens, heads * width)
    return result


def self_attention(
    heads: Heads, span: Span, scale: float, window: int, cache: KVCache | None, past: Past | None, qkv: Tensor
) -> Tensor:
    """With a `cache`, its latest views are afterwards the past followed by the new tokens."""
    if cache is None and not heads.rotary:
        q, k, v = heads.split(qkv)
        return attend(q, k, v, span, scale, window)
    cache = cache or KVCache()
    buffer = cache.open(past, qkv, (len(qkv), heads.keys, span.keys, heads.width))
    q = head_kernels.append(qkv, heads, span.angles, buffer, span.start)
    return attend(q, *cache.advance_to(span.keys), span, scale, window)


def padded_attention(heads: Heads, span: Span, scale: float, window: int, buffer: Tensor | None, qkv: Tensor) -> Tensor:
    """For a graph: the buffer has any past already, and the host need not know how long that is."""
    if buffer is None:
        return self_attention(heads, span, scale, window, None, None, qkv)
    q = head_kernels.append(qkv, heads, span.angles, buffer, span.start)
    k, v = buffer.narrow(3, 0, span.keys)
    if span.tokens > 1 or (bias := span.bias_within(window)) is None:
        return attend(q, k, v, span, scale, window)
    weights = token_weights(q, buffer, bias, scale).view(len(q), heads.keys, -1, span.keys)
    return torch.matmul(weights, v).view(len(q), 1, -1)
