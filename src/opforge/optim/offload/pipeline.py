"""Step the buckets on the cores and on the GPU at once: the cores from the front, and the GPU from the back.

For the cores, weights and gradients are copied to the host. For the GPU, the state is copied to it. Both run the same
graph and get the same bits, so it does not matter where they meet. Each staging buffer has a stream of its own, whose
order is all that protects the buffer. A second thread submits work to the streams, so that the cores go straight from
one bucket to the next.

The link between host and GPU is the limit. 8-bit state is smaller than the weights and gradients that the cores would
need, so the GPU steps all such buckets, unless their gradients are on the host. Weights that are on the host too, under
`offload_parameters`, the cores step where they are.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.compiler import CallSite, Graph
from opforge.host.cores import sparing_a_core
from opforge.old_torch import itemsize
from opforge.optim.offload.buckets import Bucket, Piece
from opforge.optim.offload.host_state import rounded_up
from opforge.optim.offload.streams import Event, Gpu, Stream, copy_all
from opforge.storage.pinning import HostBlock

HOST_BUFFERS = 4
GPU_BUFFERS = 2
"""One fills while the other empties. More would delay the copies that the cores are waiting for."""
GPU_BUFFERS_ALONE = 4
"""Without the cores, more keep both directions of the link busy while a kernel runs."""
_GPU_BACKLOG = 4
"""Buckets that the GPU may have waiting. It gets new ones only between two buckets of the cores.

If it runs out, as it does beside few or slow cores, it may have twice as many for the rest of the step.
"""
_ALIGNMENT = 256


class BucketStep(NamedTuple):
    bucket: Bucket
    graph: Graph
    """Its tensors are `param`, `grad` and the state buffers, in that order."""
    scalars: tuple[float, ...]
    suits_gpu: bool

    @property
    def is_for_gpu_alone(self) -> bool:
        return self.suits_gpu and not self.bucket.is_cheaper_on_cores


_Contents = Sequence[tuple[int, torch.dtype]]


def _offsets(contents: _Contents) -> list[int]:
    return list(itertools.accumulate((rounded_up(n * itemsize(dtype), _ALIGNMENT) for n, dtype in contents), initial=0))


def _most_bytes(alternatives: Iterable[_Contents]) -> int:
    return max((_offsets(contents)[-1] for contents in alternatives), default=0)


def _split(memory: Tensor, contents: _Contents) -> list[Tensor]:
    starts = _offsets(contents)[:-1]
    return [memory[at : at + n * itemsize(dtype)].view(dtype) for at, (n, dtype) in zip(starts, contents, strict=True)]


class _Staging(NamedTuple):
    """The stream and the call site of one staging buffer."""

    stream: Stream
    site: CallSite


class _NoisyLaunch(NamedTuple):
    """Noise depends on an element's tensor and its place there, so such a launch has an entry for each piece."""

    site: CallSite
    keys: list[Tensor]
    """The graph's device scalars."""

    @classmethod
    def of(cls, pieces: Sequence[Piece], device: torch.device) -> _NoisyLaunch:
        columns = zip(*((piece.tensor_id, piece.first % 2**32, piece.first >> 32) for piece in pieces), strict=True)
        return cls(CallSite(), [torch.tensor(column, dtype=torch.float64, device=device) for column in columns])


class _Fetched(NamedTuple):
    step: BucketStep
    number: int
    """Which of the host's staging buffers holds it."""
    launch: Callable[[], object]
    weights: list[Tensor]
    """Their pieces in the staging buffer. Empty if the weights live on the host."""
    arrived: Event


class Pipeline:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.new_submitter = gpu, gpu.new_submitter
        self._host_staging = [_Staging(gpu.new_stream(), CallSite()) for _ in range(HOST_BUFFERS)]
        self._gpu_staging = [_Staging(gpu.new_stream(), CallSite()) for _ in range(GPU_BUFFERS_ALONE)]
        self._host_block, self._host_memory = HostBlock(0), list[Tensor]()
        self._noisy: dict[tuple[bool, tuple[Piece, ...]], _NoisyLaunch] = {}
        """By whether it is for the GPU, and the bucket's pieces."""

    def reserve_host(self, elements: int, dtypes: Sequence[torch.dtype]) -> None:
        """Call this before other memory is pinned: where that is limited, every copy still goes through these."""
        self._grow_host(_offsets([(elements, dtype) for dtype in dtypes])[-1])

    def _grow_host(self, size: int) -> None:
        if size * HOST_BUFFERS > self._host_block.size or not self._host_memory:
            self._host_block = self._gpu.allocate(size * HOST_BUFFERS)
            self._host_memory = [
                self._host_block.tensor(torch.uint8, size, number * size) for number in range(HOST_BUFFERS)
            ]

    def reserve(self, steps: Sequence[BucketStep]) -> list[Tensor]:
        """Allocate the staging buffers. The GPU's are returned, to pass to `run`, and so last only for one step."""
        self._grow_host(_most_bytes({step.bucket.fetched for step in steps}))
        size = _most_bytes({step.bucket.contents for step in steps if step.suits_gpu}) * (len(steps) > HOST_BUFFERS)
        known, self._noisy = self._noisy, {}
        # The cores' first, because they are still needed if the GPU has no memory.
        for is_gpu, device in [(False, torch.device("cpu")), (True, self._gpu.device)][: 2 if size else 1]:
            for key in ((is_gpu, tuple(step.bucket.pieces)) for step in steps if step.graph.device_scalars):
                self._noisy[key] = known.get(key) or _NoisyLaunch.of(key[1], device)
        count = GPU_BUFFERS_ALONE if any(step.is_for_gpu_alone for step in steps) else GPU_BUFFERS
        return [torch.empty(size, dtype=torch.uint8, device=self._gpu.device) for _ in range(count if size else 0)]

    def run(self, steps: Sequence[BucketStep], gpu_memory: list[Tensor], submitter: futures.Executor) -> None:
        """Return when all is done, on the host and on the GPU."""
        self._gpu.current_stream().record_event().synchronize()
        shared, for_gpu = list[BucketStep](), list[BucketStep]()
        for step in steps:
            (for_gpu if gpu_memory and step.is_for_gpu_alone else shared).append(step)
        # Only the submitting thread touches these.
        waiting, on_gpu, backlog = deque(shared), deque[Event](), _GPU_BACKLOG
        gpu_staging = itertools.cycle(zip(self._gpu_staging, gpu_memory, strict=False))

        def refill(number: int, stepped: _Fetched | None) -> _Fetched | None:
            """Send back a host buffer's new weights, fetch the next bucket into it, and give the GPU more."""
            nonlocal backlog
            if stepped and stepped.weights:
                self._host_staging[number].stream.submit(lambda: copy_all(stepped.step.bucket.weights, stepped.weights))
            fetched = self._fetch(waiting.popleft(), number) if waiting else None
            while on_gpu and on_gpu[0].query():
                on_gpu.popleft()
                backlog *= 1 if on_gpu else 2
            while gpu_memory and waiting and waiting[-1].suits_gpu and len(on_gpu) < backlog:
                on_gpu.append(self._step_on_gpu(waiting.pop(), *next(gpu_staging)))
            return fetched

        def step_those_for_gpu() -> None:
            for step in for_gpu:
                self._step_on_gpu(step, *next(gpu_staging))

        refills = deque(submitter.submit(refill, number, None) for number in range(HOST_BUFFERS))
        try:
            # While the cores are busy with their first buckets.
            refills.append(submitter.submit(step_those_for_gpu))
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
        staged, gradient = _split(self._host_memory[number], bucket.fetched)
        weights = [] if bucket.weights_on_host else bucket.split(staged)
        targets = weights + (bucket.split(gradient) if bucket.gradients else [])
        stream.submit(lambda: copy_all(targets, bucket.weights[: len(weights)] + bucket.gradients))
        with sparing_a_core():
            on_host = bucket.host_gradient()
            others = [gradient if on_host is None else on_host, *bucket.state()]
            launch = self._prepare(step, site, staged if weights else None, others, is_gpu=False)
        return _Fetched(step, number, launch, weights, stream.record_event())

    def _prepare(
        self, step: BucketStep, site: CallSite, weights: Tensor | None, others: list[Tensor], is_gpu: bool
    ) -> Callable[[], object]:
        """Without a staging buffer for the `weights`, they are stepped where they are."""
        bucket, keys = step.bucket, list[Tensor]()
        if step.graph.device_scalars:
            site, keys = self._noisy[is_gpu, tuple(bucket.pieces)]
        if weights is None or keys:
            operands = [*(bucket.weights if weights is None else bucket.split(weights)), *bucket.entries(others)]
        else:
            operands = [weights, *others]
        launch = site.prepare(step.graph, operands)
        return lambda: launch(step.scalars, keys)

    def _step_on_cores(self, fetched: _Fetched) -> None:
        # Unlike `synchronize`, `query` does not hand the GIL to the submitting thread.
        if not fetched.arrived.query():
            fetched.arrived.synchronize()
        with torch.profiler.record_function("opforge: step a bucket on the cores"):
            fetched.launch()

    def _step_on_gpu(self, step: BucketStep, staging: _Staging, memory: Tensor) -> Event:
        bucket = step.bucket
        weights, gradient, *staged = _split(memory, bucket.contents)
        pieces, state, on_host = bucket.split(weights), bucket.state(), bucket.host_gradient()

        def work() -> None:
            copy_all(staged, state)
            copy_all(*((bucket.split(gradient), bucket.gradients) if on_host is None else ([gradient], [on_host])))
            copy_all(pieces, bucket.weights)
            self._prepare(step, staging.site, weights, [gradient, *staged], is_gpu=True)()
            copy_all(bucket.weights, pieces)
            copy_all(state, staged)

        staging.stream.submit(work)
        return staging.stream.record_event()


class Pipelines(dict[Gpu, Pipeline]):
    """One for each GPU, made when it is first asked for."""

    def __missing__(self, gpu: Gpu) -> Pipeline:
        return self.setdefault(gpu, Pipeline(gpu))
