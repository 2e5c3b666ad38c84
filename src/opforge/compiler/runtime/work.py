"""What a call has to do, and the builtin that does it with a given kernel."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from opforge import torch_internals
from opforge.compiler.codegen.job import ENTRY_FIELDS, FIELDS, Offsets
from opforge.compiler.language.graph import Graph
from opforge.compiler.runtime import stub
from opforge.compiler.runtime.kernel import Kernel


class Work(NamedTuple):
    """The graph's tensors are the caller's, followed by the outputs."""

    graph: Graph
    groups: int = 0
    size: int = 0
    """Both only if the graph's group size is an argument."""
    outputs: Sequence[tuple[Sequence[int], torch.dtype]] = ()
    """The shape and dtype of each tensor that a launch makes. Only for a single entry."""
    scalars: tuple[float, ...] = ()
    """The graph's first scalars. The rest come with each call."""
    memory_format: torch.memory_format = torch.contiguous_format
    """In which order tensors of four dimensions are cut into rows."""

    @property
    def operands(self) -> list[str]:
        return list(self.graph.tensors)[: len(self.graph.tensors) - len(self.outputs)]

    def format_for(self, shape: Sequence[int]) -> torch.memory_format:
        return self.memory_format if len(shape) == 4 else torch.contiguous_format

    def new_outputs(self, device: torch.device) -> list[Tensor]:
        return [torch.empty(s, dtype=d, device=device, memory_format=self.format_for(s)) for s, d in self.outputs]

    def _allocator(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
        like = torch.empty(tuple(map(int, shape)), device="meta", memory_format=self.format_for(shape))
        return torch_internals.allocator(tuple(like.shape), like.stride(), dtype, device)

    def launcher(self, kernel: Kernel, device: torch.device, sizes: Mapping[int, int], entries: int) -> stub.Launcher:
        """For some of a plan's `entries`: `sizes` has their sizes by position."""
        offsets = Offsets.of(self.graph)
        fields = {"block_size": kernel.block_size, "reciprocal": kernel.reciprocal}
        fields |= {"groups": self.groups, "group_size": self.size}
        template = stub.words(fields.get(name, 0) for name in FIELDS) + array("d", self.scalars).tobytes()
        outputs = (self._allocator(shape, dtype, device) for shape, dtype in self.outputs)
        allocators = dict(enumerate(outputs, offsets.table + len(ENTRY_FIELDS) + len(self.operands)))
        blocks = sum(-(-size // kernel.block_size) for size in sizes.values())
        scratch = {"partials": 8 * blocks * len(self.graph.reductions), "table_copy": kernel.table_bytes}
        for name, size in scratch.items():
            if size:
                allocators[FIELDS.index(name)] = self._allocator((size,), torch.uint8, device)
        header = offsets._asdict() | {"run": kernel.run, "long_from": kernel.long_from}
        header |= {"job_bytes": 8 * (offsets.table + len(sizes) * offsets.entry_words + kernel.spare_words)}
        header |= {"first_scalar": len(FIELDS) + len(self.scalars), "operands": entries * len(self.operands)}
        header |= {"plan_entries": entries, "entries": len(sizes), "allocators": len(allocators)}
        parts: dict[str, object] = {"template": template.ljust(8 * offsets.table, b"\0")}
        parts |= {"entries": stub.words(chain(*sizes.items())), "targets": stub.words(allocators)}
        parts |= {"allocators": tuple(allocators.values()), "executor": kernel.executor, "recover": kernel.recover}
        return stub.launcher(header | {"outputs": len(self.outputs)}, parts, kernel.owner)
