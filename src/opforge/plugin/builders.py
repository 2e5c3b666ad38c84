"""Make DeepSpeed's op builders hand out our modules, and report those ops as compatible."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from opforge import ops
from opforge.plugin import old_releases

_log = logging.getLogger("opforge")

# Builders in other folders belong to other vendors' accelerators, which bring their own kernels.
_CUDA_OR_CPU_BUILDER = re.compile(r"(deepspeed\.ops\.)?op_builder(\.cpu)?\.\w+")

# Apple's GPUs have a fused_adam of their own, but their host ops are the usual C++.
_APPLE_BUILDER = re.compile(r"(deepspeed\.ops\.)?op_builder\.mps\.\w+")

# A native gds or async_io needs the symbols of these, so it gets DeepSpeed's own when it asks.
_LINKED_TO = ("async_io", "pin_memory")

_bases: list[type] = []
_wanted: ContextVar[str | None] = ContextVar("the outermost native op that is being probed or loaded", default=None)
_guarded: ContextVar[object] = ContextVar("the builder whose build is under way", default=None)
_trying_native: ContextVar[str | None] = ContextVar("the op whose native version is being tried", default=None)
_refused = dict(ops.UNAVAILABLE)
_loaded: dict[str, ModuleType] = {}
"""What each served op has turned out to be: ours or, where we cannot compile, DeepSpeed's own."""


def is_active() -> bool:
    return bool(_bases)


def _served_ops() -> dict[str, ops.Op]:
    native, is_early = ops.asked_native(), old_releases.has_early_fastgen()
    return {name: op for name, op in ops.SERVED.items() if name not in native and not (is_early and op.is_fastgens)}


def is_served(name: str) -> bool:
    """Whether DeepSpeed can get our op of this name, on the accelerator in use."""
    return _served_builder(name) is not None


def native_comes_first(name: str) -> bool:
    """For a served op: whether DeepSpeed gets ours only if its own cannot be built."""
    return bool(_obstacle(_served_builder(name)))


def gets_ours(name: str) -> bool:
    """For a served op. Where the native one comes first, this has to try that."""
    if name not in _loaded and native_comes_first(name):
        _served_builder(name).load()
    return name not in _loaded or _loaded[name].__name__.startswith("opforge.")


@contextlib.contextmanager
def patching_for(*names: str) -> Iterator[None]:
    """If a patch does not fit this release, DeepSpeed still imports, and only the ops that need it are refused."""
    try:
        yield
    except (AttributeError, KeyError) as error:
        reason = (
            f"cannot be served, because opforge's patches do not fit this release ({type(error).__name__}: {error}). "
            f"Upgrade opforge, or set OPFORGE_NATIVE={','.join(names)}"
        )
        _refused.update(dict.fromkeys(names, reason))


def warn_about_unknown_native_ops() -> None:
    if unknown := ops.asked_native() - ops.SERVED.keys():
        _log.warning(
            "OPFORGE_NATIVE has no effect on %s; the ops that opforge serves are %s",
            ", ".join(map(repr, sorted(unknown))),
            ", ".join(ops.SERVED),
        )


def _home(builder: Any) -> str:
    """The module of DeepSpeed's that the builder's class is from, or derives from."""
    return next(cls.__module__ for cls in type(builder).__mro__ if "op_builder." in cls.__module__)


def _is_for_cuda_or_cpu(builder: Any) -> bool:
    return bool(_CUDA_OR_CPU_BUILDER.fullmatch(_home(builder)))


def _serves(builder: Any) -> bool:
    op = _served_ops().get(getattr(builder, "name", ""))
    if op is None or op.name == _trying_native.get() or (op.name in _LINKED_TO and _wanted.get()):
        return False
    return _is_for_cuda_or_cpu(builder) or (op.runs_on == "cpu" and bool(_APPLE_BUILDER.fullmatch(_home(builder))))


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _accelerator() -> str:
    from deepspeed.accelerator import get_accelerator

    return str(get_accelerator().device_name())


def _obstacle(builder: Any) -> str | None:
    has_native_op = type(builder).__module__ != __name__
    return ops.obstacle(builder.name, _accelerator()) if has_native_op else None


def _serve(builder: Any, load_native: Callable[[], ModuleType]) -> ModuleType:
    """Choose between our op and DeepSpeed's, and say which."""
    name, failure = builder.name, ""
    if obstacle := _obstacle(builder):
        try:
            with _setting(_trying_native, name):
                module = load_native()
        except Exception as error:
            # The guard's message, with the cause and the fix, or a prebuilt op's failure to load.
            failure = f". Ours serves because the native op, which would be faster, failed:\n{error}"
        else:
            print(f"[opforge] {name}: DeepSpeed's own op, as ours would be slower: {obstacle}", file=sys.stderr)
            return module
    module = ops.load(name)
    print(f"[opforge] {name}: {ops.describe(name, _accelerator())}{failure}", file=sys.stderr)
    return module


def patch_base(module: ModuleType) -> None:
    """Patch the classes themselves: callers keep their own references to them."""
    base = getattr(module, "OpBuilder", None)
    methods = ("load", "jit_load", "is_compatible")
    if not isinstance(base, type) or base in _bases or not all(name in vars(base) for name in methods):
        return
    _bases.append(base)
    # The doctor asks this: loading an op to find out could start a build.
    base.served_by_opforge = _serves  # type: ignore[attr-defined]

    def init_subclass(cls: type, /, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)  # type: ignore[arg-type]
        _patch_class(cls)

    # Several releases probe every builder while `import deepspeed` is still running.
    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]
    classes: list[Any] = [base]
    for cls in classes:
        classes += [subclass for subclass in cls.__subclasses__() if subclass not in classes]
        _patch_class(cls)


def _patch_class(cls: type) -> None:
    for name, wrap in (("load", _wrap_load), ("jit_load", _wrap_build), ("is_compatible", _wrap_probe)):
        if name in vars(cls):
            setattr(cls, name, wrap(vars(cls)[name]))


def _wrap_load(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load(self: Any, *args: Any, **kwargs: Any) -> Any:
        def load_native() -> Any:
            with _setting(_wanted, _wanted.get() or self.name):
                return original(self, *args, **kwargs)

        if reason := _refused.get(getattr(self, "name", "")):
            raise NotImplementedError(f"DeepSpeed's {self.name} op {reason}")
        if not _serves(self):
            return load_native()
        return _loaded.get(self.name) or _loaded.setdefault(self.name, _serve(self, load_native))

    return load


def _wrap_build(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def jit_load(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A subclass's jit_load calls its parent's.
        if _guarded.get() is self or not _is_for_cuda_or_cpu(self):
            return original(self, *args, **kwargs)
        from opforge.plugin import guard

        with _setting(_guarded, self):
            return guard.build(self, _wanted.get() or self.name, lambda: original(self, False))

    return jit_load


def _wrap_probe(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def is_compatible(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _serves(self):
            return True
        try:
            with _setting(_wanted, _wanted.get() or self.name):
                return original(self, *args, **kwargs)
        except Exception as error:
            # A probe that cannot run nvcc raises one of several types, and would end `import deepspeed`
            # over an op that few people load. Those who do load it are shown error_log.
            self.error_log = f"{self.name} cannot be built here: {type(error).__name__}: {error}"
            if any(args) or kwargs.get("verbose"):
                self.warning(self.error_log)
            return False

    return is_compatible


@functools.cache
def _substitute_builder(op: ops.Op) -> type:
    """A builder class for an op that the accelerator has none for."""
    base = _bases[0]
    # Callers ask the builder for facts about its op, such as the range of a format.
    for_cuda = getattr(sys.modules.get(f"{base.__module__.rpartition('.')[0]}.{op.name}"), op.builder, object)
    members: dict[str, Any] = {name: each for name, each in vars(for_cuda).items() if isinstance(each, staticmethod)}
    members |= {
        "NAME": op.name,
        "__init__": lambda self, name=op.name: base.__init__(self, name),  # type: ignore[misc]
        "absolute_name": lambda self: f"opforge.ops.{op.modules[0]}",
        "sources": lambda self: [],
    }
    return type(base)(op.builder, (base,), members | {"__module__": __name__})


def offer_on_cpu(module: ModuleType) -> None:
    """The CPU accelerator answers most names with a builder that only raises."""
    accelerator = getattr(module, "CPU_Accelerator", None)
    if accelerator is None or not hasattr(accelerator, "get_op_builder"):
        return
    original, root = accelerator.get_op_builder, Path(module.__file__ or "").parents[1]

    @functools.wraps(original)
    def get_op_builder(self: Any, class_name: str) -> Any:
        found = original(self, class_name)
        if is_active() and getattr(found, "__name__", None) == "NotImplementedBuilder":
            offered = (op for op in _served_ops().values() if op.builder == class_name and (root / op.feature).is_dir())
            return next(map(_substitute_builder, offered), found)
        return found

    accelerator.get_op_builder = get_op_builder


def _served_builder(name: str) -> Any:
    """None if DeepSpeed cannot get our op."""
    if not is_active() or (op := _served_ops().get(name)) is None:
        return None
    from deepspeed.accelerator import get_accelerator

    builder = get_accelerator().create_op_builder(op.builder)
    return builder if builder is not None and _serves(builder) else None


def complete_op_list(module: ModuleType) -> None:
    """ds_report and the compatibility table are made from this list."""
    if hasattr(module, "ALL_OPS"):
        module.ALL_OPS.update({name: builder for name in ops.SERVED if (builder := _served_builder(name))})


def correct_compatibility_table(module: ModuleType) -> None:
    """0.14.0 keeps the table that was made when it was installed."""
    if "compatible_ops" in vars(module):
        module.compatible_ops.update(dict.fromkeys(filter(is_served, ops.SERVED), True))
