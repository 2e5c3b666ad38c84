import pytest
import torch

from opforge.optim.offload.parameters import ring


@pytest.fixture(autouse=True)
def _needs_torch():
    if torch.__version__ < "2.4":
        pytest.skip("needs torch 2.4")


@pytest.fixture(autouse=True)
def _poisoned_buffers(monkeypatch):
    """New memory often holds the same block as before, which would hide a read that comes too early."""

    class Poisoning:
        def __getattr__(self, name):
            return getattr(torch, name)

        def empty_like(self, *args, **kwargs):
            return torch.full_like(*args, 255, **kwargs)

    monkeypatch.setattr(ring, "torch", Poisoning())
