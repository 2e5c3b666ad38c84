"""Attention on a copy of each sequence's keys and values. For a prompt, the copy is a small part of the work."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.old_torch import scaled_attention
from opforge.ops.inference.fastgen.atoms import Atom
from opforge.ops.inference.fastgen.indices import Columns
from opforge.ops.layers.attention import flash_kernel

MOST_SEQUENCES = 1 << 15
"""They are the second or third dimension of a fused kernel's grid."""


class Operands(NamedTuple):
    out: Tensor
    q: Tensor
    """Both [tokens, heads * head size]."""
    k: Tensor
    v: Tensor
    """Both [the cache's tokens, key heads, head size]."""
    scale: float
    window: int | None


class Step(NamedTuple):
    function: Callable[..., None]
    """Gets the operands, the step's columns and its facts."""
    columns: int
    facts: tuple[int, ...]


def steps(atoms: list[Atom], most_keys: int | None, columns: Columns) -> list[Step]:
    """Neighbouring atoms share a step of the fused kernel, up to `most_keys`. With None, that kernel is not used."""
    runs, keys = list[list[Atom]](), 0
    for atom in atoms:
        keys += (own := sum(map(len, atom.slots)))
        follows = runs and runs[-1][-1].rows.stop == atom.rows.start and len(runs[-1]) < MOST_SEQUENCES
        if follows and keys <= (most_keys or 0):
            runs[-1].append(atom)
        else:
            runs.append([atom])
            keys = own
    return [_step(run, most_keys is not None, columns) for run in runs]


def _step(atoms: list[Atom], is_fused: bool, columns: Columns) -> Step:
    columns.append(list(itertools.chain(*(slots for atom in atoms for slots in atom.slots))))
    rows = atoms[0].rows.start, atoms[-1].rows.stop
    if not is_fused:
        return Step(_one_sequence, 1, rows)
    queries, keys = [len(atom.rows) for atom in atoms], [sum(map(len, atom.slots)) for atom in atoms]
    columns += (list(itertools.accumulate(lengths, initial=0)) for lengths in (queries, keys))
    return Step(_fused, 3, (*rows, max(queries), max(keys)))


def _one_sequence(operands: Operands, slots: Tensor, start: int, end: int) -> None:
    out, q, k, v, scale, window = operands
    (_, kv_heads, head_size), queries, keys = k.shape, end - start, len(slots)
    # Older releases have no 16-bit attention on the CPU, and older GPUs none in bfloat16.
    dtype = q.dtype if q.is_cuda and q.dtype == torch.float16 else torch.float32
    q = q[start:end].unflatten(1, (kv_heads, -1, head_size)).permute(1, 2, 0, 3).to(dtype)
    k, v = (t.index_select(0, slots).to(dtype).transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for t in (k, v))
    mask = None
    if queries > 1:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril_(keys - queries)
        mask = mask.triu_(keys - queries - window + 1) if window else mask
    result = scaled_attention(q, k, v, mask, scale=scale).permute(2, 0, 1, 3)
    out[start:end].view(result.shape).copy_(result)


def _fused(
    operands: Operands, slots: Tensor, query_edges: Tensor, key_edges: Tensor, start: int, end: int, *longest: int
) -> None:
    """FlashAttention 2, whose causal mask has the last query see the last key."""
    out, q, k, v, scale, window = operands
    qkv = q[start:end].unflatten(1, (-1, k.shape[2])), k.index_select(0, slots), v.index_select(0, slots)
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    result = flash_kernel(*qkv, query_edges, key_edges, *longest, 0.0, True, False, scale=scale, **limits)[0]
    out[start:end].view(result.shape).copy_(result)
