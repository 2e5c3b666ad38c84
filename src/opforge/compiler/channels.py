"""A GPU kernel that sums tensors and vectors of one value per channel, in one pass.

A rule cannot do this, since all its tensors have one shape; torch takes a pass for each sum, with narrow accesses.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from opforge.compiler import flat, formats
from opforge.compiler.flat import ACCESS_BYTES
from opforge.compiler.ir import Function, Register, vector


def add(operands: Sequence[Tensor], layout: torch.memory_format) -> Tensor | None:
    """a + b, a + (b + c) or (a + b) + (c + d), where b and d hold a value for each channel. Each sum is rounded.

    The caller has checked dtypes, devices and shapes, and `layout` puts the channels innermost. Returns None for
    tensors that the kernel cannot take.
    """
    first = operands[0]
    size, row = first.nbytes // ACCESS_BYTES, operands[1].nbytes
    if row % ACCESS_BYTES or not size or not flat.runs_on(first):
        return None
    if not all(map(flat.is_dense, operands, (layout, torch.contiguous_format) * 2)):
        return None
    result = torch.empty_like(first)
    flat.launch(_add, (first.dtype,), (size + 1) // 2, (result, *operands), (size, row // ACCESS_BYTES))
    return result


def _add(f: Function, thread: Register, tensors: list[Register], numbers: list[Register], dtype: torch.dtype) -> None:
    (result, *operands), (size, channels) = tensors, numbers
    stored = vector(formats.STORAGE_TYPES[dtype], ACCESS_BYTES // dtype.itemsize)

    def plus(a: Register, b: Register) -> Register:
        total = f.op("fadd", formats.decode(f, a, dtype, True), formats.decode(f, b, dtype, True))
        return formats.encode(f, total, dtype, True)

    # A vector from each half keeps more loads in flight. With an odd size, two threads write the same middle one.
    indices = thread, f.op("add", thread, f.op("lshr", size, 1))
    loaded = []
    for index in indices:
        places = zip(operands, [index, f.op("urem", index, channels)] * 2, strict=False)
        loaded.append([f.load(stored, f.offset(tensor, stored, place), ACCESS_BYTES) for tensor, place in places])
    for index, values in zip(indices, loaded, strict=True):
        if len(values) == 4:
            total = plus(plus(*values[:2]), plus(*values[2:]))
        else:
            total = plus(values[0], functools.reduce(plus, values[1:]))
        f.store(total, f.offset(result, stored, index), ACCESS_BYTES)
