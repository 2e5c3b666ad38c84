"""Look at generated code, and switch off parts of the runtime."""

import contextlib
import sys

from opforge.compiler.codegen import cpu as cpu_codegen
from opforge.compiler.codegen import gpu
from opforge.compiler.runtime import cpu, cuda, llvm


def cpu_assembly(graph, target):
    return llvm.assembly(cpu_codegen.generate(graph, cpu.machine(target), openmp=4096), target)


def ptx_of(graph, group_size, capability, entries=1):
    """For aligned tensors."""
    return cuda.assemble(
        gpu.generate(cuda.program(graph, group_size, entries, []), cuda.machine(capability)), capability
    )


@contextlib.contextmanager
def without_openmp():
    """As in a forked child."""
    parallel, cpu.openmp[0] = cpu.openmp[0], None
    try:
        yield
    finally:
        cpu.openmp[0] = parallel


@contextlib.contextmanager
def python_calls():
    """The names of the functions, Python's or C's, that Python code calls in here."""
    calls = []

    def note(frame, event, function):
        if event in ("call", "c_call"):
            calls.append(frame.f_code.co_name if event == "call" else function.__name__)

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
