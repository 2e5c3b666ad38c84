"""Pythons of other platforms, which run under Wine or QEMU. They come from conda-forge, their packages from PyPI."""

import os
import platform
import shutil

from devtools.environments import ROOT, TORCH, VENVS, ensure, environment, run

PYTHON = "3.11"
_FOR_TESTS = ("pytest-xdist", "hypothesis", "numpy")
# Later releases are built with a Rust that needs bcryptprimitives.dll.
_FOR_WINE_8 = ("pydantic==2.7.1", "safetensors==0.4.3", "tokenizers==0.19.1", "transformers==4.43.4", "accelerate")


class MissingTool(Exception):
    """The step is skipped, and this says why."""


def _tool(source, *names):
    if platform.system() != "Linux" or platform.machine() != "x86_64":
        raise MissingTool("needs x86-64 Linux")
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        raise MissingTool(f"needs {names[0]}, from {source}")
    return found


def _foreign_python(conda_platform, wheel_platform, site_packages, conda_packages, requirements):
    """Return its folder. Unlike pip, uv can choose wheels and dependencies for another platform."""
    micromamba, folder = _tool("conda-forge", "micromamba"), VENVS / conda_platform
    command = [environment(), "-m", "uv", "pip", "install", "--quiet", "--target", folder / site_packages]
    command += ["--python-platform", wheel_platform, "--python-version", PYTHON]

    def install(*requirements):
        create = ("create", "--yes", "--quiet", "--prefix", folder, "--platform", conda_platform)
        run(micromamba, *create, "--channel", "conda-forge", f"python={PYTHON}", *conda_packages)
        run(*command, "--requirement", ROOT / "pyproject.toml", *requirements)

    ensure(folder / "installed", install, *requirements)
    run(*command, "--no-deps", "--reinstall", ROOT)
    return folder


def windows():
    """The command that starts Windows' Python, and its variables."""
    wine = _tool("Debian's wine64 and wine", "wine64", "wine")
    requirements = (TORCH, "deepspeed==0.16.5", "expecttest", "setuptools", *_FOR_WINE_8, *_FOR_TESTS)
    folder = _foreign_python("win-64", "x86_64-pc-windows-msvc", "Lib/site-packages", (), requirements)
    # Intel's OpenMP would ask for the NUMA layout, with a call that Wine 8 lacks.
    settings = {"WINEPREFIX": str(VENVS / "wine"), "WINEDEBUG": "-all", "KMP_AFFINITY": "disabled"}
    # NumPy needs more of the C runtime than Wine's has. A crash must end the process, and not wait in a debugger.
    settings["WINEDLLOVERRIDES"] = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;winedbg.exe=d"
    # Under Wine, Python cannot start if its output is a file.
    through_a_pipe = ["bash", "-o", "pipefail", "-c", '"$@" </dev/null 2>&1 | cat', "wine"]
    return [*through_a_pipe, wine, folder / "python.exe"], os.environ | settings


def aarch64():
    """The command that starts AArch64's Python. That cannot start another Python."""
    qemu = _tool("Debian's qemu-user-static", "qemu-aarch64-static", "qemu-aarch64")
    # Later wheels for AArch64 bring gigabytes of CUDA.
    requirements, site_packages = ("torch==2.9.1", *_FOR_TESTS), f"lib/python{PYTHON}/site-packages"
    libc = ["sysroot_linux-aarch64=2.28"]
    folder = _foreign_python("linux-aarch64", "aarch64-manylinux_2_28", site_packages, libc, requirements)
    root = folder / "aarch64-conda-linux-gnu" / "sysroot"
    return [qemu, "-cpu", "neoverse-n1", "-L", root, folder / "bin" / f"python{PYTHON}"]
