"""Compile, link and load tiny files with torch's flags."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from opforge.doctor import subprocesses
from opforge.doctor.findings import Facts, Finding, finding
from opforge.doctor.logs.explain import causes_in
from opforge.doctor.toolchain.build_setup import Setup
from opforge.host.supported import numbers

Settings = Mapping[str, str]
"""Changes to the environment."""

ASKING_SECONDS = 10
BUILDING_SECONDS = 120

_CXX = """
#include <numeric>
#include <string>
#include <vector>
#if HAS_TORCH
#include <c10/util/Exception.h>
#endif
extern "C" int probe(int count) {
    std::vector<int> ones(count);
#pragma omp parallel for
    for (int i = 0; i < count; i++) ones[i] = 1;
#if HAS_TORCH
    try { TORCH_CHECK(count < 0, std::to_string(count)); } catch (const c10::Error&) {}
#endif
    return std::accumulate(ones.begin(), ones.end(), 0);
}
"""
# Known faults of nvcc show in these headers.
_CUDA = """
#if HAS_TORCH && HAS_PYTHON
#include <pybind11/pybind11.h>
#endif
#include <cmath>
#include <functional>
#include <string>
#include <cuda_runtime.h>
#include <thrust/complex.h>
__global__ void fill(float* values) { values[threadIdx.x] = 1; }
extern "C" int probe(int count) { int version; return cudaRuntimeGetVersion(&version) == -1 ? 0 : count; }
"""
_AIO = "#include <libaio.h>\nint main(int count, char**) { return count > 9 ? io_submit(0, 0, 0) : 0; }\n"
# Shutting torch down would take as long as the rest.
_LOAD = """
import ctypes, os, sys
if (answer := ctypes.CDLL(sys.argv[1]).probe(42)) != 42:
    print(f"error: a test program was built and loaded, but gave a wrong answer: {answer} for 42", flush=True)
os._exit(answer != 42)
"""


class Prober:
    """Each probe returns what it found wrong."""

    def __init__(self, setup: Setup, scratch: Path) -> None:
        self.setup, self._scratch = setup, scratch

    def _run(self, command: Sequence[str | Path], settings: Settings, seconds: float) -> subprocesses.Outcome:
        return subprocesses.run(command, self._scratch, {**os.environ, **settings}, seconds)

    def _steps(self, commands: Sequence[Sequence[str | Path]], settings: Settings, facts: Facts) -> list[Finding]:
        for command in commands:
            outcome = self._run(command, settings, BUILDING_SECONDS)
            if not outcome.ok:
                return self._findings_for(outcome, facts)
        return []

    def _findings_for(self, outcome: subprocesses.Outcome, facts: Facts) -> list[Finding]:
        """Nothing is wrong with our files, so a failure that we cannot name is the toolchain's."""
        facts = {**self.setup.facts, **facts}
        found = [each.without_line(str(self._scratch)) for each in causes_in(outcome.output, facts)]
        return found or [finding("toolchain-damaged", outcome.decisive_line(), facts).without_line(str(self._scratch))]

    def _write(self, name: str, source: str) -> str:
        (self._scratch / name).write_text(source)
        return name

    def _flags(self, *headers: str) -> list[str]:
        setup = self.setup
        folders = [*setup.torch_headers, *headers, setup.python_headers]
        return [
            f"-std=c++{setup.standard}",
            f"-DHAS_TORCH={int(bool(setup.torch))}",
            f"-DHAS_PYTHON={int(setup.has_python_headers)}",
            *setup.defines,
            *(part for folder in folders if folder != "/usr/include" for part in ("-isystem", folder)),
        ]

    def _preprocess(self, header: str, settings: Settings, *folders: str) -> list[str]:
        """Compiling torch's large headers would take half a minute; this finds what is missing or refused."""
        source = self._write("headers.cpp", f"#include <{header}>\n")
        return [*compiler_of(settings), *self._flags(*folders), "-E", source, "-o", "headers.ii"]

    def _load(self) -> list[str]:
        # Importing torch first decides which libstdc++ and CUDA run-time the process has.
        return [sys.executable, "-c", "import torch" * bool(self.setup.torch) + _LOAD, "./probe.so"]

    def compiler_version(self, compiler: Sequence[str], settings: Settings) -> str | None:
        outcome = self._run([*compiler, "-dumpfullversion", "-dumpversion"], settings, ASKING_SECONDS)
        return match[0] if outcome.ok and (match := re.match(r"\d+(\.\d+)*", outcome.output)) else None

    def toolkit_version(self, home: str | Path) -> str | None:
        outcome = self._run([Path(home, "bin", "nvcc").absolute(), "-V"], {}, ASKING_SECONDS)
        return match[1] if (match := re.search(r"release (\d+\.\d+)", outcome.output)) else None

    def ninja(self, settings: Settings) -> list[Finding]:
        outcome = self._run(["ninja", "--version"], settings, ASKING_SECONDS)
        return [] if outcome.ok else [finding("ninja-missing", outcome.decisive_line(), self.setup.facts)]

    def python_headers(self) -> list[Finding]:
        if self.setup.has_python_headers:
            return []
        return [finding("python-headers-missing", f"{self.setup.python_headers} has no Python.h", self.setup.facts)]

    def cxx(self, settings: Settings) -> list[Finding]:
        setup, compiler = self.setup, compiler_of(settings)
        if not shutil.which(compiler[0], path=settings.get("PATH")):
            return [finding("cxx-compiler-missing", f"{compiler[0]} was not found", setup.facts)]
        if not (asked := self._run([*compiler, "--version"], settings, ASKING_SECONDS)).ok:
            return self._findings_for(asked, {})
        libraries = [f"-L{setup.torch_libraries}", "-lc10"] if setup.torch else []
        source = self._write("probe.cpp", _CXX)
        commands = [[*compiler, *self._flags(), "-fPIC", "-fopenmp", "-shared", source, *libraries, "-o", "probe.so"]]
        if setup.torch and setup.has_python_headers:
            commands.append(self._preprocess("torch/extension.h", settings))
        version = self.compiler_version(compiler, settings)
        return self._steps([*commands, self._load()], settings, {"cxx": version} if version else {})

    def toolkit(self, settings: Settings) -> list[Finding]:
        """Whether there is an nvcc of torch's major version."""
        facts, home = self.setup.facts, self.cuda_home(settings)
        if not home:
            return [finding("cuda-toolkit-missing", "CUDA_HOME is not set, and no nvcc is on PATH", facts)]
        if not os.path.isfile(nvcc := os.path.abspath(os.path.join(home, "bin", "nvcc"))):
            fault = "is a list, not one folder" if os.pathsep in home else "has no bin/nvcc"
            return [finding("cuda-home-invalid", f"CUDA_HOME ({home}) {fault}", facts)]
        if not (version := self.toolkit_version(home)):
            return self._findings_for(self._run([nvcc, "-V"], settings, ASKING_SECONDS), {})
        wanted = self.setup.torch_cuda or version
        if numbers(version)[0] != numbers(wanted)[0] and os.environ.get("DS_SKIP_CUDA_CHECK") != "1":
            return [finding("cuda-version-mismatch", f"{nvcc} is release {version}", facts | {"nvcc": version})]
        return []

    def architectures(self) -> list[Finding]:
        return (
            self._findings_for(subprocesses.Outcome(False, self.setup.arch_error), {}) if self.setup.arch_error else []
        )

    def cuda(self, settings: Settings) -> list[Finding]:
        """Needs a toolkit and a C++ compiler that have passed."""
        home = Path(self.cuda_home(settings) or "").absolute()
        headers, libraries = str(home / "include"), home / ("lib64" if (home / "lib64").exists() else "lib")
        host = ["-ccbin", cc] if (cc := settings.get("CC", os.environ.get("CC"))) else []
        nvcc = [str(home / "bin" / "nvcc"), *host, *self._flags(headers), *self.setup.nvcc_flags]
        commands = [
            [*nvcc, "--compiler-options", "-fPIC", "-c", self._write("probe.cu", _CUDA), "-o", "probe.o"],
            [*compiler_of(settings), "-shared", "probe.o", f"-L{libraries}", "-lcudart", "-o", "probe.so"],
        ]
        if any(Path(folder, "c10/cuda/impl/cuda_cmake_macros.h").exists() for folder in self.setup.torch_headers):
            commands.append(self._preprocess("ATen/cuda/CUDAContext.h", settings, headers))
        version = self.toolkit_version(home)
        return self._steps([*commands, self._load()], settings, {"nvcc": version} if version else {})

    def libaio(self, settings: Settings) -> list[Finding]:
        """Needs a C++ compiler that has passed."""
        flags = [part for name in ("CFLAGS", "LDFLAGS") for part in _words(os.environ.get(name, ""))]
        command = [*compiler_of(settings), self._write("aio.cpp", _AIO), *flags, "-laio", "-o", "aio"]
        outcome = self._run(command, settings, BUILDING_SECONDS)
        return [] if outcome.ok else [finding("libaio-missing", outcome.decisive_line(), self.setup.facts)]

    def cuda_home(self, settings: Settings) -> str | None:
        return settings.get("CUDA_HOME") or self.setup.cuda_home or os.environ.get("CUDA_HOME")


def compiler_of(settings: Settings) -> list[str]:
    value = settings.get("CXX", os.environ.get("CXX", "c++"))
    program, *arguments = [value] if shutil.which(value) else _words(value) or [value]
    return [os.path.abspath(program) if os.sep in program else program, *arguments]


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return [text]
