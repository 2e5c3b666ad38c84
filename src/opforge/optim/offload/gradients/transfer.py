"""Move gradients to the host during backward, in buckets, and measure them on the way."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.compiler import CallSite
from opforge.old_torch import itemsize
from opforge.optim import graphs
from opforge.optim.offload import buckets
from opforge.optim.offload.buckets import Span
from opforge.optim.offload.streams import Event, Gpu, Stream, copy_all
from opforge.torch_internals import call_after_backward, current_autograd_node, current_backward_id, foreach_add

_MOST_TRANSFERS = 2
_BUCKETS_PER_TRANSFER = 2
"""Backward is often bound by Python, and each transfer costs it half a millisecond."""


@dataclass(eq=False)
class GradientBuffer:
    """The host memory for one parameter's gradient."""

    span: Span
    host: Tensor
    """A view of the memory, in the parameter's shape and layout."""
    generation: int = 0
    """Counts the gradients that have been stored here, so that a placeholder can tell that its own is gone."""
    is_zero: bool = False
    """Whether `zero_` has been called on the gradient. The memory holds the old values until it is next read."""
    squares: Tensor | None = None
    """The gradient's sum of squares, on the GPU. None if its copy has not been started, or has failed."""
    arrived: Event | None = None
    """Completes when the last copy to this buffer has."""


def _squares(buffer: GradientBuffer) -> Tensor:
    if buffer.squares is None:
        raise RuntimeError("an error interrupted offload_gradients, and a gradient was lost: call zero_grad()")
    return buffer.squares


class _PendingCopy(NamedTuple):
    gradient: Tensor
    adds: bool
    """Whether to add it to the gradient that the buffer holds."""


class _HostTransfer(NamedTuple):
    arrived: Event
    senders: set[Stream]
    tensors: list[Tensor]
    """Kept alive until the `senders`, which could reuse their memory, have waited on `arrived`."""


class GradientOffloader:
    """A gradient's GPU memory is freed only behind a wait for its copy, on the streams that could reuse it.

    `record_stream` would do without the wait, but then backward could run ahead and hold any amount of memory.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._streams = itertools.cycle([gpu.new_stream() for _ in range(_MOST_TRANSFERS)])
        self._buffers: dict[int, GradientBuffer] = {}
        """By the parameter's id. Its `.grad` refers to us, and Python cannot collect a cycle through that."""
        self._transfer_elements = 0
        self._pending: dict[GradientBuffer, _PendingCopy] = {}
        self._pending_elements = 0
        self._senders: set[Stream] = set()
        self._transfers: deque[_HostTransfer] = deque()
        self._arrivals: dict[Stream, Event] = {}
        self._up_to_date: set[Stream] = set()
        """Streams that have already waited on every event in `_arrivals`."""
        self._sites: dict[tuple[GradientBuffer, ...], CallSite] = {}
        self._backward: int | None = None

    def buffer(self, param: Tensor, dtype: torch.dtype) -> GradientBuffer | None:
        buffer = self._buffers.get(id(param))
        layout = dtype, param.shape, param.stride()
        fits = buffer and (buffer.host.dtype, buffer.host.shape, buffer.host.stride()) == layout
        return buffer if fits else None

    def allocate(self, params: Sequence[Tensor], dtype: torch.dtype) -> Mapping[int, GradientBuffer]:
        """Allocate in the order of the optimizer's state, so that a bucket's gradients are one range too."""
        *starts, length = itertools.accumulate(map(Tensor.numel, params), initial=0)
        memory = self.gpu.allocate(length * itemsize(dtype)).tensor(dtype, length)
        for param, start in zip(params, starts, strict=True):
            self._buffers[id(param)] = GradientBuffer(
                Span(memory, start), memory.as_strided(param.shape, param.stride(), start)
            )
        elements = sum(buffer.host.numel() for buffer in self._buffers.values())
        self._transfer_elements = _BUCKETS_PER_TRANSFER * buckets.size_for(elements)
        return self._buffers

    def enqueue(self, buffer: GradientBuffer, gradient: Tensor, adds: bool) -> None:
        """Take over a tensor in the buffer's layout, which nobody else may use from now on."""
        if buffer in self._pending:
            self._send()
        adds = adds and not buffer.is_zero
        if adds:
            _squares(buffer)
        self._pending[buffer] = _PendingCopy(gradient, adds)
        buffer.squares, buffer.is_zero = None, False
        self._senders.add(self.gpu.current_stream())
        self._pending_elements += gradient.numel()
        if self._pending_elements >= self._transfer_elements:
            self._send()
        if (backward := current_backward_id()) not in (-1, self._backward):
            self._backward = backward
            call_after_backward(self._after_backward)

    def _after_backward(self) -> None:
        # Reentrant checkpointing runs a backward pass of its own for each layer, inside a node of the main one.
        if current_autograd_node() is None:
            self.flush()

    def flush(self) -> None:
        """Send what is left. Afterwards the current stream sees every gradient on the host, and every `squares`."""
        if self._pending:
            self._send()
        while self._transfers:
            self._wait_for_oldest(self.gpu.current_stream())

    def read(self, buffer: GradientBuffer) -> Tensor:
        """Make the buffer ready for the current stream, and return its sum of squares."""
        self.flush()
        if self._arrivals and (current := self.gpu.current_stream()) not in self._up_to_date:
            for event in self._arrivals.values():
                current.wait(event)
            self._up_to_date.add(current)
        if buffer.is_zero:
            # A copy to or from it may be under way.
            self.gpu.current_stream().record_event().synchronize()
            buffer.host.zero_()
            buffer.is_zero, buffer.squares = False, torch.zeros((), dtype=torch.float64, device=self.gpu.device)
        return _squares(buffer)

    def fetch(self, buffer: GradientBuffer) -> Tensor:
        self.read(buffer)
        return buffer.host.to(self.gpu.device, copy=True)

    def _send(self) -> None:
        if len(self._transfers) == _MOST_TRANSFERS:
            self._wait_for_oldest(self.gpu.current_stream())
        buffers, senders = tuple(self._pending), self._senders | {self.gpu.current_stream()}
        gradients = [copy.gradient for copy in self._pending.values()]
        earlier = {buffer: torch.empty_like(copy.gradient) for buffer, copy in self._pending.items() if copy.adds}
        sums = [self._pending[buffer].gradient for buffer in earlier]
        squares = torch.empty(len(buffers), dtype=torch.float64, device=self.gpu.device)
        if len(self._sites) > 2 * len(self._buffers):
            self._sites.clear()
        measure = self._sites.setdefault(buffers, CallSite()).prepare(graphs.norm_graph(False), gradients)

        def work() -> None:
            if earlier:
                # On the GPU, in the gradient's dtype: the same sum as autograd's.
                copy_all(list(earlier.values()), [buffer.host for buffer in earlier])
                foreach_add(sums, list(earlier.values()))
            squares.copy_(measure(())["squares"].per_tensor)
            copy_all([buffer.host for buffer in buffers], gradients)

        self._pending, self._pending_elements, self._senders = {}, 0, set()
        stream = next(self._streams)
        earlier_copies = {buffer.arrived for buffer in buffers if buffer.arrived}
        for event in {sender.record_event() for sender in senders} | earlier_copies:
            stream.wait(event)
        try:
            stream.submit(work)
        finally:
            self._arrivals[stream] = arrived = stream.record_event()
            self._up_to_date.clear()
            self._transfers.append(_HostTransfer(arrived, senders, [*gradients, *earlier.values(), squares]))
            for buffer in buffers:
                buffer.arrived = arrived
        for buffer, value in zip(buffers, squares, strict=True):
            buffer.squares = value

    def _wait_for_oldest(self, current: Stream) -> None:
        transfer = self._transfers[0]
        for stream in transfer.senders | {current}:
            stream.wait(transfer.arrived)
        self._transfers.popleft()
