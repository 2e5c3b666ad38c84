"""What must be true of the tensors of a graph of many entries. For rows, the op's planner checks dtypes and sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opforge import tensors
from opforge.compiler.language.graph import Graph
from opforge.compiler.language.layouts import Layout, Packed

_REALS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_entries(op: str, graph: Graph, operands: Sequence[Tensor], count: int, name: Callable[[int], str]) -> None:
    """For a graph of `count` entries, each of the size of its first tensor."""
    layouts = list(graph.tensors.values())
    for index, tensor in enumerate(operands):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name(index)} must be a tensor, not {type(tensor).__name__}")
        if not tensors.is_strided(tensor):
            kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
            raise RuntimeError(
                f"{op} does not support sparse gradients or other tensors that are "
                f"not dense, and {name(index)} is {kind}"
            )
        if tensor.device != operands[0].device:
            raise ValueError(
                f"{op}: tensors must be on one device, but {name(index)} is on {tensor.device} "
                f"and {name(0)} is on {operands[0].device}"
            )
        layout, first = layouts[index // count], operands[index % count]
        if layout.elements is None:
            rows = 1 if layout.per_entry else -(-first.numel() // (layout.span or int(graph.group_size)))
            _check_cells(f"{op}: {name(index)}", tensor, layout.cell_dtype, rows * layout.cells)
        elif tensor.dtype not in (dtypes := _dtypes(layout)):
            names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
            supported = f"{', '.join(names[:-1])} and {names[-1]} are" if names[1:] else f"{names[0]} is"
            raise TypeError(f"{op}: {name(index)} has dtype {tensor.dtype}; {supported} supported")
        elif tensor.shape != first.shape:
            raise ValueError(
                f"{op}: sizes must match, but {name(index)} has shape {tuple(tensor.shape)} "
                f"and {name(index % count)} has shape {tuple(first.shape)}"
            )


def _dtypes(layout: Layout) -> Sequence[torch.dtype]:
    if layout.any_real or layout.elements is None:
        return _REALS
    return (torch.uint8, torch.int8) if isinstance(layout.elements, Packed) else (layout.elements,)


def _check_cells(subject: str, tensor: Tensor, dtype: torch.dtype, count: int) -> None:
    if tensor.dtype != dtype or tensor.numel() != count or tensor.is_neg() or not tensor.is_contiguous():
        kind = str(dtype).removeprefix("torch.")
        amount = f"a single {kind} value" if count == 1 else f"{count} contiguous {kind} values"
        raise ValueError(f"{subject} must hold {amount}")
