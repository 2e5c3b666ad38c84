"""Make virtual environments, and run the tests in them."""

import hashlib
import os
import subprocess
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENVS = ROOT / ".venvs"
TORCH = "torch==2.13.0"
# The newest releases of these have no wheel for an old glibc, where pip must take older ones.
# DeepSpeed's source package does not install on Windows.
NO_COMPILING = "--only-binary=llvmlite,numpy" + ",deepspeed" * (os.name == "nt")
# Bytecode for all of torch and transformers takes up to a minute, and little of it is ever imported.
QUICKLY = ("--quiet", "--no-compile")


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def pip_install(python, *arguments):
    """Install so that DeepSpeed's setup.py compiles nothing and looks for no nvcc.

    It compiles if a DS_BUILD_* variable says so, and looks for nvcc if it can import torch, which an
    isolated build cannot.
    """
    env = {name: value for name, value in os.environ.items() if not name.startswith("DS_BUILD_")}
    # pip reads this variable the wrong way round: 1 turns isolation on.
    env |= {"DS_BUILD_OPS": "0", "PIP_NO_BUILD_ISOLATION": "1"}
    run(python, "-m", "pip", "install", "--use-pep517", NO_COMPILING, *arguments, env=env, cwd=ROOT)


def ensure(marker, install, *requirements):
    """Install unless the marker says that this has been done for the same requirements."""
    digest = hashlib.sha256(repr((requirements, ROOT, (ROOT / "pyproject.toml").read_text())).encode()).hexdigest()
    if not marker.exists() or marker.read_text() != digest:
        print("Installing", *requirements, flush=True)
        install(*requirements)
        marker.write_text(digest)


def environment(extra="dev", folder=ROOT / ".venv", pins=(TORCH,)):
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.with_name("pip.exe" if os.name == "nt" else "pip").exists():
        venv.create(folder, with_pip=True)
    project = f".[{extra}]" if extra else "."
    ensure(folder / f"installed-{extra}", lambda *names: pip_install(python, *QUICKLY, *names), *pins, "-e", project)
    return python


def overlay(python, requirement, *companions):
    """Variables that put another release of one package, and what that needs, ahead of the environment's own."""
    folder = VENVS / requirement.replace("==", "-")
    options = (*QUICKLY, "--no-deps", "--upgrade", "--target", folder)
    ensure(folder / "installed", lambda *names: pip_install(python, *options, *names), requirement, *companions)
    return os.environ | {"PYTHONPATH": str(folder)}


def pytest(python, *arguments, env=None):
    """`python` is a path, or the words of a command."""
    workers = ("--numprocesses", min(os.cpu_count() or 1, 4), "--dist", "loadgroup")
    # Idle OpenMP threads would spin on the cores that the other workers need.
    env = {"OMP_WAIT_POLICY": "PASSIVE", **(env or os.environ)}
    run(
        *(python if isinstance(python, list) else [python]),
        "-m",
        "pytest",
        "-q",
        *workers,
        *arguments,
        cwd=ROOT,
        env=env,
    )
