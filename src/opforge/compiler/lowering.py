"""Graph nodes as LLVM instructions, the same for every target.

No instruction carries a fast-math flag and none is fused, so each one rounds as IEEE 754 says. That
is why an element gets the same bits at any vector width, on any processor.
"""

from __future__ import annotations

from collections.abc import Iterable

from opforge.compiler import formats
from opforge.compiler.graph import Node, Reduction
from opforge.compiler.ir import Function, Module, Register, constant, element_of, vector, width_of

Values = dict[Node, Register]

_REAL_OPCODES = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "div": "fdiv",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}
_INTEGER_OPCODES = {"add": "add", "mul": "mul", "and": "and", "or": "or", "xor": "xor", "shift_right": "lshr"}


def type_of(node: Node, real: str) -> str:
    return {"real": real, "bool": "i1", "word": "i32"}[node.kind]


def literal(node: Node, real: str) -> Register:
    if node.kind == "real":
        return formats.real_constant(real, node.detail)
    return constant(type_of(node, real), int(node.detail))


def evaluate(f: Function, nodes: Iterable[Node], values: Values, native_half: bool) -> None:
    """Add the nodes to `values`, which already holds the inputs and constants."""
    for node in nodes:
        if node not in values:
            values[node] = _lower(f, node, [values[arg] for arg in node.args], native_half)


def _lower(f: Function, node: Node, args: list[Register], native_half: bool) -> Register:
    match node.op:
        case "neg":
            return f.emit(args[0].type, f"fneg {args[0]}")
        case "abs":
            return intrinsic(f, "fabs", args[0])
        case "sqrt":
            return intrinsic(f, "sqrt", args[0])
        case "where":
            return f.select(*args)
        case "word":
            return f.cast("fptoui", args[0], "i32")
        case "pow":
            _define_power(f.module)
            return f.call("double", "@power", *args)
        case "rounded":
            stored = formats.encode(f, args[0], node.detail, native_half)
            return formats.decode(f, stored, node.detail, native_half)
        case "dithered":
            bits = formats.carry_into_bfloat16(f, args[0], f.op("and", args[1], 0xFFFF))
            return f.cast("bitcast", f.op("and", bits, 0xFFFF0000), "float")
    opcodes = _REAL_OPCODES if node.args[0].kind == "real" else _INTEGER_OPCODES
    return f.op(opcodes[node.op], args[0], args[1])


def intrinsic(f: Function, name: str, value: Register, *others: Register) -> Register:
    width = width_of(value.type)
    suffix = (f"v{width}" if width > 1 else "") + {"float": "f32", "double": "f64"}[element_of(value.type)]
    return f.call(value.type, f"@llvm.{name}.{suffix}", value, *others)


def combine(f: Function, reduction: Reduction, a: Register, b: Register) -> Register:
    if reduction.op == "max":
        return f.select(f.op("or", f.op("fcmp ogt", a, b), f.op("fcmp uno", a, a)), a, b)
    # The terms of "all" are 0 or 1.
    return f.op("fadd" if reduction.op == "sum" else "fmul", a, b)


def identity(reduction: Reduction, element: str, width: int = 1) -> Register:
    return formats.real_constant(vector(element, width), reduction.identity)


def _define_power(module: Module) -> None:
    """base ** exponent with no libm: squarings for the exponent's whole bits, roots for the rest."""
    base, exponent = Register("double", "%base"), Register("double", "%exponent")
    zero, one, huge = (formats.real_constant("double", value) for value in (0.0, 1.0, 2.0**62))
    with module.function("internal double @power", base, exponent) as f:
        size = intrinsic(f, "fabs", exponent)
        size = f.select(f.op("fcmp olt", size, huge), size, huge)
        whole = f.variable(f.cast("fptosi", size, "i64"))
        fraction = f.variable(f.op("fsub", size, f.cast("sitofp", whole.get(), "double")))
        result, factor = f.variable(one), f.variable(base)
        with f.repeat_while(lambda: f.op("icmp ne", whole.get(), 0)):
            is_set = f.cast("trunc", whole.get(), "i1")
            result.set(f.op("fmul", result.get(), f.select(is_set, factor.get(), one)))
            factor.set(f.op("fmul", factor.get(), factor.get()))
            whole.set(f.op("lshr", whole.get(), 1))
        factor.set(base)
        with f.repeat_while(lambda: f.op("fcmp ogt", fraction.get(), zero)):
            factor.set(intrinsic(f, "sqrt", factor.get()))
            doubled = f.op("fadd", fraction.get(), fraction.get())
            is_set = f.op("fcmp oge", doubled, one)
            result.set(f.op("fmul", result.get(), f.select(is_set, factor.get(), one)))
            fraction.set(f.op("fsub", doubled, f.select(is_set, one, zero)))
        signed = f.select(f.op("fcmp olt", exponent, zero), f.op("fdiv", one, result.get()), result.get())
        f.do(f"ret {f.select(f.op('fcmp uno', exponent, exponent), exponent, signed)}")
