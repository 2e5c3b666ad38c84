"""Notice, at a small part of the cost of checking them again, that a launch's tensors have changed."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Protocol

import torch
from torch import Tensor

from opforge.compiler import cpu, llvm
from opforge.compiler.ir import Function, Module, Register, constant, i64

_SAME, _MOVED, _DIFFERENT = range(3)
# For fewer tensors, calling the compiled loop costs more than it saves.
_SCAN_FROM = 16
_PREFETCH_AHEAD = 6


class Watch(Protocol):
    def __call__(self, tensors: list[Tensor], known: array[int], /) -> array[int] | None:
        """Return None unless the tensors have the recorded types, dtypes, devices, sizes and strides.

        Otherwise return their addresses: `known` itself if those have not changed either.
        """


def addresses_of(tensors: Sequence[Tensor]) -> array[int]:
    return array("Q", map(Tensor.data_ptr, tensors))


def never(tensors: list[Tensor], known: array[int]) -> None:
    """The watch that has every step checked in full."""


def watch(tensors: list[Tensor], read_only: Sequence[bool], may_compile: bool) -> Watch:
    """Use the fastest way that this torch offers."""
    if may_compile and len(tensors) >= _SCAN_FROM and _works(_dlpack_watch) and not any(map(Tensor.is_neg, tensors)):
        return _dlpack_watch(tensors, read_only)
    return _guard_watch(tensors, read_only) if _works(_guard_watch) else never


@functools.cache
def _works(make: Callable[[list[Tensor], Sequence[bool]], Watch]) -> bool:
    sample = torch.empty(3, 2, dtype=torch.float32, device="cpu")[1:]
    others: list[Any] = [sample.t(), sample[:1], sample.view(torch.int32), sample.to("meta"), None]
    others.append(torch._neg_view(sample))
    moved, known = [sample.clone()], addresses_of([sample])
    try:
        check = make([sample], [True])
        notices = all(check([other], known) is None for other in others)
        return notices and check([sample], known) is known and check(moved, known) == addresses_of(moved)
    except (AttributeError, OSError, RuntimeError, TypeError, ValueError):
        return False


def same_layouts(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """A test of whether its arguments are like these tensors, if this torch has one that works."""
    return _guards(tensors) if _works(_guard_watch) else None


def _guards(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """The test that torch.compile uses for the same purpose."""
    internals: Any = torch._C
    guards = internals._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    test: Callable[..., bool] = guards.check
    return test


def _guard_watch(tensors: list[Tensor], read_only: Sequence[bool]) -> Watch:
    fits = _guards(tensors)

    def check(tensors: list[Tensor], known: array[int]) -> array[int] | None:
        if not fits(*tensors):
            return None
        current = addresses_of(tensors)
        return known if current == known else current

    return check


def _dlpack_watch(tensors: list[Tensor], read_only: Sequence[bool]) -> Watch:
    """A compiled loop over DLPack's C exchange API, which torch has from 2.10 on."""
    scan, count = _compiled_scan()[0], len(tensors)
    layout = array("Q", bytes(8 * sum(3 + 2 * tensor.dim() for tensor in tensors)))

    # Where torch keeps its records of the tensors. These are only prefetched, so they may go stale.
    later = tensors[_PREFETCH_AHEAD:] + tensors[:_PREFETCH_AHEAD]
    hints = array("Q", [record._cdata for tensor in later for record in (tensor, tensor.untyped_storage())])

    def run(tensors: list[Tensor], addresses: array[int], record: int) -> int:
        try:
            status: int = scan(
                tensors, *(words.buffer_info()[0] for words in (layout, addresses, hints)), count, record
            )
        except (BufferError, RuntimeError):
            # A sparse tensor, for one, has no description.
            return _DIFFERENT
        return status

    def check(tensors: list[Tensor], known: array[int]) -> array[int] | None:
        status = run(tensors, known, _SAME)
        # DLPack does not show that a view is negated, which a new gradient could be.
        if status == _DIFFERENT or any(map(Tensor.is_neg, compress(tensors, read_only))):
            return None
        if status == _SAME:
            return known
        current = known[:]
        return None if run(tensors, current, _MOVED) == _DIFFERENT else current

    if run(tensors, addresses_of(tensors), _DIFFERENT) == _DIFFERENT:
        return never
    return check


@functools.cache
def _compiled_scan() -> tuple[Callable[..., int], llvm.Library]:
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    open_capsule = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    exchange_api = open_capsule(getattr(Tensor, "__dlpack_c_exchange_api__"), b"dlpack_exchange_api")  # noqa: B009
    # DLPackExchangeAPI: a version, the older API, and functions of which we need the fourth.
    describe = pointer.from_address(exchange_api + 40).value
    if ctypes.c_uint32.from_address(exchange_api).value != 1 or not describe:
        raise ValueError("unknown version of DLPack")
    get_item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, pointer).value
    library = llvm.load(_generate_scan(get_item or 0, describe), cpu.host(), ["scan"])
    # PYFUNCTYPE keeps the GIL, and raises any exception that torch has set.
    signature = ctypes.PYFUNCTYPE(number, ctypes.py_object, pointer, pointer, pointer, number, number)
    return signature(library.addresses["scan"]), library


def _generate_scan(get_item: int, describe: int) -> str:
    """Compare each tensor with `layout` and `addresses`.

    With `record` at _MOVED it first overwrites the addresses, and at _DIFFERENT the layout too.
    """
    tensors, layout, addresses, hints = (Register("ptr", f"%pointer{number}") for number in range(4))
    count, record = Register("i64", "%count"), Register("i64", "%record")
    module = Module()
    with module.function("i64 @scan", tensors, layout, addresses, hints, count, record) as f:
        # DLTensor: data, device, ndim and dtype, shape, strides, byte offset.
        description = f.variable(Register("<6 x i64>", "zeroinitializer")).pointer
        expected, status = f.variable(layout), f.variable(i64(_SAME))

        def field(type: str, index: int) -> Register:
            return f.load(type, f.offset(description, "i64", index))

        def differs(value: Register, slot: Register, recorded_from: int) -> Register:
            with f.when(f.op("icmp sge", record, recorded_from)):
                f.store(value, slot)
            return f.op("icmp ne", value, f.load("i64", slot))

        def expect(value: Register) -> None:
            _return_if(f, differs(value, expected.get(), _DIFFERENT), _DIFFERENT)
            expected.set(f.offset(expected.get(), "i64", 1))

        with f.loop(0, count) as index:
            for hint, cache_lines in enumerate((3, 2)):
                start = f.load("ptr", f.offset(hints, "ptr", f.op("add", f.op("mul", index, 2), hint)))
                for line in range(cache_lines):
                    f.prefetch(f.offset(start, "i8", 64 * line))
            tensor = f.call("ptr", f"inttoptr (i64 {get_item} to ptr)", tensors, index)
            # The type is the last field of every object's header.
            expect(f.load("i64", f.offset(tensor, "i8", object.__basicsize__ - 8)))
            failed = f.call("i32", f"inttoptr (i64 {describe} to ptr)", tensor, description)
            _return_if(f, f.op("icmp ne", failed, constant("i32", 0)), _DIFFERENT)
            expect(field("i64", 1))
            expect(field("i64", 2))
            with f.loop(0, f.cast("sext", field("i32", 2), "i64")) as dimension:
                for sizes_or_strides in (3, 4):
                    expect(f.load("i64", f.offset(field("ptr", sizes_or_strides), "i64", dimension)))
            address = f.op("add", field("i64", 0), field("i64", 5))
            moved = differs(address, f.offset(addresses, "i64", index), _MOVED)
            status.set(f.select(moved, i64(_MOVED), status.get()))
        f.do(f"ret {status.get()}")
    return str(module)


def _return_if(f: Function, condition: Register, status: int) -> None:
    with f.when(condition):
        f.do(f"ret {i64(status)}")
