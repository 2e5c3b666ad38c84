"""Move gradients to the host during backward, in buckets, and measure them on the way."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import Variable

from opforge.compiler import CallSite
from opforge.optim import graphs
from opforge.optim.offload import buckets
from opforge.optim.offload.buckets import Span
from opforge.optim.offload.link import Event, Link, Queue, copy_all

_IN_FLIGHT = 2
_BUCKETS_PER_FLIGHT = 2
"""Backward is often bound by Python, and each flight costs it half a millisecond."""


@dataclass(eq=False)
class Bay:
    """The host memory for one parameter's gradient."""

    span: Span
    host: Tensor
    """In the parameter's shape and layout."""
    ticket: int = 0
    """Counts the gradients that have been parked here."""
    is_zero: bool = False
    """Whether it has been zeroed since. The memory then holds the old values until someone looks."""
    squares: Tensor | None = None
    """Their sum, on the GPU. None if the gradient has not left yet, or failed to."""
    arrived: Event | None = None


def _squares(bay: Bay) -> Tensor:
    if bay.squares is None:
        raise RuntimeError("an error interrupted offload_gradients, and a gradient was lost: call zero_grad()")
    return bay.squares


class _Cargo(NamedTuple):
    gradient: Tensor
    adds: bool


class _Flight(NamedTuple):
    arrived: Event
    senders: set[Queue]
    tensors: list[Tensor]


class Parking:
    """A gradient's GPU memory is freed only behind a wait for its copy, on the streams that could reuse it.

    `record_stream` would do without the wait, but then nothing bounds the memory that backward runs ahead by.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self._queues = itertools.cycle([link.new_queue() for _ in range(_IN_FLIGHT)])
        self._bays: dict[Tensor, Bay] = {}
        self._flight_elements = 0
        self._loading: dict[Bay, _Cargo] = {}
        self._loaded_elements = 0
        self._senders: set[Queue] = set()
        self._flights: deque[_Flight] = deque()
        self._arrivals: dict[Queue, Event] = {}
        self._informed: set[Queue] = set()
        """The streams that have waited for all of those."""
        self._sites: dict[tuple[Bay, ...], CallSite] = {}
        self._backward: int | None = None

    def bay(self, param: Tensor, dtype: torch.dtype) -> Bay | None:
        bay = self._bays.get(param)
        fits = bay and (bay.host.dtype, bay.host.shape, bay.host.stride()) == (dtype, param.shape, param.stride())
        return bay if fits else None

    def build(self, params: Sequence[Tensor], dtype: torch.dtype) -> Mapping[Tensor, Bay]:
        """In the order of the optimizer's state, so that a bucket's gradients are one range too."""
        *starts, length = itertools.accumulate(map(Tensor.numel, params), initial=0)
        column = self.link.allocate(length * dtype.itemsize).tensor(dtype, length)
        for param, start in zip(params, starts, strict=True):
            self._bays[param] = Bay(Span(column, start), column.as_strided(param.shape, param.stride(), start))
        self._flight_elements = _BUCKETS_PER_FLIGHT * buckets.size_for(sum(map(Tensor.numel, self._bays)))
        return self._bays

    def deposit(self, bay: Bay, gradient: Tensor, adds: bool) -> None:
        """Take over a tensor in the bay's layout, which nobody else may use from now on."""
        if bay in self._loading:
            self._send()
        adds = adds and not bay.is_zero
        if adds:
            _squares(bay)
        self._loading[bay] = _Cargo(gradient, adds)
        bay.squares, bay.is_zero = None, False
        self._senders.add(self.link.current())
        self._loaded_elements += gradient.numel()
        if self._loaded_elements >= self._flight_elements:
            self._send()
        if (backward := torch._C._current_graph_task_id()) not in (-1, self._backward):
            self._backward = backward
            Variable._execution_engine.queue_callback(self._after_backward)

    def _after_backward(self) -> None:
        # Reentrant checkpointing runs a backward pass of its own for each layer, inside a node of the main one.
        if torch._C._current_autograd_node() is None:
            self.settle()

    def settle(self) -> None:
        """Send what is left. Afterwards the current stream sees every gradient on the host, and every `squares`."""
        if self._loading:
            self._send()
        while self._flights:
            self._land(self.link.current())

    def read(self, bay: Bay) -> Tensor:
        """Make the bay ready for the current stream, and return its sum of squares."""
        self.settle()
        if self._arrivals and (current := self.link.current()) not in self._informed:
            for event in self._arrivals.values():
                current.wait(event)
            self._informed.add(current)
        if bay.is_zero:
            # A copy to or from it may be under way.
            self.link.current().mark().synchronize()
            bay.host.zero_()
            bay.is_zero, bay.squares = False, torch.zeros((), dtype=torch.float64, device=self.link.device)
        return _squares(bay)

    def fetch(self, bay: Bay) -> Tensor:
        self.read(bay)
        return bay.host.to(self.link.device, copy=True)

    def _send(self) -> None:
        if len(self._flights) == _IN_FLIGHT:
            self._land(self.link.current())
        bays, senders = tuple(self._loading), self._senders | {self.link.current()}
        gradients = [cargo.gradient for cargo in self._loading.values()]
        earlier = {bay: torch.empty_like(cargo.gradient) for bay, cargo in self._loading.items() if cargo.adds}
        sums = [self._loading[bay].gradient for bay in earlier]
        squares = torch.empty(len(bays), dtype=torch.float64, device=self.link.device)
        if len(self._sites) > 2 * len(self._bays):
            self._sites.clear()
        measure = self._sites.setdefault(bays, CallSite()).prepare(graphs.norm_graph(False), gradients)

        def work() -> None:
            if earlier:
                # On the GPU, in the gradient's dtype: the same sum as autograd's.
                copy_all(list(earlier.values()), [bay.host for bay in earlier])
                torch._foreach_add_(sums, list(earlier.values()))
            squares.copy_(measure(())["squares"].per_tensor)
            copy_all([bay.host for bay in bays], gradients)

        self._loading, self._loaded_elements, self._senders = {}, 0, set()
        queue = next(self._queues)
        for event in {sender.mark() for sender in senders} | {bay.arrived for bay in bays if bay.arrived}:
            queue.wait(event)
        try:
            queue.submit(work)
        finally:
            self._arrivals[queue] = arrived = queue.mark()
            self._informed.clear()
            self._flights.append(_Flight(arrived, senders, [*gradients, *earlier.values(), squares]))
            for bay in bays:
                bay.arrived = arrived
        for bay, value in zip(bays, squares, strict=True):
            bay.squares = value

    def _land(self, current: Queue) -> None:
        flight = self._flights[0]
        for queue in flight.senders | {current}:
            queue.wait(flight.arrived)
        self._flights.popleft()
