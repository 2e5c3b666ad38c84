"""What a rule can say. Calling these records nodes; it computes nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Union

import torch

from opforge.compiler.graph import Kind, Node, Reduction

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
    return Node("constant", kind, True, detail=number)


def record(op: str, kind: Kind, *args: Node) -> Value:
    return Value(Node(op, kind, all(arg.uniform for arg in args), args))


def _binary(op: str, *, swap: bool = False, compares: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        kind: Kind = "real"
        if self.node.kind == "word" and op in ("add", "mul", "and", "or", "xor", "shift_right"):
            kind = "word"
        elif op in ("and", "or", "xor"):
            kind = "bool"
        elif op == "shift_right":
            _refuse(">>")
        args = node_of(self, kind), node_of(other, kind)
        return record(op, "bool" if compares else kind, *(args[::-1] if swap else args))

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
    __rshift__ = _binary("shift_right")
    __lt__, __gt__ = _binary("lt", compares=True), _binary("lt", compares=True, swap=True)
    __le__, __ge__ = _binary("le", compares=True), _binary("le", compares=True, swap=True)
    __eq__ = _binary("eq", compares=True)  # type: ignore[assignment]
    __ne__ = _binary("ne", compares=True)  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return record("neg", "real", node_of(self, "real"))

    def __abs__(self) -> Value:
        return record("abs", "real", node_of(self, "real"))

    def __invert__(self) -> Value:
        return record("xor", "bool", node_of(self, "bool"), node_of(True, "bool"))

    def __pow__(self, exponent: Operand) -> Value:
        if isinstance(exponent, Value) or self.node.uniform:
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
    power = record("pow", "real", node_of(base, "real"), node_of(exponent, "real"))
    if not power.node.uniform:
        _refuse("A power with a traced exponent, other than between scalars,")
    return power


def sqrt(x: Operand) -> Value:
    return record("sqrt", "real", node_of(x, "real"))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return record("where", "real", node_of(condition, "bool"), node_of(if_true, "real"), node_of(if_false, "real"))


def maximum(a: Operand, b: Operand) -> Value:
    """The larger value, or NaN if either is NaN."""
    a = real(a)
    return where((a > b) | (a != a), a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller value, or NaN if either is NaN."""
    a = real(a)
    return where((a < b) | (a != a), a, b)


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


def rounded(x: Value, dtype: torch.dtype) -> Value:
    """What x would read as after being stored in a tensor of this dtype."""
    return Value(Node("rounded", "real", False, (x.node,), dtype))


def dithered(x: Value, noise: Value) -> Value:
    """x rounded to bfloat16, away from zero if the bits dropped and noise's low 16 bits carry."""
    return Value(Node("dithered", "real", False, (x.node, node_of(noise, "word"))))


def word(scalar: Value) -> Value:
    """A whole scalar in [0, 2**32) as a word."""
    return record("word", "word", scalar.node)


def element_index() -> tuple[Value, Value]:
    """The low and high words of the element's place in the first tensor's memory order."""
    return Value(Node("index", "word", False, detail=0)), Value(Node("index", "word", False, detail=32))


def sum_of_squares(x: Value) -> Reduction:
    return Reduction("sum", (x * x).node)


def largest(x: Value) -> Reduction:
    """The maximum; NaN if any element is NaN, and -inf for an empty tensor."""
    return Reduction("max", x.node)


def all_finite(x: Value) -> Reduction:
    """1 if no element is infinite or NaN, else 0."""
    return Reduction("all", real(is_finite(x)).node)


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
