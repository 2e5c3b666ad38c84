"""Every use of llvmlite, whose API changes between minor releases."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from opforge.host import signals, threads

# An LLVM context is not safe to use from two threads. Nor may Ctrl-C strike while an object changes its owner.
_lock = threads.lock_that_forks_wait_for()


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


class Library(NamedTuple):
    addresses: dict[str, int]
    owner: object
    """The code is unmapped when this is collected."""


@functools.cache
def _binding() -> Any:
    import llvmlite
    from llvmlite import binding

    if not hasattr(binding, "create_pass_builder"):
        raise ImportError(
            f"llvmlite {llvmlite.__version__} is older than 0.44. Upgrade it, together with numba if you have that"
        )
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def is_llvm_15() -> bool:
    """That of llvmlite 0.44, which numba 0.61 pins. Later releases have LLVM 20 or newer."""
    return bool(_binding().llvm_version_info < (16,))


@functools.cache
def _context() -> Any:
    """Not the global one, which numba uses too, and which has typed pointers in LLVM 15."""
    binding = _binding()
    if is_llvm_15():
        with_opaque_pointers = True
        return binding.context.ContextRef(binding.ffi.lib.LLVMPY_ContextCreate(with_opaque_pointers))
    return binding.create_context()


@functools.cache
def host() -> Target:
    with signals.Deferred(), _lock:
        (binding := _binding()).check_jit_execution()
        if not (triple := binding.get_process_triple()).startswith(("x86_64", "aarch64", "arm64")):
            raise RuntimeError(f"there is no code generator for {triple}")
        try:
            return Target(triple, binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
        except RuntimeError:
            return Target(triple, "generic", "")


def _optimize(source: str, target: Target, jit: bool) -> tuple[Any, Any]:
    binding = _binding()
    machine = binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, codemodel="jitdefault" if jit else "default", jit=jit
    )
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    module = binding.parse_assembly(header + source, _context())
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    # The IR is vectorised already; these passes would only add to the compile time.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module, machine


def assembly(source: str, target: Target) -> str:
    with signals.Deferred(), _lock:
        module, machine = _optimize(source, target, jit=False)
        with module, machine:
            return str(machine.emit_assembly(module))


def load(source: str, target: Target, functions: Sequence[str]) -> Library:
    """Compile into this process."""
    with signals.Deferred(), _lock:
        engine = _binding().create_mcjit_compiler(*_optimize(source, target, jit=True))
        engine.finalize_object()
        return Library({name: engine.get_function_address(name) for name in functions}, engine)
