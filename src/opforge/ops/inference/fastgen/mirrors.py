"""Read a batch's description on the host.

DeepSpeed writes each tensor that describes a batch to a *mirror* from `allocate_fast_host_buffer`, and copies that to
the device. Reading the mirror needs no wait for the device, and lets every index be checked before a kernel runs.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge import torch_internals
from opforge.ops.arguments import check_tensor
from opforge.tensors import size_in_bytes


class Mirror(NamedTuple):
    host: Tensor
    device: torch.device
    derived: dict[Any, Any]
    """What has been worked out from it, to be freed with the tensor that it mirrors."""


_by_address: dict[int, Mirror] = {}


def new_mirror(tensor: Tensor) -> Tensor:
    # A tensor made in inference mode would not count its changes.
    with torch.inference_mode(False):
        host = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    if tensor.numel() and tensor.is_contiguous():
        _by_address[tensor.data_ptr()] = Mirror(host, tensor.device, {})
        weakref.finalize(tensor, _by_address.pop, tensor.data_ptr(), None)
    return host


def mirror_of(tensor: object) -> Mirror | None:
    """Also for a tensor's first rows."""
    mirror = _by_address.get(tensor.data_ptr()) if isinstance(tensor, Tensor) and tensor.is_contiguous() else None
    return mirror if mirror and _covers(mirror.host, tensor) else None


def _covers(host: Tensor, tensor: Any) -> bool:
    return bool(host.dtype is tensor.dtype and host.numel() >= tensor.numel())


class Reader:
    """Reads for an op, and remembers enough to tell whether the same would be read again."""

    def __init__(self, op: str) -> None:
        self.op, self._versions, self._has_read_device = op, list[tuple[Tensor, int]](), False

    def is_current(self) -> bool:
        return not self._has_read_device and all(torch_internals.version(t) == seen for t, seen in self._versions)

    def _read(self, mirror: Mirror) -> Tensor:
        self._versions.append((mirror.host, torch_internals.version(mirror.host)))
        return mirror.host

    def numbers(self, name: str, tensor: Tensor, count: int | None, *dtypes: torch.dtype) -> list[int]:
        """The first `count` elements, or all."""
        check_tensor(self.op, name, tensor, dtypes)
        count = tensor.numel() if count is None else count
        if count > tensor.numel():
            raise ValueError(f"{self.op}: {name} has {tensor.numel()} elements, but the batch needs {count}")
        mirror = mirror_of(tensor)
        self._has_read_device |= mirror is None
        return (self._read(mirror) if mirror else tensor).flatten()[:count].tolist()

    def block_tables(self, addresses: Sequence[int], lengths: Sequence[int], blocks: int) -> list[list[int]]:
        """The first blocks of the tables at these addresses, which must be rows of one state manager's tensor."""
        if not addresses:
            return []
        start, tables = self._tables_around(addresses[0])
        count, width = tables.shape
        rows = []
        for address, length in zip(addresses, lengths, strict=True):
            row, excess = divmod(address - start, 4 * width)
            if excess or not 0 <= row < count:
                raise self._no_table(address)
            if length > width:
                raise IndexError(f"{self.op}: a sequence needs {length} cache blocks, but its table holds {width}")
            rows.append(row)
        found = tables[:, : max(lengths)].index_select(0, torch.tensor(rows, device="cpu")).tolist()
        found = [table[:length] for table, length in zip(found, lengths, strict=True)]
        for block in (min(map(min, found)), max(map(max, found))):
            if not 0 <= block < blocks:
                raise IndexError(f"{self.op}: a block table names block {block}, but the cache has {blocks}")
        return found

    def _tables_around(self, address: int) -> tuple[int, Tensor]:
        for start, mirror in _by_address.copy().items():
            host = mirror.host
            if 0 <= address - start < size_in_bytes(host) and host.dim() == 3 and host.dtype == torch.int32:
                return start, self._read(mirror).flatten(0, 1)
        raise self._no_table(address)

    def _no_table(self, address: int) -> ValueError:
        return ValueError(
            f"{self.op}: {address:#x} is not the address of a block table of this batch's state manager. The tables "
            "are known from opforge's ragged_ops, so OPFORGE_NATIVE cannot name that op without ragged_device_ops"
        )
