"""All that offload asks of a GPU: queues that run beside each other, and memory that they can reach.

The tests put a simulated GPU behind the same interface, and run its queues in every order that the waits allow.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch import Tensor

from opforge.storage.pinning import Block


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Queue:
    """A stream."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def submit(self, work: Callable[[], object]) -> None:
        """`work` only starts copies and kernels. It must not depend on when it is called."""
        with torch.cuda.stream(self._stream), torch.no_grad():
            work()

    def mark(self) -> Event:
        """An event that happens when all that has been submitted so far is done."""
        event: Event = self._stream.record_event()
        return event

    def wait(self, event: Any) -> None:
        self._stream.wait_event(event)


class Link:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._queues: dict[int, Queue] = {}

    def new_queue(self) -> Queue:
        # Our kernels are short, and a copy is waiting behind each.
        return Queue(torch.cuda.Stream(self.device, priority=-1))

    def new_clerk(self) -> Executor:
        """A thread that fills the queues while the caller's computes."""
        return ThreadPoolExecutor(1, "opforge-offload", torch.cuda.set_device, (self.device,))

    def current(self) -> Queue:
        """The queue on which the caller's own work runs. It is the same object for the same stream."""
        handle = torch._C._cuda_getCurrentRawStream(self.device.index)
        if handle not in self._queues:
            self._queues[handle] = Queue(torch.cuda.current_stream(self.device))
        return self._queues[handle]

    def allocate(self, size: int) -> Block:
        block = Block(size)
        block.pin(self.device.index)
        return block

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()


def link_to(device: torch.device) -> Link | None:
    """None for the CPU, whose tensors are on the host already."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        raise ValueError(f'offload="cpu" is for parameters on a CUDA GPU or the CPU, not on {device}')
    return Link(device)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Start the copies on the current stream."""
    if targets:
        torch._foreach_copy_(targets, sources, non_blocking=True)


def flat(tensor: Tensor) -> Tensor:
    """The elements of a dense tensor, in the order of memory. For use under `no_grad`."""
    return tensor if tensor.dim() == 1 else tensor.as_strided((tensor.numel(),), (1,))
