"""transformer and stochastic_transformer: the BERT block behind DeepSpeedTransformerLayer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.ops.arguments import check_device, check_like, check_rank, check_tensor
from opforge.ops.layers import attention, bert_block, cuda_graphs, kernels, matmul, packing
from opforge.ops.opaque import opaque
from opforge.scalars import check_number

__all__ = [
    "backward_fp16",
    "backward_fp32",
    "create_transformer_layer_fp16",
    "create_transformer_layer_fp32",
    "forward_fp16",
    "forward_fp32",
]

_OP = "transformer"
_WEIGHTS = 12
# DeepSpeed carries 16 values from the forward to the backward pass without looking at them, and drops some by the
# memory flags. It always keeps the second, so all that we save goes in that one.
_SAVED_VALUES = 16


class _Layer(NamedTuple):
    hidden: int
    heads: int
    shapes: dict[str, tuple[int, ...]]
    attention_dropout: float
    hidden_dropout: float
    eps: float
    stochastic: bool


class _Packed(NamedTuple):
    """A `bert_block.Saved` that comes from a CUDA graph."""

    buffer: Tensor
    unpack: packing.Unpack
    shape: torch.Size
    dtype: torch.dtype


_layers: dict[int, _Layer] = {}


def _create(
    layer_id: int,
    batch_size: int,
    hidden: int,
    heads: int,
    intermediate: int,
    attn_dropout_ratio: float,
    hidden_dropout_ratio: float,
    layer_norm_eps: float,
    seed: int,
    pre_layer_norm: bool,
    test_gemm: bool,
    attn_dropout_checkpoint: bool,
    normalize_invertible: bool,
    gelu_checkpoint: bool,
    stochastic_mode: bool,
) -> int:
    """The flags come again with each forward pass.

    `seed` is unused: dropout draws from torch's generator, which activation checkpointing knows how to rewind.
    """
    sizes = {"hidden_size": hidden, "heads": heads, "intermediate_size": intermediate}
    for name, value in (sizes | {"layer_norm_eps": layer_norm_eps}).items():
        check_number(f"{_OP}: {name}", value)
    if min(hidden, heads, intermediate) < 1 or hidden % heads:
        raise ValueError(
            f"{_OP}: sizes must be positive and heads must divide hidden_size, "
            f"got hidden_size={hidden}, heads={heads}, intermediate_size={intermediate}"
        )
    if not layer_norm_eps >= 0:
        raise ValueError(f"{_OP}: layer_norm_eps must not be negative, got {layer_norm_eps}")
    shapes: dict[str, tuple[int, ...]] = {}
    for prefix, shape in {
        "attn_qkv": (3 * hidden, hidden),
        "attn_o": (hidden, hidden),
        "attn_n": (hidden,),
        "inter_": (intermediate, hidden),
        "output_": (hidden, intermediate),
        "norm_": (hidden,),
    }.items():
        shapes |= {f"{prefix}w": shape, f"{prefix}b": shape[:1]}
    rates = attn_dropout_ratio, hidden_dropout_ratio
    _layers[layer_id] = _Layer(hidden, heads, shapes, *rates, layer_norm_eps, stochastic_mode)
    return 0


@opaque
def _forward(dtype: torch.dtype, layer_id: int, input: Tensor, input_mask: Tensor | None, *rest: Any) -> list[Any]:
    """`rest` is the 12 weights, training, pre_layer_norm and the three memory flags."""
    layer = _layer(layer_id)
    *tensors, training, pre_norm, attn_dropout_checkpoint, normalize_invertible, gelu_checkpoint = rest
    _check_states("input", input, dtype, layer)
    weights, mask = _weights(tensors, input, layer), _mask(input_mask, input, layer)
    rates = (layer.attention_dropout, layer.hidden_dropout) if training else (0.0, 0.0)
    check_number(f"{_OP}: attn_dropout_ratio", rates[0])
    check_number(f"{_OP}: hidden_dropout_ratio", rates[1])
    if not (0 <= rates[0] < 1 and 0 <= rates[1] < 1):
        raise ValueError(f"{_OP}: attn_dropout_ratio and hidden_dropout_ratio must be in [0, 1) to train, got {rates}")
    recompute = attn_dropout_checkpoint, normalize_invertible and training, gelu_checkpoint
    settings = bert_block.BlockSettings(layer.heads, *rates, layer.eps, pre_norm, *recompute, not layer.stochastic)
    if dtype == torch.float32:
        matmul.suggest_tf32(_OP, input.device)
    direct = partial(bert_block.forward, input := input.contiguous(), mask, weights, settings)
    if _may_replay(input, layer):
        output, *kept = cuda_graphs.run(direct, _packed_forward, settings, (input, mask, *tensors))
    else:
        output, *kept = direct()
    saved = kept[0] if len(kept) == 1 else _Packed(*kept)
    return [output, None, saved, *[None] * (_SAVED_VALUES - 2)]


def _may_replay(input: Tensor, layer: _Layer) -> bool:
    """Only with the memory-efficient attention kernel, whose temporaries grow no faster than the input."""
    may_use_cudnn = layer.stochastic and input.shape[1] > attention.SHORT
    return attention.can_fuse(input, layer.hidden // layer.heads) and kernels.runs_on(input) and not may_use_cudnn


def _packed_forward(
    settings: bert_block.BlockSettings, input: Tensor, mask: Tensor | None, *tensors: Tensor
) -> cuda_graphs.Results:
    output, saved = bert_block.forward(input, mask, _paired(tensors), settings)
    return output, *packing.pack(saved, input.device), input.shape, input.dtype


@opaque
def _backward(dtype: torch.dtype, layer_id: int, grad_output: Tensor, output: object, *rest: Any) -> list[Tensor]:
    """`rest` is the 16 values from the forward pass, the input, the mask and the 12 weights."""
    layer = _layer(layer_id)
    saved, (input, _, *tensors) = rest[1], rest[_SAVED_VALUES:]
    if not isinstance(saved, bert_block.Saved | _Packed):
        raise TypeError(f"{_OP}: the backward pass needs what opforge's forward pass returned, in the same order")
    _check_states("grad_output", grad_output, dtype, layer)
    if isinstance(saved, bert_block.Saved):
        check_like(_OP, "grad_output", grad_output, saved.middle_input, saved.shape)
        return list(_gradients(saved, grad_output.contiguous(), input, _weights(tensors, grad_output, layer)))
    check_like(_OP, "grad_output", grad_output, saved.buffer, saved.shape, saved.dtype)
    _weights(tensors, grad_output, layer)
    inputs = saved.buffer, grad_output.contiguous(), None if input is None else input.contiguous(), *tensors
    direct = partial(_packed_backward, saved.unpack, *inputs)
    # Unpacking on every call would make the direct pass slower than it is after a direct forward pass.
    return list(cuda_graphs.run(direct, _packed_backward, saved.unpack, inputs, at_once=True))


def _gradients(saved: bert_block.Saved, grad: Tensor, input: Tensor, weights: bert_block.Weights) -> tuple[Tensor, ...]:
    grad_input, grads = bert_block.backward(grad, input, weights, saved)
    return grad_input, *(grad for pair in grads for grad in pair)


def _packed_backward(unpack: packing.Unpack, *tensors: Any) -> tuple[Tensor, ...]:
    buffer, grad, input, *weights = tensors
    return _gradients(unpack(buffer), grad, input, _paired(weights))


def _layer(layer_id: int) -> _Layer:
    if layer_id not in _layers:
        raise ValueError(
            f"{_OP}: unknown layer id {layer_id!r}: construct the layer in this process, then load its state_dict"
        )
    return _layers[layer_id]


def _check_states(name: str, states: Tensor, dtype: torch.dtype, layer: _Layer) -> None:
    check_tensor(_OP, name, states)
    if states.dtype != dtype:
        raise TypeError(
            f"{_OP}: {name} has dtype {states.dtype}, but a layer with fp16={dtype == torch.float16} takes {dtype}"
        )
    check_rank(_OP, name, states, "batch", "length", "hidden_size")
    if states.shape[2] != layer.hidden or not states.shape[1]:
        raise ValueError(
            f"{_OP}: {name} has shape {tuple(states.shape)}, but must have at least one token of size {layer.hidden}"
        )


def _weights(tensors: Sequence[Tensor], like: Tensor, layer: _Layer) -> bert_block.Weights:
    if len(tensors) != _WEIGHTS:
        raise TypeError(f"{_OP}: expected {_WEIGHTS} weights and biases, got {len(tensors)}")
    for (name, shape), tensor in zip(layer.shapes.items(), tensors, strict=True):
        check_like(_OP, name, tensor, like, shape)
    return _paired(tensors)


def _paired(tensors: Sequence[Tensor]) -> bert_block.Weights:
    return bert_block.Weights(*map(bert_block.Affine, tensors[::2], tensors[1::2]))


def _mask(mask: Tensor | None, input: Tensor, layer: _Layer) -> Tensor | None:
    """The mask with four dimensions, each of the scores' size or, but for the last, of size 1."""
    if mask is None:
        return None
    check_tensor(_OP, "the attention mask", mask, (input.dtype,))
    check_device(_OP, "the attention mask", mask, input.device)
    batch, length, _ = input.shape
    if mask.shape in ((batch, length), (batch, 1, length)):
        return mask.reshape(batch, 1, 1, length)
    full = (batch, layer.heads, length, length)
    if (
        mask.dim() != 4
        or mask.shape[3] != length
        or any(n not in (1, m) for n, m in zip(mask.shape, full, strict=True))
    ):
        raise ValueError(
            f"{_OP}: the attention mask has shape {tuple(mask.shape)}, but must have {(batch, 1, 1, length)} or "
            f"another that expands to {full}; DeepSpeed has padded the length to a multiple of 16"
        )
    return mask


create_transformer_layer_fp32 = create_transformer_layer_fp16 = _create
forward_fp32, forward_fp16 = partial(_forward, torch.float32), partial(_forward, torch.float16)
backward_fp32, backward_fp16 = partial(_backward, torch.float32), partial(_backward, torch.float16)
