"""From a list of tensors to launches: check and compile once, and from then on only compare and launch."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from opforge import tensors, torch_internals
from opforge.compiler.runtime import backends, binding, checks, eager
from opforge.compiler.runtime.binding import Binding
from opforge.compiler.runtime.eager import Tensors
from opforge.compiler.runtime.kernel import debug
from opforge.compiler.runtime.stub import Bind, Bound, Launcher
from opforge.compiler.runtime.work import Work
from opforge.host import signals
from opforge.workspace import Workspace, on_copies, writing_to

Scalars = tuple[float, ...]
Write = Callable[[], list[Tensor]]
"""What is left of a run when all that can fail has been done. It returns the new tensors."""


class Plan:
    """How to do some work on tensors of certain types, dtypes, devices, sizes and strides. It keeps no tensor alive.

    `operands` lists every entry's first tensor, then every entry's second, and so on.

    For the host stub, None in place of the tensor named `optional` leaves its entry out. With `stand_ins`, the first
    operands of that name only show the layout of those to come, and the plan is of no use without the stub.
    """

    def __init__(
        self, op: str, work: Work, operands: Tensors, optional: str | None = None, stand_ins: bool = False
    ) -> None:
        graph, names = work.graph, work.operands
        self.op, self.work, self._count = op, work, (count := len(operands) // len(names))
        name = functools.partial(_label, names, count)
        if graph.is_ragged:
            checks.check_entries(op, graph, operands, count, name)
        elif work.groups >= 1 << 31:
            raise ValueError(f"{op}: there must be fewer than 2**31 groups, not {work.groups}")
        else:
            tensors.check_plain(op, operands)
        self._device, self._layouts = operands[0].device, [graph.tensors[each] for each in names]
        self._writes = [each in graph.written for each in names for _ in range(count)]
        first_optional = names.index(optional) * count if optional else -1

        self._binding: Binding | None = None
        if not all(map(tensors.has_address, operands)):
            backends.announce_eager(self._device, "a tensor subclass defines its own operators")
        # On other devices an address may be a handle, and says nothing about overlap.
        elif self._device.type in ("cpu", "cuda"):
            ignored = range(first_optional, first_optional + count) if stand_ins else ()
            self._binding = Binding(tensors.Footprint(op, name, operands, self._writes), operands, count, ignored)

        self._launchers: list[Launcher] = []
        self._table_bytes, self._tried = 0, set[int]()
        self._staged: dict[int, Plan | None] = {}
        """The entries that run alone, on copies or in the interpreter, and the plans for their copies."""
        self._is_idle = not graph.is_ragged and (not work.groups * work.size or self._device.type == "meta")
        address_mask = 0 if self._is_idle else self._compile(operands)
        if self._binding and self._launchers:
            self._binding.use_stub(operands, first_optional, address_mask)

        self.is_atomic = len(self._launchers) == 1 and not self._staged
        """Whether a run is one call of compiled code, which nothing can stop half way."""
        self.launch: Launcher = self._launchers[0] if self.is_atomic else self._run
        """Runs a graph that has no reductions and no device scalars. Its last argument is empty."""
        self.bind: Bind = (self._binding and self._binding.bind) or _nothing
        """The host stub's comparison. Where it returns None, try `check`."""
        debug(f"{op}: plan", self)

    def __str__(self) -> str:
        return (
            f"entries: {self._count} of ({', '.join(self.work.operands)}) on {self._device}; "
            f"group size: {self.work.size or self.work.graph.group_size}; kernels: {len(self._launchers)}; "
            f"copied or interpreted entries: {len(self._staged)}; "
            f"checked by: {'the host stub' if self.has_stub else 'Python'}"
        )

    @property
    def has_stub(self) -> bool:
        return self.bind is not _nothing

    def _real_dtypes(self, entry: Tensors) -> tuple[torch.dtype, ...]:
        return tuple(tensor.dtype for tensor, layout in zip(entry, self._layouts, strict=True) if layout.any_real)

    def _compiles(self, dtypes: Sequence[torch.dtype]) -> bool:
        return backends.can_compile(dtypes, self._device) and self._binding is not None

    def _size_in_place(self, entry: Tensors) -> int | None:
        """The entry's number of elements, or None if a kernel cannot work on its tensors as they lie."""
        work = self.work
        if not work.graph.is_ragged:
            is_dense = all(tensors.is_dense(tensor, work.format_for(tensor.shape)) for tensor in entry)
            return int(work.groups * work.size) if is_dense else None
        streams = list(compress(entry, (layout.elements for layout in self._layouts)))
        return (streams[0].numel() if streams else 0) if tensors.in_one_layout(streams) else None

    def _compile(self, operands: Tensors) -> int:
        """Make one launcher for each combination of dtypes. Return the address bits that the kernels depend on."""
        graph, count, by_dtypes, address_mask = self.work.graph, self._count, defaultdict(list), 0
        for position in range(count):
            by_dtypes[self._real_dtypes(operands[position::count])].append(position)
        for dtypes, positions in by_dtypes.items():
            in_place = positions if self._compiles(dtypes) else []
            sizes = {n: size for n in in_place if (size := self._size_in_place(operands[n::count])) is not None}
            self._staged |= dict.fromkeys(position for position in positions if position not in sizes)
            if sizes:
                group_size = graph.fixed_group_size or int(self.work.size)
                exact, addresses = backends.specialised(graph, dtypes), list(map(Tensor.data_ptr, operands[::count]))
                kernel = backends.kernel(exact, self._device, group_size, list(sizes.values()), addresses)
                self._launchers.append(self.work.launcher(kernel, self._device, sizes, count))
                address_mask |= kernel.address_mask
                self._table_bytes = max(self._table_bytes, kernel.table_bytes)
        return address_mask

    def check(self, operands: Sequence[Any]) -> Bound | None:
        """`bind` in Python. It raises if the tensors are alike but their memory is wrong."""
        if self._binding and (bound := self._binding.check(operands)):
            self.bind = self._binding.bind or _nothing
            return bound
        return None

    def first_bound(self, operands: Tensors) -> Bound:
        """For the operands that the plan has just been made for."""
        addresses = list(map(Tensor.data_ptr, operands)) if self._binding else [0] * len(operands)
        return binding.checked(operands, addresses, self._count, self._writes)

    def run(self, bound: Bound, scalars: Sequence[float], device_scalars: Tensors) -> list[Tensor]:
        """Return, for each reduction, one float64 for each entry that takes part."""
        present, device = binding.rank_of(bound, self._count), eager.scalar_device(self._device)
        allocate = torch_internals.allocator((present,), (1,), torch.float64, device, quick=bool(self._binding))
        results = [allocate() for _ in self.work.graph.reductions]
        self._run(bound, tuple(scalars), device_scalars, results)
        return results

    def _run(self, bound: Bound, scalars: Scalars, numbers: Sequence[Any], results: Tensors = ()) -> list[Tensor]:
        if self.is_atomic:
            numbers = [self._device_scalar(number, bound) for number in numbers]
            return self.launch(bound, scalars, self._references(numbers, results))
        with torch_internals.outside_modes(bound[1]):
            write = self.ready(bound, scalars, numbers, workspace := Workspace(self._count > 1), results)
            with signals.Deferred():
                workspace.release()
                return write()

    def ready(
        self, bound: Bound, scalars: Scalars, numbers: Tensors, workspace: Workspace, results: Tensors = ()
    ) -> Write:
        """Take memory and compile, changing nothing. `numbers` are the device scalars."""
        numbers = [self._device_scalar(number, bound) for number in numbers]
        writes: list[Write] = []
        workspace.set_aside(self._device, self._table_bytes)
        for launch in self._launchers:
            writes.append(functools.partial(launch, bound, scalars, self._references(numbers, results)))
        for position in self._staged:
            if (rank := binding.rank_of(bound, position)) >= 0:
                own = [each.view(-1)[sum(compress((position, rank), self._strides(each)))] for each in numbers]
                entry, slots = bound[1][position :: self._count], [result[rank] for result in results]
                writes.append(self._ready_staged(position, entry, scalars, own, workspace, slots))
        return functools.partial(self._write, bound, writes, numbers)

    def _references(self, numbers: Tensors, results: Tensors) -> tuple[int, ...]:
        words = [word for number in numbers for word in (number.data_ptr(), *self._strides(number))]
        return *words, *map(Tensor.data_ptr, results)

    def _write(self, bound: Bound, writes: Sequence[Write], kept_alive: Tensors) -> list[Tensor]:
        outputs = self.work.new_outputs(self._device) if self._is_idle else []
        for write in writes:
            outputs = write()
        if not self._launchers:
            torch_internals.mark_changed(bound[2])
        return outputs

    def _device_scalar(self, number: Tensor, bound: Bound) -> Tensor:
        if number.numel() != 1 and number.numel() not in (self._count, binding.rank_of(bound, self._count)):
            raise ValueError(f"{self.op}: a scalar must have one value, not {number.numel()}")
        return tensors.scalar_on(self.op, number, self._device) if self._binding else number.detach()

    def _strides(self, number: Tensor) -> tuple[bool, bool]:
        """Whether a device scalar has a value for each entry, and whether for each that takes part."""
        return number.numel() == self._count > 1, 1 < number.numel() < self._count

    def _ready_staged(
        self, position: int, entry: Tensors, scalars: Scalars, numbers: Tensors, workspace: Workspace, results: Tensors
    ) -> Write:
        """For an entry that runs on dense tensors: views where the layout allows it, and otherwise copies."""
        work, views = self.work, [tensor.detach() for tensor in entry]
        if work.graph.is_ragged:
            order = tensors.dense_order(entry[0]) or list(range(entry[0].dim()))
            views = [t.permute(order) if own.elements else t for t, own in zip(views, self._layouts, strict=True)]
        dense = [workspace.dense(column, view, work.format_for(view.shape)) for column, view in enumerate(views)]
        if self._compiles(self._real_dtypes(dense)):
            plan = self._staged[position]
            if not (plan and (bound := plan.bind(dense) or plan.check(dense))):
                plan = self._staged[position] = Plan(self.op, work, dense)
                bound = plan.first_bound(dense)
            run = plan.ready(bound, scalars, numbers, workspace, results)
        else:
            run = functools.partial(self._interpret, dense, [*work.scalars, *scalars, *numbers], results)
            workspace.set_aside(self._device, eager.temporary_bytes(work.graph, dense[0]) * any(self._writes))
            if not self._binding and position not in self._tried:
                # A tensor subclass or a device may lack an operator, so the first run is tried out on clones.
                self._interpret([view.contiguous().clone() for view in views], *run.args[1:])
                self._tried.add(position)
        return functools.partial(on_copies, run, views, dense, self._writes[:: self._count])

    def _interpret(self, dense: Tensors, inputs: list[float | Tensor], results: Tensors) -> list[Tensor]:
        work, outputs = self.work, self.work.new_outputs(self._device)
        with writing_to(dense):
            eager.run(work.graph, work.groups, work.size, [*dense, *outputs], inputs, results)
        return outputs


def _nothing(operands: Sequence[Any]) -> None:
    return None


def _label(names: Sequence[str], count: int, index: int) -> str:
    column, entry = divmod(index, count)
    return names[column] + (f"[{entry}]" if count > 1 else "")
