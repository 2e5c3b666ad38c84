"""What a group rule can say, besides the arithmetic, comparisons, `where` and `rounded` of any rule."""

from __future__ import annotations

from opforge.compiler.graph import Node
from opforge.compiler.vocabulary import Operand, Value, node_of, record


def group_max(x: Value) -> Value:
    """The largest of the group's elements, or NaN if one of them is NaN."""
    return Value(Node("group_max", "real", True, (node_of(x, "real"),)))


def position() -> Value:
    """The element's place in its group, as a word."""
    return Value(Node("position", "word", False))


def lesser(a: Operand, b: Operand) -> Value:
    """The smaller value. Unlike `minimum`, this ignores a NaN, and is one instruction."""
    return record("lesser", "real", node_of(a, "real"), node_of(b, "real"))


def greater(a: Operand, b: Operand) -> Value:
    """The larger value, ignoring a NaN."""
    return record("greater", "real", node_of(a, "real"), node_of(b, "real"))


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """a * b + c without rounding the product: fused on a GPU, and computed in float64 elsewhere."""
    return record("multiply_add", "real", *(node_of(operand, "real") for operand in (a, b, c)))


def bits_of(x: Value) -> Value:
    """The word that holds a real."""
    return record("bits_of", "word", node_of(x, "real"))


def from_bits(bits: Value) -> Value:
    return record("from_bits", "real", node_of(bits, "word"))


def divided(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient and remainder of two words. The second must not be 0."""
    words = node_of(a, "word"), node_of(b, "word")
    return record("quotient", "word", *words), record("remainder", "word", *words)


def is_below(a: Value, b: Value) -> Value:
    """a < b, for words."""
    return record("is_below", "bool", node_of(a, "word"), node_of(b, "word"))


def word_where(condition: Value, if_true: Value | int, if_false: Value | int) -> Value:
    return record("where", "word", node_of(condition, "bool"), node_of(if_true, "word"), node_of(if_false, "word"))
