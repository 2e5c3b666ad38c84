"""Tensors too long for a 32-bit index that take little of the machine's memory."""

import ctypes
import mmap
import os

import pytest
import torch

from opforge.tensors import size_in_bytes

HUGE = 2**31 + 4099
_WINDOW = 2**24
_MAP_FIXED = 0x10


def huge(value, device):
    """HUGE bf16 elements of one value.

    On the CPU the middle is one window of memory, mapped again and again, so an update in place leaves no defined
    value there. `own_parts` gives the rest.
    """
    if device.type != "cpu":
        return torch.full((HUGE,), value, dtype=torch.bfloat16, device=device)
    if not hasattr(os, "memfd_create"):
        pytest.skip("needs Linux")
    tensor = torch.frombuffer(mmap.mmap(-1, 2 * HUGE, mmap.MAP_PRIVATE), dtype=torch.bfloat16)
    remap = ctypes.CDLL(None).mmap
    remap.restype = ctypes.c_void_p
    remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    with os.fdopen(os.memfd_create("window"), "wb") as window:
        window.truncate(2 * _WINDOW)
        for part in tensor.split(_WINDOW)[1:-2]:
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE | _MAP_FIXED
            assert remap(part.data_ptr(), size_in_bytes(part), access, flags, window.fileno(), 0) == part.data_ptr()
    for part in (*own_parts(tensor), tensor[_WINDOW : 2 * _WINDOW]):
        part.fill_(value)
    return tensor


def own_parts(tensor):
    """The pieces of a huge tensor, or of its start, that share memory with no other; they span element 2**31."""
    parts = tensor.split(_WINDOW)
    return (parts[0], *parts[-2:]) if tensor.is_cpu else parts
