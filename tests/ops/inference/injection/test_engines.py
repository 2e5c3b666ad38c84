import pytest
from support.processes import launch

pytestmark = [pytest.mark.deepspeed, pytest.mark.engine]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.needs(deepspeed="0.10")
def test_the_hybrid_engine_generates_from_the_weights_that_it_has_just_trained(where):
    import deepspeed

    output = launch("python", 1, "generate_injected.py", "hybrid", accelerator=where).stdout
    assert ("opforge records a graph of its own" in output) == hasattr(deepspeed.runtime, "hybrid_engine_graph")
    assert output.count("alike in") == 7
    # DeepSpeed 0.20 leaves OPT to transformers, for some releases of that.
    assert output.count("alike in 2 injected layers") >= 6


@pytest.mark.slow
def test_tensor_parallelism():
    names = ["gpt2", "gpt-j", "neox", "opt-post-norm", "bloom", "llama", "bert"]
    output = launch("torchrun", 2, "generate_injected.py", "tensor-parallel", *names).stdout
    assert output.count("alike on two ranks") == 2 * len(names)
