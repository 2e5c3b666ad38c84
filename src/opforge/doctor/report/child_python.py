"""Ask torch and DeepSpeed about themselves in a fresh Python, whose crash or hang cannot end the report."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opforge import ops
from opforge.doctor import subprocesses
from opforge.doctor.toolchain import build_setup
from opforge.doctor.toolchain.op_builders import all_builders, needs_cuda
from opforge.host import supported

Answers = Iterator[tuple[str, Any]]

SECONDS = 90

# Whether the hook was there must be noted before importing us, which installs it.
_START = """
import sys
hooked = "opforge" in sys.modules
sys.path.append(sys.argv[1])
from opforge.doctor.report import child_python
child_python.answer(hooked, *sys.argv[2:])
"""


class Reply(NamedTuple):
    answers: dict[str, Any]
    """All that was answered before any failure."""
    outcome: subprocesses.Outcome


def ask(topic: str, *arguments: str) -> Reply:
    with tempfile.TemporaryDirectory(prefix="opforge-") as scratch:
        (file := Path(scratch, "answers")).touch()
        command = [sys.executable, "-c", _START, str(Path(__file__).parents[3]), str(file), topic, *arguments]
        outcome = subprocesses.run(command, Path(scratch), os.environ, SECONDS)
        return Reply(dict(map(json.loads, file.read_text().splitlines())), outcome)


def answer(hooked: bool, file: str, topic: str, *arguments: str) -> None:
    answers = _about_torch(*arguments) if topic == "torch" else _about_deepspeed(hooked, *arguments)
    with open(file, "w") as output:
        for pair in answers:
            print(json.dumps(pair), file=output, flush=True)
    # Shutting torch down takes a second, and tells nothing.
    os._exit(0)


def _is_installed(name: str) -> bool:
    return (spec := importlib.util.find_spec(name)) is not None and spec.origin is not None


def _about_torch(*wanted: str) -> Answers:
    yield "installed", (installed := _is_installed("torch"))
    if not installed:
        return
    import torch

    yield "version", torch.__version__
    if not supported.upgrades({"torch": torch.__version__}):
        yield from _about_our_ops()
    if "setup" in wanted:
        yield "setup", dataclasses.asdict(build_setup.from_torch())


def _about_our_ops() -> Answers:
    import torch

    from opforge.doctor.report import self_tests

    accelerator = "cuda" if torch.cuda.is_available() and os.environ.get("DS_ACCELERATOR") != "cpu" else "cpu"
    for name in ops.SERVED:
        try:
            yield name, (True, self_tests.check(name, accelerator))
        except Exception as error:
            yield name, (False, f"{type(error).__name__}: {error}")


def _about_deepspeed(hooked: bool, *needed: str) -> Answers:
    yield "hooked", hooked
    yield "installed", (installed := _is_installed("deepspeed"))
    if not installed:
        return
    import deepspeed

    yield "version", deepspeed.__version__
    # Those have no accelerators, and no list of builders.
    if supported.is_older(deepspeed.__version__, "0.8"):
        return
    from deepspeed.accelerator import get_accelerator
    from deepspeed.git_version_info import installed_ops

    yield "accelerator", get_accelerator().device_name()
    described = {}
    for name, builder in all_builders().items():
        is_served = getattr(builder, "served_by_opforge", None)
        described[name] = {
            "served": bool(is_served and is_served()),
            "patched": is_served is not None,
            "prebuilt": bool(installed_ops.get(name)),
            "needs_cuda": needs_cuda(builder),
            "refusal": _refusal(builder) if name in needed else None,
        }
    yield "builders", described


def _refusal(builder: Any) -> str | None:
    return None if builder.is_compatible(False) else builder.error_log or "DeepSpeed's own check refuses it"
