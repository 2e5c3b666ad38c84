"""Name a setting that is not the number or flag that it should be, as happens when it comes from a file."""

from __future__ import annotations

import contextlib
from numbers import Real

from torch import Tensor

_TRUE = ("true", "yes", "on", "1")


def check_number(name: str, value: object) -> None:
    if isinstance(value, float | Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return
    hint = ""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            hint = f". It is text: pass {float(value)} without quotes. YAML takes 1e-5 for text and 1.0e-5 for a number"
    elif isinstance(value, tuple) and len(value) == 1:
        hint = ". Is there a comma after it?"
    raise TypeError(f"{name} must be a number, not {value!r}{hint}")


def check_flag(name: str, value: object) -> None:
    """Python takes "false" and `(False,)` for true."""
    if isinstance(value, str | tuple | list) and value:
        is_true = value.lower() in _TRUE if isinstance(value, str) else all(value)
        if not is_true:
            raise TypeError(f"{name} must be True or False, not {value!r}")
