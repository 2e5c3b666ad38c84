"""What Windows does differently."""

import ctypes
import sys

import psutil
import pytest
import torch

from opforge import ops, optim
from opforge.compiler.runtime import cpu
from opforge.storage import memory
from opforge.storage.pinning import HostBlock

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
_PAGE_READWRITE = 4


def test_steps_run_on_the_same_threads_each_time(monkeypatch):
    monkeypatch.setenv("OPFORGE_THREADS", "3")
    monkeypatch.setattr(cpu.threads, "run_on_each", None)
    param = torch.zeros(1 << 21)
    param.grad = torch.ones_like(param)
    optimizer, seen = optim.SGD([param], lr=1.0), []
    for _ in range(4):
        optimizer.step()
        seen.append({thread.id for thread in psutil.Process().threads()})
    assert seen[0] >= seen[1] | seen[2] | seen[3]
    assert len(seen[0]) >= 3
    assert param.eq(-4).all()


@on_windows
@pytest.mark.parametrize(
    "allocate", [lambda: HostBlock(1 << 22).tensor(torch.uint8, 9), lambda: memory.locked(9, torch.uint8)]
)
def test_host_memory_is_not_copy_on_write(allocate):
    """A GPU's driver can pin only pages that stay where they are."""
    tensor, information = allocate(), (ctypes.c_uint32 * 12)()
    assert ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(tensor.data_ptr()), information, ctypes.c_size_t(48))
    as_allocated, now = information[4], information[9]
    assert as_allocated == now == _PAGE_READWRITE


@on_windows
def test_zenflow_is_refused_by_name():
    op = ops.load("cpu_adam")
    control = torch.zeros(op.zenflow_adam_ctrl_size(), dtype=torch.uint8)
    with pytest.raises(NotImplementedError, match="ZenFlow's worker needs Linux"):
        op.zenflow_adam_ctrl_init(control.data_ptr(), 1)
