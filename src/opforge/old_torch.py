"""Public names of torch's that its older releases lack, each with a fallback or an error that names the feature."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.torch_internals import aten_operator, find, parameters_of, require

after_accumulating: Callable[[Tensor, Callable[[Tensor], None]], Any] = require(
    "torch:Tensor.register_post_accumulate_grad_hook", "offload_gradients"
)


def _public_itemsize(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=dtype, device="meta").element_size()


itemsize: Callable[[torch.dtype], int] = find("torch:dtype.itemsize.__get__", functools.cache(_public_itemsize))


def _empty_permuted(shape: Sequence[int], order: Sequence[int], **options: Any) -> Tensor:
    in_memory_order = torch.empty([shape[dimension] for dimension in order], **options)
    return in_memory_order.permute([order.index(dimension) for dimension in range(len(order))]).detach()


empty_permuted: Callable[..., Tensor] = find("torch:empty_permuted", _empty_permuted)


def has_matmul_setting(name: str) -> bool:
    return find(f"torch.backends.cuda:matmul.{name}", None) is not None


def _scale_queries(q: Tensor, *others: Any, scale: float, **options: Any) -> Tensor:
    """torch 2.0 always divides by the root of the width."""
    if (factor := scale * q.shape[-1] ** 0.5) != 1:
        q = q * factor
    return torch.nn.functional.scaled_dot_product_attention(q, *others, **options)


scaled_attention: Callable[..., Tensor] = (
    torch.nn.functional.scaled_dot_product_attention
    if "scale" in parameters_of(aten_operator("scaled_dot_product_attention", "attention"))
    else _scale_queries
)
"""`scaled_dot_product_attention`, with the keyword `scale`."""
can_capture_by_thread = "capture_error_mode" in inspect.signature(torch.cuda.CUDAGraph.capture_begin).parameters
"""Without this, a call of another thread's, such as a DataLoader's pinning, fails while a CUDA graph is recorded."""
