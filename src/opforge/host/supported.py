"""The oldest releases that opforge works with. Installing it upgrades none of them, so they are checked at run time."""

from __future__ import annotations

import re
from collections.abc import Mapping

_OLDEST = {"python": "3.10", "torch": "2.0", "deepspeed": "0.9.3"}
TITLES = {"python": "Python", "torch": "torch", "deepspeed": "DeepSpeed"}


def numbers(version: str, count: int = 2) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:count])


def is_older(version: str, oldest: str) -> bool:
    """The version may lack its last number, and an empty one is not older."""
    return (found := numbers(version, 3)) < numbers(oldest, len(found))


def upgrades(versions: Mapping[str, str]) -> list[str]:
    """What is too old, each in words that can follow "upgrade"."""
    return [
        f"{TITLES[name]} to {oldest} or newer"
        for name, oldest in _OLDEST.items()
        if is_older(versions.get(name, ""), oldest)
    ]


def require_torch(version: str) -> None:
    for upgrade in upgrades({"torch": version}):
        raise ImportError(f"opforge does not work with torch {version}: upgrade {upgrade}")
