"""Every operation, with its LLVM form and the torch function that settles what it means.

No form carries a fast-math flag and only `multiply_add` is fused, so each rounds as IEEE 754 says. That is why an
element gets the same bits at any vector width, on any processor.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.compiler.language.layouts import Kind


class Operation(NamedTuple):
    operands: tuple[Kind, ...]
    result: Kind
    llvm: str
    """An instruction, an intrinsic as `llvm.name`, or `@name` for a sequence in `codegen/lowering.py`."""
    function: Callable[..., Tensor]
    """Gets the operands and then the node's detail, if it has one. Words are int64, and are wrapped afterwards."""
    needs_float32: bool = False
    """Such an operation is never computed in an entry's float64."""


def _dithered(value: Tensor, noise: Tensor) -> Tensor:
    bits = (value.float().view(torch.int32) + (noise & 0xFFFF).int()) & -0x10000
    return torch.where(value.isnan(), value, bits.view(torch.float32))


def _multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return (a.double() * b.double() + c.double()).to(a.dtype)


def _checked(word: Tensor, is_valid: Tensor) -> Tensor:
    if not is_valid.all():
        raise IndexError("an index is out of range")
    return word


_REAL: tuple[Kind, ...] = ("real",)
_WORD: tuple[Kind, ...] = ("word",)
_BOOL: tuple[Kind, ...] = ("bool",)

OPERATIONS = {
    "add": Operation(_REAL * 2, "real", "fadd", operator.add),
    "sub": Operation(_REAL * 2, "real", "fsub", operator.sub),
    "mul": Operation(_REAL * 2, "real", "fmul", operator.mul),
    "div": Operation(_REAL * 2, "real", "fdiv", operator.truediv),
    "pow": Operation(_REAL * 2, "real", "@power", operator.pow),
    "neg": Operation(_REAL, "real", "fneg", operator.neg),
    "abs": Operation(_REAL, "real", "llvm.fabs", torch.abs),
    "sqrt": Operation(_REAL, "real", "llvm.sqrt", torch.sqrt),
    "lesser": Operation(_REAL * 2, "real", "llvm.minnum", torch.fmin, True),
    "greater": Operation(_REAL * 2, "real", "llvm.maxnum", torch.fmax, True),
    "multiply_add": Operation(_REAL * 3, "real", "@multiply_add", _multiply_add, True),
    "rounded": Operation(_REAL, "real", "@rounded", lambda x, dtype: x.to(dtype).to(x.dtype), True),
    "dithered": Operation(_REAL + _WORD, "real", "@dithered", _dithered, True),
    "where": Operation(_BOOL + _REAL * 2, "real", "select", torch.where),
    "lt": Operation(_REAL * 2, "bool", "fcmp olt", operator.lt),
    "le": Operation(_REAL * 2, "bool", "fcmp ole", operator.le),
    "eq": Operation(_REAL * 2, "bool", "fcmp oeq", operator.eq),
    "ne": Operation(_REAL * 2, "bool", "fcmp une", operator.ne),
    "and": Operation(_BOOL * 2, "bool", "and", operator.and_),
    "or": Operation(_BOOL * 2, "bool", "or", operator.or_),
    "xor": Operation(_BOOL * 2, "bool", "xor", operator.xor),
    "word": Operation(_REAL, "word", "fptoui", Tensor.long),
    "bits_of": Operation(_REAL, "word", "bitcast", lambda x: x.float().view(torch.int32).long(), True),
    "from_bits": Operation(_WORD, "real", "bitcast", lambda bits: bits.int().view(torch.float32), True),
    "word_add": Operation(_WORD * 2, "word", "add", operator.add),
    "word_sub": Operation(_WORD * 2, "word", "sub", operator.sub),
    "word_mul": Operation(_WORD * 2, "word", "mul", operator.mul),
    "word_and": Operation(_WORD * 2, "word", "and", operator.and_),
    "word_or": Operation(_WORD * 2, "word", "or", operator.or_),
    "word_xor": Operation(_WORD * 2, "word", "xor", operator.xor),
    "word_shift_left": Operation(_WORD * 2, "word", "shl", operator.lshift),
    "word_shift_right": Operation(_WORD * 2, "word", "lshr", operator.rshift),
    "word_lt": Operation(_WORD * 2, "bool", "icmp ult", operator.lt),
    "word_eq": Operation(_WORD * 2, "bool", "icmp eq", operator.eq),
    "word_where": Operation(_BOOL + _WORD * 2, "word", "select", torch.where),
    "quotient": Operation(_WORD * 2, "word", "udiv", operator.floordiv),
    "remainder": Operation(_WORD * 2, "word", "urem", operator.mod),
    "checked": Operation(_WORD + _BOOL, "word", "@checked", _checked, True),
}


class Reducer(NamedTuple):
    identity: float
    llvm: str
    """Combines two partial results."""
    function: Callable[..., Tensor]
    """Takes a tensor and a dimension."""
    is_exact: bool
    """Whether neither the order of the terms nor a repeated term can change the result."""


REDUCERS = {
    "sum": Reducer(0.0, "fadd", torch.sum, False),
    "max": Reducer(-math.inf, "@maximum", torch.amax, True),
}
