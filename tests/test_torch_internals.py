"""What happens on a torch that lacks one of the private names that we use."""

import importlib
import re
import runpy

import pytest
import torch
from support.processes import ROOT

from opforge import torch_internals


@pytest.fixture
def without_private_names(monkeypatch):
    """The module's names, as they are where every look-up fails."""

    def refuse(name):
        raise ImportError(name)

    with monkeypatch.context() as patch:
        patch.setattr(importlib, "import_module", refuse)
        patch.delattr(torch._C, "_increment_version", raising=False)
        return runpy.run_path(torch_internals.__file__)


@pytest.mark.needs(torch="2.4")
def test_this_torch_has_every_name_that_has_no_fallback():
    assert [name for name, value in vars(torch_internals).items() if getattr(value, "__name__", "") == "refuse"] == []


def test_a_missing_name_is_an_error_that_names_the_feature(without_private_names):
    with pytest.raises(RuntimeError, match=r"offload_gradients needs torch\._C\._current_graph_task_id, which torch"):
        without_private_names["current_backward_id"]()


@pytest.mark.parametrize("falls_back", [False, True])
def test_fallbacks_do_what_the_private_names_do(without_private_names, falls_back):
    names = without_private_names if falls_back else vars(torch_internals)
    tensors = [torch.zeros(4), torch.zeros(2)]
    names["foreach_copy"](tensors, [torch.ones(4), torch.ones(2)], non_blocking=True)
    names["foreach_add"](tensors, [torch.ones(4), torch.ones(2)])
    names["foreach_add"](tensors, 1)
    assert torch.cat(tensors).tolist() == [3] * 6

    square = names["untracked_view"](tensors[0], (2, 2))
    assert (square.tolist(), square._is_view()) == ([[3, 3], [3, 3]], False)
    version = square._version
    names["mark_changed"]([square])
    assert square._version > version

    with torch.autocast("cpu"):
        assert names["may_autocast"]()
        with names["autocast_disabled"]():
            assert (square @ square).dtype == torch.float32


def test_no_other_module_uses_a_private_name_of_torchs():
    source = ROOT / "src" / "opforge"
    private = re.compile(r"\b(torch(\.\w+)*|Tensor|_aten)\._[A-Za-z]")
    files = [path for path in source.rglob("*.py") if path.name != "torch_internals.py"]
    assert [path.name for path in files if private.search(path.read_text("utf-8"))] == []
