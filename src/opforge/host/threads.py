"""Python's threads, for a process that has no OpenMP team, and locks that a fork does not leave held."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")


def run_on_each(work: Callable[[int], None], count: int) -> None:
    """Call `work` with each thread's number. The caller must defer signals, or a thread could outlive the call."""
    helpers = []
    for number in range(1, count):
        try:
            (helper := threading.Thread(target=work, args=(number,))).start()
            helpers.append(helper)
        except (MemoryError, RuntimeError):
            # The system has no thread to give, and the others have begun.
            work(number)
    work(0)
    for helper in helpers:
        helper.join()


def lock_that_forks_wait_for() -> threading.Lock:
    """A child then finds it free, and what it guards whole. Its holder must not fork."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class cached_property(functools.cached_property[Value]):
    """Without the lock that it has before Python 3.12, which a child would inherit from a thread that is gone."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()
