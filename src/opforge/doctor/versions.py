"""Which versions of CUDA, GCC and torch go together, and which we support."""

from __future__ import annotations

from collections.abc import Mapping

from opforge.host import supported
from opforge.host.supported import numbers

# From each CUDA release on. 11.4 and 11.5 claim GCC 11, but cannot parse its headers.
_NEWEST_GCC = {(0, 0): 6, (10, 0): 7, (10, 1): 8, (11, 0): 9, (11, 1): 10, (11, 6): 11, (12, 3): 12, (12, 4): 13}
_NEWEST_GCC |= {(12, 8): 14, (13, 0): 15}
_OLDEST_ARCH = {(0, 0): 20, (9, 0): 30, (11, 0): 35, (12, 0): 50, (13, 0): 75}
_FIRST_CUDA = {60: "8.0", 61: "8.0", 70: "9.0", 72: "9.2", 75: "10.0", 80: "11.0", 86: "11.1", 87: "11.4", 89: "11.8"}
_FIRST_CUDA |= {90: "11.8", 100: "12.8", 101: "12.8", 120: "12.8", 103: "12.9", 121: "12.9", 110: "13.0"}
_GCC_FOR_MOST = 11
# From each release of torch on, a CUDA version that it was built for.
_USUAL_CUDA = {(2, 0): "11.8", (2, 1): "12.1", (2, 5): "12.4", (2, 6): "12.6", (2, 7): "12.8", (2, 11): "13.0"}


def _at(table: Mapping[tuple[int, int], int], cuda: str) -> int:
    return table[max(release for release in table if release <= numbers(cuda))]


def suitable_gcc(facts: Mapping[str, str]) -> int:
    """A release that is new enough for every torch, unless the toolkit takes only older ones."""
    limits = [_at(_NEWEST_GCC, facts[name]) for name in ("nvcc", "torch_cuda") if name in facts][:1]
    if "gcc_limit" in facts:
        limits = [int(facts["gcc_limit"])]
    return max(min([_GCC_FOR_MOST, *limits]), int(facts.get("gcc_needed", 0)))


def usual_cuda(torch: str | None) -> str | None:
    releases = [release for release in _USUAL_CUDA if release <= numbers(torch or "")]
    return _USUAL_CUDA[max(releases)] if releases else None


def first_cuda_for(arch: str) -> str | None:
    return _FIRST_CUDA.get(int(arch))


def torch_has_the_needed_cuda(facts: Mapping[str, str]) -> bool:
    """Then an nvcc that is too old for the package is not of torch's version either."""
    return numbers(facts.get("cuda_needed", "99")) <= numbers(facts.get("torch_cuda", "0"))


def was_dropped(arch: str, facts: Mapping[str, str]) -> bool | None:
    """Whether an architecture that nvcc refuses is too old for it, and not too new. None means probably."""
    if nvcc := facts.get("nvcc") or facts.get("toolkit_folder"):
        return int(arch) < _at(_OLDEST_ARCH, nvcc) or (arch == "101" and numbers(nvcc) >= (13, 0))
    # CUDA 13 dropped these, and a toolkit too old for them would be as old as Python 3.6.
    if 50 <= int(arch) < 75:
        return False if numbers(facts.get("python", "3.10")) < (3, 7) else None
    return int(arch) < 50


def too_old(facts: Mapping[str, str]) -> list[str]:
    """What would have to be upgraded before opforge can be used."""
    # torch 2.0 was not built for any CUDA before 11.7.
    implied = {"torch": "1"} if numbers(facts.get("torch_cuda", "99")) < (11, 7) else {}
    return supported.upgrades({**implied, **facts})
