"""transformer_inference's table of exports. DeepSpeed answers a missing one with a fallback that may be wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from opforge.ops.arguments import check_tensor
from opforge.ops.inference.injection import functions, head_functions, implicit_cache, linear
from opforge.ops.opaque import opaque

_SUFFIXES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_AS_MANY_AS_QUERIES, _USUAL_THETA = -1, 10000.0
_FOR_ANY_DTYPE = {
    functions: "gated_activation layer_norm _layer_norm_residual layer_norm_residual_store_pre_ln_res rms_norm "
    "pre_rms_norm _vector_add moe_res_matmul",
    head_functions: "apply_rotary_pos_emb",
    implicit_cache: "reset_cache release_workspace retake_workspace",
}
_FOR_EACH_DTYPE = {
    functions: "qkv_gemm rms_qkv_gemm vector_matmul mlp_gemm rms_mlp_gemm fused_gemm_gelu residual_add_bias bias_add "
    "bias_gelu bias_relu bias_residual einsum_sec_sm_ecm layer_norm",
    head_functions: "softmax linear_layer pad_transform add_padding",
    implicit_cache: "softmax_context",
}


def _of_dtype(function: Callable[..., Any], name: str, dtype: torch.dtype) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(first: torch.Tensor, *others: Any) -> Any:
        check_tensor(linear.OP, f"the input of {name}", first, (dtype,))
        return function(first, *others)

    return call


def _from_any_release(softmax_context: Callable[..., Any]) -> Callable[..., Any]:
    """DeepSpeed 0.11.0 added the number of key heads in the middle, and 0.11.2 the rotary base at the end."""

    @functools.wraps(softmax_context)
    def call(*arguments: Any) -> Any:
        if len(arguments) == 14:
            arguments = (*arguments[:6], _AS_MANY_AS_QUERIES, *arguments[6:])
        return softmax_context(*arguments, *[_USUAL_THETA] * (len(arguments) == 15))

    return call


def _exports() -> dict[str, Callable[..., Any]]:
    table = {name: getattr(module, name) for module, names in _FOR_ANY_DTYPE.items() for name in names.split()}
    for suffix, dtype in _SUFFIXES.items():
        for module, names in _FOR_EACH_DTYPE.items():
            table |= {f"{n}_{suffix}": _of_dtype(getattr(module, n), f"{n}_{suffix}", dtype) for n in names.split()}
        table[f"softmax_context_{suffix}"] = _from_any_release(table[f"softmax_context_{suffix}"])
        table[f"allocate_workspace_{suffix}"] = implicit_cache.allocate_workspace
        table[f"repeat_kv_cache_{suffix}"] = implicit_cache.repeat_kv_cache
        table[f"dequantize_{suffix}"] = functools.partial(linear.dequantize, dtype=dtype)
    # DeepSpeed's Python asks for these, though the native op has neither.
    table |= {f"{name}_int8": table[f"{name}_fp16"] for name in ("fused_gemm_gelu", "vector_matmul")}
    for name in table:
        table[name] = opaque(table[name])
        # Layers keep these functions, and pickle finds a function by its name.
        table[name].__module__, table[name].__qualname__ = __name__, name
    return table


globals().update(_EXPORTS := _exports())
__all__ = list(_EXPORTS)
