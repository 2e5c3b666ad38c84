"""The arguments of a group kernel, as Python packs them and as the IR reads them."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from opforge.compiler.groups.graph import GroupGraph
from opforge.compiler.ir import Function, Register


class Job(NamedTuple):
    groups: Register
    size: Register
    step: Register
    """A number that the target's schedule needs."""
    inputs: dict[str, Register]
    """The tensors' addresses and the scalars."""


def job_type(graph: GroupGraph, pointer: str) -> str:
    scalars = ["float" if kind == "real" else "i32" for kind in graph.scalars.values()]
    return "{" + ", ".join(["i64"] * 3 + [pointer] * len(graph.tensors) + scalars) + "}"


def job_packer(graph: GroupGraph) -> Callable[..., bytes]:
    scalars = "".join("f" if kind == "real" else "I" for kind in graph.scalars.values())
    return struct.Struct(f"{3 + len(graph.tensors)}Q{scalars}0Q").pack


def read_job(f: Function, graph: GroupGraph, job: Register) -> Job:
    types = job.type[1:-1].split(", ")
    groups, size, step, *rest = (f.emit(type, f"extractvalue {job}, {n}") for n, type in enumerate(types))
    return Job(groups, size, step, dict(zip([*graph.tensors, *graph.scalars], rest, strict=True)))
