"""Compile the host stub, try it out, and give it plans in the form that it reads."""

from __future__ import annotations

import ctypes
import functools
import logging
import sysconfig
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge import torch_internals
from opforge.compiler.codegen.host_stub import bind, gather, launch
from opforge.compiler.codegen.host_stub.bind import TensorAccess
from opforge.compiler.codegen.ir import Module
from opforge.compiler.runtime import llvm
from opforge.tensors import Footprint

Bound = tuple[bytes, Sequence[Tensor], list[Tensor]]
"""Checked tensors, as `codegen/host_stub/bind.py` describes them."""
Bind = Callable[[Sequence[Any]], Bound | None]
MakeBind = Callable[[Sequence[int], Sequence[int]], Bind]
"""From the addresses that have been checked, and their edges."""
Launcher = Callable[[Bound, tuple[float, ...], tuple[int, ...]], list[Tensor]]
Gather = Callable[[tuple[Tensor, ...], Mapping[Tensor, Any], tuple[str, ...]], Sequence[Any]]

_METH_FASTCALL = 0x80
_log = logging.getLogger("opforge")


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_loaded: list[object] = []
"""The code and the definitions, which every builtin points to, stay for the life of the process."""


def _symbol(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name, 0), ctypes.c_void_p).value or 0


def _compile(module: Module, *names: str) -> list[Callable[[object], Any]]:
    """For each name, a function that makes the builtin from its `self`."""
    library = llvm.load(str(module), llvm.host(), names)
    definitions = [_MethodDefinition(name.encode(), library.addresses[name], _METH_FASTCALL) for name in names]
    _loaded.append((library, definitions))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    return [functools.partial(lambda at, own: new(at, own, None), ctypes.addressof(each)) for each in definitions]


def words(values: Iterable[int]) -> bytes:
    return array("Q", values).tobytes()


@functools.cache
def launch_factory() -> Callable[[object], Launcher]:
    """This needs nothing of torch's, so wherever kernels compile it is the only launcher."""
    launch.define(module := Module(), _symbol)
    return _compile(module, "launch")[0]


def launcher(header: Mapping[str, int], parts: dict[str, object], owner: object) -> Launcher:
    parts |= {"header": words(map(header.__getitem__, launch.HEADER))}
    parts |= {"mark": found.mark if (found := binder()) else torch_internals.mark_changed, "data_ptr": Tensor.data_ptr}
    return launch_factory()((*map(parts.__getitem__, launch.SELF), owner))


class Binder(NamedTuple):
    """Makes `bind` builtins."""

    access: TensorAccess
    factory: Callable[[object], Bind]
    mark: Callable[[list[Tensor]], None]

    def for_layouts(self, operands: Sequence[Tensor], footprint: Footprint, header: dict[str, int]) -> MakeBind:
        records, dimensions = list[int](), list[int]()
        for tensor, span, is_written in zip(operands, footprint.spans, footprint.writes, strict=True):
            impl, start = torch_internals.address_of_impl(tensor), len(operands) * len(bind.RECORD) + len(dimensions)
            records += id(type(tensor)), _word(impl + self.access.keys), _word(impl + self.access.dtype_and_device)
            records += tensor.dim(), tensor.element_size(), span, is_written, start
            for pair in zip(tensor.shape, tensor.stride(), strict=True):
                dimensions += pair
        packed, types = words(records + dimensions), set(map(type, operands))

        def make(addresses: Sequence[int], edges: Sequence[int]) -> Bind:
            fields = header | {"operands": len(addresses), "edges": len(edges)}
            head = array("q", map(fields.__getitem__, bind.HEADER)).tobytes()
            # The types stay alive with it, so that no other can take their addresses.
            return self.factory((head, packed, words(addresses), words(edges), types))

        return make


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _offset_of(field: str, value: int, address: int, mask: int = -1) -> int:
    """Reads no further than it must. A TensorImpl, the largest of these objects, has fewer than 32 words."""
    for offset in range(0, 8 * 32, 8):
        if _word(address + offset) & mask == value:
            return offset
    raise ValueError(f"it cannot find a tensor's {field} in torch {torch.__version__}")


def _find_access() -> TensorAccess:
    """Search a sample for its fields' values, so that no release's offsets are written down."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise ValueError("this Python has no GIL")
    memory, unrelated = (torch.empty(12347, dtype=torch.float32, device="cpu") for _ in range(2))
    sample, storage = memory.as_strided((23, 29), (401, 7), 1013), memory.untyped_storage()
    impl, base, other, storage_impl = map(torch_internals.address_of_impl, (sample, memory, unrelated, storage))
    values = {"storage": storage_impl, "sizes": 23, "strides": 401, "storage_offset": 1013, "numel": 23 * 29}
    found: dict[str, Any] = {field: _offset_of(field, value, impl) for field, value in values.items()}
    found["dtype_and_device"], found["keys"] = found["numel"] + 8, (keys := found.pop("numel") + 16)
    # Apart from the storage, this is all that a view shares with its base alone.
    behind_storage = range(found["storage"] + 8, found["sizes"], 8)
    (counter,) = (at for at in behind_storage if _word(impl + at) == _word(base + at) != _word(other + at))
    torch_internals.mark_changed([sample] * 59)
    found |= {"version_counter": counter, "version": _offset_of("version", 59, _word(impl + counter), (1 << 32) - 1)}
    found["storage_data"] = data = _offset_of("memory", storage.data_ptr(), storage_impl)
    found["storage_bytes"] = size = _offset_of("size in bytes", storage.nbytes(), storage_impl)
    with torch.inference_mode():
        inference = unrelated.clone()
    found["key_mask"] = ~(_word(impl + keys) ^ _word(torch_internals.address_of_impl(inference) + keys))
    # A flag behind the storage's size or, in older releases, the deleter behind its address.
    before, clone = _word(storage_impl + size + 8), torch_internals.lazy_clone(memory)
    flag, deleter = before ^ _word(storage_impl + size + 8), -1 if clone is None else _word(storage_impl + data + 8)
    found["copy_on_write"] = (size + 8, flag, flag) if flag else (data + 8, -1, deleter)
    return TensorAccess(_offset_of("implementation", impl, id(sample)), **found)


def _try_out(binder: Binder, rank: int) -> None:
    sample, shrunk = (torch.empty((3,) + (2,) * (rank - 1), dtype=torch.float32, device="cpu")[1:] for _ in range(2))
    shrunk.untyped_storage().resize_(shrunk.untyped_storage().nbytes() - 4)
    others: list[Any] = [sample.mT, sample[:1], sample.view(torch.int32), sample.to("meta"), None, shrunk]
    others += torch_internals.negated_view(sample), torch_internals.lazy_clone(sample.clone())
    header = {"entries": 1, "optional": -1, "address_mask": 0}
    check = binder.for_layouts([sample], Footprint("", str, [sample], [False]), header)([0], [])
    binder.mark([sample])
    notices = not any(check([other]) for other in others) and torch_internals.version(sample) == 1
    if not notices or any(check([t]) != (words([t.data_ptr(), 0, 1]), (t,), []) for t in (sample, sample.clone())):
        raise ValueError("its compiled check gave a wrong answer with this torch")


@functools.cache
@torch.inference_mode(False)
def binder() -> Binder | None:
    """None where Python has to do the checks, which this says once."""
    try:
        bind.define(module := Module(), _symbol, access := _find_access())
        factory, make_mark = _compile(module, "bind", "mark")
        for rank in (2, 7):
            _try_out(found := Binder(access, factory, make_mark(None)), rank)
    except (AttributeError, OSError, RuntimeError, TypeError, ValueError) as error:
        # As text, because a handler may keep the record, and the error's traceback would keep tensors alive.
        _log.warning("opforge is checking tensors in Python, which makes small calls slower, because %s", str(error))
        return None
    return found


@functools.cache
def gatherer() -> Gather:
    """Only where there is a `binder`. The states must be a dict or a defaultdict."""
    gather.define(module := Module(), _symbol)
    function: Gather = _compile(module, "gather")[0]("grad")
    return function
