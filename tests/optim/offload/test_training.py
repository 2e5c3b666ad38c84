"""Whole training loops give the same bits with offload as with `master_weights`, whatever the order of the streams."""

from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import gpus
from support.loops import LOOPS, SWITCHES, check

pytestmark = pytest.mark.filterwarnings("ignore:.*copied back", "ignore:.*reference cycle")


@pytest.mark.parametrize("name", LOOPS)
def test_the_same_bits_as_without_offload(name, gpu, offload, monkeypatch):
    stepped = gpus.count_elements(monkeypatch)
    check(LOOPS[name], gpu, offload, gpus.iterations(gpu))
    assert min(stepped.values()) > 0


@pytest.mark.parametrize(
    ("name", "stochastic"), [("everything", False), ("everything", True), ("float32", False), ("float16", False)]
)
def test_8_bit_state_has_the_same_bits_too(name, stochastic, gpu, offload, monkeypatch):
    stepped = gpus.count_elements(monkeypatch)
    check(LOOPS[name], gpu, offload, gpus.iterations(gpu), state_bits=8, stochastic_rounding=stochastic)
    assert stepped["gpu"] > 0
    # The weights and gradients are more to copy than the state, unless that has a remainder and AMSGrad's maximum.
    assert (stepped["cores"] > 0) == (offload["offload_gradients"] or (LOOPS[name].groups and not stochastic))


@settings(max_examples=16, phases=[Phase.generate])
@given(
    switches=st.sets(st.sampled_from(SWITCHES)),
    base=st.sampled_from(["accumulates", "reentrant checkpoints", "zeroes in place"]),
    gradients=st.booleans(),
    speed=st.sampled_from([0.3, 0.6, 1.0]),
    seed=st.integers(0, 1000),
    bucket=st.sampled_from([97, 576, 5000]),
    precision=st.sampled_from([{}, {"state_bits": 8}]),
)
def test_any_order_of_the_streams_and_any_bucket_size(switches, base, gradients, speed, seed, bucket, precision):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("opforge.optim.offload.buckets.size_for", lambda elements: bucket)
        gpu = gpus.Simulated(speed, seed).install(monkeypatch)
        loop = replace(LOOPS[base], **dict.fromkeys(switches, True))
        check(loop, gpu, {"offload": "cpu", "offload_gradients": gradients}, 3, **precision)


def test_the_same_script_runs_with_no_gpu(offload):
    check(LOOPS["everything"], gpus.Simulated(), offload, 4)
