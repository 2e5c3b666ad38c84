"""With `offload_parameters`, whole training loops give the bits of the model in GPU memory."""

from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import gpus
from support.loops import LOOPS, SWITCHES, check
from support.numerics import assert_same

import opforge
from opforge import optim

pytestmark = pytest.mark.filterwarnings("ignore:.*copied back", "ignore:.*reference cycle", "ignore:.*which is slow")

OFFLOAD = {"offload_parameters": True, "offload": "cpu"}


@pytest.mark.parametrize("name", LOOPS)
def test_the_same_bits_as_in_gpu_memory(name, gpu, monkeypatch):
    stepped = gpus.count_elements(monkeypatch)
    check(LOOPS[name], gpu, OFFLOAD, gpus.iterations(gpu))
    assert min(stepped.values()) > 0


@pytest.mark.parametrize(
    ("name", "stochastic"), [("everything", False), ("everything", True), ("autocast", False), ("float16", False)]
)
def test_with_8_bit_state(name, stochastic, gpu):
    check(LOOPS[name], gpu, OFFLOAD, gpus.iterations(gpu), state_bits=8, stochastic_rounding=stochastic)


def test_beside_offload_gradients(gpu):
    check(LOOPS["everything"], gpu, OFFLOAD | {"offload_gradients": True}, gpus.iterations(gpu), state_bits=8)


@settings(max_examples=16, phases=[Phase.generate])
@given(
    switches=st.sets(st.sampled_from(SWITCHES)),
    base=st.sampled_from(["accumulates", "reentrant checkpoints", "autocast, checkpoints", "zeroes in place"]),
    speed=st.sampled_from([0.3, 0.6, 1.0]),
    seed=st.integers(0, 1000),
    bucket=st.sampled_from([97, 576, 5000]),
    precision=st.sampled_from([{}, {"state_bits": 8}]),
)
def test_any_order_of_the_streams_and_any_bucket_size(switches, base, speed, seed, bucket, precision):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("opforge.optim.offload.buckets.size_for", lambda elements: bucket)
        gpu = gpus.Simulated(speed, seed).install(monkeypatch)
        check(replace(LOOPS[base], **dict.fromkeys(switches, True)), gpu, OFFLOAD, 3, **precision)


def test_a_model_that_has_nothing_on_the_gpu(gpu):
    def train(place):
        torch.manual_seed(0)
        model = place(torch.nn.Linear(90, 90, bias=False), gpu.device)
        optimizer = optim.AdamW(model.parameters(), offload="cpu")
        model(torch.ones(90, device=gpu.device)).square().sum().backward()
        optimizer.step()
        return model.state_dict()

    assert_same(train(opforge.offload_parameters), train(torch.nn.Module.to))


def test_the_same_script_runs_with_no_gpu():
    check(LOOPS["everything"], gpus.Simulated(), OFFLOAD, 4)
