"""The builtin that compares tensors with a plan. Where it finds a difference it returns None, and Python says why.

bind(operands) returns `(addresses, operands, written)`, which keeps the tensors alive. `addresses` has one word for
each operand, then each entry's rank or -1 if it is left out, and last the number of entries that take part.
mark(written) raises those tensors' versions, from which autograd learns of a write.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from opforge.compiler.codegen.host_stub.cpython import NONE, Python, Symbols, builtin
from opforge.compiler.codegen.ir import FALSE, NULL, TRUE, Module, Register, i64
from opforge.compiler.codegen.job import word_at

SELF = ("header", "records", "addresses", "edges")
HEADER = ("operands", "entries", "optional", "address_mask", "edges")
"""`optional` is the index of the first operand that may be None, or -1. Address bits in the mask must not change."""
RECORD = ("type", "keys", "dtype_and_device", "rank", "itemsize", "span", "is_written", "dimensions")
"""One for each operand. `dimensions` is the index, among the records' words, of its sizes and strides in pairs."""
DTYPE_AND_DEVICE_MASK = (1 << 40) - 1


class TensorAccess(NamedTuple):
    """Where torch keeps a tensor's fields, in bytes from the start of the object that has them."""

    impl: int
    storage: int
    version_counter: int
    sizes: int
    """The rank comes just before. If the sizes do not fit ahead of the `strides`, this has a pointer to both."""
    strides: int
    storage_offset: int
    dtype_and_device: int
    keys: int
    key_mask: int
    """The dispatch keys tell sparse, negated and other special tensors apart. This leaves out those of autograd."""
    version: int
    storage_data: int
    storage_bytes: int
    copy_on_write: tuple[int, int, int]
    """An offset in the storage, a mask, and the value that marks memory which torch must copy before it is written."""


def define(module: Module, symbols: Symbols, access: TensorAccess) -> None:
    parameters = [Register("ptr", f"%{name}") for name in ("plan", "operands", "found", "written")]
    with module.function("internal i1 @compare", *parameters) as f:
        _Comparison(Python(f, symbols), access, parameters).emit()
    with builtin(module, "bind", symbols) as (py, plan, arguments):
        f = py.f
        header = py.named_words(py.memory_of(py.item(plan, 0)), HEADER)
        operands = py.api("ptr", "PySequence_Tuple", f.load("ptr", arguments))
        f.return_if(py.is_null(operands), NULL)
        size = f.op("mul", f.op("add", f.op("add", header["operands"], header["entries"]), 1), 8)
        parts = py.api("ptr", "PyBytes_FromStringAndSize", NULL, size), operands, py.api("ptr", "PyList_New", i64(0))
        is_whole = f.op("icmp eq", py.api("i64", "PyTuple_Size", operands), header["operands"])
        with (
            f.when(f.all(is_whole, *(f.op("icmp ne", part, NULL) for part in parts))),
            f.when(f.call("i1", "@compare", plan, operands, py.memory_of(parts[0]), parts[2])),
        ):
            bound = py.api("ptr", "PyTuple_New", i64(len(parts)))
            with f.when(f.op("icmp ne", bound, NULL)):
                for number, part in enumerate(parts):
                    py.api("i32", "PyTuple_SetItem", bound, i64(number), part)
                f.do(f"ret {bound}")
        py.api("void", "PyErr_Clear")
        py.release(*parts)
        f.do(f"ret {py.owned(NONE)}")
    with builtin(module, "mark", symbols) as (py, _, arguments):
        f, tensors = py.f, py.f.load("ptr", arguments)
        # In a list, the address of the items follows their number.
        items = f.load("ptr", f.offset(tensors, "i8", object.__basicsize__ + 8))
        with f.loop(0, py.api("i64", "PyList_Size", tensors)) as index:
            impl = f.load("ptr", f.offset(word_at(f, items, index, "ptr"), "i8", access.impl))
            # Inference tensors have none.
            with f.when(f.op("icmp ne", counter := f.load("ptr", f.offset(impl, "i8", access.version_counter)), NULL)):
                # Not atomic, which would wait for each cold counter in turn. Only a second writer could race with it.
                version = f.offset(counter, "i8", access.version)
                f.store(f.op("add", f.load("i32", version), 1), version)
        f.do(f"ret {py.owned(NONE)}")


class _Comparison:
    """Emits a function that fills `found` and `written`, and returns whether the plan still holds."""

    def __init__(self, py: Python, access: TensorAccess, parameters: list[Register]) -> None:
        plan, self.operands, self.found, self.written = parameters
        self.py, self.f, self.access = py, py.f, access
        header, self.records, self.known, self.edges = (py.memory_of(py.item(plan, n)) for n in range(len(SELF)))
        self.header = py.named_words(header, HEADER)
        self.ranks = self.f.offset(self.found, "i64", self.header["operands"])

    def emit(self) -> None:
        f, is_single = self.f, self.f.op("icmp eq", self.header["entries"], 1)
        self._rank_entries()
        # In loops of their own, the processor waits for many cold tensors at once.
        with self._each_operand() as (index, record):
            self.py.require(f.op("icmp eq", self.py.type_of(self.py.item(self.operands, index)), record["type"]))
            for offset in (0, 64, 128, self.access.keys):
                f.prefetch(f.offset(self._impl(index), "i8", offset))
        with self._each_operand() as (index, record):
            self._check_layout(self._impl(index), record)
            f.prefetch(f.offset(self._at(self._impl(index), "storage", "ptr"), "i8", self.access.storage_bytes))
        with self._each_operand() as (index, record):
            f.store(i64(0), f.offset(self.found, "i64", index))
            with f.when(f.op("icmp ne", record["is_written"], 0)):
                f.prefetch(self._at(self._impl(index), "version_counter", "ptr"))
                failed = self.py.api("i32", "PyList_Append", self.written, self.py.item(self.operands, index))
                self.py.require(f.op("icmp eq", failed, 0))
            with f.when(f.op("icmp ne", record["span"], 0)):
                f.store(address := self._address(self._impl(index), record), f.offset(self.found, "i64", index))
                moved = f.op("xor", address, word_at(f, self.known, index))
                self.py.require(f.op("icmp eq", f.op("and", moved, self.header["address_mask"]), 0))
                with f.when(f.op("xor", is_single, 1)):
                    self._check_against_edges(address, moved, record)
        with f.when(is_single):
            self._check_pairs()
        f.do(f"ret {TRUE}")

    def _at(self, pointer: Register, name: str, type: str = "i64") -> Register:
        return self.f.load(type, self.f.offset(pointer, "i8", getattr(self.access, name)))

    def _impl(self, index: Register) -> Register:
        return self._at(self.py.item(self.operands, index), "impl", "ptr")

    def _rank_entries(self) -> None:
        f, optional, rank = self.f, self.header["optional"], self.f.variable(i64(0))
        with f.loop(0, self.header["entries"]) as entry:
            is_optional = f.op("icmp sge", optional, 0)
            operand = self.py.item(self.operands, f.op("add", f.select(is_optional, optional, i64(0)), entry))
            is_absent = f.op("and", is_optional, f.op("icmp eq", operand, NONE))
            f.store(f.select(is_absent, i64(-1), rank.get()), f.offset(self.ranks, "i64", entry))
            rank.set(f.op("add", rank.get(), f.select(is_absent, i64(0), i64(1))))
        f.store(rank.get(), f.offset(self.ranks, "i64", self.header["entries"]))

    @contextmanager
    def _each_operand(self) -> Iterator[tuple[Register, dict[str, Register]]]:
        f, entries = self.f, self.header["entries"]
        with (
            f.loop(0, self.header["operands"], entries) as first,
            f.loop(0, entries) as entry,
            f.when(f.op("icmp sge", word_at(f, self.ranks, entry), 0)),
        ):
            index = f.op("add", first, entry)
            yield index, self.py.named_words(f.offset(self.records, f"[{len(RECORD)} x i64]", index), RECORD)

    def _check_layout(self, impl: Register, record: dict[str, Register]) -> None:
        f, access, rank = self.f, self.access, record["rank"]
        for name, mask in (("keys", access.key_mask), ("dtype_and_device", DTYPE_AND_DEVICE_MASK)):
            self.py.require(f.op("icmp eq", f.op("and", f.op("xor", self._at(impl, name), record[name]), mask), 0))
        inline, capacity = f.offset(impl, "i8", access.sizes), (access.strides - access.sizes) // 8
        self.py.require(f.op("icmp eq", word_at(f, inline, -1), rank))
        is_inline = f.op("icmp sle", rank, capacity)
        sizes = f.select(is_inline, inline, f.load("ptr", inline))
        strides = f.offset(sizes, "i64", f.select(is_inline, i64(capacity), rank))
        with f.loop(0, rank) as dimension:
            size, stride = word_at(f, sizes, dimension), word_at(f, strides, dimension)
            pair = f.offset(f.offset(self.records, "i64", record["dimensions"]), "[2 x i64]", dimension)
            self.py.require(f.op("icmp eq", size, word_at(f, pair, 0)))
            self.py.require(f.op("or", f.op("icmp sle", size, 1), f.op("icmp eq", stride, word_at(f, pair, 1))))

    def _address(self, impl: Register, record: dict[str, Register]) -> Register:
        """Of the first element, if the storage has room for all of them."""
        f, storage, (offset, mask, shared) = self.f, self._at(impl, "storage", "ptr"), self.access.copy_on_write
        self.py.require(f.op("icmp ne", storage, NULL))
        self.py.require(f.op("icmp ne", f.op("and", f.load("i64", f.offset(storage, "i8", offset)), mask), shared))
        start, size = self._at(storage, "storage_data"), self._at(storage, "storage_bytes")
        skipped = f.op("mul", self._at(impl, "storage_offset"), record["itemsize"])
        fits = f.op("icmp sle", f.op("add", skipped, record["span"]), size)
        self.py.require(f.all(f.op("icmp ne", start, 0), f.op("icmp sge", skipped, 0), fits))
        return f.op("add", start, skipped)

    def _check_against_edges(self, address: Register, moved: Register, record: dict[str, Register]) -> None:
        """What is written must be where it was, and what is only read in a gap between those.

        The edges are the sorted starts and ends of the written tensors, and then the end of memory.
        """
        f, is_read = self.f, self.f.op("icmp eq", record["is_written"], 0)
        self.py.require(f.op("or", is_read, f.op("icmp eq", moved, 0)))
        with f.when(is_read):
            low, count = f.variable(i64(0)), f.variable(self.header["edges"])
            with f.repeat_while(lambda: f.op("icmp ugt", count.get(), 1)):
                half = f.op("lshr", count.get(), 1)
                middle = f.op("add", low.get(), half)
                is_passed = f.op("icmp ule", word_at(f, self.edges, f.op("sub", middle, 1)), address)
                low.set(f.select(is_passed, middle, low.get()))
                count.set(f.op("sub", count.get(), half))
            fits = f.op("icmp ule", f.op("add", address, record["span"]), word_at(f, self.edges, low.get()))
            self.py.require(f.op("and", fits, f.op("icmp eq", f.op("and", low.get(), 1), 0)))

    def _check_pairs(self) -> None:
        """A single entry has so few tensors that all of them may move."""
        f = self.f
        with self._each_operand() as (index, record), self._each_operand() as (other_index, other):
            start, other_start = word_at(f, self.found, index), word_at(f, self.found, other_index)
            overlap = f.all(
                f.op("icmp ne", index, other_index),
                *(f.op("icmp ne", word, 0) for word in (record["is_written"], record["span"], other["span"])),
                f.op("icmp ult", start, f.op("add", other_start, other["span"])),
                f.op("icmp ult", other_start, f.op("add", start, record["span"])),
            )
            f.return_if(overlap, FALSE)
