"""Choose the backend for a device, and say so."""

from __future__ import annotations

import functools
import logging
import os
import time
from collections.abc import Sequence

import torch

from opforge.compiler.language.graph import Graph
from opforge.compiler.runtime import cpu, cuda, stub
from opforge.compiler.runtime.kernel import Kernel

_log = logging.getLogger("opforge")
_announced: set[int] = set()


def gpu_of(device: torch.device) -> cuda.Gpu | None:
    """Of a device that `reason_for_eager` has accepted."""
    return None if device.type == "cpu" else cuda.open_gpu(device.index)


def describe(device: torch.device) -> str:
    """Say what runs float32, bfloat16 and float16 tensors on the device."""
    if reason := reason_for_eager(device):
        return f"eager PyTorch, because {reason}"
    return cpu.describe() if device.type == "cpu" else cuda.describe(device.index)


def can_compile(dtypes: Sequence[torch.dtype], device: torch.device) -> bool:
    """For elements of these dtypes. If not, this says why, once."""
    reason = reason_for_eager(device) or ("float64 tensors are not compiled" if torch.float64 in dtypes else None)
    if reason:
        announce_eager(device, reason)
    return not reason


specialised = functools.cache(Graph.with_dtypes)


def kernel(graph: Graph, device: torch.device, group_size: int, sizes: list[int], addresses: list[int]) -> Kernel:
    """For entries of these sizes, the first of which has its tensors at these addresses."""
    gpu, start = gpu_of(device), time.perf_counter()
    found = cuda.kernel(graph, group_size, sizes, addresses, gpu) if gpu else cpu.kernel(graph, group_size)
    if found.run not in _announced:
        _announced.add(found.run)
        _log.info("%s: %s in %.0f ms", graph.name, describe(device), 1000 * (time.perf_counter() - start))
    return found


def compiles(graph: Graph, dtypes: tuple[torch.dtype, ...], device: torch.device) -> bool:
    """Compile a graph of many entries ahead of its first launch on one, and return whether that is possible."""
    if possible := can_compile(dtypes, device):
        kernel(specialised(graph, dtypes), device, graph.fixed_group_size, [0], [])
    return possible


@functools.cache
def announce_eager(device: torch.device, reason: str) -> None:
    _log.warning("opforge is using its slower eager PyTorch backend on %s, because %s", device, reason)


def is_eager_chosen() -> bool:
    if (setting := os.environ.get("OPFORGE_BACKEND", "")) not in ("", "eager"):
        raise ValueError(f"OPFORGE_BACKEND must be 'eager' or unset, not {setting!r}")
    return bool(setting)


def reason_for_eager(device: torch.device) -> str | None:
    return "OPFORGE_BACKEND=eager is set" if is_eager_chosen() else _obstacle(device)


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    if device.type == "cuda" and torch.version.hip:
        return "it does not generate code for ROCm"
    if device.type not in ("cpu", "cuda"):
        return f"it does not generate code for {device.type} devices"
    try:
        stub.launch_factory()
        gpu_of(device)
    # The first two are how a later llvmlite shows that its interface has changed.
    except (AttributeError, TypeError, ImportError, OSError, RuntimeError) as error:
        return f"it cannot compile here: {type(error).__name__}: {error}"
    return None
