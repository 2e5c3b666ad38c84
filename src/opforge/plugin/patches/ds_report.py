"""Add opforge's version and ops to `ds_report`, which is what people run and paste."""

from __future__ import annotations

import atexit
import functools
import sys
from types import ModuleType

import opforge
from opforge import ops
from opforge.plugin import builders


def _print_rows() -> None:
    served = list(filter(builders.is_served, ops.SERVED))
    second = list(filter(builders.native_comes_first, served))
    rows = {
        "opforge version": opforge.__version__,
        "opforge serves, with no build": ", ".join(name for name in served if name not in second) or "no op",
        "opforge serves, if a build fails": ", ".join(second),
        "opforge leaves to OPFORGE_NATIVE": ", ".join(name for name in ops.SERVED if name in ops.asked_native()),
    }
    for name, value in rows.items():
        if value:
            print(name, "." * (33 - len(name)), value)


def patch(env_report: ModuleType) -> None:
    """The rows come last, so that the table of ops stays as scripts parse it."""
    if not (original := getattr(env_report, "debug_report", None)):
        return

    @functools.wraps(original)
    def debug_report() -> None:
        original()
        _print_rows()

    vars(env_report)["debug_report"] = debug_report


def patch_if_run_as_main() -> None:
    """`python -m deepspeed.env_report` runs the module without importing it, so the hook does not see it."""
    if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "deepspeed.env_report":
        atexit.register(_print_rows)
