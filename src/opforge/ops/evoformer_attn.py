"""evoformer_attn: softmax(q k / sqrt(width) + bias1 + bias2) v, a few rows of the alignment at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.ops import attention as kernels
from opforge.ops.arguments import check_like, check_rank, check_tensor
from opforge.ops.opaque import untraced

__all__ = ["attention", "attention_bwd"]

_OP = "evoformer_attn"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LSE_MULTIPLE = 32

# The fused kernel's temporaries may take this many times the size of q, or this many bytes if that is more.
_ROOM, _LEAST_ROOM = 3.5, 16 << 20
# The scores that the plain path holds at a time: what a CPU's cache can keep, or what keeps a GPU busy.
_CPU_SCORES, _GPU_SCORES = 1 << 18, 1 << 23

_Part = tuple[slice, slice]


class _Inputs(NamedTuple):
    q: Tensor
    """[batch, rows, length, heads, width], as are k and v."""
    k: Tensor
    v: Tensor
    bias1: Tensor | None
    """[batch, rows, 1, 1, length]"""
    bias2: Tensor | None
    """[batch, 1, heads, length, length]"""

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.q.shape[-1])


class _Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias1: Tensor | None
    bias2: Tensor | None


@untraced
def attention(q: Tensor, k: Tensor, v: Tensor, bias1: Tensor, bias2: Tensor, o: Tensor, lse: Tensor) -> None:
    """Fill `o`, and `lse` for the backward pass. An empty bias is absent."""
    _check(q, bias1, bias2, lse, k=k, v=v, o=o)
    if not q.numel():
        return
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        fuse = kernels.can_fuse(q, q.shape[-1])
        inputs = _inputs(q, k, v, bias1, bias2, fuse)
        shape = inputs.q.shape
        (_fused if fuse else _plain)(inputs, o.view(shape), lse.unflatten(0, shape[:2]))


@untraced
def attention_bwd(
    grad_o: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    delta: Tensor,
    bias1: Tensor,
    bias2: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_bias1: Tensor,
    grad_bias2: Tensor,
) -> None:
    """Fill the gradients, but for those of the biases that are empty. `delta` is scratch space that we do not need."""
    _check(q, bias1, bias2, lse, k=k, v=v, o=o, grad_o=grad_o, grad_q=grad_q, grad_k=grad_k, grad_v=grad_v)
    for name, grad, bias in (("grad_bias1", grad_bias1, bias1), ("grad_bias2", grad_bias2, bias2)):
        check_tensor(_OP, name, grad)
        if grad.numel():
            check_like(_OP, name, grad, q, bias.shape, torch.float32)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        for_biases = [grad.zero_() if grad.numel() else None for grad in (grad_bias1, grad_bias2)]
        if not q.numel():
            return
        fuse = kernels.can_fuse(q, q.shape[-1])
        inputs = _inputs(q, k, v, bias1, bias2, fuse)
        shape = inputs.q.shape
        grads = _Gradients(grad_q.view(shape), grad_k.view(shape), grad_v.view(shape), *for_biases)
        if fuse:
            _fused_backward(inputs, grad_o.reshape(shape), o.view(shape), lse.unflatten(0, shape[:2]), grads)
        else:
            _plain_backward(inputs, grad_o.reshape(shape), grads)


def _check(q: Tensor, bias1: Tensor, bias2: Tensor, lse: Tensor, **like_q: Tensor) -> None:
    check_tensor(_OP, "q", q, _DTYPES)
    check_tensor(_OP, "bias1", bias1)
    check_tensor(_OP, "bias2", bias2)
    if q.dim() < 4 or bias1.numel() or bias2.numel():
        check_rank(_OP, "q", q, "batch", "rows", "length", "heads", "width")
    for name, tensor in like_q.items():
        check_like(_OP, name, tensor, q, q.shape)
    *outer, length, heads, _ = q.shape
    if bias1.numel():
        check_like(_OP, "bias1", bias1, q, (*outer, 1, 1, length))
    if bias2.numel():
        check_like(_OP, "bias2", bias2, q, (outer[0], 1, heads, length, length))
    check_like(_OP, "lse", lse, q, (math.prod(outer), heads, length + -length % _LSE_MULTIPLE), torch.float32)


def _inputs(q: Tensor, k: Tensor, v: Tensor, bias1: Tensor, bias2: Tensor, fuse: bool) -> _Inputs:
    q, k, v = (tensor.reshape(len(q), -1, *q.shape[-3:]) for tensor in (q, k, v))
    biases = (bias if fuse else kernels.widened(bias) for bias in (bias1, bias2))
    return _Inputs(q, k, v, *(kernels.levelled(bias) if bias.numel() else None for bias in biases))


def _slices(size: int, most: int) -> list[slice]:
    """As few as can be, and of nearly one size."""
    step = math.ceil(size / math.ceil(size / max(most, 1)))
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _parts(q: Tensor, most_rows: int) -> Iterator[_Part]:
    """Some rows of one sample, or all the rows of several."""
    batch, rows = q.shape[:2]
    return itertools.product(_slices(batch, most_rows // rows), _slices(rows, most_rows))


def _tiles(q: Tensor) -> tuple[Iterator[_Part], list[slice]]:
    """The parts for the plain path, and the runs of queries within each."""
    length, heads, _ = q.shape[2:]
    queries = (_CPU_SCORES if q.is_cpu else _GPU_SCORES) // (heads * length)
    return _parts(q, queries // length), _slices(length, max(queries, _LSE_MULTIPLE))


def _scores(inputs: _Inputs, part: _Part, queries: slice) -> Tensor:
    biases = [] if inputs.bias1 is None else [inputs.bias1[part]]
    if inputs.bias2 is not None:
        biases.append(inputs.bias2[part[0], :, :, queries])
    return kernels.scores(inputs.q[part][:, :, queries], inputs.k[part], biases, inputs.scale)


def _plain(inputs: _Inputs, o: Tensor, lse: Tensor) -> None:
    """The backward pass takes the softmax again, which is more exact than a way through `lse`."""
    lse.fill_(math.inf)
    parts, runs = _tiles(inputs.q)
    for part, queries in itertools.product(parts, runs):
        scores = _scores(inputs, part, queries)
        weights = scores.softmax(-1)
        o[part][:, :, queries] = kernels.mix(weights, inputs.v[part])
        lse[part][..., queries] = scores.amax(-1) - weights.amax(-1).log()


def _plain_backward(inputs: _Inputs, grad_o: Tensor, grads: _Gradients) -> None:
    parts, runs = _tiles(inputs.q)
    for part in parts:
        k, v = kernels.widened(inputs.k[part]), kernels.widened(inputs.v[part])
        total_k, total_v = torch.zeros_like(k), torch.zeros_like(v)
        for queries in runs:
            q, grad = inputs.q[part][:, :, queries], grad_o[part][:, :, queries]
            weights = _scores(inputs, part, queries).softmax(-1)
            grad_q, grad_k, grad_v, grad_scores = kernels.plain_backward(grad, (q, k, v), weights, inputs.scale)
            grads.q[part][:, :, queries] = grad_q
            total_k += grad_k
            total_v += grad_v
            if grads.bias1 is not None:
                grads.bias1[part].add_(grad_scores.sum((2, 3), keepdim=True))
            if grads.bias2 is not None:
                grads.bias2[part[0], :, :, queries].add_(grad_scores.sum(1, keepdim=True))
        grads.k[part], grads.v[part] = total_k, total_v


def _fused_parts(inputs: _Inputs, floats_per_query: int, elements_per_query: int) -> Iterator[_Part]:
    q = inputs.q
    rows, length, heads, _ = q.shape[1:]
    room = max(int(_ROOM * q.numel() * q.element_size()), _LEAST_ROOM)
    row_bytes = length * heads * (4 * floats_per_query + q.element_size() * elements_per_query)
    most = min(room // row_bytes, kernels.MAX_BATCH)
    if inputs.bias2 is not None and rows > 1:
        # A part of several samples needs a copy of bias2 for each row.
        most = min(most, max(rows, room // (row_bytes + length * heads * length * q.element_size())))
    return _parts(q, most)


def _terms(inputs: _Inputs) -> list[float]:
    """Numbers of q's dtype whose sum is 1 / scale to float32's precision, and zeros up to an aligned width."""
    terms, rest = [0.0] * kernels.ALIGNMENT, 1 / inputs.scale
    digits = 1 - round(math.log2(torch.finfo(inputs.q.dtype).eps))
    for number in range(math.ceil(22 / digits)):
        mantissa, exponent = math.frexp(rest)
        terms[number] = math.ldexp(round(mantissa * 2**digits), exponent - digits)
        rest -= terms[number]
    return terms


def _extra_q(inputs: _Inputs) -> Tensor:
    # Filled on the device: a copy from the host would wait for the stream.
    extra = inputs.q.new_zeros(kernels.ALIGNMENT)
    if inputs.bias1 is not None:
        for number, term in enumerate(_terms(inputs)):
            if term:
                extra[number].fill_(term)
    return extra


def _flat(tensor: Tensor) -> Tensor:
    """Samples and rows as one dimension, laid out as the fused kernel needs."""
    tensor = tensor.flatten(0, 1).contiguous()
    return tensor.clone() if tensor.storage_offset() % kernels.ALIGNMENT else tensor


def _operands(inputs: _Inputs, part: _Part, extra_q: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
    """q, k and v, and the kernel's one bias.

    The sum of the biases would be as large as the attention matrix, and rounded to 16 bits. So bias1 enters through
    the product of q and k instead: k gets it as extra channels, and q gets constants that undo the scale.
    """
    q, k, bias = inputs.q[part], inputs.k[part], inputs.bias2
    if inputs.bias1 is not None:
        shape = (*q.shape[:-1], kernels.ALIGNMENT)
        q = torch.cat((q, extra_q.expand(shape)), -1)
        k = torch.cat((k, inputs.bias1[part].transpose(2, 4).expand(shape)), -1)
    if bias is not None:
        length = bias.shape[-1]
        # Any copy must keep the padding that aligns the rows.
        padded = bias.as_strided((*bias.shape[:-1], length + -length % kernels.ALIGNMENT), bias.stride())
        bias = padded[part[0]].expand(*q.shape[:2], -1, -1, -1).flatten(0, 1)[..., :length]
    return (_flat(q), _flat(k), _flat(inputs.v[part])), bias


def _fused(inputs: _Inputs, o: Tensor, lse: Tensor) -> None:
    extra_q = _extra_q(inputs)
    for part in _fused_parts(inputs, 1, 3 * (inputs.q.shape[-1] + kernels.ALIGNMENT)):
        _fused_part(inputs, part, extra_q, o[part], lse[part])


def _fused_part(inputs: _Inputs, part: _Part, extra_q: Tensor, o: Tensor, lse: Tensor) -> None:
    (q, k, v), bias = _operands(inputs, part, extra_q)
    result = kernels.fused(q, k, v, bias, inputs.scale)
    o.copy_(result.output.view(o.shape))
    lse.copy_(result.logsumexp.view(lse.shape))


def _fused_backward(inputs: _Inputs, grad_o: Tensor, o: Tensor, lse: Tensor, grads: _Gradients) -> None:
    length, width = inputs.q.shape[2], inputs.q.shape[4] + kernels.ALIGNMENT
    extra_q, unused = _extra_q(inputs), torch.empty((), dtype=torch.int64, device="cpu")
    # The kernel sums q's gradient in float32, in tiles of 64 channels, and writes out the gradient of every score.
    for part in _fused_parts(inputs, width + -width % 64, 5 * width + (0 if grads.bias2 is None else length)):
        result = kernels.Fused(_flat(o[part]), _flat(lse[part]), unused, unused)
        _fused_part_backward(inputs, part, extra_q, _flat(grad_o[part]), result, grads)


def _fused_part_backward(
    inputs: _Inputs, part: _Part, extra_q: Tensor, grad_o: Tensor, result: kernels.Fused, grads: _Gradients
) -> None:
    """A function of its own, so that one part's temporaries are freed before the next one's are made."""
    qkv, bias = _operands(inputs, part, extra_q)
    *outer, _, _, width = inputs.q[part].shape
    *found, grad_scores = kernels.fused_backward(
        grad_o, qkv, bias, result, inputs.scale, for_bias=grads.bias2 is not None
    )
    for total, grad in zip((grads.q, grads.k, grads.v), found, strict=True):
        total[part] = grad[..., :width].unflatten(0, outer)
    if grads.bias1 is not None:
        summed = found[1][..., width].sum(-1, dtype=torch.float32).view(*outer, 1, 1, -1)
        grads.bias1[part].add_(summed, alpha=1 / (inputs.scale * _terms(inputs)[0]))
    if grads.bias2 is not None:
        grad_scores = grad_scores.unflatten(0, outer)
        grads.bias2[part[0]].add_(
            grad_scores.sum(1, keepdim=True, dtype=torch.float32) if outer[1] > 1 else grad_scores
        )
