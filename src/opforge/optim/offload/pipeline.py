"""Step the buckets on two lanes at once: the cores take them from the front, and the GPU from the back.

For the cores, weights and gradients come to the host. For the GPU, the state goes to it. Both run the same graph and
get the same bits, so where they meet is left to their speeds. Each slot is a buffer with a queue of its own, whose
order is all that protects the buffer.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.compiler import CallSite, Graph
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


def _slot_bytes(count: int, dtypes: Sequence[torch.dtype]) -> int:
    return _offsets(count, dtypes)[-1]


class _Slot:
    def __init__(self, queue: Queue) -> None:
        self.queue, self._site = queue, CallSite()

    def update(self, job: Job, operands: list[Tensor]) -> None:
        self._site.prepare(job.graph, operands)(job.scalars)


def _carve(memory: Tensor, count: int, dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    starts = _offsets(count, dtypes)[:-1]
    return [memory[at : at + count * dtype.itemsize].view(dtype) for at, dtype in zip(starts, dtypes, strict=True)]


class _Fetched(NamedTuple):
    job: Job
    slot: int
    operands: list[Tensor]
    weights: list[Tensor]
    arrived: Event


class Pipeline:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._host_slots = [_Slot(link.new_queue()) for _ in range(HOST_SLOTS)]
        self._gpu_slots = [_Slot(link.new_queue()) for _ in range(GPU_SLOTS)]
        self._ring, self._host_memory = Block(0), list[Tensor]()

    def reserve(self, jobs: Sequence[Job]) -> list[Tensor]:
        """Make room for the jobs. The result, for `run`, is the GPU's buffers: it has them only during a step."""
        size = max((_slot_bytes(job.bucket.size, job.bucket.travelling_dtypes) for job in jobs), default=0)
        if size * HOST_SLOTS > self._ring.size:
            self._ring = self._link.allocate(size * HOST_SLOTS)
            self._host_memory = [self._ring.tensor(torch.uint8, size, number * size) for number in range(HOST_SLOTS)]
        size = max((_slot_bytes(job.bucket.size, job.bucket.dtypes) for job in jobs if job.suits_gpu), default=0)
        if not size or len(jobs) <= HOST_SLOTS:
            return []
        return [torch.empty(size, dtype=torch.uint8, device=self._link.device) for _ in self._gpu_slots]

    def run(self, jobs: Sequence[Job], gpu_memory: list[Tensor]) -> None:
        """Return when all is done, on the host and on the GPU."""
        self._link.current().mark().synchronize()
        waiting, free = deque(jobs), deque(range(HOST_SLOTS))
        fetched: deque[_Fetched] = deque()
        lent: deque[Event] = deque()
        turns = itertools.cycle(zip(self._gpu_slots, gpu_memory, strict=False))
        try:
            while waiting or fetched:
                while waiting and free:
                    fetched.append(self._fetch(waiting.popleft(), free.popleft()))
                while lent and lent[0].query():
                    lent.popleft()
                while gpu_memory and waiting and waiting[-1].suits_gpu and len(lent) < _GPU_AHEAD:
                    lent.append(self._step_on_gpu(waiting.pop(), *next(turns)))
                free.append(self._step_on_cores(fetched.popleft()))
        finally:
            # Also after an error: the buffers are about to be freed.
            for slot in (*self._host_slots, *self._gpu_slots):
                slot.queue.mark().synchronize()

    def _fetch(self, job: Job, slot: int) -> _Fetched:
        bucket, queue = job.bucket, self._host_slots[slot].queue
        buffers = _carve(self._host_memory[slot], bucket.size, job.bucket.travelling_dtypes)
        weights, parked = bucket.pieces(buffers[0]), bucket.parked_gradient()
        targets = weights + (bucket.pieces(buffers[1]) if parked is None else [])
        queue.submit(lambda: copy_all(targets, bucket.weights + bucket.gradients))
        operands = [buffers[0], buffers[1] if parked is None else parked, *bucket.state()]
        return _Fetched(job, slot, operands, weights, queue.mark())

    def _step_on_cores(self, fetched: _Fetched) -> int:
        slot = self._host_slots[fetched.slot]
        fetched.arrived.synchronize()
        with torch.profiler.record_function("opforge: step a bucket on the cores"):
            slot.update(fetched.job, fetched.operands)
        slot.queue.submit(lambda: copy_all(fetched.job.bucket.weights, fetched.weights))
        return fetched.slot

    def _step_on_gpu(self, job: Job, slot: _Slot, memory: Tensor) -> Event:
        bucket = job.bucket
        weights, gradient, *staged = operands = _carve(memory, bucket.size, job.bucket.dtypes)
        pieces, state, parked = bucket.pieces(weights), bucket.state(), bucket.parked_gradient()

        def work() -> None:
            copy_all(staged, state)
            copy_all(*((bucket.pieces(gradient), bucket.gradients) if parked is None else ([gradient], [parked])))
            copy_all(pieces, bucket.weights)
            slot.update(job, operands)
            copy_all(bucket.weights, pieces)
            copy_all(state, staged)

        slot.queue.submit(work)
        return slot.queue.mark()
