"""How a state_dict holds the scales of a DTensor's blocks, so that `torch.distributed.checkpoint` can reshard them.

Blocks start where a rank's shard does, so their places and number depend on the world size. But a shard always has
whole *rows*: the runs of elements behind the last dimension that is split. So each row is saved with the scales of the
blocks that it touches, and then its first element's place in its block. That tensor is split as the parameter is.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opforge.optim.batches import local
from opforge.rules.blocks import SIZE
from opforge.torch_internals import dtensor_like


def saved_shape(shape: torch.Size, row_dimensions: int) -> torch.Size:
    most_blocks = (shape[row_dimensions:].numel() + 2 * SIZE - 2) // SIZE
    return torch.Size([*shape[:row_dimensions], most_blocks + 1])


def to_save(scales: Tensor, param: Any) -> Tensor:
    split = [placement.dim for placement in param.placements if not placement.is_replicate()]
    if not split:
        return scales
    row_dimensions = max(split) + 1
    table = _by_rows(local(scales), local(param).shape, row_dimensions)
    return dtensor_like(param, table, saved_shape(param.shape, row_dimensions))


def _by_rows(scales: Tensor, shape: torch.Size, row_dimensions: int) -> Tensor:
    wanted, length = saved_shape(shape, row_dimensions), shape[row_dimensions:].numel()
    starts = torch.arange(wanted[:-1].numel(), device=scales.device)[:, None] * length
    numbers = starts // SIZE + torch.arange(wanted[-1] - 1, device=scales.device)
    is_touched = numbers * SIZE < starts + length
    own = torch.cat([scales, scales.new_zeros(1)])[torch.where(is_touched, numbers, -1)]
    return torch.cat([own, (starts % SIZE).to(own)], 1).view(wanted)


def from_saved(subject: str, table: Tensor, shape: torch.Size) -> Tensor:
    """For a shard of this shape: a scale for each block if the blocks are the saved ones, and else for each element."""
    row_dimensions, device = table.dim() - 1, table.device
    rows, length = table.flatten(0, -2), shape[row_dimensions:].numel()
    places = rows[:, -1:]
    if not ((places == places.round()) & (places < SIZE)).all():
        raise ValueError(f"{subject} is damaged: its last column must hold whole numbers below {SIZE}")
    starts = torch.arange(0, shape.numel(), SIZE, device=device)
    row = starts // max(length, 1)
    scales = rows[row, starts // SIZE - row * length // SIZE]
    if torch.equal(_by_rows(scales, shape, row_dimensions), table):
        return scales
    return rows.gather(1, (places.long() + torch.arange(length, device=device)) // SIZE).view(shape)
