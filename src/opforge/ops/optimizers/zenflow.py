"""cpu_adam's exports for ZenFlow, which steps in a process of its own while training goes on.

`control` is the address of a shared tensor of `zenflow_adam_ctrl_size()` bytes.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from opforge.compiler import forget_plans
from opforge.host.cores import on_cores
from opforge.ops.optimizers.calls import OptimizerTable, check_adam_scalars, check_numbers
from opforge.ops.optimizers.cpu_adam import adam_update
from opforge.storage import shared_queue
from opforge.storage.shared_queue import SharedQueue

__all__ = [
    "zenflow_adam_create",
    "zenflow_adam_ctrl_exit",
    "zenflow_adam_ctrl_init",
    "zenflow_adam_ctrl_size",
    "zenflow_adam_destroy",
    "zenflow_adam_register_group",
    "zenflow_adam_run_worker",
    "zenflow_adam_submit",
    "zenflow_adam_wait",
]

_MOST_GROUPS = 1024
_SETTINGS = ("lr", "beta1", "beta2", "eps", "weight_decay", "bias_correction")
_SETTINGS_PER_GROUP = len(_SETTINGS)


class _ParamGroupTensors(NamedTuple):
    param: Tensor
    states: tuple[tuple[Tensor, Tensor, Tensor], ...]
    """Two sets of gradient and moments: training fills one while the worker steps on the other."""
    stale: Tensor | None


class _Worker(NamedTuple):
    optimizer_id: int
    cores: list[int]
    groups: list[_ParamGroupTensors]


_workers = OptimizerTable[_Worker]("cpu_adam's ZenFlow worker")
_handles = itertools.count()


def zenflow_adam_ctrl_size() -> int:
    return shared_queue.SIZE


def zenflow_adam_ctrl_init(control: int, num_groups: int) -> None:
    if num_groups > _MOST_GROUPS:
        raise ValueError(f"cpu_adam: ZenFlow takes at most {_MOST_GROUPS} groups, not {num_groups}")
    SharedQueue(control, set_up=True)


def zenflow_adam_submit(
    control: int,
    now_state: int,
    step: int,
    lr: Sequence[float],
    beta1: Sequence[float],
    beta2: Sequence[float],
    eps: Sequence[float],
    weight_decay: Sequence[float],
    bias_correction: Sequence[bool],
) -> None:
    """Queue a step; each list has one entry per group."""
    settings = (lr, beta1, beta2, eps, weight_decay, bias_correction)
    if now_state not in (0, 1) or len(set(map(len, settings))) != 1:
        raise ValueError("cpu_adam: a ZenFlow step needs now_state 0 or 1, and lists of one length")
    for numbers in zip(*settings, strict=True):
        check_numbers("cpu_adam", **dict(zip(_SETTINGS, numbers, strict=True)))
    for first, second, corrected in zip(beta1, beta2, bias_correction, strict=True):
        check_adam_scalars("cpu_adam", step, first, second, corrected)
    SharedQueue(control).send(array("d", [now_state, step, *itertools.chain(*zip(*settings, strict=True))]).tobytes())


def zenflow_adam_wait(control: int, timeout_s: float) -> bool:
    """Whether a step that nobody has waited for yet finished in time."""
    return SharedQueue(control).take_finished(timeout_s)


def zenflow_adam_ctrl_exit(control: int) -> None:
    SharedQueue(control).send(b"")


def zenflow_adam_create(optimizer_id: int, cores: Sequence[int]) -> int:
    handle = next(_handles)
    _workers[handle] = _Worker(optimizer_id, list(cores), [])
    return handle


def zenflow_adam_register_group(
    handle: int,
    param: Tensor,
    grad0: Tensor,
    grad1: Tensor,
    exp_avg0: Tensor,
    exp_avg1: Tensor,
    exp_avg_sq0: Tensor,
    exp_avg_sq1: Tensor,
    stale: Tensor | None,
) -> None:
    states = (grad0, exp_avg0, exp_avg_sq0), (grad1, exp_avg1, exp_avg_sq1)
    _workers[handle].groups.append(_ParamGroupTensors(param, states, stale))


def zenflow_adam_run_worker(handle: int, control: int) -> None:
    """Take the queued steps in order until told to exit. Each also copies the new weights to `stale`."""
    worker, queue = _workers[handle], SharedQueue(control)
    # A plan keeps the thread count that held when it was made.
    forget_plans()
    with on_cores(worker.cores):
        while message := queue.receive():
            now_state, step, *settings = array("d", message)
            if len(settings) < _SETTINGS_PER_GROUP * len(worker.groups):
                raise ValueError(f"cpu_adam: a ZenFlow step lacks settings for some of {len(worker.groups)} groups")
            for group, start in zip(worker.groups, itertools.count(0, _SETTINGS_PER_GROUP)):
                lr, beta1, beta2, eps, decay, corrected = settings[start : start + _SETTINGS_PER_GROUP]
                scalars = (worker.optimizer_id, int(step), lr, beta1, beta2, eps, decay, bool(corrected))
                adam_update(*scalars, group.param, *group.states[int(now_state)], copy=group.stale)
            queue.report_finished()


def zenflow_adam_destroy(handle: int) -> None:
    _workers.pop(handle, None)
