"""The exports that work on attention heads and keep nothing between calls, with the native op's arguments."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from opforge.compiler import Rows
from opforge.compiler.language.vocabulary import Value
from opforge.ops.arguments import check_like, check_rank, check_tensor
from opforge.ops.inference.injection import heads as head_kernels
from opforge.ops.inference.injection.attention import Span, additive, combined
from opforge.ops.inference.injection.heads import Heads
from opforge.ops.inference.injection.implicit_cache import is_given
from opforge.ops.inference.injection.linear import OP, project
from opforge.ops.inference.rows import DTYPES, RowKernel
from opforge.rules import norms

_PADDED_WIDTHS, _PADDED_KEYS = (32, 64, 128), 128


def softmax(
    scores: Tensor,
    attn_mask: Tensor,
    alibi: Tensor,
    triangular: bool,
    recompute: bool,
    local_attention: bool,
    window_size: int,
    async_op: bool,
    layer_scale: float,
    head_offset: int,
    mp_size: int,
) -> Tensor:
    """In place."""
    check_rank(OP, "attn_scores", scores, "batch", "heads", "queries", "keys")
    batch, heads, queries, keys = scores.shape
    shape, terms = (batch, heads, queries, keys), [scores.new_zeros(1, 1, 1, keys)]
    if is_given(attn_mask):
        terms.append(additive("attn_mask", attn_mask, scores, shape))
    if is_given(alibi):
        own = alibi.unflatten(0, (batch, -1))[:, head_offset : head_offset + heads]
        terms.append(additive("alibi", own, scores, shape))
    span = Span(scores.transpose(1, 2), keys, combined(terms), triangular)
    bias = span.bias_within(window_size if local_attention else 0)
    assert bias is not None
    return _softmax(OP, (scores, bias.expand(shape)), (scores,), (), layer_scale)[0]


def _scaled_softmax(row: Value, _: Value, scale: Value, dtype: object, scores: Rows, bias: Rows) -> list[Value]:
    return [norms.softmax(scores[row] * scale + bias[row])]


_softmax = RowKernel(_scaled_softmax, {"scores": "rows", "bias": "rows"})


def linear_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    add_bias: bool,
    flash: bool,
    heads: int,
    transposed: bool,
    theta: float = 0.0,
) -> Tensor:
    """With `flash`, the result is [3, batch, heads, tokens, width], with a padded width."""
    result = project(x, weight, transposed, bias if add_bias else None)
    if not flash:
        return result
    by_head = _by_head("the product", result, 3 * heads).unflatten(1, (3, heads)).transpose(0, 1)
    return _padded(by_head) if by_head.shape[-1] not in (32, 64) and by_head.shape[-1] % 64 else by_head.contiguous()


def pad_transform(query: Tensor, key: Tensor, value: Tensor, heads: int, pads: bool) -> list[Tensor]:
    q, k, v = (_by_head(name, each, heads) for name, each in (("query", query), ("key", key), ("value", value)))
    return add_padding(q, k, v) if pads else [q.contiguous(), k.contiguous(), v.contiguous()]


def add_padding(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    check_rank(OP, "query", query, "batch", "heads", "tokens", "width")
    check_tensor(OP, "key", key)
    for name, tensor in (("key", key), ("value", value)):
        check_like(OP, name, tensor, query, (*query.shape[:2], *key.shape[2:3], query.shape[3]))
    if key.shape[2] > _PADDED_KEYS:
        raise ValueError(f"{OP}: {key.shape[2]} keys cannot be padded to {_PADDED_KEYS}")
    return [_padded(query), *(_padded(each, _PADDED_KEYS - key.shape[2]) for each in (key, value))]


def _by_head(name: str, tensor: Tensor, heads: int) -> Tensor:
    check_tensor(OP, name, tensor, DTYPES)
    check_rank(OP, name, tensor, "batch", "tokens", "channels")
    if heads < 1 or tensor.shape[2] % heads:
        raise ValueError(f"{OP}: {name} has {tensor.shape[2]} channels, which cannot be cut into {heads} heads")
    return torch.unflatten(tensor, 2, (heads, -1)).transpose(1, 2)


def _padded(tensor: Tensor, more_tokens: int = 0) -> Tensor:
    if (width := tensor.shape[-1]) > _PADDED_WIDTHS[-1]:
        raise ValueError(f"{OP}: heads of width {width} cannot be padded to {_PADDED_WIDTHS[-1]}")
    padded = next((each for each in _PADDED_WIDTHS if width < each), _PADDED_WIDTHS[-1])
    return functional.pad(tensor, (0, padded - width, 0, more_tokens)).contiguous()


def apply_rotary_pos_emb(
    query: Tensor, key: Tensor, rotary_dim: int, offset: int, heads: int, rotate_half: bool, theta: float
) -> list[Tensor]:
    """In place, for tensors of [batch, tokens, heads * width] or [batch, heads, tokens, width]."""
    check_tensor(OP, "query", query, DTYPES)
    check_like(OP, "key", key, query, query.shape)
    q, k = (each if each.dim() == 4 else _by_head("query", each, heads) for each in (query, key))
    batch, heads, tokens, width = q.shape
    qkv, layout = (
        torch.cat((q, k, k), 1).transpose(1, 2).flatten(2),
        Heads(heads, heads, width, rotary_dim, not rotate_half),
    )
    positions = torch.arange(offset, offset + tokens, device=q.device).expand(batch, -1)
    buffer, start = q.new_empty(2, *q.shape), q.new_zeros(1, dtype=torch.int32)
    angles = head_kernels.angles_at(positions, rotary_dim, theta) if rotary_dim else None
    q.copy_(head_kernels.append(qkv, layout, angles, buffer, start))
    k.copy_(buffer[0])
    return [query, key]
