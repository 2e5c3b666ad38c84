"""Step the buckets on the cores and on the GPU at once: the cores from the front, and the GPU from the back.

For the cores, weights and gradients are copied to the host. For the GPU, the state is copied to it. Both run the same
graph and get the same bits, so it does not matter where they meet. Each staging buffer has a stream of its own, whose
order is all that protects the buffer. A second thread submits work to the streams, so that the cores go straight from
one bucket to the next.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent import futures
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.compiler import CallSite, Graph, Launch
from opforge.host.cores import sparing_a_core
from opforge.optim.offload.buckets import Bucket
from opforge.optim.offload.streams import Event, Gpu, Stream, copy_all
from opforge.storage.pinning import HostBlock

HOST_BUFFERS = 4
GPU_BUFFERS = 2
"""One fills while the other empties. More would delay the copies that the cores are waiting for."""
_GPU_BACKLOG = 4
"""Buckets that the GPU may have waiting. It gets new ones only between two buckets of the cores."""
_ALIGNMENT = 256


class BucketStep(NamedTuple):
    bucket: Bucket
    graph: Graph
    """Its tensors are `param`, `grad` and the state buffers, in that order."""
    scalars: tuple[float, ...]
    suits_gpu: bool


def _offsets(count: int, dtypes: Sequence[torch.dtype]) -> list[int]:
    sizes = (-(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for dtype in dtypes)
    return list(itertools.accumulate(sizes, initial=0))


def _most_bytes(contents: Iterable[tuple[int, Sequence[torch.dtype]]]) -> int:
    return max((_offsets(count, dtypes)[-1] for count, dtypes in contents), default=0)


class _Staging(NamedTuple):
    """The stream and the call site of one staging buffer."""

    stream: Stream
    site: CallSite


def _split(memory: Tensor, count: int, dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    starts = _offsets(count, dtypes)[:-1]
    return [memory[at : at + count * dtype.itemsize].view(dtype) for at, dtype in zip(starts, dtypes, strict=True)]


class _Fetched(NamedTuple):
    step: BucketStep
    number: int
    """Which of the host's staging buffers holds it."""
    launch: Launch
    weights: list[Tensor]
    arrived: Event


class Pipeline:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.new_submitter = gpu, gpu.new_submitter
        self._host_staging = [_Staging(gpu.new_stream(), CallSite()) for _ in range(HOST_BUFFERS)]
        self._gpu_staging = [_Staging(gpu.new_stream(), CallSite()) for _ in range(GPU_BUFFERS)]
        self._host_block, self._host_memory = HostBlock(0), list[Tensor]()

    def reserve(self, steps: Sequence[BucketStep]) -> list[Tensor]:
        """Allocate the staging buffers. The GPU's are returned, to pass to `run`, and so last only for one step."""
        size = _most_bytes({(step.bucket.size, step.bucket.fetched_dtypes) for step in steps})
        if size * HOST_BUFFERS > self._host_block.size:
            self._host_block = self._gpu.allocate(size * HOST_BUFFERS)
            self._host_memory = [
                self._host_block.tensor(torch.uint8, size, number * size) for number in range(HOST_BUFFERS)
            ]
        size = _most_bytes({(step.bucket.size, step.bucket.dtypes) for step in steps if step.suits_gpu})
        if not size or len(steps) <= HOST_BUFFERS:
            return []
        return [torch.empty(size, dtype=torch.uint8, device=self._gpu.device) for _ in self._gpu_staging]

    def run(self, steps: Sequence[BucketStep], gpu_memory: list[Tensor], submitter: futures.Executor) -> None:
        """Return when all is done, on the host and on the GPU."""
        self._gpu.current_stream().record_event().synchronize()
        # Only the submitting thread touches these.
        waiting, on_gpu = deque(steps), deque[Event]()
        gpu_staging = itertools.cycle(zip(self._gpu_staging, gpu_memory, strict=False))

        def refill(number: int, stepped: _Fetched | None) -> _Fetched | None:
            """Send back a host buffer's new weights, fetch the next bucket into it, and give the GPU more."""
            if stepped:
                self._host_staging[number].stream.submit(lambda: copy_all(stepped.step.bucket.weights, stepped.weights))
            fetched = self._fetch(waiting.popleft(), number) if waiting else None
            while on_gpu and on_gpu[0].query():
                on_gpu.popleft()
            while gpu_memory and waiting and waiting[-1].suits_gpu and len(on_gpu) < _GPU_BACKLOG:
                on_gpu.append(self._step_on_gpu(waiting.pop(), *next(gpu_staging)))
            return fetched

        refills = deque(submitter.submit(refill, number, None) for number in range(HOST_BUFFERS))
        try:
            while refills:
                if fetched := refills.popleft().result():
                    self._step_on_cores(fetched)
                    refills.append(submitter.submit(refill, fetched.number, fetched))
        finally:
            # Also after an error: the buffers are about to be freed.
            futures.wait(refills)
            for staging in (*self._host_staging, *self._gpu_staging):
                staging.stream.record_event().synchronize()

    def _fetch(self, step: BucketStep, number: int) -> _Fetched:
        bucket, (stream, site) = step.bucket, self._host_staging[number]
        buffers = _split(self._host_memory[number], bucket.size, bucket.fetched_dtypes)
        weights, on_host = bucket.pieces(buffers[0]), bucket.host_gradient()
        targets = weights + (bucket.pieces(buffers[1]) if on_host is None else [])
        stream.submit(lambda: copy_all(targets, bucket.weights + bucket.gradients))
        with sparing_a_core():
            launch = site.prepare(step.graph, [buffers[0], buffers[1] if on_host is None else on_host, *bucket.state()])
        return _Fetched(step, number, launch, weights, stream.record_event())

    def _step_on_cores(self, fetched: _Fetched) -> None:
        # Unlike `synchronize`, `query` does not hand the GIL to the submitting thread.
        if not fetched.arrived.query():
            fetched.arrived.synchronize()
        with torch.profiler.record_function("opforge: step a bucket on the cores"):
            fetched.launch(fetched.step.scalars)

    def _step_on_gpu(self, step: BucketStep, staging: _Staging, memory: Tensor) -> Event:
        bucket = step.bucket
        weights, gradient, *staged = operands = _split(memory, bucket.size, bucket.dtypes)
        pieces, state, on_host = bucket.pieces(weights), bucket.state(), bucket.host_gradient()

        def work() -> None:
            copy_all(staged, state)
            copy_all(*((bucket.pieces(gradient), bucket.gradients) if on_host is None else ([gradient], [on_host])))
            copy_all(pieces, bucket.weights)
            staging.site.prepare(step.graph, operands)(step.scalars)
            copy_all(bucket.weights, pieces)
            copy_all(state, staged)

        staging.stream.submit(work)
        return staging.stream.record_event()
