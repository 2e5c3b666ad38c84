"""Replay a small call as one CUDA graph, where launching its kernels one by one leaves the GPU waiting.

A replay copies the inputs to a buffer and the results out of it. Nothing stays there between calls, so one graph
serves every layer of a model, and all graphs of a stream share the buffer and one memory pool. A replay runs the same
kernels on the same random numbers as the direct call, so no result depends on when the capture happens.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opforge import torch_internals
from opforge.ops import graph_capture
from opforge.ops.layers import matmul
from opforge.ops.layers.packing import ALIGNMENT, aligned, packed_bytes
from opforge.tensors import has_address, is_dense, size_in_bytes

Inputs = Sequence[Tensor | None]
Results = tuple[Any, ...]
"""New, contiguous tensors, and then any values that depend only on the settings and the inputs' shapes."""

# By then the waits have cost about as much as a capture does.
_WAITS_BEFORE_CAPTURE = 32
_MOST_BYTES = 512 << 20
# The buffer and the pool keep up to about four times a call's bytes, which is then an eighth of what is free.
_LEAST_FREE_BYTES, _FREE_BYTES_PER_BYTE = 4 << 30, 32
_MOST_GRAPHS, _MOST_SITES = 128, 4096
_TRIALS = 3
_log = logging.getLogger("opforge")


class _Stream(graph_capture.Stream):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.sites, self.buffer = dict[Hashable, _Site](), torch.empty(0, dtype=torch.uint8, device=device)

    def has_room(self, nbytes: int) -> bool:
        needed = max(_LEAST_FREE_BYTES, _FREE_BYTES_PER_BYTE * nbytes)
        return self.has_pools() and self.graphs < _MOST_GRAPHS and torch.cuda.mem_get_info()[0] >= needed

    def places_for(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Views from the start of the buffer. Older graphs keep a buffer that has been outgrown."""
        *starts, end = itertools.accumulate((aligned(size_in_bytes(tensor)) for tensor in tensors), initial=0)
        if end > len(self.buffer):
            self.buffer = self.buffer.new_empty(max(end, 2 * len(self.buffer)))
        spans = (
            self.buffer[start : start + size_in_bytes(tensor)] for start, tensor in zip(starts, tensors, strict=True)
        )
        return [span.view(tensor.dtype).view(tensor.shape) for span, tensor in zip(spans, tensors, strict=True)]


class _Graph:
    def __init__(self, stream: _Stream, function: Callable[..., Results], inputs: Inputs) -> None:
        def work() -> tuple[list[Tensor], Results]:
            places = iter(self._inputs)
            results = function(*(None if tensor is None else next(places) for tensor in inputs))
            tensors = [result for result in results if isinstance(result, Tensor)]
            _copy(outputs := stream.places_for(tensors), tensors)
            return outputs, results[len(tensors) :]

        self._lock, self._inputs = stream.lock, stream.places_for(_present(inputs))
        self._replay, (self._outputs, self._constants) = stream.record(work)
        self._allocators = [
            torch_internals.allocator(tuple(each.shape), each.stride(), each.dtype, each.device)
            for each in self._outputs
        ]

    def __call__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] = ()) -> Results:
        with self._lock:
            _copy(self._inputs, inputs)
            self._replay()
            _copy(outputs := outputs or [allocate() for allocate in self._allocators], self._outputs)
        return *outputs, *self._constants


def _present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """torch copies a list in one launch only if it has one dtype."""
    by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        own_targets, own_sources = by_dtype[target.dtype]
        own_targets.append(target)
        own_sources.append(source)
    for own_targets, own_sources in by_dtype.values():
        if len(own_targets) == 1:
            own_targets[0].copy_(own_sources[0])
        else:
            torch_internals.foreach_copy(own_targets, own_sources)


@dataclass
class _Site:
    """What is known of the calls of one function with the same settings and shapes."""

    waits: int = 0
    """How much more often they found the GPU idle than busy."""
    host_seconds: float = math.inf
    is_decided: bool = False
    graph: _Graph | None = None


def _is_like_a_copy(tensor: Tensor) -> bool:
    """With other strides or less alignment, torch may choose other kernels than for a copy."""
    return has_address(tensor) and is_dense(tensor) and not tensor.data_ptr() % ALIGNMENT


def run(
    direct: Callable[[], Results],
    function: Callable[..., Results],
    settings: Hashable,
    inputs: Inputs,
    outputs: Sequence[Tensor] = (),
    *,
    at_once: bool = False,
) -> Results:
    """Return what `direct()` does, or what a replay of `function(settings, *inputs)` does.

    The tensors have been checked, and are on one device. A replay's results go to the `outputs`, if there are any.
    With `at_once`, the first call is captured, whatever its size and speed.
    """
    present = _present(inputs)
    stream = graph_capture.stream_of(present[0].device, _Stream) if graph_capture.is_on() else None
    if not stream or not all(map(_is_like_a_copy, present)):
        return direct()
    layouts = tuple(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in inputs)
    if (site := stream.sites.get(key := (function, settings, layouts, matmul.settings()))) is None:
        if len(stream.sites) >= _MOST_SITES:
            return direct()
        site = stream.sites[key] = _Site()
    if site.graph:
        return site.graph(present, outputs)
    if site.is_decided:
        return direct()
    site.waits = site.waits + 1 if stream.is_idle() else max(site.waits - 1, 0)
    start = time.perf_counter()
    # This also makes the handles and compiles the kernels that a capture could not.
    results = direct()
    site.host_seconds = min(site.host_seconds, time.perf_counter() - start)
    if (at_once or site.waits >= _WAITS_BEFORE_CAPTURE) and graph_capture.is_training_thread():
        site.is_decided = True
        nbytes = sum(size_in_bytes(tensor) for tensor in present) + packed_bytes(results)
        if (at_once or nbytes <= _MOST_BYTES) and stream.has_room(nbytes):
            limit = math.inf if at_once else site.host_seconds
            site.graph = _capture(stream, functools.partial(function, settings), inputs, limit)
    return results


def _capture(stream: _Stream, function: Callable[..., Results], inputs: Inputs, seconds: float) -> _Graph | None:
    """The graph, if a whole replay takes less than these `seconds`."""
    gpus = [stream.device] if stream.device.type == "cuda" else []
    # The buffer will also be written outside inference mode, and the trials must not use up random numbers.
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(gpus):
        try:
            with stream.lock:
                graph = _Graph(stream, function, inputs)
            for _ in range(_TRIALS):
                start = time.perf_counter()
                graph(_present(inputs))
                stream.wait()
                if time.perf_counter() - start < seconds:
                    return graph
        except torch.cuda.OutOfMemoryError:
            _log.warning("opforge is launching a layer's kernels one by one, because no memory is left for a graph")
    return None
