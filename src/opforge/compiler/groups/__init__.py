"""Kernels that work on groups of elements, which share a maximum or a few numbers, and may be packed into bytes."""

from opforge.compiler.groups.graph import GroupGraph, Layout, Packed
from opforge.compiler.groups.launch import GroupCall, Work, forget_plans
from opforge.compiler.groups.tracing import Rows, trace_groups

__all__ = ["GroupCall", "GroupGraph", "Layout", "Packed", "Rows", "Work", "forget_plans", "trace_groups"]
