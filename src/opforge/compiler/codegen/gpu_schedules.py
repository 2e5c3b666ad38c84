"""Which of a GPU's threads takes which run of elements.

spread
    Rows with no reduction: the runs of all groups go to the threads in memory order.
team
    Some neighbouring threads hold a group in their registers.
streamed
    A block loops over its group once for each phase: elementwise rules, and groups too long for a team.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from opforge.compiler.codegen.emitter import Group, Run, Sweep
from opforge.compiler.codegen.ir import FALSE, TRUE, Register, i64
from opforge.compiler.codegen.job import Entry
from opforge.compiler.codegen.lowering import Values
from opforge.compiler.codegen.warps import across_team, special
from opforge.compiler.language.graph import Graph, Level

ACCESS_BYTES = 16
# Measured on Hopper.
_THREADS, _ELEMENTWISE_THREADS = 128, 256
_SPREAD_RUNS, _TEAM_RUNS = 2, 4
_SMALLEST_TEAM, _LARGEST_TEAM = 4, 512
_WIDEST_RUN = 8
_SHORT_GROUP = 256
_SHORT_GROUP_TUNING = 8, 32, 96
"""For many entries in short groups, as 8-bit state has them: a thread's elements, its repeats and its registers.

Such rules have much arithmetic, so they gain more from many threads than from many loads in each.
"""
_RUNS_AND_REPEATS = {1: (4, 2), 2: (1, 2), 3: (1, 1), 4: (1, 1)}
"""For elementwise rules, by the number of tensors that they read.

More runs keep more loads in flight but cost registers. Repeats spread the cost of finding the entry.
"""


class Schedule(NamedTuple):
    name: Literal["spread", "team", "streamed"]
    width: int
    """The elements in a run."""
    runs: int
    """How many runs a thread holds at once."""
    team: int
    """The threads that share a group."""
    group_size: int = 0
    """Unless it is an argument."""
    repeats: int = 1
    """How many groups a team takes, one after the other."""
    most_registers: int = 0
    """For each thread, unless that is left to the driver."""

    @property
    def threads(self) -> int:
        return max(self.team, _THREADS)

    def block_size(self, group_size: int) -> int:
        if self.name == "spread":
            return self.width * self.runs * self.threads
        return (self.group_size or group_size) * (self.threads // self.team) * self.repeats

    def reciprocal(self, group_size: int) -> int:
        """Of a group's number of runs, with 63 bits after the point."""
        return -(-(1 << 63) // (group_size // self.width)) if self.name == "spread" else 0


def choose(graph: Graph, size: int) -> Schedule:
    """`size` is the group's, unless that is left to us."""
    widest = _power_of_two(max(8, *(layout.element_bits for layout in graph.tensors.values())))
    width = min(8 * ACCESS_BYTES // widest, _WIDEST_RUN)
    if graph.group_size == "any":
        reads = {node.detail for node in graph.nodes_at(Level.ELEMENT) if node.op == "load"}
        runs, repeats = _RUNS_AND_REPEATS[min(max(len(reads), 1), len(_RUNS_AND_REPEATS))]
        return Schedule("streamed", width, runs, _ELEMENTWISE_THREADS, _ELEMENTWISE_THREADS * width * runs * repeats)
    width, fixed = max(math.gcd(size, width), graph.granule), size * graph.is_ragged
    if not graph.reduces and not fixed:
        return Schedule("spread", width, _SPREAD_RUNS, 1)
    runs = size // width
    if 0 < fixed <= _SHORT_GROUP:
        # Such a team is within a warp, so its rounds need no barrier between them.
        held, repeats, registers = _SHORT_GROUP_TUNING
        return Schedule("team", width, held // width, fixed // held, fixed, repeats, registers)
    team = _power_of_two(max(-(-runs // _TEAM_RUNS), min(runs, _SMALLEST_TEAM)))
    if team > _LARGEST_TEAM:
        return Schedule("streamed", width, _TEAM_RUNS, _LARGEST_TEAM, fixed)
    return Schedule("team", width, -(-runs // team), team, fixed)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class Block:
    """Emits the work of a thread block, which has the given number within its entry."""

    def __init__(
        self, entry: Entry, broadcast: Values, number: Register, schedule: Schedule, alignments: Sequence[int]
    ) -> None:
        self.f, self.job, self.graph = entry.f, entry.job, entry.graph
        self._entry, self._number, self._schedule, self._thread = entry, number, schedule, special(entry.f, "tid")
        self._size = i64(schedule.group_size) if schedule.group_size else self.job.field("group_size")
        by_name = dict(zip(self.graph.tensors, alignments, strict=True))
        self._group = functools.partial(Group, entry, broadcast, size=self._size, alignments=by_name)
        self._across = functools.partial(across_team, self.job, schedule.team, schedule.threads)

    def emit(self) -> None:
        {"spread": self._spread, "team": self._team, "streamed": self._streamed}[self._schedule.name]()

    def _store_cells(self, group: Group, condition: Register) -> None:
        with self.f.when(condition):
            group.store_cells(lambda reduction: self.job.partial(reduction, special(self.f, "ctaid")))

    def _is_aligned(self) -> Register:
        """Whether whole runs can be moved at once. For a single entry of rows, the schedule has seen to that."""
        f, aligned = self.f, TRUE
        for name in self.graph.streams if self.graph.is_ragged else ():
            run_bytes = self._schedule.width * self.graph.tensors[name].element_bits // 8
            excess = f.op("and", f.cast("ptrtoint", self._entry.addresses[name], "i64"), run_bytes - 1)
            aligned = f.op("and", aligned, f.op("icmp eq", excess, 0))
        return aligned

    def _length(self, number: Register) -> Register:
        """A group's size. It is not positive for one beyond the entry's end."""
        f = self.f
        rest = f.op("sub", self._entry.field("size"), f.op("mul", number, self._size))
        return f.least(self._size, rest) if self.graph.is_ragged else self._size

    def _spread(self) -> None:
        f, (_, width, runs, *_), threads = self.f, self._schedule, self._schedule.threads
        per_group, reciprocal = f.op("udiv", self._size, width), f.cast("zext", self.job.field("reciprocal"), "i128")

        def locate(index: Register) -> tuple[Group, Run]:
            product = f.op("mul", f.cast("zext", f.op("shl", index, 1), "i128"), reciprocal)
            number = f.cast("trunc", f.op("lshr", product, 64), "i64")
            start = f.op("mul", f.op("sub", index, f.op("mul", number, per_group)), width)
            return self._group(number), Run(start, width, {})

        def emit(located: list[tuple[Group, Run]]) -> None:
            for group, run in located:
                group.fetch(run)
            for group, run in located:
                group.emit([_held([run])])
                self._store_cells(group, f.op("icmp eq", run.start, 0))

        low, total = f.op("mul", self._number, runs * threads), f.op("udiv", self._entry.field("size"), width)
        first, is_whole = f.op("add", low, self._thread), f.op("icmp sle", f.op("add", low, runs * threads), total)
        with f.when(is_whole):
            emit([locate(f.op("add", first, n * threads)) for n in range(runs)])
        with f.loop(f.select(is_whole, total, first), total, threads) as index:
            emit([locate(index)])

    def _team(self) -> None:
        """In a *round*, each of the block's teams takes one group."""
        f, (_, width, runs, team, fixed, repeats, _), threads = self.f, self._schedule, self._schedule.threads
        member, elements = f.op("urem", self._thread, team), self._entry.field("size")
        starts = [f.op("mul", f.op("add", member, n * team), width) for n in range(runs)]
        groups = f.divide_up(elements, self._size) if fixed else self.job.field("groups")

        def number_in(round: Register) -> Register:
            return f.op("udiv", f.op("add", f.op("mul", round, threads), self._thread), team)

        def existing(number: Register) -> tuple[Group, Register]:
            """Threads beyond the last group read it again and write nothing, because they must reach the barrier."""
            return self._group(f.least(number, f.op("sub", groups, 1))), f.op("icmp slt", number, groups)

        def emit(group: Group, is_real: Register, sweep: Sweep) -> None:
            group.emit([sweep], self._across)
            self._store_cells(group, f.op("and", is_real, f.op("icmp eq", member, 0)))

        def emit_held(group: Group, is_real: Register, held: list[Run]) -> None:
            for run in held:
                group.fetch(run)
            emit(group, is_real, _held(held))

        if not fixed:
            group, is_real = existing(number_in(self._number))
            emit_held(
                group, is_real, [Run(s, width, {}, f.all(is_real, f.op("icmp slt", s, self._size))) for s in starts]
            )
            return
        first, per_round = f.op("mul", self._number, repeats), fixed * threads // team
        end = f.least(f.op("add", first, repeats), f.divide_up(elements, per_round))
        whole = f.select(self._is_aligned(), f.least(end, f.op("udiv", elements, per_round)), first)
        with f.loop(first, whole) as round:
            group = self._group(number_in(round))
            # There are no registers to load the next round into, so it is only brought into the cache.
            with f.when(f.op("icmp slt", f.op("add", round, 1), whole)):
                group.prefetch_later_group(threads // team, starts)
            emit_held(group, TRUE, [Run(start, width, {}) for start in starts])
        with f.loop(whole, end) as round:
            length = self._length(number := number_in(round))
            emit(*existing(number), Sweep(functools.partial(self._one_by_one, starts[0], length)))

    def _one_by_one(self, start: Register, end: Register) -> Iterator[list[Run]]:
        """A thread's elements in the order of its runs, so that a sum does not depend on alignment."""
        f, width = self.f, self._schedule.width
        with (
            f.loop(start, end, self._schedule.team * width) as first,
            f.loop(first, f.least(f.op("add", first, width), end)) as element,
        ):
            yield [Run(element, 1, {})]

    def _streamed(self) -> None:
        f, (_, width, runs, team, fixed, *_), group = self.f, self._schedule, self._group(self._number)
        length, narrow = self._length(self._number), 1 if self.graph.is_ragged else width
        own, stride = f.op("mul", self._thread, width), team * width
        # Whole, aligned tiles take wide accesses.
        whole = f.select(self._is_aligned(), f.op("and", length, -stride * runs), i64(0))
        is_all_tiles = f.op("and", self._is_aligned(), f.op("icmp eq", length, self._size)) if fixed else FALSE

        def tiles(end: Register) -> Iterator[list[Run]]:
            with f.loop(0, end, stride * runs) as first:
                yield [Run(f.op("add", f.op("add", first, own), n * stride), width, {}) for n in range(runs)]

        def rest() -> Iterator[list[Run]]:
            with f.loop(f.op("add", whole, f.op("mul", self._thread, narrow)), length, team * narrow) as start:
                yield [Run(start, narrow, {})]

        def batches() -> Iterator[list[Run]]:
            # In a branch of its own, the usual case keeps no register for the others.
            with f.when(is_all_tiles):
                yield from tiles(self._size) if fixed else ()
            with f.when(f.op("xor", is_all_tiles, 1)):
                yield from tiles(whole) if fixed != stride * runs else ()
                is_ordered = self.graph.reduces and narrow < width
                yield from self._one_by_one(f.op("add", whole, own), length) if is_ordered else rest()

        group.emit([Sweep(batches)], self._across)
        self._store_cells(group, f.op("icmp eq", self._thread, 0))


def _held(runs: list[Run]) -> Sweep:
    """Runs that keep their values from one phase to the next."""
    return Sweep(lambda: [runs])
