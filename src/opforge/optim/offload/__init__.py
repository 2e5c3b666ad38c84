"""`offload="cpu"`: the optimizer's state lives on the host, and a step streams through it.

A step is the same graph on the same values as without offload, so it gives the same bits. It reads the weights and
gradients when it is called, so it needs to know nothing about who changed them since backward.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.compiler import CallSite
from opforge.optim.batches import Batch, Kind
from opforge.optim.gate import Gate
from opforge.optim.graphs import Variant
from opforge.optim.offload import buckets, homes, link, settings
from opforge.optim.offload.homes import Homes, HostState
from opforge.optim.offload.hooks import Hooks
from opforge.optim.offload.link import Link
from opforge.optim.offload.pipeline import HOST_SLOTS, Job, Pipeline
from opforge.optim.offload.placeholder import NO_GRAD_SCALER
from opforge.optim.offload.shares import Share, ShareSites, check_apart
from opforge.optim.options import Group
from opforge.optim.passes import Passes, Scalars
from opforge.optim.state import State
from opforge.storage import room

_log = logging.getLogger("opforge")


class Offload:
    def __init__(self, gradients: bool, lacking_bytes: Callable[[], Callable[[set[Tensor]], int] | None]) -> None:
        """`lacking_bytes` is a weak reference to what says how much state is yet to be made for some parameters."""

        def state_bytes(params: set[Tensor]) -> int:
            return count(params) if (count := lacking_bytes()) else 0

        self._state_bytes = state_bytes
        self._hooks = Hooks(state_bytes) if gradients else None
        self._homes = Homes()
        self._links: dict[torch.device, Link | None] = {}
        self._pipelines: dict[Link, Pipeline] = {}
        self._sites: dict[tuple[int, Kind], ShareSites] = defaultdict(ShareSites)
        self._weight_sites: dict[Link, CallSite] = defaultdict(CallSite)
        self._is_torn = False

    def check(self, group: Group) -> None:
        settings.check_group(group, gradients=self._hooks is not None)

    def check_intact(self) -> None:
        if self._is_torn:
            raise RuntimeError(
                "an offloaded step failed half way, so only some weights were updated: "
                "load a checkpoint into the model and the optimizer"
            )

    def watch(self, params: list[Tensor]) -> None:
        if self._hooks:
            self._hooks.watch(params)

    def resume(self, groups: Sequence[Group], states: MutableMapping[Any, State]) -> None:
        """After loading. The state moves into pinned memory in the next step, when the caller has let go of it."""
        self._is_torn = False
        self._homes.release_stale(states)
        for group in groups:
            self.watch(group["params"])
            states.update({param: HostState(states[param]) for param in group["params"] if param in states})

    def begin_step(self, groups: Sequence[Group], scaled: bool) -> None:
        self.check_intact()
        if scaled and self._hooks:
            raise RuntimeError(NO_GRAD_SCALER)
        for group in groups:
            self.check(group)
            self.watch(group["params"])

    def takes(self, kind: Kind) -> bool:
        if kind.device not in self._links:
            self._links[kind.device] = link.link_to(kind.device)
        return self._links[kind.device] is not None

    def share(self, number: int, batch: Batch, variant: Variant, scalars: Scalars, start: float) -> Share:
        reach = self._links[batch.kind.device]
        if reach is None or reach.is_capturing():
            raise RuntimeError('a step with offload="cpu" runs on the host, so a CUDA graph cannot capture it')
        return Share(reach, self._homes, self._sites[number, batch.kind], batch, variant, scalars, start)

    def house(
        self, work: Sequence[Passes | Share], states: MutableMapping[Tensor, State], lacking: set[Tensor]
    ) -> None:
        """Give every share its state, if there is room for that of all the `lacking` parameters."""
        self._homes.release_stale(states)
        shares = [share for share in work if isinstance(share, Share)]
        for reach in {share.link for share in shares}:
            check_apart(self._weight_sites[reach], [share for share in shares if share.link is reach])
        needed = self._state_bytes(lacking) if lacking else 0
        if needed and shares:
            widest = max(share.batch.kind.dtype.itemsize for share in shares)
            needed += HOST_SLOTS * 2 * widest * buckets.size_for(sum(share.elements for share in shares))
        room.require(needed, homes.PURPOSE)
        for share in shares:
            homeless = self._homes.homeless(share.batch, share.variant.tensors)
            self._homes.house(share.link, homeless, share.variant, share.start, states)

    @contextlib.contextmanager
    def stepping(self, work: Sequence[Passes | Share], gate: Gate | None) -> Iterator[None]:
        """Step the shares. The body, which steps the rest, runs when nothing can be refused any more."""
        shares = [share for share in work if isinstance(share, Share)]
        size = buckets.size_for(sum(share.elements for share in shares))
        jobs: dict[Pipeline, list[Job]] = defaultdict(list)
        for share in shares:
            if share.link not in self._pipelines:
                self._pipelines[share.link] = Pipeline(share.link)
            with torch.no_grad():
                jobs[self._pipelines[share.link]] += share.jobs(size, gate is not None)
        memory = {pipeline: _reserve(pipeline, own) for pipeline, own in jobs.items()}

        # All of the above can overlap with backward, which the GPU may still be busy with. This waits for it.
        if gate and gate.skip:
            jobs, shares = {}, []
        factor = (float(gate.grad_factor),) if gate else ()
        with _uninterrupted():
            self._is_torn = True
            yield
            for pipeline, own in jobs.items():
                pipeline.run([job._replace(scalars=job.scalars + factor) for job in own], memory[pipeline])
            for share in shares:
                share.count_step()
            self._is_torn = False


def _reserve(pipeline: Pipeline, jobs: list[Job]) -> list[Tensor]:
    try:
        return pipeline.reserve(jobs)
    except torch.cuda.OutOfMemoryError:
        _warn_about_gpu_memory()
        return []


@functools.cache
def _warn_about_gpu_memory() -> None:
    _log.warning("opforge's offloaded step is slower, because the GPU has no free memory to do a share of it")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the end: people catch it and save a checkpoint."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
