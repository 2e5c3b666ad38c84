"""pin_memory and utils."""

import gc
import mmap
import weakref
from pathlib import Path

import pytest
import torch

from opforge.ops.io import byte_casts, pin_memory
from opforge.tensors import size_in_bytes


def locked_kilobytes():
    return int(Path("/proc/self/status").read_text().partition("VmLck:")[2].split()[0])


@pytest.mark.linux
def test_a_locked_tensor():
    from opforge.ops.io import async_io

    pins, aio = pin_memory.pin_handle(), async_io.aio_handle()
    gc.collect()
    before = locked_kilobytes()
    tensor = pins.new_cpu_locked_tensor(8192, torch.ones(1, dtype=torch.bfloat16))
    assert (tensor.shape, tensor.dtype, tensor.data_ptr() % mmap.PAGESIZE) == ((8192,), torch.bfloat16, 0)
    assert (tensor._base, locked_kilobytes() - before) == (None, 16)
    view = tensor[5::2].fill_(3)
    assert [aio.is_pinned(each) for each in (tensor, view, tensor[8192:], tensor.clone())] == [True, True, True, False]
    assert [aio.free_cpu_locked_tensor(each) for each in (view, tensor, tensor)] == [False, True, False]
    del tensor
    assert (pins.is_pinned(view), locked_kilobytes(), view.unique().item()) == (False, before, 3)


def test_the_record_keeps_nothing_alive():
    pins, freed = pin_memory.pin_handle(), []
    first, second = (pins.new_cpu_locked_tensor(9, torch.ones(1)) for _ in range(2))
    weakref.finalize(first, lambda address: freed.append(pins.free_cpu_locked_tensor_by_ptr(address)), first.data_ptr())
    address = second.data_ptr()
    del first, second
    assert (freed, pins.free_cpu_locked_tensor_by_ptr(address)) == ([True], False)


def test_sizes_that_cannot_be_had():
    pins = pin_memory.pin_handle()
    assert pins.new_cpu_locked_tensor(0, torch.ones(1)).shape == (0,)
    with pytest.raises(ValueError, match="-1 elements"):
        pins.new_cpu_locked_tensor(-1, torch.ones(1))
    with pytest.raises(MemoryError, match="cannot allocate"):
        pins.new_cpu_locked_tensor(2**60, torch.ones(1))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8, torch.bool, torch.complex64])
def test_byte_casts_alias(device, dtype):
    tensor = torch.ones(4, 5, dtype=dtype, device=device)[1:]
    whole, transposed = byte_casts.cast_to_byte_tensor([tensor, tensor.t()])
    for cast in (whole, transposed):
        assert (cast.dtype, cast.shape, cast.data_ptr()) == (torch.uint8, (size_in_bytes(tensor),), tensor.data_ptr())
    whole.zero_()
    assert not tensor.any()


def test_byte_casts_at_the_edges():
    for tiny in (torch.ones(0), torch.ones(1, dtype=torch.int8)):
        assert byte_casts.cast_to_byte_tensor(tiny) is tiny
    assert byte_casts.cast_to_byte_tensor(torch.tensor(258, dtype=torch.int16)).tolist() == [2, 1]
    with pytest.raises(ValueError, match="gaps"):
        byte_casts.cast_to_byte_tensor(torch.ones(8)[::2])


def test_flatten_and_unflatten():
    tensors = [torch.arange(6).view(2, 3).t(), torch.tensor([7])]
    flat = byte_casts.flatten(tensors)
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 7]
    assert all(map(torch.equal, byte_casts.unflatten(flat, tensors), tensors))
