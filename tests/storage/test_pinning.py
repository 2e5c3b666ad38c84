import ctypes
import gc
import sys
from unittest import mock

import pytest
import torch

from opforge.storage import memory, pinning


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux what is mapped")
def test_memory_is_unregistered_after_its_last_tensor_and_before_it_is_unmapped(monkeypatch):
    def is_mapped(address):
        return memory.libc().mincore(address, ctypes.c_size_t(1), ctypes.create_string_buffer(1)) == 0

    seen, driver = [], mock.MagicMock()
    driver.library().cuMemHostUnregister = lambda address: seen.append(is_mapped(address))
    monkeypatch.setattr(pinning, "driver", driver)
    block = pinning.HostBlock(1 << 26)
    block.pin(0)
    view = block.tensor(torch.uint8, 10)[:5]
    address = ctypes.c_void_p(view.data_ptr())
    del block
    gc.collect()
    assert seen == []
    del view
    assert (seen, is_mapped(address)) == ([True], False)


@pytest.mark.gpu
def test_an_address_can_be_pinned_again():
    for _ in range(20):
        block = pinning.HostBlock(1 << 24)
        block.pin(0)
        tensor = block.tensor(torch.float32, 1 << 22).copy_(torch.ones(1 << 22, device="cuda"), non_blocking=True)
        assert block.is_pinned
        assert tensor.is_pinned()
        del block, tensor
