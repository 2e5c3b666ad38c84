"""The CPU's schedule: threads take tasks of whole blocks, and read a group once for each of its phases.

`work` is one thread's part, and `finish` stores the entries' cells and folds the reductions once all threads are done.
`run` does both, on the OpenMP team if the job has more than one thread.
"""

from __future__ import annotations

from collections.abc import Iterator

from opforge.compiler.codegen import lowering
from opforge.compiler.codegen.emitter import Group, Run, Sweep, moves_pairs
from opforge.compiler.codegen.formats import Machine
from opforge.compiler.codegen.ir import NULL, Function, Module, Register, constant, i64, pointer_to
from opforge.compiler.codegen.job import Entry, Job, word_at
from opforge.compiler.language.graph import Graph

OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
INTEL_OPENMP_FUNCTIONS = ("__kmpc_global_thread_num", "__kmpc_push_num_threads", "__kmpc_fork_call")
NO_OPENMP = 1
"""What `run` returns, with nothing done, if it was asked for several threads and has no team."""

_BLOCK_SIZE = 512  # So that 16 threads each get a part of the smallest tensor that is shared out.
# The same on every processor, because the order of a sum depends on them.
_REDUCING_BLOCK_SIZE, _LANES = 2048, 16
_MOST_BLOCKS_PER_TASK = 128
_MOST_CARRIED = 512
_CACHE_LINE = 64
_JOB = Register("ptr", "%job")


def block_size(graph: Graph, group_size: int) -> int:
    size = _REDUCING_BLOCK_SIZE if graph.reduces else _BLOCK_SIZE
    return size if graph.group_size == "any" else group_size * max(size // group_size, 1)


def generate(graph: Graph, machine: Machine, openmp: int) -> str:
    """`openmp` is the address of an array with the addresses of `OPENMP_FUNCTIONS`, or with nulls."""
    module = Module()
    counter, thread, threads = Register("ptr", "%counter"), Register("i64", "%me"), Register("i64", "%threads")
    with module.function("void @work", _JOB, counter, thread, threads, attributes="noinline") as f:
        _emit_work(Job(f, _JOB, graph, machine), counter, thread, threads)
    with module.function("void @finish", _JOB, attributes="noinline") as f:
        _emit_finish(Job(f, _JOB, graph, machine))
    shared, functions = Register("ptr", "%shared"), Register("ptr", pointer_to(openmp))
    with module.function("internal void @team_member", shared) as f:
        # The runtime may start fewer threads than were asked for.
        own = [f.cast("sext", f.call("i32", word_at(f, functions, n, "ptr").name), "i64") for n in (1, 2)]
        f.call("void", "@work", f.load("ptr", shared), f.offset(shared, "i8", _CACHE_LINE), *own)
    with module.function("i32 @run", _JOB) as f:
        _emit_run(f, Job(f, _JOB, graph, machine).field("executor"), word_at(f, functions, 0, "ptr"))
    return str(module)


def generate_parallel(thread_number: int, push_team_size: int, fork: int) -> str:
    """`parallel` does what GOMP_parallel does, with `INTEL_OPENMP_FUNCTIONS`. torch has only those on Windows."""
    module, location = Module(), Register("ptr", "@location")
    function, data, size = Register("ptr", "%function"), Register("ptr", "%data"), Register("i32", "%size")
    # An ident_t, whose flag 2 says that the caller uses this interface.
    module.add('@source = private constant [24 x i8] c";opforge;parallel;0;0;;\\00"')
    module.add("@location = private constant {i32, i32, i32, i32, ptr} {i32 0, i32 2, i32 0, i32 0, ptr @source}")
    with module.function("internal void @member", Register("ptr", "%id"), Register("ptr", "%own"), function, data) as f:
        f.call("void", function.name, data)
    with module.function("void @parallel", function, data, size, Register("i32", "%flags")) as f:
        f.call("void", pointer_to(push_team_size), location, f.call("i32", pointer_to(thread_number), location), size)
        f.do(f"call void (ptr, i32, ptr, ...) {pointer_to(fork)}({location}, i32 2, ptr @member, {function}, {data})")
    return str(module)


def _emit_run(f: Function, threads: Register, parallel: Register) -> None:
    # The team shares the job's address and, in a cache line of its own, the task counter.
    shared = f.variable(Register(f"<{2 * _CACHE_LINE // 8} x i64>", "zeroinitializer")).pointer
    f.store(_JOB, shared)
    with f.when(f.op("icmp sgt", threads, 1)):
        f.return_if(f.op("icmp eq", parallel, NULL), constant("i32", NO_OPENMP))
        member, size = Register("ptr", "@team_member"), f.cast("trunc", threads, "i32")
        f.call("void", parallel.name, member, shared, size, constant("i32", 0))
    with f.when(f.op("icmp sle", threads, 1)):
        f.call("void", "@work", _JOB, f.offset(shared, "i8", _CACHE_LINE), i64(0), i64(1))
    f.call("void", "@finish", _JOB)
    f.do("ret i32 0")


def _emit_work(job: Job, counter: Register, thread: Register, threads: Register) -> None:
    f, blocks = job.f, job.field("blocks")
    rounds = f.op("add", f.op("udiv", blocks, f.op("mul", threads, _MOST_BLOCKS_PER_TASK)), 1)
    task_size = f.divide_up(blocks, f.op("mul", threads, rounds))
    # A thread's first task is fixed, so that it finds a small tensor in its own cache again.
    # Later ones go to whoever is free.
    block = f.variable(f.op("mul", thread, task_size))
    with f.repeat_while(lambda: f.op("icmp slt", block.get(), blocks)):
        task_end = f.least(f.op("add", block.get(), task_size), blocks)
        number = f.variable(job.find(block.get(), lambda number: job.entry(number).field("first_block")))
        with f.repeat_while(lambda: f.op("icmp slt", block.get(), task_end)):
            block.set(_emit_entry(job.entry(number.get()), block.get(), task_end))
            number.set(f.op("add", number.get(), 1))
        block.set(blocks)
        with f.when(f.op("icmp sgt", rounds, 1)):
            taken = f.emit("i64", f"atomicrmw add {counter}, i64 1 monotonic")
            block.set(f.op("mul", f.op("add", taken, threads), task_size))


def _emit_entry(entry: Entry, start: Register, task_end: Register) -> Register:
    """Work on the entry's blocks that lie in the task, and return the block after them."""
    f, job, fixed, graph = entry.f, entry.job, entry.graph.group_size, entry.graph
    size = job.field("group_size") if fixed == "argument" else i64(block_size(graph, 0) if fixed == "any" else fixed)
    (first, entry_end), elements = entry.blocks(), entry.field("size")
    end, per_block = f.least(entry_end, task_end), f.op("udiv", job.field("block_size"), size)
    low, high, task_high = (f.op("mul", f.op("sub", block, first), per_block) for block in (start, end, task_end))
    broadcast, alignments = entry.narrow(entry.evaluate()), dict.fromkeys(graph.tensors, 1)
    with f.loop(low, f.least(high, f.divide_up(elements, size))) as number:
        group = Group(entry, broadcast, number, size, alignments)
        if 0 < graph.fixed_group_size <= _MOST_CARRIED:
            group.carry_between_passes()
        # A prefetch past the task's end would take cache lines away from the thread that writes them.
        ahead = f.select(f.op("icmp slt", f.op("add", number, 1), task_high), i64(job.machine.prefetch_bytes), i64(0))
        group.emit(_sweeps(group, f.least(size, f.op("sub", elements, f.op("mul", number, size))), ahead))
        group.store_cells(lambda reduction: job.partial(reduction, f.op("add", first, number)))
    return end


def _sweeps(group: Group, length: Register, ahead: Register) -> list[Sweep]:
    """Whole vectors, and then the rest in the shortest runs that the formats allow."""
    f, width, narrow = group.f, 2 * _LANES if moves_pairs(group.graph) else _LANES, group.graph.granule
    whole = f.op("and", length, -width)

    def vectors() -> Iterator[list[Run]]:
        with f.loop(0, whole, width) as start:
            group.prefetch(start, ahead)
            yield [Run(start, width, {})]

    def rest() -> Iterator[list[Run]]:
        with f.loop(whole, length, narrow) as start:
            yield [Run(start, narrow, {})]

    return [Sweep(vectors, _LANES), Sweep(rest)]


def _emit_finish(job: Job) -> None:
    f = job.f
    with f.loop(0, job.field("entries")) as number:
        entry = job.entry(number)
        entry.store_cells(entry.evaluate())
        for reduction, reduce in enumerate(job.graph.reductions.values()):
            total = f.variable(lowering.identity(reduce, "double"))
            with f.loop(*entry.blocks()) as block:
                partial = f.load("double", job.partial(reduction, block))
                total.set(lowering.combine(f, reduce, total.get(), partial, job.machine))
            f.store(total.get(), entry.result(reduction))
