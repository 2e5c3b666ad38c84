import pytest
import torch

from opforge.ops import graph_capture
from opforge.ops.inference.injection import model_graphs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def accelerator(request):
    """DeepSpeed chooses one for the whole process."""
    from deepspeed.accelerator import get_accelerator

    if get_accelerator().device_name() != request.param or not get_accelerator().is_available():
        pytest.skip(f"DeepSpeed is not on its {request.param} accelerator")
    return torch.device(request.param)


@pytest.fixture
def replays(accelerator, monkeypatch):
    """A list that gets the graph of each token that one decodes; `.prompts` has those of prompts.

    Without a GPU, a stand-in records the graphs.
    """
    from support.injection import Recorder

    if torch.__version__ < "2.1":
        pytest.skip("needs torch 2.1")
    made, call = type("Replays", (list,), {"prompts": []})(), model_graphs._Graph.__call__

    def counting(graph, x, span):
        (made if span.tokens == 1 else made.prompts).append(graph)
        return call(graph, x, span)

    monkeypatch.setattr(model_graphs._Graph, "__call__", counting)
    monkeypatch.setattr(model_graphs, "_PASSES_BEFORE_CAPTURE", 2)
    monkeypatch.setattr(graph_capture, "_last_pass", {})
    monkeypatch.setattr(graph_capture.Stream, "mark", lambda stream: lambda: True)
    if accelerator.type == "cpu":
        stream = Recorder(accelerator)
        monkeypatch.setattr(graph_capture, "stream_of", lambda device: stream)
    return made
