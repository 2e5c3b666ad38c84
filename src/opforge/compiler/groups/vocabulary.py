"""What a group rule can say, besides the arithmetic, comparisons, `where` and `rounded` of any rule."""

from __future__ import annotations

from opforge.compiler.graph import Node
from opforge.compiler.vocabulary import Operand, Value, _node, _record


def group_max(x: Value) -> Value:
    """The largest of the group's elements, or NaN if one of them is NaN."""
    return Value(Node("group_max", "real", True, (_node(x, "real"),)))


def position() -> Value:
    """The element's place in its group, as a word."""
    return Value(Node("position", "word", False))


def lesser(a: Operand, b: Operand) -> Value:
    """The smaller value. Unlike `minimum`, this ignores a NaN, and is one instruction."""
    return _record("lesser", "real", _node(a, "real"), _node(b, "real"))


def greater(a: Operand, b: Operand) -> Value:
    """The larger value, ignoring a NaN."""
    return _record("greater", "real", _node(a, "real"), _node(b, "real"))


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """a * b + c without rounding the product: fused on a GPU, and computed in float64 elsewhere."""
    return _record("multiply_add", "real", *(_node(operand, "real") for operand in (a, b, c)))


def bits_of(x: Value) -> Value:
    """The word that holds a real."""
    return _record("bits_of", "word", _node(x, "real"))


def from_bits(bits: Value) -> Value:
    return _record("from_bits", "real", _node(bits, "word"))


def divided(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient and remainder of two words. The second must not be 0."""
    words = _node(a, "word"), _node(b, "word")
    return _record("quotient", "word", *words), _record("remainder", "word", *words)


def is_below(a: Value, b: Value) -> Value:
    """a < b, for words."""
    return _record("is_below", "bool", _node(a, "word"), _node(b, "word"))


def word_where(condition: Value, if_true: Value | int, if_false: Value | int) -> Value:
    return _record("where", "word", _node(condition, "bool"), _node(if_true, "word"), _node(if_false, "word"))
