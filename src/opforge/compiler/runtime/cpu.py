"""Compile a graph for this processor, to run on threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from opforge.compiler.codegen import cpu
from opforge.compiler.codegen.formats import Machine
from opforge.compiler.codegen.job import FIELDS
from opforge.compiler.language.graph import Graph
from opforge.compiler.runtime import llvm
from opforge.compiler.runtime.kernel import Kernel, debug
from opforge.host import cores, signals, threads

# For fewer elements, waking the other threads takes longer than the work.
_OPENMP_FROM, _PYTHON_THREADS_FROM = 1 << 13, 1 << 19

# On Windows a name finds the library that torch has loaded. Elsewhere a search also covers a library's dependencies.
_OPENMP_LIBRARY = {
    "win32": "libiomp5md.dll",
    "darwin": str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.dylib"),
}.get(sys.platform, str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))

openmp = (ctypes.c_void_p * len(cpu.OPENMP_FUNCTIONS))()
"""From the runtime that torch itself uses, because a second pool would compete with its spinning threads."""


def _addresses(library: ctypes.CDLL, names: Sequence[str]) -> list[int]:
    return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]


@functools.cache
def _find_openmp() -> object:
    """Return what must stay alive."""
    adapter = None
    try:
        library = ctypes.CDLL(_OPENMP_LIBRARY)
        parallel, *others = cpu.OPENMP_FUNCTIONS
        if hasattr(library, parallel):
            start = _addresses(library, [parallel])
        else:
            source = cpu.generate_parallel(*_addresses(library, cpu.INTEL_OPENMP_FUNCTIONS))
            start = [(adapter := llvm.load(source, llvm.host(), ["parallel"])).addresses["parallel"]]
        openmp[:] = [*start, *_addresses(library, others)]
    except (OSError, AttributeError):
        return None
    if hasattr(os, "register_at_fork"):
        # In a forked child, libgomp would wait for threads that are not there.
        os.register_at_fork(after_in_child=lambda: openmp.__setitem__(0, None))
    return adapter


# On Windows this compiles, so it waits until llvmlite is known to work.
if sys.platform != "win32":
    _find_openmp()
target = llvm.host
_team = threading.local()
"""`binding` has the cores and the size that this thread's OpenMP team was last given."""


@contextlib.contextmanager
def on_callers_cores(most: int) -> Iterator[None]:
    """`cores.within_affinity`, with the OpenMP team moved there: its threads keep the cores that they began with."""
    with cores.within_affinity(most) as count:
        if count > 1 and (parallel := openmp[0]) and hasattr(os, "sched_getaffinity"):
            allowed = os.sched_getaffinity(0)
            if getattr(_team, "binding", None) != (allowed, count):
                _bind_team(parallel, allowed, count)
                _team.binding = allowed, count
        yield


def _bind_team(parallel: int, allowed: set[int], count: int) -> None:
    def bind(_: object) -> None:
        # Some sandboxes forbid it, and then the caller has not been bound either.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, allowed)

    member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    run_team = ctypes.CFUNCTYPE(None, member, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(parallel)
    with signals.Deferred():
        run_team(member(bind), None, count, 0)


def machine(target: llvm.Target) -> Machine:
    is_x86 = target.triple.startswith("x86_64")
    return Machine(half=target.has("f16c") or not is_x86, prefetch_bytes=1024 if is_x86 else 0)


def describe() -> str:
    own = target()
    names = [name.upper() for name in ("avx512f", "avx2", "avx") if own.has(name)]
    instructions = [*names, "SSE2" if own.triple.startswith("x86_64") else "NEON"][0]
    count = cores.thread_counter()()
    return f"compiled for the CPU ({instructions}, {count} thread{'s' * (count > 1)})"


@functools.cache
def _compile(graph: Graph, target: llvm.Target) -> llvm.Library:
    _find_openmp()
    source = cpu.generate(graph, machine(target), ctypes.addressof(openmp))
    debug(f"{graph.name}: IR for {target.cpu}", source)
    return llvm.load(source, target, ("run", "work", "finish"))


def kernel(graph: Graph, group_size: int) -> Kernel:
    library, block_size = _compile(graph, target()), cpu.block_size(graph, group_size)
    recover = functools.partial(_run_without_openmp, library)
    long_from = -(-_OPENMP_FROM // block_size)
    return Kernel(library.addresses["run"], library, block_size, cores.thread_counter(), long_from, recover)


def _run_without_openmp(library: llvm.Library, status: int, job: bytes) -> None:
    fields, number = dict(zip(FIELDS, memoryview(job).cast("Q"), strict=False)), ctypes.c_int64
    count = fields["executor"] if fields["blocks"] * fields["block_size"] >= _PYTHON_THREADS_FROM else 1
    # Calls through CFUNCTYPE release the GIL.
    work = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, number, number)(library.addresses["work"])
    counter = number()
    with signals.Deferred():
        threads.run_on_each(lambda thread: work(job, ctypes.byref(counter), thread, count), count)
        ctypes.CFUNCTYPE(None, ctypes.c_char_p)(library.addresses["finish"])(job)
