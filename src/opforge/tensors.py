"""Where a tensor's elements lie in memory, and whether it is safe to read and write them there."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Container, Sequence
from itertools import compress
from operator import add

import torch
from torch import Tensor

from opforge.host.supported import require_torch
from opforge.torch_internals import is_symbolic_zero, outside_modes

# Every op and optimizer imports this module. The doctor does not, and also works with an older torch.
require_torch(torch.__version__)

_END_OF_MEMORY = (1 << 64) - 1


def has_address(tensor: Tensor) -> bool:
    """False for subclasses that redefine torch's operators: their memory, if any, means something else."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def size_in_bytes(tensor: Tensor) -> int:
    """`Tensor.nbytes`, which torch 2.0 lacks."""
    return tensor.numel() * tensor.element_size()


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def is_in_memory(tensor: Tensor) -> bool:
    """Whether it has an address that means something. On other devices an address may be a handle."""
    return has_address(tensor) and is_strided(tensor) and (tensor.is_cpu or tensor.is_cuda)


def holds_its_values(tensor: Tensor) -> bool:
    """False for a negated view, and for zeros that autograd has given no memory."""
    return not (tensor.is_neg() or is_symbolic_zero(tensor))


def is_dense(tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    """Whether the tensor's memory holds its values, in that order and with no gap."""
    return tensor.is_contiguous(memory_format=memory_format) and holds_its_values(tensor)


def check_plain(op: str, tensors: Sequence[Tensor]) -> None:
    """Raise unless all are tensors that have an address, on one device."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: expected a tensor, not {type(tensor).__name__}")
        if not is_strided(tensor) or not has_address(tensor):
            raise TypeError(f"{op}: tensors must be plain and dense, not sparse, nested or distributed")
        if tensor.device != tensors[0].device:
            raise ValueError(f"{op}: tensors must be on one device, but are on {tensors[0].device} and {tensor.device}")


def dense_order(tensor: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost in memory, if the elements fill it with no gap."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return order if tensor.detach().permute(order).is_contiguous() else None


def in_one_layout(tensors: Sequence[Tensor]) -> bool:
    """Whether the n-th element in memory is the same element in all of these tensors."""
    if not all(map(holds_its_values, tensors)):
        return False
    if all(map(Tensor.is_contiguous, tensors)):
        return True
    order = dense_order(tensors[0])
    return order is not None and all(tensor.detach().permute(order).is_contiguous() for tensor in tensors)


def _span(tensor: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return size_in_bytes(tensor)
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.element_size()


def _may_repeat_elements(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _has_memory(tensor: Tensor, address: int, span: int) -> bool:
    return (
        bool(address)
        and tensor.untyped_storage().nbytes() >= int(tensor.storage_offset()) * tensor.element_size() + span
    )


def require_memory(subject: str, tensor: Tensor) -> None:
    """For a tensor that torch is to read or write: it does not check this itself, and would crash."""
    if not is_in_memory(tensor) or is_symbolic_zero(tensor) or not tensor.numel():
        return
    if not _has_memory(tensor, tensor.data_ptr(), _span(tensor)):
        raise RuntimeError(f"the memory of {subject} has been freed or shrunk")


def scalar_on(op: str, number: Tensor, device: torch.device) -> Tensor:
    """As dense float64 values, which a kernel on the device can read."""
    is_usual = type(number) is Tensor and number.dtype is torch.float64 and number.device == device
    if (
        is_usual
        and number.data_ptr()
        and not number.storage_offset()
        and number.is_contiguous()
        and not number.is_neg()
    ):
        return number
    if not has_address(number) or number.is_meta:
        raise TypeError(f"{op}: a tensor that stands for a number must hold one, but got {number!r}")
    require_memory("a tensor that stands for a number", number)
    with outside_modes():
        return number.detach().to(device).to(torch.float64, memory_format=torch.contiguous_format, copy=True)


class Footprint:
    """The memory that tensors of certain layouts cover, wherever they start. `name` labels one by its index."""

    def __init__(self, op: str, name: Callable[[int], str], tensors: Sequence[Tensor], writes: Sequence[bool]) -> None:
        self._op, self._name, self.writes = op, name, writes
        self.spans = [_span(t) * (write or not is_symbolic_zero(t)) for t, write in zip(tensors, writes, strict=True)]
        self._written = [bool(span) and write for span, write in zip(self.spans, writes, strict=True)]
        self._read = [bool(span) and not write for span, write in zip(self.spans, writes, strict=True)]
        for index in compress(range(len(tensors)), self._written):
            if _may_repeat_elements(tensors[index]):
                self._check_elements(tensors, [index])

    def check(self, tensors: Sequence[Tensor], addresses: Sequence[int], ignored: Container[int] = ()) -> bool:
        """Raise unless the memory is there and no other element lies where one is written.

        Return whether the written tensors' spans are clear of all others too; interleaved columns' are not.
        """
        spans, cluster, end, is_apart = self.spans, list[int](), 0, True
        for index in sorted(range(len(spans)), key=addresses.__getitem__):
            if not (span := spans[index]) or index in ignored:
                continue
            if not _has_memory(tensors[index], start := addresses[index], span):
                raise RuntimeError(f"{self._op}: the memory of {self._name(index)} has been freed or shrunk")
            if start < end:
                cluster.append(index)
                end = max(end, start + span)
                continue
            if len(cluster) > 1:
                is_apart &= self._check_cluster(tensors, cluster)
            cluster, end = [index], start + span
        return (len(cluster) < 2 or self._check_cluster(tensors, cluster)) and is_apart

    def edges(self, addresses: Sequence[int]) -> list[int]:
        """The sorted starts and ends of written tensors that are apart, and then the end of memory."""
        starts = list(compress(addresses, self._written))
        return [*sorted([*starts, *map(add, starts, compress(self.spans, self._written))]), _END_OF_MEMORY]

    def only_inputs_moved(
        self, tensors: Sequence[Tensor], addresses: Sequence[int], before: Sequence[int], edges: list[int]
    ) -> bool:
        """A quicker `check` for what happens on most steps: new gradients, each in a gap between `before`'s edges."""
        if addresses == before:
            return True
        if not edges or list(compress(addresses, self._written)) != list(compress(before, self._written)):
            return False
        for tensor, start, span in compress(zip(tensors, addresses, self.spans, strict=True), self._read):
            edge = bisect_right(edges, start)
            if edge % 2 or start + span > edges[edge] or not _has_memory(tensor, start, span):
                return False
        return True

    def _check_cluster(self, tensors: Sequence[Tensor], cluster: list[int]) -> bool:
        """Check tensors whose spans touch, and return whether all of them are only read."""
        if not any(self._written[index] for index in cluster):
            return True
        self._check_elements(tensors, cluster)
        return False

    def _check_elements(self, tensors: Sequence[Tensor], indices: list[int]) -> None:
        """Mark each element on a map of the memory: columns of one matrix interleave without overlapping."""
        starts = {index: tensors[index].data_ptr() for index in indices}
        base = min(starts.values())
        unit = math.gcd(
            *(tensors[index].element_size() for index in indices), *(start - base for start in starts.values())
        )
        size = max(starts[index] + self.spans[index] for index in indices) - base
        marks = torch.zeros(size // unit, dtype=torch.bool, device="cpu")
        for index in sorted(indices, key=self._read.__getitem__):
            tensor = tensors[index]
            width, first = tensor.element_size() // unit, (starts[index] - base) // unit
            own = marks.as_strided((*tensor.shape, width), (*(s * width for s in tensor.stride()), 1), first)
            overlaps = bool(own.any())
            if self._written[index] and not overlaps:
                own.fill_(True)
                overlaps = len(indices) == 1 and int(marks.count_nonzero()) < own.numel()
            if overlaps:
                written = index if self._written[index] else next(filter(self._written.__getitem__, indices))
                others = " or ".join(self._name(other) for other in indices[:4] if other != written) or "itself"
                raise ValueError(f"{self._op}: {self._name(written)} overlaps {others} in memory, and is written to")
