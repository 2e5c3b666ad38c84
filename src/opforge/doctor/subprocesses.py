"""Run a program that may be missing, crash or hang, and say what became of it."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_KEPT_BYTES = 1 << 20
_WINDOWS_CRASH = 0xC0000000


class Outcome(NamedTuple):
    ok: bool
    output: str
    """Both streams, and then a line of ours if the program did not exit by itself."""

    def decisive_line(self) -> str:
        lines = [line.strip() for line in self.output.splitlines() if line.strip()] or ["(no output)"]
        if "Traceback (most recent call last)" in self.output:
            return lines[-1][:300]
        return next((line for line in lines if re.search(r"\b(error|fatal)\b", line, re.I)), lines[-1])[:300]


def run(command: Sequence[str | Path], scratch: Path, env: Mapping[str, str], seconds: float) -> Outcome:
    """The program starts in `scratch`, and its temporary files and caches go there."""
    env = dict(env) | dict.fromkeys(("TMPDIR", "TRITON_CACHE_DIR", "TRITON_HOME"), str(scratch))
    env |= {"LANGUAGE": "en", "CUDA_CACHE_DISABLE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    for name in env.keys() & {"PATH", "PYTHONPATH"}:
        env[name] = os.pathsep.join(map(os.path.abspath, filter(None, env[name].split(os.pathsep))))
    # A file, because a grandchild could keep a pipe open for ever.
    with tempfile.TemporaryFile(dir=scratch) as output:
        try:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=scratch, env=env
            )
        except OSError as error:
            return Outcome(False, f"{type(error).__name__}: {error}")
        try:
            ending = _ending(command[0], child.wait(seconds))
        except subprocess.TimeoutExpired:
            ending = f"\nerror: {command[0]} did not finish in {seconds:g} s"
        finally:
            _kill_process_tree(child)
        output.seek(0)
        return Outcome(child.returncode == 0, output.read(_KEPT_BYTES).decode(errors="replace") + ending)


def _ending(program: str | Path, status: int) -> str:
    if status >= _WINDOWS_CRASH:
        return f"\nerror: {program} died with status {status:#X}"
    if status >= 0:
        return ""
    return f"\nerror: {program} died. Caught signal {-status} ({signal.strsignal(-status)})"


def _kill_process_tree(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(child.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        child.kill()
        child.wait()
