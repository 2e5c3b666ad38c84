"""Leave a torch or a DeepSpeed that is too old for our ops exactly as it was."""

from __future__ import annotations

import importlib
import logging
import sys

from opforge.host import supported

_log = logging.getLogger("opforge")


def _versions(with_deepspeed: bool) -> dict[str, str]:
    found = {"torch": getattr(sys.modules.get("torch"), "__version__", "")}
    if not with_deepspeed:
        return found
    try:
        # `deepspeed.__version__` is set only after the builders have been used.
        return found | {"deepspeed": importlib.import_module("deepspeed.git_version_info_installed").version}
    except (AttributeError, ImportError):
        # A source checkout that was never installed.
        return found


def may_patch(module: str) -> bool:
    """If not, this says why, at the end of `import deepspeed` or when the Trainer would get our optimizer."""
    upgrades = supported.upgrades(_versions(module.startswith(("deepspeed", "op_builder"))))
    if upgrades and module == "transformers.trainer":
        raise ImportError(f"OPFORGE_OPTIMIZER is set, but to use it you must upgrade {' and '.join(upgrades)}")
    if upgrades and module == "deepspeed":
        _log.warning(
            "opforge leaves DeepSpeed unchanged, so it will compile its own ops. For opforge's, upgrade %s. "
            "OPFORGE_DISABLE=1 hides this warning.",
            " and ".join(upgrades),
        )
    return not upgrades
