"""A toolchain made of links and shims in a folder, for a test to break."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import processes

needs_a_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler to break")

# Trying this machine's real compilers takes seconds, and is not what most tests are about.
NO_OTHER_COMPILERS = "import opforge.doctor.toolchain.discovery as discovery; discovery.compilers = list\n"

_TINY = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", nullptr, -1};
PyMODINIT_FUNC PyInit_tiny() {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", 42);
    return module;
}
"""
_PRETENDING = """
import sys
def pretend(event, arguments):
    if event == "import" and arguments[0] == "torch.utils.cpp_extension":
        import torch
        torch.version.cuda, torch.cuda._is_compiled = {0!r}, lambda: bool({0!r})
        torch.cuda.is_available, torch.cuda.device_count = lambda: False, lambda: 0
sys.addaudithook(pretend)
"""
_STAND_IN_NVCC = """
[ "$1" = -V ] && echo "Cuda compilation tools, release {version}, V{version}.1" && exit
for word; do
    case "$previous" in
        -c) source=$word;; -o) object=$word;; -isystem) includes="$includes -I$word";; -MF) : > "$word";;
    esac
    previous=$word
done
[ "$source" = probe.cu ] && echo 'extern "C" int probe(int count) {{ return count; }}' > probe.cu
exec {compiler} -fPIC $includes -x c++ -c "$source" -o "$object"
"""


class Machine:
    def __init__(self, folder, real_torch=False):
        self.folder, self.bin, self.cache = folder, folder / "bin", folder / "cache"
        self.compiler = shutil.which("c++")
        for name in ("bin", "home", "tmp", "site"):
            (folder / name).mkdir()
        for tool in ("sh", "as", "ld", "c++", "gcc", "which", "sleep"):
            (self.bin / tool).symlink_to(shutil.which(tool))
        (self.bin / "ninja").symlink_to(shutil.which("ninja", path=Path(sys.executable).parent))
        self.source = folder / "tiny.cpp"
        self.source.write_text(_TINY)
        self.settings = {"PATH": self.bin, "TORCH_EXTENSIONS_DIR": self.cache, "CUDA_HOME": ""}
        self.settings |= {"HOME": folder / "home", "XDG_CACHE_HOME": "", "TMPDIR": folder / "tmp"}
        # DeepSpeed imports transformers, whose old releases would write to the working directory.
        self.settings["HF_HOME"] = folder.parent / "huggingface"
        # A CUDA build of torch would bring this machine's own toolkits into every report.
        if not real_torch:
            self.at_start_up(_PRETENDING.format(None))

    def shim(self, path, script):
        path = self.bin / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def at_start_up(self, code):
        with (self.folder / "site" / "sitecustomize.py").open("a") as file:
            print(code, file=file)
        self.settings["PYTHONPATH"] = f"{self.folder / 'site'}:{processes.environment()['PYTHONPATH']}"

    def use_cuda_source(self):
        self.source = self.source.rename(self.source.with_suffix(".cu"))

    def pretend_torch_has_cuda(self, version):
        if not processes.deepspeed_is_at_least("0.20"):
            pytest.skip("older releases clear TORCH_CUDA_ARCH_LIST, and then need a GPU")
        self.at_start_up(_PRETENDING.format(version))
        self.settings |= {"TORCH_CUDA_ARCH_LIST": "8.0", "CUDA_VISIBLE_DEVICES": ""}
        # In a CUDA build of torch, this header includes ones that our stand-in toolkits lack.
        (header := self.folder / "include" / "ATen" / "cuda" / "CUDAContext.h").parent.mkdir(parents=True)
        header.touch()
        self.settings["CPATH"] = header.parents[2]
        self.use_cuda_source()

    def toolkit(self, version):
        """Its nvcc hands the work to the C++ compiler."""
        home = self.folder / f"cuda-{version}"
        self.shim(home / "bin" / "nvcc", _STAND_IN_NVCC.format(version=version, compiler=self.compiler))
        (home / "lib64").mkdir()
        for library in ("cudart", "c10_cuda", "torch_cuda"):
            (home / "lib64" / f"lib{library}.a").write_bytes(b"!<arch>\n")
        return home

    def run(self, *arguments, **settings):
        return processes.run(*arguments, check=False, **self.settings | settings)

    def report(self, *flags, **settings):
        result = self.run("-m", "opforge", "report", "--json", *flags, **settings)
        report = json.loads(result.stdout[result.stdout.index("{") :])
        assert result.returncode == (not report["ok"])
        return report

    def build(self, **settings):
        return self.run(processes.SCRIPTS / "build_op.py", self.source, **settings)

    def start_build(self, **settings):
        return subprocess.Popen(
            [sys.executable, processes.SCRIPTS / "build_op.py", self.source],
            env=processes.environment(**self.settings | settings),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )


def cause_ids(report):
    return [cause["id"] for cause in report["causes"]]
