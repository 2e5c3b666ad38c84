"""What a rule can say. Calling these records nodes; it computes nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Union

import torch

from opforge.compiler.language.graph import Level, Node, Reduction
from opforge.compiler.language.layouts import Kind
from opforge.compiler.language.operations import OPERATIONS

Operand = Union["Value", float]

_SUPPORTED = (
    "A rule can use + - * / **, comparisons, & | ~, and torch's abs, clamp, lerp, maximum, minimum, "
    "rsqrt, sign, sqrt, square and where"
)


def _refuse(what: str) -> NoReturn:
    raise TypeError(f"{what} is not supported in a rule. {_SUPPORTED}")


def node_of(operand: Operand, kind: Kind) -> Node:
    if isinstance(operand, Value):
        if operand.node.kind == "bool" and kind == "real":
            return where(operand, 1.0, 0.0).node
        if operand.node.kind != kind:
            raise TypeError(f"expected a {kind} value, got a {operand.node.kind} one")
        return operand.node
    if not isinstance(operand, int | float):
        raise TypeError(f"a rule cannot use a {type(operand).__name__} from outside; pass it as an argument")
    number = {"real": float, "bool": bool, "word": int}[kind](operand)
    return Node("constant", kind, Level.ENTRY, detail=number)


def _record(op: str, *operands: Operand, detail: object = None) -> Value:
    operation = OPERATIONS[op]
    args = tuple(map(node_of, operands, operation.operands))
    level = max(Level.GROUP if operation.needs_float32 else Level.ENTRY, *(arg.level for arg in args))
    return Value(Node(op, operation.result, level, args, detail))


def _binary(op: str, *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        name = f"word_{op}" if self.node.kind == "word" and f"word_{op}" in OPERATIONS else op
        if name.startswith("shift"):
            _refuse("<<" if name == "shift_left" else ">>")
        return _record(name, other, self) if swap else _record(name, self, other)

    return method


class Value:
    """Stands for one element, or for one scalar, while a rule is traced."""

    __array_ufunc__ = None

    def __init__(self, node: Node) -> None:
        self.node = node

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rlshift__ = _binary("shift_left"), _binary("shift_left", swap=True)
    __rshift__ = _binary("shift_right")
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    __eq__ = _binary("eq")  # type: ignore[assignment]
    __ne__ = _binary("ne")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return _record("neg", self)

    def __abs__(self) -> Value:
        return _record("abs", self)

    def __invert__(self) -> Value:
        return _record("xor", self, True)

    def __pow__(self, exponent: Operand) -> Value:
        if isinstance(exponent, Value) or self.node.level == Level.ENTRY:
            return _scalar_power(self, exponent)
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 0.5:
            return sqrt(self)
        if exponent != int(exponent) or exponent == 0:
            _refuse(f"Raising a tensor to the power {exponent}")
        if exponent == 1:
            return self
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def __rpow__(self, base: float) -> Value:
        return _scalar_power(base, self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a rule cannot branch on a traced value (if, while, and, or, not, min, max): it is traced once "
            "for all elements. Use torch.where, torch.minimum or torch.maximum"
        )

    def __float__(self) -> NoReturn:
        _refuse("Turning a traced value into a Python number, as the math module does,")

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _TORCH_FUNCTIONS or name == "where":
            _refuse(f".{name}")
        return lambda *args, **kwargs: _TORCH_FUNCTIONS[name](self, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Value:
        name = function.__name__
        if name not in _TORCH_FUNCTIONS:
            _refuse(f"torch.{name}")
        return _TORCH_FUNCTIONS[name](*args, **(kwargs or {}))


def real(operand: Operand) -> Value:
    """Return a number or a condition as a real value."""
    return Value(node_of(operand, "real"))


def _scalar_power(base: Operand, exponent: Operand) -> Value:
    power = _record("pow", base, exponent)
    if power.node.level != Level.ENTRY:
        _refuse("A power with a traced exponent, other than between scalars,")
    return power


def sqrt(x: Operand) -> Value:
    return _record("sqrt", x)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    is_word = isinstance(if_true, Value) and if_true.node.kind == "word"
    return _record("word_where" if is_word else "where", condition, if_true, if_false)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger value, or NaN if either is NaN."""
    a = real(a)
    return where((a > b) | (a != a), a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller value, or NaN if either is NaN."""
    a = real(a)
    return where((a < b) | (a != a), a, b)


def lesser(a: Operand, b: Operand) -> Value:
    """The smaller value. Unlike `minimum`, this ignores a NaN, and is one instruction."""
    return _record("lesser", a, b)


def greater(a: Operand, b: Operand) -> Value:
    """The larger value, ignoring a NaN."""
    return _record("greater", a, b)


def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def sign(x: Value) -> Value:
    """-1, 0 or 1; as in torch, 0 for NaN."""
    return where(x > 0, 1.0, where(x < 0, -1.0, 0.0))


def is_finite(x: Value) -> Value:
    return abs(x) < float("inf")


def lerp(start: Value, end: Value, weight: Operand) -> Value:
    """start + weight * (end - start), measured from the nearer end, so that both ends are exact."""
    weight = real(weight)
    near_start = abs(weight) < 0.5
    return where(near_start, start, end) + where(near_start, weight, weight - 1) * (end - start)


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """a * b + c without rounding the product: fused on a GPU, and computed in float64 elsewhere."""
    return _record("multiply_add", a, b, c)


def rounded(x: Value, dtype: torch.dtype) -> Value:
    """What x would read as after being stored in a tensor of this dtype."""
    return _record("rounded", x, detail=dtype)


def dithered(x: Value, noise: Value) -> Value:
    """x rounded to bfloat16, away from zero if the bits dropped and noise's low 16 bits carry."""
    return _record("dithered", x, noise)


def word(scalar: Value | int) -> Value:
    """A whole scalar in [0, 2**32) as a word."""
    return _record("word", scalar) if isinstance(scalar, Value) else Value(node_of(scalar, "word"))


def bits_of(x: Value) -> Value:
    """The word that holds a real."""
    return _record("bits_of", x)


def from_bits(bits: Value) -> Value:
    return _record("from_bits", bits)


def divided(a: Value, b: Value | int) -> tuple[Value, Value]:
    """The quotient and remainder of two words. The second must not be 0."""
    return _record("quotient", a, b), _record("remainder", a, b)


def word_where(condition: Value, if_true: Value | int, if_false: Value | int) -> Value:
    return _record("word_where", condition, if_true, if_false)


def checked(index: Value, is_valid: Value) -> Value:
    """A word of the group, for a GPU kernel: where it is not valid, the device asserts, as torch's indexing does."""
    return _record("checked", index, is_valid)


def position() -> Value:
    """The element's place in its group, as a word."""
    return Value(Node("position", "word", Level.ELEMENT))


def element_index() -> tuple[Value, Value]:
    """The low and high words of the element's place in the first tensor's memory order."""
    low, high = (Value(Node("index", "word", Level.ELEMENT, detail=shift)) for shift in (0, 32))
    return low, high


def _reduce(reducer: str, x: Value) -> Node:
    return Node("reduce", "real", Level.GROUP, (node_of(x, "real"),), reducer)


def group_max(x: Value) -> Value:
    """The largest of the group's elements, or NaN if one of them is NaN."""
    return Value(_reduce("max", x))


def group_sum(x: Value) -> Value:
    """In float32. The order of the terms depends on the backend and the group's size, and on nothing else."""
    return Value(_reduce("sum", x))


def sum_of_squares(x: Value) -> Reduction:
    return Reduction(_reduce("sum", x * x))


_TORCH_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": abs,
    "clamp": clamp,
    "lerp": lerp,
    "maximum": maximum,
    "minimum": minimum,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sign": sign,
    "sqrt": sqrt,
    "square": lambda x: x * x,
    "where": where,
}
