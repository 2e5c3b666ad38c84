"""The IR of a group kernel on the GPU, in one of three schedules.

Without a maximum, the runs of all groups are *spread* over the threads in memory order. With one, a *team* of threads
holds a group in its registers; a group too long for that is *streamed* through one block twice.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from opforge.compiler import formats
from opforge.compiler.cuda_codegen import WARP, exchange, special
from opforge.compiler.groups.emitter import Group, Machine, Run
from opforge.compiler.groups.graph import GroupGraph
from opforge.compiler.groups.job import Job, job_type, read_job
from opforge.compiler.ir import Function, Module, Register, i64

_ACCESS_BITS = 128
# Measured on Hopper.
_THREADS = 128
_SPREAD_RUNS = 2
_TEAM_RUNS = 4
_SMALLEST_TEAM = 4
_LARGEST_TEAM = 512

_Groups = Callable[[Register], Group]


class Schedule(NamedTuple):
    width: int
    """The elements in a run."""
    runs: int
    """How many runs a thread holds at once."""
    team: int = 0
    """The threads that share a group; none if the runs are spread."""
    streamed: bool = False

    @property
    def threads(self) -> int:
        return max(self.team, _THREADS)

    def blocks(self, groups: int, size: int) -> int:
        if self.team:
            return -(-groups * self.team // self.threads)
        return -(-groups * size // (self.width * self.runs * self.threads))

    def step(self, size: int) -> int:
        """The reciprocal of a group's number of runs, with 63 bits after the point."""
        return -(-(1 << 63) // (size // self.width))


def choose_schedule(graph: GroupGraph, size: int) -> Schedule:
    widest = max(layout.element_bits for layout in graph.tensors.values())
    width = max(math.gcd(size, min(_ACCESS_BITS // _power_of_two(widest), 8)), graph.granule)
    if not graph.maxima:
        return Schedule(width, _SPREAD_RUNS)
    runs = size // width
    team = _power_of_two(max(-(-runs // _TEAM_RUNS), min(runs, _SMALLEST_TEAM)))
    if team > _LARGEST_TEAM:
        return Schedule(width, _TEAM_RUNS, _LARGEST_TEAM, streamed=True)
    return Schedule(width, -(-runs // team), team)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def generate(graph: GroupGraph, schedule: Schedule, alignments: tuple[int, ...], machine: Machine) -> str:
    module, packed = Module(), Register(job_type(graph, "ptr addrspace(1)"), "%job")
    with module.function("ptx_kernel void @work", packed, attributes="convergent") as f:
        job, by_name = read_job(f, graph, packed), dict(zip(graph.tensors, alignments, strict=True))
        emit = _emit_streamed if schedule.streamed else _emit_team if schedule.team else _emit_spread
        emit(f, job, schedule, lambda number: Group(f, graph, job, number, machine, by_name))
    # Without this the driver may take more registers than a block of this size can have, and refuse to launch it.
    module.add(f'!nvvm.annotations = !{{!0}}\n!0 = !{{ptr @work, !"maxntidx", i32 {schedule.threads}}}')
    return str(module)


def _emit_spread(f: Function, job: Job, schedule: Schedule, groups: _Groups) -> None:
    per_group = f.op("udiv", job.size, schedule.width)

    def locate(index: Register) -> tuple[Group, Run]:
        product = f.op("mul", f.cast("zext", f.op("shl", index, 1), "i128"), f.cast("zext", job.step, "i128"))
        number = f.cast("trunc", f.op("lshr", product, 64), "i64")
        start = f.op("mul", f.op("sub", index, f.op("mul", number, per_group)), schedule.width)
        return groups(number), Run(start, schedule.width, {})

    def emit(located: list[tuple[Group, Run]]) -> None:
        for group, run in located:
            group.fetch(run)
        for group, run in located:
            group.share()
            group.store_elements(run)
            with f.when(f.op("icmp eq", run.start, 0)):
                group.store_cells()

    per_block = schedule.runs * schedule.threads
    low, total = f.op("mul", special(f, "ctaid"), per_block), f.op("mul", job.groups, per_group)
    first, is_whole = f.op("add", low, special(f, "tid")), f.op("icmp sle", f.op("add", low, per_block), total)
    with f.when(is_whole):
        emit([locate(f.op("add", first, n * schedule.threads)) for n in range(schedule.runs)])
    with f.loop(f.select(is_whole, total, first), total, schedule.threads) as index:
        emit([locate(index)])


def _emit_team(f: Function, job: Job, schedule: Schedule, groups: _Groups) -> None:
    thread = f.op("add", f.op("mul", special(f, "ctaid"), schedule.threads), special(f, "tid"))
    number, member = f.op("udiv", thread, schedule.team), f.op("urem", special(f, "tid"), schedule.team)
    # Threads beyond the last group read it again and write nothing, because they must reach the barrier.
    group, is_real = groups(f.least(number, f.op("sub", job.groups, 1))), f.op("icmp slt", number, job.groups)
    starts, runs = _fetch_runs(group, schedule, f.op("mul", member, schedule.width))
    group.share()
    group.share(_across_team(group, schedule, _largest_terms(group, runs)))
    with f.when(is_real):
        _store_runs(group, starts, runs)
        with f.when(f.op("icmp eq", member, 0)):
            group.store_cells()


def _emit_streamed(f: Function, job: Job, schedule: Schedule, groups: _Groups) -> None:
    group, member = groups(special(f, "ctaid")), special(f, "tid")
    own, stride = f.op("mul", member, schedule.width), schedule.width * schedule.team * schedule.runs
    group.share()
    totals = [f.variable(formats.real_constant("float", -math.inf)) for _ in group.graph.maxima]
    with f.loop(own, job.size, stride) as first:
        for total, term in zip(totals, _largest_terms(group, _fetch_runs(group, schedule, first)[1]), strict=True):
            total.set(group.larger(total.get(), term))
    group.share(_across_team(group, schedule, [total.get() for total in totals]))
    with f.loop(own, job.size, stride) as first:
        _store_runs(group, *_fetch_runs(group, schedule, first))
    with f.when(f.op("icmp eq", member, i64(0))):
        group.store_cells()


def _fetch_runs(group: Group, schedule: Schedule, first: Register) -> tuple[list[Register], list[Run]]:
    """A run that would start beyond the group's end reads the last one again, which changes no maximum."""
    f = group.f
    last = f.op("sub", group.job.size, schedule.width)
    starts = [f.op("add", first, n * schedule.team * schedule.width) for n in range(schedule.runs)]
    runs = [Run(f.least(start, last), schedule.width, {}) for start in starts]
    for run in runs:
        group.fetch(run)
    return starts, runs


def _store_runs(group: Group, starts: list[Register], runs: list[Run]) -> None:
    for start, run in zip(starts, runs, strict=True):
        with group.f.when(group.f.op("icmp slt", start, group.job.size)):
            group.store_elements(run._replace(start=start))


def _largest_terms(group: Group, runs: list[Run]) -> list[Register]:
    columns = zip(*map(group.terms, runs), strict=True)
    return [group.largest_lane(functools.reduce(group.larger, column)) for column in columns]


def _across_team(group: Group, schedule: Schedule, values: list[Register]) -> list[Register]:
    """Give every member the largest of the team's values."""
    f, warps = group.f, schedule.team // WARP
    values = [_across_lanes(group, value, min(schedule.team, WARP)) for value in values]
    if warps <= 1:
        return values
    slots, thread = schedule.threads // WARP, special(f, "tid")
    f.module.add(f"@maxima = internal addrspace(3) global [{len(values) * slots} x float] undef, align 4")
    tables = [f.offset(Register("ptr addrspace(3)", "@maxima"), "float", n * slots) for n in range(len(values))]
    warp = f.op("udiv", thread, WARP)
    with f.when(f.op("icmp eq", f.op("urem", thread, WARP), 0)):
        for table, value in zip(tables, values, strict=True):
            f.store(value, f.offset(table, "float", warp))
    f.call("void", "@llvm.nvvm.barrier0")
    partner = f.op("or", f.op("and", warp, -warps), f.op("urem", thread, warps))
    return [_across_lanes(group, f.load("float", f.offset(table, "float", partner)), warps) for table in tables]


def _across_lanes(group: Group, value: Register, lanes: int) -> Register:
    for bit in range(lanes.bit_length() - 1):
        value = group.larger(value, exchange(group.f, value, 1 << bit))
    return value
