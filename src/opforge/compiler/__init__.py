"""Traces a pure Python rule once and runs it on the CPU, on an NVIDIA GPU or through eager PyTorch."""

from opforge.compiler.backends import compiles, describe
from opforge.compiler.cores import on_cores, sparing_a_core
from opforge.compiler.graph import Graph, Reduction, Signature
from opforge.compiler.launch import CallSite, Launch, Reduced, mark_changed
from opforge.compiler.tracing import Rule, trace

__all__ = [
    "CallSite",
    "Graph",
    "Launch",
    "Reduced",
    "Reduction",
    "Rule",
    "Signature",
    "compiles",
    "describe",
    "mark_changed",
    "on_cores",
    "sparing_a_core",
    "trace",
]
