"""Step the buckets on two lanes at once: the cores take them from the front, and the GPU from the back.

For the cores, weights and gradients come to the host. For the GPU, the state goes to it. Both run the same graph and
get the same bits, so where they meet is left to their speeds. Each slot is a buffer with a queue of its own, whose
order is all that protects the buffer. A clerk thread fills the queues, so that the cores go straight from one bucket to
the next.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent import futures
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.compiler import CallSite, Graph, Launch, sparing_a_core
from opforge.optim.offload.buckets import Bucket
from opforge.optim.offload.link import Event, Link, Queue, copy_all
from opforge.storage.pinning import Block

HOST_SLOTS = 4
GPU_SLOTS = 2
"""One fills while the other empties. More would crowd out the copies that the cores are waiting for."""
_GPU_AHEAD = 4
"""Buckets that the GPU may have waiting. It gets new ones only between two buckets of the cores."""
_ALIGNMENT = 256


class Job(NamedTuple):
    bucket: Bucket
    graph: Graph
    """Of `param`, `grad` and the home's columns."""
    scalars: tuple[float, ...]
    suits_gpu: bool


def _offsets(count: int, dtypes: Sequence[torch.dtype]) -> list[int]:
    sizes = (-(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for dtype in dtypes)
    return list(itertools.accumulate(sizes, initial=0))


def _most_bytes(contents: Iterable[tuple[int, Sequence[torch.dtype]]]) -> int:
    return max((_offsets(count, dtypes)[-1] for count, dtypes in contents), default=0)


class _Slot(NamedTuple):
    queue: Queue
    site: CallSite


def _carve(memory: Tensor, count: int, dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    starts = _offsets(count, dtypes)[:-1]
    return [memory[at : at + count * dtype.itemsize].view(dtype) for at, dtype in zip(starts, dtypes, strict=True)]


class _Fetched(NamedTuple):
    job: Job
    slot: int
    launch: Launch
    weights: list[Tensor]
    arrived: Event


class Pipeline:
    def __init__(self, link: Link) -> None:
        self._link, self._clerk = link, link.new_clerk()
        self._host_slots = [_Slot(link.new_queue(), CallSite()) for _ in range(HOST_SLOTS)]
        self._gpu_slots = [_Slot(link.new_queue(), CallSite()) for _ in range(GPU_SLOTS)]
        self._ring, self._host_memory = Block(0), list[Tensor]()

    def reserve(self, jobs: Sequence[Job]) -> list[Tensor]:
        """Make room for the jobs. The result, for `run`, is the GPU's buffers: it has them only during a step."""
        size = _most_bytes({(job.bucket.size, job.bucket.travelling_dtypes) for job in jobs})
        if size * HOST_SLOTS > self._ring.size:
            self._ring = self._link.allocate(size * HOST_SLOTS)
            self._host_memory = [self._ring.tensor(torch.uint8, size, number * size) for number in range(HOST_SLOTS)]
        size = _most_bytes({(job.bucket.size, job.bucket.dtypes) for job in jobs if job.suits_gpu})
        if not size or len(jobs) <= HOST_SLOTS:
            return []
        return [torch.empty(size, dtype=torch.uint8, device=self._link.device) for _ in self._gpu_slots]

    def run(self, jobs: Sequence[Job], gpu_memory: list[Tensor]) -> None:
        """Return when all is done, on the host and on the GPU."""
        self._link.current().mark().synchronize()
        # Only the clerk touches these.
        waiting, lent = deque(jobs), deque[Event]()
        gpu_slots = itertools.cycle(zip(self._gpu_slots, gpu_memory, strict=False))

        # A thread does not inherit the mode, and what was made in it can be written only in it.
        @torch.inference_mode(torch.is_inference_mode_enabled())
        def turn(slot: int, stepped: _Fetched | None) -> _Fetched | None:
            if stepped:
                self._host_slots[slot].queue.submit(lambda: copy_all(stepped.job.bucket.weights, stepped.weights))
            fetched = self._fetch(waiting.popleft(), slot) if waiting else None
            while lent and lent[0].query():
                lent.popleft()
            while gpu_memory and waiting and waiting[-1].suits_gpu and len(lent) < _GPU_AHEAD:
                lent.append(self._step_on_gpu(waiting.pop(), *next(gpu_slots)))
            return fetched

        turns = deque(self._clerk.submit(turn, slot, None) for slot in range(HOST_SLOTS))
        try:
            while turns:
                if fetched := turns.popleft().result():
                    self._step_on_cores(fetched)
                    turns.append(self._clerk.submit(turn, fetched.slot, fetched))
        finally:
            # Also after an error: the buffers are about to be freed.
            futures.wait(turns)
            for slot in (*self._host_slots, *self._gpu_slots):
                slot.queue.mark().synchronize()

    def _fetch(self, job: Job, slot: int) -> _Fetched:
        bucket, (queue, site) = job.bucket, self._host_slots[slot]
        buffers = _carve(self._host_memory[slot], bucket.size, bucket.travelling_dtypes)
        weights, parked = bucket.pieces(buffers[0]), bucket.parked_gradient()
        targets = weights + (bucket.pieces(buffers[1]) if parked is None else [])
        queue.submit(lambda: copy_all(targets, bucket.weights + bucket.gradients))
        with sparing_a_core():
            launch = site.prepare(job.graph, [buffers[0], buffers[1] if parked is None else parked, *bucket.state()])
        return _Fetched(job, slot, launch, weights, queue.mark())

    def _step_on_cores(self, fetched: _Fetched) -> None:
        # Unlike waiting, asking does not hand the interpreter to the clerk.
        if not fetched.arrived.query():
            fetched.arrived.synchronize()
        with torch.profiler.record_function("opforge: step a bucket on the cores"):
            fetched.launch(fetched.job.scalars)

    def _step_on_gpu(self, job: Job, slot: _Slot, memory: Tensor) -> Event:
        bucket = job.bucket
        weights, gradient, *staged = operands = _carve(memory, bucket.size, bucket.dtypes)
        pieces, state, parked = bucket.pieces(weights), bucket.state(), bucket.parked_gradient()

        def work() -> None:
            copy_all(staged, state)
            copy_all(*((bucket.pieces(gradient), bucket.gradients) if parked is None else ([gradient], [parked])))
            copy_all(pieces, bucket.weights)
            slot.site.prepare(job.graph, operands)(job.scalars)
            copy_all(bucket.weights, pieces)
            copy_all(state, staged)

        slot.queue.submit(work)
        return slot.queue.mark()
