"""Causal attention over the blocked cache: its checks, and the choice among torch's kernels."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.ops.arguments import check_like
from opforge.ops.inference.fastgen import atoms as atom_table
from opforge.ops.inference.fastgen import attention_blocks, attention_copies
from opforge.ops.inference.fastgen.arguments import check_apart, check_reals, check_rows, export, heads_in
from opforge.ops.inference.fastgen.atoms import Atom
from opforge.ops.inference.fastgen.attention_copies import Operands, Step
from opforge.ops.inference.fastgen.indices import Columns, indices, sent
from opforge.ops.inference.fastgen.mirrors import Reader

_OP = "flash_attn_by_atoms"
_ALIGNMENT = 16
_MOST_COPIED_BYTES = 128 << 20
"""Of the keys, or of the queries, that one step copies, unless a single sequence has more."""
_log = logging.getLogger("opforge")


class Kernels(NamedTuple):
    """Which fused kernels serve. Other atoms go to `scaled_dot_product_attention`, one at a time."""

    for_single_queries: bool = False
    for_prompts: bool = False


@export
def flash_attn_by_atoms(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, atoms: Tensor, scale: float, causal: bool, window: int | None = None
) -> None:
    """With a `window`, which the native op lacks, a query sees that many keys, its own included."""
    check_reals(_OP, "the key cache", k, None, "blocks", "block size", "heads", "head size")
    check_like(_OP, "the value cache", v, k, k.shape)
    check_reals(_OP, "q", q, k, "tokens", "channels")
    check_like(_OP, "the output", out, k, q.shape)
    (blocks, block_size, kv_heads, head_size), strides = k.shape, k.stride()
    if not 0 < blocks * block_size < 1 << 31 or not kv_heads * head_size or v.stride() != strides:
        raise ValueError(f"{_OP}: the key and value caches must have one layout, and from 1 to 2**31 tokens")
    if strides[0] != block_size * strides[1] or strides[3] != 1 or (kv_heads > 1 and strides[2] != head_size):
        raise ValueError(f"{_OP}: the cache has strides {strides}, but its tokens must be contiguous and evenly spaced")
    heads = heads_in(_OP, "q", q, head_size)
    if heads % kv_heads:
        raise ValueError(f"{_OP}: {heads} query heads cannot share {kv_heads} key heads evenly")
    if not out.is_contiguous():
        raise ValueError(f"{_OP}: the output must be contiguous")
    if not causal or (window is not None and window < 1):
        raise ValueError(f"{_OP}: attention must be causal, and a window must hold at least one token")
    check_apart(_OP, out, q)
    is_aligned = not (q.data_ptr() | k.data_ptr() | v.data_ptr() | strides[1] * k.element_size()) % _ALIGNMENT
    kernels = fused_kernels(k.device, k.dtype, head_size) if is_aligned else Kernels()
    columns, (rows, steps), _ = indices(
        _OP, _plan, k.device, (atoms,), k.shape, heads, k.element_size(), window, kernels
    )
    check_rows(_OP, "q", q, rows, q.shape[1])
    shape, strides = (blocks * block_size, kv_heads, head_size), (strides[1], head_size, 1)
    _run(Operands(out, q, k.as_strided(shape, strides), v.as_strided(shape, strides), scale, window), steps, columns)


def _plan(
    reader: Reader, table: Tensor, shape: Sequence[int], heads: int, itemsize: int, window: int | None, kernels: Kernels
) -> tuple[Columns, tuple[int, tuple[Step, ...]]]:
    blocks, block_size, kv_heads, head_size = shape
    atoms, columns = atom_table.read(reader, table, blocks, block_size, window), Columns()
    most_heads = _MOST_COPIED_BYTES // (head_size * itemsize)
    steps = _steps(atoms, kernels, heads // kv_heads, most_heads // heads, most_heads // kv_heads, columns)
    return columns, (atoms[-1].rows.stop if atoms else 0, steps)


def _steps(
    atoms: list[Atom], kernels: Kernels, ratio: int, most_queries: int, most_keys: int, columns: Columns
) -> tuple[Step, ...]:
    """This appends the steps' columns, in their order."""
    single = [atom for atom in atoms if len(atom.rows) == 1] if kernels.for_single_queries else []
    others = [atom for atom in atoms if len(atom.rows) > 1] if single else atoms
    steps = attention_blocks.steps(single, ratio, most_queries, columns)
    return *steps, *attention_copies.steps(others, most_keys if kernels.for_prompts else None, columns)


def _run(operands: Operands, steps: Sequence[Step], columns: Sequence[Tensor]) -> None:
    first = 0
    for function, count, facts in steps:
        function(operands, *columns[first : first + count], *facts)
        first += count


@functools.cache
def fused_kernels(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernels:
    """They are private to torch, and a build may lack them for a GPU. So each must first agree with the public one."""
    if device.type != "cuda":
        return Kernels()
    reasons = [_obstacle(kernels, device, dtype, head_size) for kernels in (Kernels(True, False), Kernels(False, True))]
    for work, reason in zip(("decoding steps", "prompts"), reasons, strict=True):
        if reason:
            _log.warning("opforge's FastGen attention takes %s one sequence at a time, because %s", work, reason)
    return Kernels(*(not reason for reason in reasons))


def _obstacle(kernels: Kernels, device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    if torch.version.hip:
        return "it has not been tried with ROCm's fused kernels"
    generator = torch.Generator().manual_seed(0)
    shapes = (7, 4 * head_size), (16, 2, head_size), (16, 2, head_size)
    q, k, v = (torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes)
    atoms = [Atom(range(1), [range(9, 12), range(2)]), Atom(range(1, 2), [range(4, 7)])]
    atoms += [Atom(range(2, 5), [range(12, 16), range(4, 7)]), Atom(range(5, 7), [range(2)])]

    def attend(chosen: Kernels) -> Tensor:
        operands, columns = Operands(torch.zeros_like(q), q, k, v, head_size**-0.5, 5), Columns()
        _run(operands, _steps(atoms, chosen, 2, 16, 16, columns), sent(columns, device))
        return operands.out.float()

    expected = attend(Kernels())
    try:
        error = float((attend(kernels) - expected).abs().max())
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as refusal:
        return f"torch's fused kernel refuses: {str(refusal).splitlines()[0]}"
    return None if error < 0.05 else f"torch's fused kernel is off by {error:.2g} on this GPU"
