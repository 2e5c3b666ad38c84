"""Record work as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from opforge import old_torch, torch_internals
from opforge.compiler import can_compile, new_stream
from opforge.host.threads import cached_property

Recorded = TypeVar("Recorded")
_log = logging.getLogger("opforge")


class Stream:
    """What the graphs that run on one stream share. The tests put a stand-in for the GPU in its place.

    They share a memory pool, so a replay may overwrite another graph's results. Use those at once, or copy them.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock, self.graphs = device, threading.Lock(), 0
        # It keeps the pool alive, in which cuBLAS has its workspace.
        self._first: torch.cuda.CUDAGraph | None = None

    def is_idle(self) -> bool:
        return bool(torch.cuda.current_stream(self.device).query())

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def mark(self) -> Callable[[], bool]:
        """A function that says whether all the work queued so far is done."""
        query: Callable[[], bool] = torch.cuda.current_stream(self.device).record_event().query
        return query

    def has_pools(self) -> bool:
        """Other allocators have no pools that graphs can share."""
        return self.device.type != "cuda" or torch.cuda.get_allocator_backend() == "native"

    @cached_property
    def _own(self) -> torch.cuda.Stream:
        return torch.cuda.ExternalStream(new_stream(self.device.index), self.device)

    def record(self, work: Callable[[], Recorded]) -> tuple[Callable[[], None], Recorded]:
        """Return the replay and the results that it fills. The work must have run once, to compile its kernels.

        Unlike `torch.cuda.graph`, this does not wait for other streams or empty the allocator's cache.
        """
        self.wait()
        with torch.cuda.stream(self._own), contextlib.ExitStack() as stack:
            graph = torch.cuda.CUDAGraph()
            # A collected object's destructor may make a call that is forbidden during a capture.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            stack.callback(self._own.synchronize)
            graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
            self._first, self.graphs = self._first or graph, self.graphs + 1
            stack.callback(graph.capture_end)
            return graph.replay, work()


AnyStream = TypeVar("AnyStream", bound=Stream)
_streams: dict[tuple[type, torch.device, int], Any] = {}
_QUIET_SECONDS = 0.25
_last_pass: dict[int, float] = {}


def is_on() -> bool:
    if (setting := os.environ.get("OPFORGE_CUDA_GRAPHS", "")) not in ("", "0", "1"):
        raise ValueError(f"OPFORGE_CUDA_GRAPHS must be 0, 1 or unset, not {setting!r}")
    return setting != "0"


@functools.cache
def _can_capture() -> bool:
    if not old_torch.can_capture_by_thread:
        _log.warning("opforge's layers and inference are slower, because their CUDA graphs need torch 2.1 or newer")
    return old_torch.can_capture_by_thread


def stream_of(device: torch.device, kind: type[AnyStream] = Stream) -> AnyStream | None:  # type: ignore[assignment]
    """The current stream, unless nothing can be recorded or replayed there now."""
    if device.type != "cuda" or torch_internals.has_dispatch_mode() or not _can_capture():
        return None
    if device.index != torch.cuda.current_device() or torch.cuda.is_current_stream_capturing():
        return None
    key = kind, device, torch_internals.current_stream_handle(device.index)
    stream: AnyStream = _streams.get(key) or _streams.setdefault(key, kind(device))
    return stream


def stream_for_kernels(device: torch.device) -> Stream | None:
    """For work with kernels of ours. The eager backend's stand-ins for them cannot all be recorded."""
    return stream_of(device) if is_on() and can_compile((), device) else None


# During a capture, other threads cannot draw the GPU's random numbers. These two say when one may start.


def is_training_thread() -> bool:
    return threading.current_thread() is threading.main_thread() or torch_internals.current_backward_id() != -1


def is_generating_alone() -> bool:
    """Call this in every forward pass of a generating model. Servers make those on threads of their own."""
    now, own = time.monotonic(), threading.get_ident()
    _last_pass[own] = now
    for thread, then in _last_pass.copy().items():
        if now - then > _QUIET_SECONDS:
            _last_pass.pop(thread, None)
    return len(_last_pass) == 1
