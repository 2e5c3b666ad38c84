"""The few blocks that are on the GPU, and the guess at which one is needed next."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opforge.host import free_memory
from opforge.optim.offload.host_state import rounded_up
from opforge.optim.offload.streams import Gpu, Stream, copy_all
from opforge.tensors import size_in_bytes
from opforge.torch_internals import current_backward_id, version

BUFFERS = 3
"""For the block in use, the next one, and the previous one, with which backward starts."""
_ALIGNMENT = 512
"""That of torch's allocator. cuBLAS chooses its kernels, and so its rounding, by an address's alignment."""


def offsets(params: Sequence[Tensor]) -> list[int]:
    """Where each parameter starts in its block, in bytes, and then the block's size."""
    return list(itertools.accumulate((rounded_up(size_in_bytes(each), _ALIGNMENT) for each in params), initial=0))


class Block:
    """Pinned memory for some parameters, which travels in one copy."""

    def __init__(self, gpu: Gpu, params: Sequence[Tensor], number: int) -> None:
        *self.starts, size = offsets(params)
        free_memory.require(size, "offload_parameters")
        memory = gpu.allocate(size)
        self.number, self.memory = number, memory.tensor(torch.uint8, size)
        self.weights = [memory.tensor(p.dtype, p.numel(), at) for p, at in zip(params, self.starts, strict=True)]


class _Buffer:
    """A block's copy on the GPU.

    Its memory belongs to the stream that computes. The copy waits for the work that may still use that memory, and
    that stream waits for the copy before the memory is freed. So the host may run ahead without taking more.
    """

    def __init__(self, gpu: Gpu, copying: Stream, block: Block) -> None:
        self.versions = list(map(version, block.weights))
        self._owner = owner = gpu.current_stream()
        self._memory = memory = torch.empty_like(block.memory, device=gpu.device)
        self._readers: set[Stream] = set()
        weakref.finalize(self, lambda: owner.wait(copying.record_event())).atexit = False
        copying.wait(owner.record_event())
        copying.submit(lambda: copy_all([memory], [block.memory]))
        self._arrived = copying.record_event()

    def read_on(self, stream: Stream) -> Tensor:
        if stream not in self._readers:
            stream.wait(self._arrived)
            if stream is not self._owner:
                stream.keep(self._memory)
            self._readers.add(stream)
        return self._memory


class _Use(NamedTuple):
    block: Block
    in_backward: bool


class Ring:
    """A block that is not here is fetched when it is used, so a wrong guess costs only time.

    The guess is the block that followed the last two uses before, and at first the neighbour in the model's order.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._stream, self._lock = gpu.new_stream(), threading.RLock()
        self._blocks: list[Block] = []
        self._buffers: OrderedDict[Block, _Buffer] = OrderedDict()
        """From the least to the most recently used."""
        self._last_uses: tuple[_Use, ...] = ()
        self._successors: dict[tuple[_Use, ...], Block | None] = {}

    def add(self, params: Sequence[Tensor]) -> Block:
        self._blocks.append(Block(self.gpu, params, len(self._blocks)))
        return self._blocks[-1]

    def fetch(self, block: Block, index: int) -> Tensor:
        """One of the block's weights, flat and ready for the current stream. Use it for one operator only."""
        if self.gpu.is_capturing():
            raise RuntimeError("offload_parameters copies the weights as they are used, so a CUDA graph cannot be used")
        weights, start = block.weights[index], block.starts[index]
        with self._lock:
            # A state_dict's tensors are the host's own, and may have been written to.
            if block in self._buffers and self._buffers[block].versions[index] != version(weights):
                del self._buffers[block]
            buffer = self._buffer(block)
            if (use := _Use(block, current_backward_id() != -1)) not in self._last_uses[-1:]:
                self._successors[self._last_uses] = block
                self._last_uses = (*self._last_uses[-1:], use)
                if following := self._successors.get(self._last_uses, self._neighbour(use)):
                    self._buffer(following)
            memory = buffer.read_on(self.gpu.current_stream())
        return memory[start : start + size_in_bytes(weights)].view(weights.dtype)

    def _neighbour(self, use: _Use) -> Block | None:
        number = use.block.number + (-1 if use.in_backward else 1)
        return self._blocks[number] if 0 <= number < len(self._blocks) else None

    def _buffer(self, block: Block) -> _Buffer:
        if block not in self._buffers:
            if len(self._buffers) == BUFFERS:
                self._buffers.popitem(last=False)
            self._buffers[block] = _Buffer(self.gpu, self._stream, block)
        self._buffers.move_to_end(block)
        return self._buffers[block]

    def clear(self) -> None:
        """A pass has ended."""
        with self._lock:
            self._buffers.clear()
            self._successors[self._last_uses], self._last_uses = None, ()

    def release_host(self) -> None:
        """Return when the GPU has finished reading the weights, so that the host may write to them."""
        self.clear()
        self._stream.record_event().synchronize()
