"""The step of one offloaded batch: what `BatchStep` is for a batch that stays on its device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opforge.compiler import CallSite, Graph, Reduced, Signature, compiles, trace
from opforge.host.threads import cached_property
from opforge.optim import graphs
from opforge.optim.batch_step import Scalars, States
from opforge.optim.batches import Batch
from opforge.optim.clipping import Mode
from opforge.optim.graphs import Variant
from opforge.optim.offload import buckets
from opforge.optim.offload.buckets import FlatParameter
from opforge.optim.offload.gradients.placeholder import NO_GRAD_SCALER, OffloadedGradient
from opforge.optim.offload.host_state import StateAllocator
from opforge.optim.offload.parameters.placeholder import OffloadedTensor
from opforge.optim.offload.pipeline import BucketStep
from opforge.optim.offload.streams import Gpu, flat
from opforge.optim.options import ParamGroup
from opforge.rules.codecs import like_parameter, per_block
from opforge.tensors import dense_order, has_address, holds_its_values
from opforge.torch_internals import foreach_add, mark_changed


@dataclass
class OffloadSites:
    gradients: CallSite = field(default_factory=CallSite)
    norm: CallSite = field(default_factory=CallSite)


@functools.cache
def _writer(name: str, tensors: tuple[str, ...]) -> Graph:
    """Never run. Preparing it checks the user's tensors as the step's own graph would."""
    return trace(name, lambda param, grad=0: {"param": param - grad}, Signature(tensors))


def check_layout(weights: Tensor) -> None:
    if weights.is_complex():
        raise ValueError('offload="cpu" does not support complex parameters')
    if not has_address(weights):
        raise ValueError(f'offload="cpu" does not support parameters of the tensor subclass {type(weights).__name__}')
    if weights.layout != torch.strided or not (weights.is_contiguous() or dense_order(weights)):
        raise ValueError('offload="cpu" needs parameters that fill their memory with no gaps: use .contiguous()')
    if weights.is_neg():
        raise ValueError('offload="cpu" does not support a parameter that is a negated view: use .resolve_neg()')


def _memory_of(param: Tensor) -> Tensor:
    return param.on_host() if isinstance(param, OffloadedTensor) else param


class OffloadedBatchStep:
    def __init__(
        self,
        gpu: Gpu,
        allocator: StateAllocator,
        sites: OffloadSites,
        group: ParamGroup,
        batch: Batch,
        variant: Variant,
        scalars: Scalars,
        tensor_ids: Sequence[int],
    ) -> None:
        """`tensor_ids` is empty unless the step uses noise."""
        self.gpu, self.group, self.batch, self.variant = gpu, group, batch, variant
        self._allocator, self._sites, self._scalars, self._tensor_ids = allocator, sites, scalars, tensor_ids
        self._is_on_host = [type(param) is OffloadedTensor for param in batch.params]
        self.weights = [_memory_of(param) for param in batch.spec.plain(batch.params)]
        self._gradients = batch.spec.plain(batch.grads)
        self._counts: list[Tensor] = []
        self._steps: list[float] = []
        self._check()

    def _check(self) -> None:
        # A bucket is the same range of every state buffer.
        if unlike := [
            each.name for each in self.variant.state.tensors if each.shape not in (like_parameter, per_block)
        ]:
            raise ValueError(f'offload="cpu" needs state in the shape of its parameter, which {unlike[0]} is not')
        for weights in self.batch.params if self.batch.spec.dtype.is_complex else self.weights:
            check_layout(weights)
        for number, (weights, gradient) in enumerate(zip(self.weights, self._gradients, strict=True)):
            if type(gradient) is OffloadedGradient and gradient.stride() != weights.stride():
                self._gradients[number] = gradient.offloader.fetch(gradient.buffer)
        name = self.variant.update.name
        # Weights on the host seldom have a gradient on the GPU. The check then needs something like them there.
        pairs = [
            (torch.empty_like(weights, device=self.gpu.device) if is_on_host else weights, gradient)
            for weights, is_on_host, gradient in zip(self.weights, self._is_on_host, self._gradients, strict=True)
            if type(gradient) is not OffloadedGradient
        ]
        self._resident = [gradient for _, gradient in pairs]
        if pairs:
            self._sites.gradients.prepare(
                _writer(name, ("param", "grad")), [each for each, _ in pairs] + self._resident
            )

    @cached_property
    def elements(self) -> int:
        return sum(map(Tensor.numel, self.weights))

    @cached_property
    def elements_on_gpu(self) -> int:
        return self.elements - sum(map(Tensor.numel, itertools.compress(self.weights, self._is_on_host)))

    def prepare(self, states: States, mode: Mode) -> None:
        self._counts = [states[param]["step"] for param in self.batch.params] if self.variant.state.counters else []
        self._steps = list(map(Tensor.item, self._counts)) or [0.0] * len(self.weights)

    def gradient_squares(self, grad_factor: Tensor | None) -> Tensor:
        """The same terms in the same order as `BatchStep` has."""
        factors = [] if grad_factor is None else [grad_factor]
        squares = torch.empty(0)
        if self._resident:
            launch = self._sites.norm.prepare(graphs.norm_graph(bool(factors)), self._resident)
            squares = launch((), factors)["squares"].per_tensor
        if len(self._resident) < len(self._gradients):
            if factors:
                raise RuntimeError(NO_GRAD_SCALER)
            resident = iter(squares)
            terms = [
                each.offloader.read(each.buffer) if isinstance(each, OffloadedGradient) else next(resident)
                for each in self._gradients
            ]
            squares = torch.stack(terms)
        return self.batch.spec.sum_over_shards(Reduced("sum", squares).overall())

    def bucket_steps(self, bucket_size: int, clips: bool) -> Iterator[BucketStep]:
        """With clipping, the last scalar of each is left for the caller to add: `grad_factor`."""
        keys = ("tensor_id", *graphs.FIRST_INDEX) if self.variant.state.uses_noise else ()
        graph = graphs.step_graph(self.variant, ("step", *self._scalars, *("grad_factor",) * clips), keys)
        scalars = tuple(map(float, self._scalars.values()))
        # Eager square roots differ between devices in the last bit, and results must not depend on where a bucket runs.
        devices, are_real = (torch.device("cpu"), self.gpu.device), [each.any_real for each in graph.tensors.values()]
        same_bits = functools.cache(
            lambda dtypes: all(compiles(graph, tuple(itertools.compress(dtypes, are_real)), each) for each in devices)
        )
        for bucket in buckets.cut(self._members(), bucket_size):
            yield BucketStep(
                bucket, graph, (bucket.step, *scalars), same_bits(bucket.dtypes) and bucket.buffers.is_pinned
            )

    def _members(self) -> Iterator[FlatParameter]:
        tensor_ids = self._tensor_ids or [0] * len(self.weights)
        columns = self.batch.params, self._steps, tensor_ids, self.weights, self._is_on_host, self._gradients
        for param, step, tensor_id, weights, is_on_host, gradient in zip(*columns, strict=True):
            buffers, start, *_ = self._allocator[param]
            if isinstance(gradient, OffloadedGradient):
                gradient.offloader.read(gradient.buffer)
            source = (
                gradient.buffer.span if type(gradient) is OffloadedGradient else flat(in_layout_of(weights, gradient))
            )
            yield FlatParameter(buffers, start, step, tensor_id, flat(weights), is_on_host, source)

    @torch.no_grad()
    def count_step(self) -> None:
        if self._counts:
            foreach_add(self._counts, 1)
        state = [tensor for param in self.batch.params for tensor in self._allocator[param].tensors.values()]
        mark_changed([*self.batch.params, *itertools.compress(self.weights, self._is_on_host), *state])


def check_no_overlap(site: CallSite, weights: list[Tensor]) -> None:
    """Buckets are stepped at the same time, so of two groups' updates to shared memory one would be lost."""
    site.prepare(_writer('offload="cpu"', ("param",)), weights)


def in_layout_of(weights: Tensor, gradient: Tensor) -> Tensor:
    """The gradient, or a copy of it, with its elements in the same order in memory as the dense weights."""
    if type(gradient) is Tensor and gradient.stride() == weights.stride() and holds_its_values(gradient):
        return gradient
    layout = weights.shape, weights.stride()
    return torch.empty_strided(*layout, dtype=gradient.dtype, device=gradient.device).copy_(gradient.detach())
