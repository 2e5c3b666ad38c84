"""The start-up hook. It waits for the modules that opforge patches, and patches each one as soon as it has run.

Every Python process imports this, so it imports nothing that the interpreter has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# DeepSpeed's are in the order in which they finish running.
WATCHED = (
    "op_builder.builder",
    "deepspeed.ops.op_builder.builder",
    "deepspeed.accelerator.cpu_accelerator",
    "deepspeed.ops.op_builder.all_ops",
    "deepspeed.git_version_info",
    "deepspeed.ops.transformer.transformer",
    "deepspeed.runtime.zero.muon.original_muon",
    "deepspeed.runtime.engine",
    "deepspeed.inference.v2",
    "deepspeed",
    "deepspeed.env_report",
    "deepspeed.runtime.reflow.reflow_stage3",
    "accelerate.accelerator",
    "transformers.trainer",
)


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
        # Where .pth files are not read, `import opforge` may come after `import deepspeed`.
        for name in WATCHED:
            if name in sys.modules:
                _module_has_run(sys.modules[name])


def chosen_optimizer() -> str:
    """What the user has asked the Hugging Face Trainer to build, if anything."""
    return os.environ.get("OPFORGE_OPTIMIZER", "").strip()


def _wanted(name: str) -> bool:
    # Read late, so that a script can set the variables before its imports.
    if name == "transformers.trainer" and not chosen_optimizer():
        return False
    return os.environ.get("OPFORGE_DISABLE", "").lower() in ("", "0", "false", "no", "off")


def _module_has_run(module: "ModuleType") -> None:
    # Other projects have a top-level op_builder too, and so does DeepSpeed's own setup.py.
    if _wanted(module.__name__) and ("deepspeed" in sys.modules or not module.__name__.startswith("op_builder")):
        from opforge.plugin import old_releases

        if old_releases.may_patch(module.__name__):
            from opforge.plugin import patches

            patches.apply(module)


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in WATCHED or name in self._searching or not _wanted(name):
            return None
        # Another import hook may hand the search back to us.
        self._searching.add(name)
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(name)


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _module_has_run(module)
