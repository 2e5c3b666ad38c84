"""Leave a torch or a DeepSpeed that is too old for our ops exactly as it was."""

from __future__ import annotations

import functools
import importlib
import logging
import sys

from opforge.host import supported

_log = logging.getLogger("opforge")


def _deepspeed_version() -> str:
    try:
        # `deepspeed.__version__` is set only after the builders have been used.
        return str(importlib.import_module("deepspeed.git_version_info_installed").version)
    except (AttributeError, ImportError):
        # A source checkout that was never installed.
        return ""


@functools.cache
def has_early_fastgen() -> bool:
    """Before 0.14, FastGen's kernels and models have other arguments. They stay DeepSpeed's own."""
    return supported.is_older(_deepspeed_version(), "0.14")


def may_patch(module: str) -> bool:
    """If not, this says why, at the end of `import deepspeed` or when the Trainer would get our optimizer."""
    versions = {"torch": getattr(sys.modules.get("torch"), "__version__", "")}
    if module.startswith(("deepspeed", "op_builder")):
        versions["deepspeed"] = _deepspeed_version()
    upgrades = supported.upgrades(versions)
    if upgrades and module == "transformers.trainer":
        raise ImportError(f"OPFORGE_OPTIMIZER is set, but to use it you must upgrade {' and '.join(upgrades)}")
    if upgrades and module == "deepspeed":
        _log.warning(
            "opforge leaves DeepSpeed unchanged, so it will compile its own ops. For opforge's, upgrade %s. "
            "OPFORGE_DISABLE=1 hides this warning.",
            " and ".join(upgrades),
        )
    return not upgrades
