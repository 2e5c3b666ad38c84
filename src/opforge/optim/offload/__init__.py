"""`offload="cpu"`: the optimizer's state lives on the host, and a step streams through it.

A step is the same graph on the same values as without offload, so it gives the same bits. It reads the weights and
gradients when it is called, so it needs to know nothing about who changed them since backward.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.compiler import CallSite
from opforge.host import free_memory
from opforge.old_torch import itemsize
from opforge.optim.batch_step import BatchStep, Scalars
from opforge.optim.batches import Batch, BatchSpec
from opforge.optim.clipping import Clipping
from opforge.optim.graphs import Variant
from opforge.optim.offload import buckets, host_state, settings, streams
from opforge.optim.offload.batch import OffloadedBatchStep, OffloadSites, check_no_overlap
from opforge.optim.offload.gradients.hooks import GradientHooks
from opforge.optim.offload.gradients.placeholder import NO_GRAD_SCALER
from opforge.optim.offload.host_state import HostState, StateAllocator
from opforge.optim.offload.parameters.placeholder import OffloadedTensor
from opforge.optim.offload.pipeline import HOST_BUFFERS, BucketStep, Pipeline, Pipelines
from opforge.optim.offload.streams import Gpu
from opforge.optim.options import ParamGroup
from opforge.optim.state import State
from opforge.workspace import Workspace

# For the plans of the buckets, and the temporaries of the interpreter where it runs them.
_HOST_HEADROOM = 16 << 20
_log = logging.getLogger("opforge")


class Offload:
    def __init__(self, gradients: bool, lacking_bytes: Callable[[], Callable[[set[Tensor]], int] | None]) -> None:
        """`lacking_bytes` is a weak reference to a function that counts the state yet to be made for parameters."""

        def state_bytes(params: set[Tensor]) -> int:
            return count(params) if (count := lacking_bytes()) else 0

        self._state_bytes = state_bytes
        self._pipelines = Pipelines()
        self._hooks = GradientHooks("offload_gradients", state_bytes, self._pipelines) if gradients else None
        self._allocator = StateAllocator()
        self._gpus: dict[torch.device, Gpu | None] = {}
        self._sites: dict[tuple[int, BatchSpec], OffloadSites] = defaultdict(OffloadSites)
        self._weight_sites: dict[torch.device, CallSite] = defaultdict(CallSite)
        _offloads.add(self)

    def check(self, group: ParamGroup) -> None:
        settings.check_group(group, gradients=self._hooks is not None)

    def add_hooks(self, params: list[Tensor]) -> None:
        if self._hooks:
            # An offloaded model has hooks of its own.
            self._hooks.add(param for param in params if type(param) is not OffloadedTensor)

    def resume(self, groups: Sequence[ParamGroup], states: MutableMapping[Any, State]) -> None:
        """After loading. The state moves into pinned memory in the next step, when the caller has released it."""
        self._allocator.release_stale(states)
        for group in groups:
            self.add_hooks(group["params"])
            states.update({param: HostState(states[param] or {}) for param in group["params"] if param in states})

    def begin_step(self, groups: Sequence[ParamGroup], scaled: bool) -> None:
        if scaled and self._hooks:
            raise RuntimeError(NO_GRAD_SCALER)
        for group in groups:
            self.check(group)
            self.add_hooks(group["params"])

    def takes(self, spec: BatchSpec) -> bool:
        if spec.device not in self._gpus:
            self._gpus[spec.device] = streams.gpu_for(spec.device)
        return self._gpus[spec.device] is not None

    def plan(
        self, number: int, group: ParamGroup, batch: Batch, variant: Variant, scalars: Scalars, ids: Sequence[int]
    ) -> OffloadedBatchStep:
        gpu = self._gpus[batch.spec.device]
        if gpu is None or gpu.is_capturing():
            raise RuntimeError('a step with offload="cpu" runs on the host, so a CUDA graph cannot capture it')
        sites = self._sites[number, batch.spec]
        return OffloadedBatchStep(gpu, self._allocator, sites, group, batch, variant, scalars, ids)

    def check_memory(
        self,
        all_steps: Sequence[BatchStep | OffloadedBatchStep],
        states: MutableMapping[Tensor, State],
        lacking: set[Tensor],
    ) -> None:
        """Raise unless the host has memory for the state of all the `lacking` parameters."""
        if lacking:
            self._allocator.release_stale(states)
        steps = [step for step in all_steps if isinstance(step, OffloadedBatchStep)]
        weights = [each for step in steps for each in step.weights]
        for device in {each.device for each in weights}:
            check_no_overlap(self._weight_sites[device], [each for each in weights if each.device == device])
        needed = self._state_bytes(lacking) if lacking else 0
        if needed and steps:
            widest = max(itemsize(step.batch.spec.dtype) for step in steps)
            needed += HOST_BUFFERS * 2 * widest * _bucket_size(steps)
        free_memory.require(needed, host_state.PURPOSE)

    def allocate_state(
        self, all_steps: Sequence[BatchStep | OffloadedBatchStep], states: MutableMapping[Tensor, State]
    ) -> None:
        self._allocator.release_stale(states)
        steps = [step for step in all_steps if isinstance(step, OffloadedBatchStep)]
        elements = min(_bucket_size(steps), sum(step.elements_on_gpu for step in steps))
        for step in steps:
            self._pipelines[step.gpu].reserve_host(elements, [step.batch.spec.dtype] * (1 if self._hooks else 2))
        for step in steps:
            unallocated = self._allocator.unallocated(step.batch, step.variant.state.tensor_names)
            self._allocator.allocate(step.gpu, unallocated, step.variant.state, step.group, states)

    @contextlib.contextmanager
    def ready(
        self, all_steps: Sequence[BatchStep | OffloadedBatchStep], clipping: Clipping | None, workspace: Workspace
    ) -> Iterator[Callable[[], None]]:
        """Take the memory and the thread for the offloaded batches, and yield the function that steps them."""
        steps = [step for step in all_steps if isinstance(step, OffloadedBatchStep)]
        size = _bucket_size(steps)
        bucket_steps: dict[Pipeline, list[BucketStep]] = defaultdict(list)
        for step in steps:
            with torch.no_grad():
                bucket_steps[self._pipelines[step.gpu]] += step.bucket_steps(size, clipping is not None)
        memory = {pipeline: _reserve(pipeline, own) for pipeline, own in bucket_steps.items()}
        workspace.set_aside(torch.device("cpu"), _HOST_HEADROOM)

        def write() -> None:
            for pipeline, own in bucket_steps.items():
                scaled = [each._replace(scalars=each.scalars + factor) for each in own]
                pipeline.run(scaled, memory[pipeline], submitters[pipeline])
            for step in steps:
                step.count_step()

        with contextlib.ExitStack() as threads:
            submitters = {pipeline: threads.enter_context(pipeline.new_submitter()) for pipeline in bucket_steps}
            for submitter in submitters.values():
                submitter.submit(int).result()
            # All of the above can overlap with backward, which the GPU may still be busy with. This waits for it.
            is_skipped = clipping and clipping.skipped
            factor = (float(clipping.grad_factor),) if clipping else ()
            yield (lambda: None) if is_skipped else write


_offloads: weakref.WeakSet[Offload] = weakref.WeakSet()


def lacking_state_bytes(params: set[Tensor]) -> int:
    """How much host memory the next step of the parameters' optimizer will take, if they have one."""
    return max((offload._state_bytes(params) for offload in _offloads), default=0)


def _bucket_size(steps: Sequence[OffloadedBatchStep]) -> int:
    """Weights on the host need no staging there, so their buckets can be larger, and the cores pause less often."""
    elements, on_gpu = sum(step.elements for step in steps), sum(step.elements_on_gpu for step in steps)
    return buckets.size_for(elements) * (2 if on_gpu < elements / 2 else 1)


def _reserve(pipeline: Pipeline, bucket_steps: list[BucketStep]) -> list[Tensor]:
    try:
        return pipeline.reserve(bucket_steps)
    except torch.cuda.OutOfMemoryError:
        _warn_about_gpu_memory()
        return []


@functools.cache
def _warn_about_gpu_memory() -> None:
    _log.warning("opforge's offloaded step is slower, because the GPU has no free memory to do a part of it")
