"""All that offload asks of a GPU: streams that run beside each other, and memory that they can reach.

The tests put a simulated GPU behind the same interface, and run its streams in every order that the waits allow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch import Tensor

from opforge.storage.pinning import HostBlock
from opforge.torch_internals import current_stream_handle, foreach_copy


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Stream:
    """A CUDA stream."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def submit(self, work: Callable[[], object]) -> None:
        """`work` only starts copies and kernels. It must not depend on when it is called."""
        with torch.cuda.stream(self._stream), torch.no_grad():
            work()

    def record_event(self) -> Event:
        """An event that completes when all that has been submitted so far is done."""
        event: Event = self._stream.record_event()
        return event

    def wait(self, event: Any) -> None:
        self._stream.wait_event(event)

    def keep(self, tensor: Tensor) -> None:
        """Once another stream's tensor is freed, its memory is not reused until this stream has caught up."""
        tensor.record_stream(self._stream)


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._streams: dict[int, Stream] = {}

    def new_stream(self) -> Stream:
        # Our kernels are short, and a copy is waiting behind each.
        return Stream(torch.cuda.Stream(self.device, priority=-1))

    def new_submitter(self) -> Executor:
        """A thread that submits work to the streams while the calling thread computes."""
        return ThreadPoolExecutor(1, "opforge-offload", torch.cuda.set_device, (self.device,))

    def current_stream(self) -> Stream:
        """The stream on which the caller's own work runs. It is the same object for the same stream."""
        handle = current_stream_handle(self.device.index)
        if handle not in self._streams:
            self._streams[handle] = Stream(torch.cuda.current_stream(self.device))
        return self._streams[handle]

    def allocate(self, size: int) -> HostBlock:
        block = HostBlock(size)
        block.pin(self.device.index)
        return block

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()


@functools.cache
def gpu_for(device: torch.device) -> Gpu | None:
    """None for the CPU, whose tensors are on the host already."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        raise ValueError(f'offload="cpu" is for parameters on a CUDA GPU or the CPU, not on {device}')
    return Gpu(device)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Start the copies on the current stream."""
    if targets:
        # A tensor that was made in this mode can be written only in it.
        with torch.inference_mode():
            foreach_copy(targets, sources, non_blocking=True)


def flat(tensor: Tensor) -> Tensor:
    """The elements of a dense tensor, in the order of memory. For use under `no_grad`."""
    return tensor if tensor.dim() == 1 else tensor.as_strided((tensor.numel(),), (1,))
