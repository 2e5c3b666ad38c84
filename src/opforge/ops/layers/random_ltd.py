"""random_ltd: picking the tokens that a layer sees, and putting them back."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from opforge.compiler import Dispatcher, Graph, Input, Layout, Packed, Rows, Work, trace_groups
from opforge.compiler.language.vocabulary import Value, checked, divided
from opforge.old_torch import itemsize
from opforge.ops.arguments import check_device, check_like, check_rank, check_tensor
from opforge.ops.layers import kernels
from opforge.ops.opaque import opaque

__all__ = ["mask_gather_bert", "mask_gather_gpt", "token_gather", "token_scatter_", "token_sort_"]

_OP = "random_ltd"
_INDEX_DTYPES = (torch.int32, torch.int64)
_WIDE = torch.complex128


@opaque
def token_sort_(indices: Tensor, original_tokens: int) -> Tensor:
    """Sort the tokens of each layer and sample, in place."""
    _check_indices(indices, indices, original_tokens, "layers", "batch", "kept")
    return indices.copy_(indices.sort().values)


@opaque
def token_gather(activations: Tensor, indices: Tensor, batch_first: bool) -> Tensor:
    """The tokens that `indices`, which is [batch, kept] in either order of the activations, names."""
    try:
        return _gather(_OP, (activations, indices), (batch_first,))[0]
    except kernels.NoKernel:
        axis, positions = _positions(indices, batch_first)
    (source,) = _in_wide_elements(activations)
    return source.gather(axis, positions.expand(-1, -1, source.shape[2])).view(activations.dtype)


@opaque
def token_scatter_(all_activations: Tensor, layer_activations: Tensor, indices: Tensor, batch_first: bool) -> Tensor:
    """Overwrite the tokens that `indices` names, and return `all_activations`."""
    try:
        _scatter(_OP, (all_activations, indices, layer_activations), (batch_first,))
        return all_activations
    except kernels.NoKernel:
        axis, positions = _positions(indices, batch_first)
    # The gradient of a sum is one value, expanded. DeepSpeed passes it here and goes on with what we return.
    if 0 in all_activations.stride():
        all_activations = all_activations.contiguous()
    target, source = _in_wide_elements(all_activations, layer_activations)
    target.scatter_(axis, positions.expand(source.shape), source)
    return all_activations


@opaque
def mask_gather_bert(mask: Tensor, indices: Tensor) -> Tensor:
    """The rows and columns of each layer's tokens, as [layers, batch, 1, kept, kept]."""
    batch, length = _check_mask(mask)
    _check_indices(indices, mask, length, "layers", "batch", "kept")
    _check_batch(indices.shape[1], batch)
    positions = indices.long()[:, :, None]
    rows = mask.expand(len(positions), *mask.shape).gather(3, positions[..., None].expand(-1, -1, -1, -1, length))
    return rows.gather(4, positions[:, :, :, None].expand(*rows.shape[:-1], -1))


@opaque
def mask_gather_gpt(mask: Tensor, kept: int) -> Tensor:
    """A copy of a causal mask for `kept` tokens."""
    _, length = _check_mask(mask)
    if not 0 <= kept <= length:
        raise ValueError(f"{_OP}: cannot keep {kept} of {length} tokens")
    return mask[:, :, :kept, :kept].clone(memory_format=torch.contiguous_format)


def _positions(indices: Tensor, batch_first: bool) -> tuple[int, Tensor]:
    """The activations' dimension of tokens, and the indices in the activations' order."""
    return 1 if batch_first else 0, (indices if batch_first else indices.T).long().unsqueeze(2)


def _check_tokens(activations: Tensor, indices: Tensor, batch_first: bool) -> tuple[int, ...]:
    """Return the shape of the kept tokens."""
    axis = 1 if batch_first else 0
    check_tensor(_OP, "the activation tensor", activations)
    check_rank(
        _OP, "the activation tensor", activations, *(("batch", "length") if axis else ("length", "batch")), "channels"
    )
    _check_indices(indices, activations, activations.shape[axis], "batch", "kept")
    _check_batch(indices.shape[0], activations.shape[1 - axis])
    return *(indices.shape if batch_first else indices.shape[::-1]), activations.shape[2]


@Dispatcher
def _gather(op: str, activations: Tensor, indices: Tensor, batch_first: bool) -> Work:
    shape = _check_tokens(activations, indices, batch_first)
    return _move_tokens(activations, indices, batch_first, False)._replace(outputs=[(shape, activations.dtype)])


@Dispatcher
def _scatter(op: str, activations: Tensor, indices: Tensor, kept: Tensor, batch_first: bool) -> Work:
    check_like(_OP, "the layer's output", kept, activations, _check_tokens(activations, indices, batch_first))
    kernels.require(kept, is_suitable=True)
    return _move_tokens(activations, indices, batch_first, True)


def _move_tokens(activations: Tensor, indices: Tensor, batch_first: bool, scatters: bool) -> Work:
    (batch, kept), length = indices.shape, activations.shape[1 if batch_first else 0]
    kernels.require(activations, is_suitable=activations.is_contiguous() and kept > 0 and batch * length < 1 << 31)
    row_bytes = activations.shape[2] * activations.element_size()
    unit = 1 if row_bytes % 4 else 4
    graph = _token_graph(unit, indices.element_size() // 4, bool(batch_first), scatters)
    return Work(graph, batch * kept, row_bytes // unit, scalars=(batch, length, kept))


@functools.cache
def _token_graph(unit: int, index_words: int, batch_first: bool, scatters: bool) -> Graph:
    """Copies rows as words of `unit` bytes, whatever their dtype."""

    def rule(
        row: Value, tokens: Rows, indices: Rows, kept_tokens: Rows, batch: Value, length: Value, kept: Value
    ) -> None:
        sample, place = divided(row, kept) if batch_first else divided(row, batch)[::-1]
        index, *upper = (indices[sample * kept + place, word] for word in range(index_words))
        index = checked(index, (index < length) & (upper[0] == 0) if upper else index < length)
        source = sample * length + index if batch_first else index * batch + sample
        if scatters:
            tokens[source] = kept_tokens[row]
        else:
            kept_tokens[row] = tokens[source]

    words, numbers = Layout(torch.int32 if unit == 4 else Packed(8)), Layout(cells=index_words, cell_dtype=torch.int32)
    inputs: dict[str, Input] = {"tokens": words, "indices": numbers, "kept_tokens": words}
    return trace_groups("move_tokens", rule, inputs | dict.fromkeys(("batch", "length", "kept"), "word"))


def _in_wide_elements(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views with elements of 16 bytes, if all allow it: torch moves one element at a time, whatever its size."""
    for tensor in tensors:
        *strides, last = tensor.stride()
        in_bytes = (count * tensor.element_size() for count in (*strides, tensor.shape[2], tensor.storage_offset()))
        if last != 1 or any(count % itemsize(_WIDE) for count in in_bytes):
            return tensors
    return tuple(tensor.view(_WIDE) for tensor in tensors)


def _check_indices(indices: Tensor, like: Tensor, length: int, *dimensions: str) -> None:
    check_tensor(_OP, "the index tensor", indices, _INDEX_DTYPES)
    check_device(_OP, "the index tensor", indices, like.device)
    check_rank(_OP, "the index tensor", indices, *dimensions)
    if indices.shape[-1] > length:
        raise ValueError(f"{_OP}: cannot keep {indices.shape[-1]} of {length} tokens")
    # Reading them from a GPU would stall every layer. There, the kernels assert the range.
    if indices.is_cpu and indices.numel():
        low, high = map(int, torch.aminmax(indices))
        if low < 0 or high >= length:
            raise IndexError(f"{_OP}: the indices run from {low} to {high}, but there are {length} tokens")


def _check_batch(of_indices: int, batch: int) -> None:
    if of_indices != batch:
        raise ValueError(f"{_OP}: the indices are for a batch of {of_indices}, but the batch is {batch}")


def _check_mask(mask: Tensor) -> tuple[int, int]:
    check_tensor(_OP, "the mask", mask)
    check_rank(_OP, "the mask", mask, "batch", "1", "length", "length")
    batch, length = mask.shape[0], mask.shape[3]
    check_like(_OP, "the mask", mask, mask, (batch, 1, length, length))
    return batch, length
