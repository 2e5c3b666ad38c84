"""A small writer of LLVM's textual IR, which changes less between releases than any binding to it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple


class Register(NamedTuple):
    """A typed value or constant."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


TRUE, FALSE, NULL = Register("i1", "1"), Register("i1", "0"), Register("ptr", "null")


def vector(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def width_of(type: str) -> int:
    return int(type[1:].split()[0]) if type.startswith("<") else 1


def element_of(type: str) -> str:
    return type[:-1].split()[-1] if type.startswith("<") else type


def constant(type: str, text: int | str) -> Register:
    if (width := width_of(type)) == 1:
        return Register(type, str(text))
    # LLVM 15 has no `splat`.
    return Register(type, f"<{', '.join([f'{element_of(type)} {text}'] * width)}>")


def constants(numbers: Sequence[int]) -> Register:
    """One 32-bit integer for each lane."""
    lanes = ", ".join(f"i32 {number}" for number in numbers)
    return Register(vector("i32", len(numbers)), f"<{lanes}>" if len(numbers) > 1 else str(numbers[0]))


def i64(value: int | Register) -> Register:
    return constant("i64", value) if isinstance(value, int) else value


def pointer_to(address: int) -> str:
    """A function or an object in this process, as a constant. With these, a module links against nothing."""
    return f"inttoptr (i64 {address} to ptr)"


def _suffix(type: str) -> str:
    """A type as it appears in an intrinsic's name."""
    element, width = element_of(type), width_of(type)
    return f"v{width}" * (width > 1) + {"float": "f32", "double": "f64"}.get(element, element)


class Module:
    def __init__(self) -> None:
        self._parts: dict[str, None] = {}

    def add(self, text: str) -> None:
        """Add a declaration or definition, unless it is there already."""
        self._parts[text] = None

    def array(self, space: str, element: str, count: int) -> Register:
        """New memory in an address space, with no initial value."""
        name = f"@array{len(self._parts)}"
        self.add(f"{name} = internal {space} global [{count} x {element}] undef, align 16")
        return Register(f"ptr {space}", name)

    @contextmanager
    def function(self, header: str, *parameters: Register, attributes: str = "") -> Iterator[Function]:
        """Define a function. If it returns a value, its body must end in a `ret`."""
        function = Function(self)
        yield function
        if "void" in header.split():
            function.do("ret void")
        body = "\n".join(function.allocations + function.lines)
        signature = f"{header}({', '.join(map(str, parameters))})"
        self.add(f"define {signature} nounwind {attributes} {{\nentry:\n{body}\n}}")

    def __str__(self) -> str:
        return "\n".join(self._parts)


class Function:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def emit(self, type: str, instruction: str) -> Register:
        result = Register(type, f"%v{next(self._numbers)}")
        self.do(f"{result.name} = {instruction}")
        return result

    def op(self, opcode: str, a: Register, b: Register | int) -> Register:
        """A binary instruction or a comparison."""
        b = constant(a.type, b) if isinstance(b, int) else b
        type = vector("i1", width_of(a.type)) if "cmp " in opcode else a.type
        return self.emit(type, f"{opcode} {a}, {b.name}")

    def cast(self, opcode: str, value: Register, element: str) -> Register:
        type = vector(element, width_of(value.type))
        return self.emit(type, f"{opcode} {value} to {type}")

    def all(self, *conditions: Register) -> Register:
        return functools.reduce(functools.partial(self.op, "and"), conditions)

    def select(self, condition: Register, if_true: Register, if_false: Register) -> Register:
        return self.emit(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def least(self, a: Register, b: Register) -> Register:
        return self.select(self.op("icmp slt", a, b), a, b)

    def divide_up(self, a: Register, b: Register | int) -> Register:
        return self.op("udiv", self.op("sub", self.op("add", a, b), 1), b)

    def splat(self, value: Register, width: int) -> Register:
        if width == 1:
            return value
        type = vector(value.type, width)
        first = self.emit(type, f"insertelement {type} poison, {value}, i32 0")
        return self.emit(type, f"shufflevector {first}, {type} poison, <{width} x i32> zeroinitializer")

    def pick(self, value: Register, lanes: Sequence[int]) -> Register:
        """The given lanes of a value, in that order."""
        if width_of(value.type) == 1:
            return self.splat(value, len(lanes))
        if len(lanes) == 1:
            return self.emit(element_of(value.type), f"extractelement {value}, i32 {lanes[0]}")
        type = vector(element_of(value.type), len(lanes))
        return self.emit(type, f"shufflevector {value}, {value.type} poison, {constants(lanes)}")

    def joined(self, first: Register, second: Register) -> Register:
        """The lanes of two vectors of one type, one vector after the other."""
        width = 2 * width_of(first.type)
        type = vector(element_of(first.type), width)
        return self.emit(type, f"shufflevector {first}, {second}, {constants(range(width))}")

    def assemble(self, lanes: Sequence[Register]) -> Register:
        if len(lanes) == 1:
            return lanes[0]
        result = Register(vector(lanes[0].type, len(lanes)), "poison")
        for number, lane in enumerate(lanes):
            result = self.emit(result.type, f"insertelement {result}, {lane}, i32 {number}")
        return result

    def lanes(self, value: Register) -> list[Register]:
        return [self.pick(value, [lane]) for lane in range(width_of(value.type))]

    def call(self, type: str, callee: str, *arguments: Register) -> Register:
        """Call a function or function pointer; intrinsics are declared on the way."""
        if callee.startswith("@llvm."):
            self.module.add(f"declare {type} {callee}({', '.join(argument.type for argument in arguments)})")
        instruction = f"call {type} {callee}({', '.join(map(str, arguments))})"
        if type != "void":
            return self.emit(type, instruction)
        self.do(instruction)
        return Register("void", "")

    def intrinsic(self, name: str, value: Register, *others: Register) -> Register:
        """One whose operands and result have one type."""
        return self.call(value.type, f"@llvm.{name}.{_suffix(value.type)}", value, *others)

    def offset(self, pointer: Register, element: str, index: Register | int) -> Register:
        return self.emit(pointer.type, f"getelementptr {element}, {pointer}, {i64(index)}")

    def load(self, type: str, pointer: Register, align: int | None = None) -> Register:
        return self.emit(type, f"load {type}, {pointer}" + (f", align {align}" if align else ""))

    def store(self, value: Register, pointer: Register, align: int | None = None) -> None:
        self.do(f"store {value}, {pointer}" + (f", align {align}" if align else ""))

    def prefetch(self, pointer: Register) -> None:
        """This never faults, whatever the address."""
        if pointer.type != "ptr":
            # LLVM has an intrinsic for a GPU's prefetch only from release 21 on.
            self.do(f'call void asm sideeffect "prefetch.global.L2 [$0];", "l"({pointer})')
            return
        for_reading, into_all_caches, as_data = (constant("i32", flag) for flag in (0, 3, 1))
        self.call("void", "@llvm.prefetch.p0", pointer, for_reading, into_all_caches, as_data)

    def variable(self, initial: Register) -> Variable:
        pointer = Register("ptr", f"%v{next(self._numbers)}")
        self.allocations.append(f"  {pointer.name} = alloca {initial.type}, align 64")
        self.store(initial, pointer)
        return Variable(self, initial.type, pointer)

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        label = f"when{next(self._numbers)}"
        self.do(f"br {condition}, label %{label}, label %{label}.end")
        self.lines.append(f"{label}:")
        yield
        self.do(f"br label %{label}.end")
        self.lines.append(f"{label}.end:")

    def return_if(self, condition: Register, result: Register) -> None:
        with self.when(condition):
            self.do(f"ret {result}")

    @contextmanager
    def repeat_while(self, condition: Callable[[], Register]) -> Iterator[None]:
        label = f"loop{next(self._numbers)}"
        self.do(f"br label %{label}")
        self.lines.append(f"{label}:")
        self.do(f"br {condition()}, label %{label}.body, label %{label}.end")
        self.lines.append(f"{label}.body:")
        yield
        self.do(f"br label %{label}")
        self.lines.append(f"{label}.end:")

    @contextmanager
    def loop(self, start: Register | int, stop: Register | int, step: Register | int = 1) -> Iterator[Register]:
        """`for index in range(start, stop, step)`, with 64-bit indices."""
        counter = self.variable(i64(start))
        with self.repeat_while(lambda: self.op("icmp slt", counter.get(), stop)):
            index = counter.get()
            yield index
            counter.set(self.op("add nsw", index, step))


class Variable(NamedTuple):
    function: Function
    type: str
    pointer: Register

    def get(self) -> Register:
        return self.function.load(self.type, self.pointer)

    def set(self, value: Register) -> None:
        self.function.store(value, self.pointer)
