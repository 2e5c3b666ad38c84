"""Traces a pure Python rule once and runs it on the CPU, on an NVIDIA GPU or through eager PyTorch."""

from opforge.compiler.language.graph import Graph, Reduction
from opforge.compiler.language.layouts import ANY_REAL, Layout, Packed, entry_cell
from opforge.compiler.language.tracing import Input, Rows, Rule, Signature, trace, trace_groups
from opforge.compiler.runtime import llvm
from opforge.compiler.runtime.backends import can_compile, compiles, describe, is_eager_chosen, reason_for_eager
from opforge.compiler.runtime.cpu import on_callers_cores
from opforge.compiler.runtime.dispatch import CallSite, Dispatcher, Launch, Reduced, elementwise, forget_plans
from opforge.compiler.runtime.driver import new_stream
from opforge.compiler.runtime.stub import gatherer
from opforge.compiler.runtime.work import Work

__all__ = ["ANY_REAL", "Graph", "Input", "Layout", "Packed", "Reduction", "Rows", "Rule", "Signature", "entry_cell"]
__all__ += ["trace", "trace_groups"]
__all__ += ["CallSite", "Dispatcher", "Launch", "Reduced", "Work", "elementwise", "forget_plans", "gatherer"]
__all__ += ["can_compile", "compiles", "describe", "llvm", "new_stream", "on_callers_cores"]
__all__ += ["is_eager_chosen", "reason_for_eager"]
