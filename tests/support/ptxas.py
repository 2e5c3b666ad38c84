"""Give our PTX to NVIDIA's assembler, which is the one that the driver has."""

import contextlib
import os
import shutil
import subprocess
from unittest import mock

from opforge.compiler.codegen import gpu
from opforge.compiler.runtime import backends, cuda

# One for each generation from Pascal on, by the capability that chooses their PTX.
ARCHITECTURES = {6: (61,), 7: (70, 75), 8: (80, 86, 89, 90, 100, 120)}
_assembled = set()


def _assemble(assembler, ptx, architecture):
    command = [assembler, f"-arch=sm_{architecture}", "--output-file", os.devnull, "-"]
    result = subprocess.run(command, input=ptx, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), f"sm_{architecture}: {result.stderr}"


def assemble_if_installed(ptx):
    if assembler := shutil.which("ptxas"):
        _assemble(assembler, ptx, 80)


@contextlib.contextmanager
def assembling_new_kernels(assembler):
    """Whichever device a kernel is compiled for in here, its GPU form is assembled for every architecture.

    That is done once for each op, set of dtypes and schedule: options multiply those into thousands.
    """
    programs, compile_kernel = [], backends.kernel

    def kernel(graph, device, group_size, sizes, addresses):
        programs.append(cuda.program(graph, group_size, len(sizes), addresses))
        return compile_kernel(graph, device, group_size, sizes, addresses)

    with mock.patch.object(backends, "kernel", kernel):
        yield
    for program in programs:
        formats = frozenset(str(layout.elements) for layout in program.graph.tensors.values())
        if (key := (program.graph.name, formats, program.schedule.name)) not in _assembled:
            _assembled.add(key)
            print("assembled:", *key)
            for capability, architectures in ARCHITECTURES.items():
                ptx = cuda.assemble(gpu.generate(program, cuda.machine(capability)), capability)
                for architecture in architectures:
                    _assemble(assembler, ptx, architecture)
