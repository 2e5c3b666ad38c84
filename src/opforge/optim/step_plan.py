"""Plan a step and run it. All that can fail, from checking to taking memory, is done before the first write."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from opforge import tensors
from opforge.host import signals
from opforge.optim import batches, clipping, options, recoding, sparse_step
from opforge.optim.batch_step import BatchSites, BatchStep, Settings
from opforge.optim.batches import Batch, BatchSpec
from opforge.optim.clipping import Clipping, Mode
from opforge.optim.graphs import Variant, variant_of
from opforge.optim.offload import Offload
from opforge.optim.offload.batch import OffloadedBatchStep
from opforge.optim.offload.parameters.placeholder import refuse_offloaded
from opforge.optim.options import ParamGroup
from opforge.optim.sparse_step import SparseStep
from opforge.optim.state import state_device
from opforge.optim.state_keeper import Changes, StateKeeper, States, Target
from opforge.optim.step_cache import CachedBatch, CachedGroup
from opforge.optim.updates import Update
from opforge.rules.codecs import Plain
from opforge.torch_internals import is_fsdp1_parameter
from opforge.workspace import Workspace

_Groups = Sequence[ParamGroup]
_Step = BatchStep | OffloadedBatchStep

# Keeps the random streams of a tensor's shards apart from those of other tensors.
_SHARD_STRIDE = 1_000_003


class StepPlanner:
    """Holds what one step leaves for the next.

    The groups and the states are passed to each call, because frameworks replace them on the optimizer.
    """

    def __init__(self, update: Update, offload: Offload | None, warn: Callable[[str], None]) -> None:
        self._update, self._offload, self._warn = update, offload, warn
        self.keeper = StateKeeper(warn)
        self.decision: Clipping | None = None
        """That of the last step, if it had something to clip or unscale by."""
        self._sites: dict[tuple[int, BatchSpec], BatchSites] = {}
        """By group number and spec, for the batches that are not offloaded."""
        self._sparse_sites: dict[int, BatchSites] = {}
        """By the id of a parameter whose last gradient was stepped row by row."""
        self._cached: list[CachedGroup] | None = None
        self._key_count: int | None = None
        """With 8-bit state, how many keys all states had. A moment that is assigned as numbers is a new key."""
        self._is_partly_stepped = False

    def check_intact(self) -> None:
        if self._is_partly_stepped:
            raise RuntimeError(
                "a step failed half way, so only some weights were updated: "
                "load a checkpoint into the model and the optimizer"
            )

    def step(self, groups: _Groups, states: States, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """`grad_scale` and `found_inf` are GradScaler's."""
        self.check_intact()
        limit = options.common_max_grad_norm(groups)
        mode = clipping.mode(limit is not None, grad_scale is not None, found_inf is not None)
        if self._offload:
            self._offload.begin_step(groups, scaled=grad_scale is not None or found_inf is not None)
        repeated, scaling = self._repeat(groups, states, mode), (limit, grad_scale, found_inf)
        if repeated and len(repeated) == 1 and repeated[0].is_atomic:
            self.decision = clipping.decide(repeated, *scaling) if mode.scalars else None
            repeated[0].run(self.decision)
            return
        with signals.Deferred():
            workspace = Workspace()
            if repeated is not None:
                decision = clipping.decide(repeated, *scaling) if mode.scalars else None
                self._write([step.ready(decision, workspace) for step in repeated], decision, workspace)
                return
            with contextlib.ExitStack() as threads:
                with self.keeper.transaction(states):
                    steps = self._prepare(groups, states, mode)
                    decision = clipping.decide(steps, *scaling) if mode.scalars else None
                    writes = [step.ready(decision, workspace) for step in steps if isinstance(step, BatchStep)]
                    if self._offload:
                        writes.append(threads.enter_context(self._offload.ready(steps, decision, workspace)))
                    self._cached = self._cache(groups, states, mode, steps)
                self._write(writes, decision, workspace)

    def _write(self, writes: Sequence[Callable[[], object]], decision: Clipping | None, workspace: Workspace) -> None:
        """Only a fault of the device can stop this."""
        self.decision, self._is_partly_stepped = decision, True
        workspace.release()
        for write in writes:
            write()
        self._is_partly_stepped = False

    def _repeat(self, groups: _Groups, states: States, mode: Mode) -> Sequence[BatchStep] | None:
        """Assume that the tensors are like the last step's. Returns None if they are not."""
        if self._cached is None or len(groups) != len(self._cached):
            return None
        if self._key_count is not None and self._key_count != _count_keys(states):
            return None
        steps = []
        for group, cached in zip(groups, self._cached, strict=True):
            if not cached.holds(group["params"]):
                return None
            for batch in cached.batches:
                try:
                    step = batch.repeat(group, self._read_group, states, mode)
                except (TypeError, ValueError):
                    # `_prepare` raises it again, unless the batch has no gradient.
                    return None
                if step is None:
                    return None
                steps.append(step)
        return steps

    def _cache(self, groups: _Groups, states: States, mode: Mode, steps: Sequence[_Step]) -> list[CachedGroup] | None:
        # Offloaded state, and gradients that are made dense, need Python on every step.
        if any(isinstance(step, OffloadedBatchStep) or step.batch.grads_are_copies for step in steps):
            return None
        self._key_count = _count_keys(states) if any(map(options.is_8_bit, groups)) else None
        stepped = {id(step.sites): step for step in steps if isinstance(step, BatchStep)}
        cached: list[list[CachedBatch]] = [[] for _ in groups]
        # In the order of this step, so that the ranks' collectives match whichever of them repeat.
        order = {key: place for place, key in enumerate(stepped)}
        for (number, spec), sites in sorted(self._sites.items(), key=lambda item: order.get(id(item[1]), len(order))):
            own = stepped.get(id(sites))
            count = len(own.batch.params) if own else 0
            if number < len(groups) and (step := self._widened(groups, number, spec, count, states, mode) or own):
                cached[number].append(CachedBatch(step))
        if sparse := {id(step.batch.params[0]): step for step in steps if isinstance(step, SparseStep)}:
            for group, own_batches in zip(groups, cached, strict=True):
                own_batches += (CachedBatch(sparse[id(param)]) for param in group["params"] if id(param) in sparse)
        return [CachedGroup(group["params"], own) for group, own in zip(groups, cached, strict=True)]

    def _widened(
        self, groups: _Groups, number: int, spec: BatchSpec, stepped: int, states: States, mode: Mode
    ) -> BatchStep | None:
        """Plan for the parameters that have their state but had no gradient, so that any set of gradients repeats."""
        group = groups[number]
        params = [param for param in group["params"] if id(param) not in self._sparse_sites]
        if stepped == len(params) or not spec.is_plain or not self._sites[number, spec].update.has_stub:
            return None
        # What is wrong with a parameter that has no gradient is no error yet.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            target = Target(self._read_group(group, spec)[0].state, group, spec.device)
            ready = [p for p in params if p.grad is not None or self.keeper.is_ready(states, p, target)]
            batch = batches.with_stand_ins(ready, spec)
            if len(batch.params) > stepped and (step := self._plan(groups, number, batch)).expect(states, mode):
                return step
        return None

    def _prepare(self, groups: _Groups, states: States, mode: Mode) -> Sequence[_Step]:
        """Make or convert the state where that is needed, and check everything."""
        self._cached = None
        planned = list(self._plan_all(groups, states))
        steps, pending = [step for _, step in planned], list[tuple[Tensor, Target, Changes]]()
        for group, step in planned:
            sparse = sparse_step.sparse_names(step.variant) if isinstance(step, SparseStep) else ()
            device = state_device(step.batch.params[0], bool(self._offload))
            target = Target(step.variant.state, group, device, isinstance(step, OffloadedBatchStep), sparse)
            pending += ((p, target, new) for p in step.batch.params if (new := self.keeper.plan(states, p, target)))
        if self._offload:
            self._offload.check_memory(steps, states, {param for param, _, _ in pending})
        for change in pending:
            self.keeper.apply(states, *change)
        if self._offload:
            self._offload.allocate_state(steps, states)
        for step in steps:
            step.prepare(states, mode)
        if self._sparse_sites:
            self._check_rows_apart(steps)
        return steps

    def _check_rows_apart(self, steps: Sequence[_Step]) -> None:
        """Rows are gathered before any write, so of two updates to shared memory one would be lost."""
        own = [tensor for step in steps if isinstance(step, SparseStep) for tensor in step.written()]
        others = [param for step in steps if not isinstance(step, SparseStep) for param in step.batch.params]
        own, others = ([each for each in some if tensors.is_in_memory(each)] for some in (own, others))
        labels = ["a parameter with a sparse gradient or its state"] * len(own) + ["another parameter"] * len(others)
        writes = [True] * len(own) + [False] * len(others)
        footprint = tensors.Footprint(self._update.name, labels.__getitem__, own + others, writes)
        footprint.check(own + others, list(map(Tensor.data_ptr, own + others)))

    def _plan_all(self, groups: _Groups, states: States) -> Iterator[tuple[ParamGroup, _Step]]:
        for number, group in enumerate(groups):
            by_rows: list[Batch] = []
            for batch in batches.split(group["params"]):
                if self._update.sparse_unless and (self._sparse_sites or any(each.is_sparse for each in batch.grads)):
                    batch = self._without_sparse(group, batch, states, by_rows)
                if batch.params and self._offload and self._offload.takes(batch.spec):
                    variant, scalars = self._read_group(group, batch.spec)
                    self._check_new_batch(group, batch, variant)
                    ids = _tensor_ids(groups, number, batch) if variant.state.uses_noise else []
                    yield group, self._offload.plan(number, group, batch, variant, scalars, ids)
                elif batch.params:
                    yield group, self._plan(groups, number, batch)
            for batch in by_rows:
                yield group, self._plan(groups, number, batch, by_rows=True)

    def _without_sparse(self, group: ParamGroup, batch: Batch, states: States, by_rows: list[Batch]) -> Batch:
        """Move the parameters that can be stepped row by row to `by_rows`, and make the others' gradients dense."""
        variant, cause = self._read_group(group, batch.spec)[0], str(self._update.sparse_unless)
        params, grads, are_copies = [], [], False
        for param, grad in zip(batch.params, batch.grads, strict=True):
            if grad.is_sparse and not options.is_zero(group[cause]):
                self._warn(f"sparse gradients are made dense, which is slow, because {cause} changes every row")
            elif grad.is_sparse and variant.state.is_8_bit:
                self._warn("sparse gradients are made dense, which is slow, because state_bits=8 cannot step rows")
            elif grad.is_sparse and tensors.is_in_memory(param):
                if sparse_step.can_step_rows(variant, states.get(param) or {}, grad):
                    by_rows.append(Batch(batch.spec, [param], [grad]))
                    continue
                self._warn("sparse gradients are made dense, which is slow, because the parameter's momentum is dense")
            self._sparse_sites.pop(id(param), None)
            params.append(param)
            grads.append(grad.to_dense() if grad.is_sparse else grad)
            are_copies |= grad.is_sparse
        return Batch(batch.spec, params, grads, are_copies)

    def _plan(self, groups: _Groups, number: int, batch: Batch, by_rows: bool = False) -> BatchStep:
        group = groups[number]
        variant, scalars = self._read_group(group, batch.spec)
        self._check_new_batch(group, batch, variant)
        if by_rows:
            sites = self._sparse_sites.setdefault(id(batch.params[0]), BatchSites())
        else:
            sites = self._sites.setdefault((number, batch.spec), BatchSites())
        if variant.state.uses_noise:
            scalars["tensor_id"] = sites.tensor_ids(_tensor_ids(groups, number, batch), batch.spec.device)
        return (SparseStep if by_rows else BatchStep)(sites, batch, Settings.of(variant, scalars))

    def _read_group(self, group: ParamGroup, spec: BatchSpec) -> tuple[Variant, dict[str, float | Tensor]]:
        """Check the hyperparameters, and return the variant that they choose and the rule's scalars."""
        options.check_group(group, self._update.hyperparameters, read_devices=False)
        options.check_dtype(group, spec.dtype)
        scalars = {name: group[name] for name in self._update.hyperparameters}
        if "betas" in scalars:
            scalars["beta1"], scalars["beta2"] = scalars.pop("betas")
        variant = variant_of(self._update, group, spec.dtype)
        if variant.state.uses_noise:
            scalars["seed_high"], scalars["seed_low"] = divmod(group["seed"], 2**32)
        return variant, scalars

    def _check_new_batch(self, group: ParamGroup, batch: Batch, variant: Variant) -> None:
        if not self._offload:
            refuse_offloaded(batch.params)
        needs_norms = group["max_grad_norm"] is not None or self._update.stages
        if needs_norms and any(map(is_fsdp1_parameter, batch.params)):
            raise ValueError(
                "max_grad_norm and Lamb need norms of whole tensors, but FullyShardedDataParallel (FSDP1) "
                "shows an optimizer only this rank's part. Use fully_shard (FSDP2)"
            )
        if variant.state.is_8_bit and any(map(is_fsdp1_parameter, batch.params)):
            raise ValueError(
                "FullyShardedDataParallel (FSDP1) cannot save the state of state_bits=8. Use fully_shard (FSDP2)"
            )
        if variant.state.is_8_bit and batch.spec.mesh is not None and any(map(recoding.block_order, batch.params)):
            raise ValueError("state_bits=8 needs the shards of a DTensor to be contiguous")
        if Plain(torch.float16) in variant.state.codecs.values():
            self._warn("float16 moments underflow, which makes updates wrong or NaN. Pass master_weights=True")
        elif Plain(torch.bfloat16) in variant.state.codecs.values():
            self._warn(
                "bfloat16 moments lose small changes: a second moment cannot decay, and small updates do not "
                "move the weights. Pass master_weights=True or stochastic_rounding=True"
            )


def _count_keys(states: States) -> int:
    return sum(map(len, filter(dict.__instancecheck__, states.values())))


def _tensor_ids(groups: _Groups, number: int, batch: Batch) -> list[int]:
    """Each parameter's number in the state_dict, which is the same on every replica and after a resume."""
    first = sum(len(group["params"]) for group in groups[:number])
    first = (first + _SHARD_STRIDE * batch.spec.shard_number()) % 2**31
    members = groups[number]["params"]
    if len(members) == len(batch.params):
        return list(range(first, first + len(members)))
    ids = dict(zip(map(id, members), itertools.count(first)))
    return [ids[id(param)] for param in batch.params]
