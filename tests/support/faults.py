"""Faults at chosen points of a call: a signal, a lack of memory, or a mode that spoils what it sees."""

import contextlib
import itertools
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import opforge

_SIGNAL = signal.SIGBREAK if sys.platform == "win32" else signal.SIGUSR1
_SOURCE = str(Path(opforge.__file__).parent)
_ALLOCATORS = ("empty", "empty_like", "empty_strided", "full", "full_like", "zeros", "zeros_like")


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def signal_at(point, handler=signal.default_int_handler):
    """Send a real signal at that call or return in opforge's own code. Yields a list that is empty until then."""
    points, sent = itertools.count(), []

    def profile(frame, event, argument):
        if event in ("call", "return") and frame.f_code.co_filename.startswith(_SOURCE) and next(points) == point:
            sent.append(point)
            signal.raise_signal(_SIGNAL)

    with handling(_SIGNAL, handler), contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            yield sent
        finally:
            sys.setprofile(None)


@contextlib.contextmanager
def no_memory_at(point):
    """Fail that one of the calls that make a tensor, but not the interpreter's, whose memory has been set aside."""
    points, failed = itertools.count(), []

    def failing(function):
        def allocate(*args, **kwargs):
            caller = sys._getframe(1).f_code.co_filename
            if caller.startswith(_SOURCE) and not caller.endswith("eager.py") and next(points) == point:
                failed.append(point)
                raise torch.cuda.OutOfMemoryError("out of memory")
            return function(*args, **kwargs)

        return allocate

    replacements = {name: failing(getattr(torch, name)) for name in _ALLOCATORS}
    with mock.patch.multiple(torch, **replacements), contextlib.suppress(torch.cuda.OutOfMemoryError):
        yield failed


def _spoiled(result):
    is_new = isinstance(result, torch.Tensor) and result._base is None
    return torch.empty_like(result, device="meta") if is_new else result


class SpoilingDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return _spoiled(result) if function.namespace == "aten" and not function.is_view else result


class SpoilingFunctionMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return _spoiled(result) if getattr(function, "__name__", "") in (*_ALLOCATORS, "tensor") else result


MODES = {
    "fake": lambda: FakeTensorMode(allow_non_fake_inputs=True),
    "device": lambda: torch.device("meta"),
    "dispatch": SpoilingDispatchMode,
    "function": SpoilingFunctionMode,
}
