"""The builtin that fetches an optimizer's gradients and state."""

from __future__ import annotations

from opforge.compiler.codegen.host_stub.cpython import NONE, Python, Symbols, builtin
from opforge.compiler.codegen.ir import NULL, Module, Register, i64
from opforge.compiler.codegen.job import word_at


def define(module: Module, symbols: Symbols) -> None:
    """gather(params, states, names) lists the parameters, their gradients, and their state name by name.

    `self` is the name "grad". A parameter with no gradient gets None for its state.
    """
    with builtin(module, "gather", symbols) as (py, attribute, arguments):
        f = py.f
        params, states, names = (word_at(f, arguments, number, "ptr") for number in range(3))
        count, columns = (py.api("i64", "PyTuple_Size", each) for each in (params, names))
        operands = py.api("ptr", "PyTuple_New", f.op("mul", count, f.op("add", columns, 2)))
        f.return_if(py.is_null(operands), NULL)
        items = f.offset(operands, "i8", tuple.__basicsize__)

        def put(column: Register, entry: Register, value: Register, *others: Register) -> None:
            with f.when(py.is_null(value)):
                py.release(operands, *others)
                f.do(f"ret {NULL}")
            f.store(value, f.offset(items, "ptr", f.op("add", f.op("mul", column, count), entry)))

        # In loops of their own, the processor waits for many cold objects at once.
        with f.loop(0, count) as entry:
            put(i64(0), entry, py.owned(py.item(params, entry)))
        with f.loop(0, count) as entry:
            put(i64(1), entry, py.api("ptr", "PyObject_GetAttr", py.item(params, entry), attribute))
        with f.loop(0, f.select(f.op("icmp sgt", columns, 0), count, i64(0))) as entry:
            has_gradient = f.op("icmp ne", py.item(operands, f.op("add", count, entry)), NONE)
            found = f.variable(NULL)
            with f.when(has_gradient):
                found.set(_look_up(py, states, py.item(params, entry)))
            state = py.owned(f.select(py.is_null(found.get()), NONE, found.get()))
            with f.loop(0, columns) as column:
                with f.when(has_gradient):
                    found.set(py.api("ptr", "PyObject_GetItem", state, py.item(names, column)))
                with f.when(f.op("xor", has_gradient, 1)):
                    found.set(py.owned(NONE))
                put(f.op("add", column, 2), entry, found.get(), state)
            py.release(state)
        f.do(f"ret {operands}")


def _look_up(py: Python, states: Register, param: Register) -> Register:
    """A tensor's hash is its address, but `Tensor.__hash__` would run Python to say so."""
    f, found = py.f, py.f.variable(NULL)
    if py.symbols("_PyDict_GetItem_KnownHash"):
        found.set(py.api("ptr", "_PyDict_GetItem_KnownHash", states, param, f.cast("ptrtoint", param, "i64")))
    with f.when(py.is_null(found.get())):
        found.set(py.api("ptr", "PyDict_GetItem", states, param))
    return found.get()
