"""Choose the backend for a device, and say so."""

from __future__ import annotations

import functools
import logging
import os
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from opforge.compiler import cpu, cuda, llvm
from opforge.compiler.graph import Graph

_log = logging.getLogger("opforge")

Table = Callable[[Sequence[float], Sequence[torch.Tensor], torch.Tensor | None], None]
"""Runs a batch of rows, given the scalars, the device scalars and room for the reductions."""


class Program(Protocol):
    def batch(self, sizes: Sequence[int], positions: Sequence[int]) -> Callable[[array[int]], Table]:
        """Lay out rows. The result makes a table from their addresses, given operand by operand."""


def describe(device: torch.device) -> str:
    """Say what runs float32, bfloat16 and float16 tensors on the device."""
    if reason := reason_for_eager(device):
        return f"eager PyTorch, because {reason}"
    return cpu.describe() if device.type == "cpu" else cuda.describe(device.index)


def program_for(graph: Graph, dtypes: tuple[torch.dtype, ...], device: torch.device) -> Program | None:
    """Return the compiled program, or None if the eager backend has to do the work."""
    if chooses_eager(device):
        return None
    if torch.float64 in dtypes:
        announce_eager(device, "float64 tensors are not compiled")
        return None
    return _compile(graph, dtypes, device, cpu.host() if device.type == "cpu" else None)


def compiles(graph: Graph, dtypes: tuple[torch.dtype, ...], device: torch.device) -> bool:
    """Compile ahead of the first launch, and return whether that is possible."""
    return program_for(graph, dtypes, device) is not None


def chooses_eager(device: torch.device) -> bool:
    """Whether nothing can be compiled for the device. If so, this says why, once."""
    if reason := reason_for_eager(device):
        announce_eager(device, reason)
    return bool(reason)


@functools.cache
def announce_eager(device: torch.device, reason: str) -> None:
    _log.warning("opforge is using its slower eager PyTorch backend on %s, because %s", device, reason)


def reason_for_eager(device: torch.device) -> str | None:
    setting = os.environ.get("OPFORGE_BACKEND", "")
    if setting == "eager":
        return "OPFORGE_BACKEND=eager is set"
    if setting:
        raise ValueError(f"OPFORGE_BACKEND must be 'eager' or unset, not {setting!r}")
    return _obstacle(device)


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    if device.type == "cuda" and torch.version.hip:
        return "it does not generate code for ROCm"
    if device.type not in ("cpu", "cuda"):
        return f"it does not generate code for {device.type} devices"
    try:
        cpu.host() if device.type == "cpu" else cuda.describe(device.index)
    except (ImportError, OSError, RuntimeError) as error:
        return f"it cannot compile here: {type(error).__name__}: {error}"
    return None


@functools.cache
def _compile(graph: Graph, dtypes: tuple[torch.dtype, ...], device: torch.device, host: llvm.Target | None) -> Program:
    start = time.perf_counter()
    program = cpu.CpuProgram(graph, dtypes, host) if host else cuda.CudaProgram(graph, dtypes, device.index)
    _log.info("%s: %s in %.0f ms", graph.name, describe(device), 1000 * (time.perf_counter() - start))
    return program
