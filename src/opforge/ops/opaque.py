"""Hide an op from torch.compile, torch's modes, autograd and autocast, as a compiled extension is hidden."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import ParamSpec, TypeVar

import torch

from opforge.torch_internals import autocast_disabled, has_fake_mode, may_autocast, outside_modes, set_frame_hook

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Hide it from torch.compile, which cannot trace a launch of ours, and from every mode."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        hook = set_frame_hook(None)
        try:
            with outside_modes(args):
                return function(*args, **kwargs)
        finally:
            set_frame_hook(hook)

    return call


def opaque(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For an op that is mostly torch's operators. Modes that count operations or memory still see those."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        hook = set_frame_hook(None)
        try:
            # DeepSpeed calls from its own autograd functions, so both are usually off already.
            if not (torch.is_grad_enabled() or may_autocast() or has_fake_mode()):
                return function(*args, **kwargs)
            with outside_modes(args) if has_fake_mode() else nullcontext(), torch.no_grad(), autocast_disabled():
                return function(*args, **kwargs)
        finally:
            set_frame_hook(hook)

    return call
