"""The IR of a GPU kernel, and of the host function that launches it.

`work` has one thread block for each block of elements, and never computes in float64. For a single entry whose values
the host knows, the host computes them, and the whole job is `work`'s parameter: one launch, and no scratch memory.

Otherwise `prepare` runs first, with one thread for each entry. It copies the table from its parameters to the device,
computes the entry's values and stores its cells, so that no block races with a cell's update. A memcpy would either
wait for the stream or need a pinned source that stays alive. `fold`, with one block an entry, finishes the reductions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opforge.compiler.codegen import lowering
from opforge.compiler.codegen.formats import Machine
from opforge.compiler.codegen.gpu_schedules import Block, Schedule
from opforge.compiler.codegen.ir import FALSE, NULL, Module, Register, constant, i64, pointer_to
from opforge.compiler.codegen.job import Entry, Job, Offsets, word_at
from opforge.compiler.codegen.lowering import Values
from opforge.compiler.codegen.warps import across_team, special
from opforge.compiler.language.graph import Graph, Node

DRIVER_FUNCTIONS = ("cuLaunchKernel", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")
PARAMETER_WORDS = 512
"""What a launch's parameters can hold. The host's job is followed by this much, which the driver may read."""

_FOLD_THREADS = 256
_REGISTERS = 1 << 16
"""Those of a multiprocessor."""
_MOST_ENTRIES_PER_PREPARE = 128
_JOB = Register("ptr", "%job")


def can_inline(graph: Graph) -> bool:
    """Whether a single entry needs no `prepare`."""
    return not (graph.reductions or graph.device_scalars or any(layout.per_entry for layout in graph.tensors.values()))


class Program(NamedTuple):
    """Everything that decides the code for a GPU."""

    graph: Graph
    schedule: Schedule
    alignments: tuple[int, ...]
    is_inline: bool

    @property
    def kept(self) -> list[Node]:
        """The values that `work` finds behind its entry, in 32 bits each."""
        return [node for node in self.graph.broadcast if node.op != "constant"]

    @property
    def device_entry_words(self) -> int:
        return Offsets.of(self.graph).entry_words + -(-len(self.kept) // 2)

    @property
    def entries_per_prepare(self) -> int:
        offsets = Offsets.of(self.graph)
        return min((PARAMETER_WORDS - offsets.table - 1) // offsets.entry_words, _MOST_ENTRIES_PER_PREPARE)

    @property
    def kernels(self) -> list[str]:
        wanted = {"prepare": not self.is_inline, "work": self.graph.passes, "fold": self.graph.reductions}
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def table_bytes(self, entries: int) -> int:
        """The device's table is followed by a copy of its first blocks, close together for the search."""
        return 0 if self.is_inline else 8 * entries * (self.device_entry_words + 1)


def generate(program: Program, machine: Machine) -> str:
    module, graph, offsets = Module(), program.graph, Offsets.of(program.graph)
    job = _by_value(_JOB, offsets.table + program.is_inline * program.device_entry_words)
    if "prepare" in program.kernels:
        first, entries = Register("ptr", "%first"), Register("ptr", "%entries")
        chunk = _by_value(entries, program.entries_per_prepare * offsets.entry_words)
        with module.function("ptx_kernel void @prepare", job, _by_value(first, 1), chunk) as f:
            _emit_prepare(program, Job(f, _JOB, graph, machine), f.load("i64", first), entries)
    if "work" in program.kernels:
        with module.function("ptx_kernel void @work", job, attributes="convergent") as f:
            _emit_work(program, Job(f, _JOB, graph, machine))
        # Without this the driver may take more registers than a block of this size can have, and refuse to launch it.
        threads, registers = program.schedule.threads, program.schedule.most_registers
        blocks = f', !"minctasm", i32 {_REGISTERS // (threads * registers)}' if registers else ""
        module.add(f'!nvvm.annotations = !{{!0}}\n!0 = !{{ptr @work, !"maxntidx", i32 {threads}{blocks}}}')
    if "fold" in program.kernels:
        with module.function("ptx_kernel void @fold", job, attributes="convergent") as f:
            _emit_fold(program, Job(f, _JOB, graph, machine))
    return str(module)


def _by_value(pointer: Register, words: int) -> Register:
    return Register(f"ptr byval([{words} x i64]) align 8", pointer.name)


def _on_device(program: Program, job: Job, number: Register) -> Register:
    table = job.field("table_copy", job.machine.pointer)
    return job.f.offset(table, f"[{program.device_entry_words} x i64]", number)


def _first_block(program: Program, job: Job, number: Register) -> Register:
    return job.f.offset(_on_device(program, job, job.field("entries")), "i64", number)


def _kept_slots(program: Program, job: Job, entry: Register) -> dict[Node, Register]:
    behind = job.f.offset(entry, "i64", job.offsets.entry_words)
    return {node: job.f.offset(behind, "i32", number) for number, node in enumerate(program.kept)}


def _keep(program: Program, entry: Entry, values: Values, target: Register) -> None:
    f, narrowed = entry.f, entry.narrow(values)
    for node, slot in _kept_slots(program, entry.job, target).items():
        f.store(f.cast("zext", narrowed[node], "i32") if node.kind == "bool" else narrowed[node], slot)


def _emit_prepare(program: Program, job: Job, first: Register, entries: Register) -> None:
    f, words = job.f, job.offsets.entry_words
    number, source = f.op("add", first, special(f, "tid")), f.offset(entries, f"[{words} x i64]", special(f, "tid"))
    entry, target = Entry(job, source), _on_device(program, job, number)
    for index in range(words):
        f.store(word_at(f, source, index), f.offset(target, "i64", index))
    f.store(entry.field("first_block"), _first_block(program, job, number))
    values = entry.evaluate()
    _keep(program, entry, values, target)
    entry.store_cells(values)


def _emit_work(program: Program, job: Job) -> None:
    f, block = job.f, special(job.f, "ctaid")
    if program.is_inline:
        entry = job.entry(0)
    else:
        number = job.find(block, lambda number: f.load("i64", _first_block(program, job, number)))
        entry = Entry(job, _on_device(program, job, number))
        block = f.op("sub", block, entry.field("first_block"))
    broadcast = {node: lowering.literal(node, "float") for node in job.graph.broadcast if node.op == "constant"}
    for node, slot in _kept_slots(program, job, entry.pointer).items():
        kept = f.load("float" if node.kind == "real" else "i32", slot)
        broadcast[node] = f.op("icmp ne", kept, 0) if node.kind == "bool" else kept
    # A branch frees the registers in which each thread would hold the old values until it stores.
    is_idle = broadcast[idle] if (idle := job.graph.idle_when) else FALSE
    with f.when(f.op("xor", is_idle, 1)):
        Block(entry, broadcast | ({idle: FALSE} if idle else {}), block, program.schedule, program.alignments).emit()


def _emit_fold(program: Program, job: Job) -> None:
    f, thread = job.f, special(job.f, "tid")
    entry, reduces = Entry(job, _on_device(program, job, special(f, "ctaid"))), list(job.graph.reductions.values())
    (first, end), totals = entry.blocks(), [f.variable(lowering.identity(reduce, "double")) for reduce in reduces]
    with f.loop(f.op("add", first, thread), end, _FOLD_THREADS) as block:
        for number, (reduce, total) in enumerate(zip(reduces, totals, strict=True)):
            partial = f.load("double", job.partial(number, block))
            total.set(lowering.combine(f, reduce, total.get(), partial, job.machine))
    results = across_team(job, _FOLD_THREADS, _FOLD_THREADS, reduces, [total.get() for total in totals])
    with f.when(f.op("icmp eq", thread, 0)):
        for number, result in enumerate(results):
            f.store(result, entry.result(number))


def generate_launcher(program: Program, kernels: Sequence[int], context: int, driver: Sequence[int]) -> str:
    """The host's `run`, which returns the driver's status. It takes the handles and `DRIVER_FUNCTIONS` as addresses."""
    module, (launch, get_context, push_context, pop_context) = Module(), map(pointer_to, driver)
    with module.function("internal i32 @launch_all", _JOB) as f:
        job = Job(f, _JOB, program.graph, Machine(half=False))
        _emit_launches(program, job, launch, dict(zip(program.kernels, kernels, strict=True)))
    with module.function("i32 @run", _JOB) as f:
        # The thread may have another device's context current, or none yet.
        current = f.variable(i64(0))
        f.call("i32", get_context, current.pointer)
        is_foreign = f.op("icmp ne", current.get(), context)
        with f.when(is_foreign):
            status = f.call("i32", push_context, i64(context))
            f.return_if(f.op("icmp ne", status, 0), status)
        status = f.call("i32", "@launch_all", _JOB)
        with f.when(is_foreign):
            f.call("i32", pop_context, current.pointer)
        f.do(f"ret {status}")
    return str(module)


def _emit_launches(program: Program, job: Job, function: str, kernels: dict[str, int]) -> None:
    f, entries, blocks = job.f, job.field("entries"), job.field("blocks")

    def launch(name: str, grid: Register, threads: Register, *others: Register) -> None:
        parameters = f.variable(Register("[3 x ptr]", "zeroinitializer")).pointer
        for number, pointer in enumerate((_JOB, *others)):
            f.store(pointer, f.offset(parameters, "ptr", number))
        one, no_shared_memory = constant("i32", 1), constant("i32", 0)
        shape = f.cast("trunc", grid, "i32"), one, one, f.cast("trunc", threads, "i32"), one, one, no_shared_memory
        with f.when(f.op("icmp sgt", grid, 0)):
            status = f.call("i32", function, i64(kernels[name]), *shape, job.field("executor"), parameters, NULL)
            f.return_if(f.op("icmp ne", status, 0), status)

    if program.is_inline:
        entry = job.entry(0)
        _keep(program, entry, entry.evaluate(), entry.pointer)
    else:
        with f.loop(0, entries, program.entries_per_prepare) as first:
            count = f.least(f.op("sub", entries, first), i64(program.entries_per_prepare))
            launch("prepare", i64(1), count, f.variable(first).pointer, job.entry(first).pointer)
    if "work" in kernels:
        launch("work", blocks, i64(program.schedule.threads))
    if "fold" in kernels:
        launch("fold", entries, i64(_FOLD_THREADS))
    f.do("ret i32 0")
