"""Switching from bitsandbytes in the middle of a run. `support.format_2` recorded its state, so it is not needed."""

import copy

import pytest
import torch
from support import eight_bit
from support.numerics import assert_same, parameters, snapshot, step_together, twins
from support.released import DATA

from opforge import optim

pytestmark = pytest.mark.filterwarnings("error:.*state_dict")
WRITTEN = torch.load(DATA / "bitsandbytes_state.pt", weights_only=True)
WRAPPED = "__bnb_optimizer_quant_state__"
OURS = {"Adam8bit": optim.Adam, "AdamW8bit": optim.AdamW, "Lion8bit": optim.Lion}


def reader(name, cls, device="cpu", **options):
    entry = copy.deepcopy(WRITTEN[name])
    params = [torch.nn.Parameter(weight.to(device)) for weight in entry["weights"]]
    for param, grad in zip(params, entry["grads"], strict=True):
        param.grad = grad.to(device)
    return cls(params, **options), params, entry["state_dict"]


@pytest.mark.parametrize("name", OURS)
def test_in_float32_the_next_step_is_the_one_that_it_took(name, device):
    optimizer, params, saved = reader(name, OURS[name], device)
    optimizer.load_state_dict(saved)
    optimizer.step()
    torch.testing.assert_close(params, WRITTEN[name]["after"], check_device=False)


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("block", [256, 2048])
def test_its_moments_become_ours_from_new_and_old_files(name, block, device):
    optimizer, params, saved = reader(name, OURS[name], device, state_bits=8)
    theirs = saved["state"][0][WRAPPED]
    if block == 2048:
        theirs |= {key: value[:1] for key, value in theirs.items() if key.startswith("absmax")}
        for state in saved["state"].values():
            state |= state.pop(WRAPPED)
    optimizer.load_state_dict(saved)
    state = optimizer.state[params[0]]
    assert (state["step"], len(eight_bit.names(state))) == (5, 1 if name == "Lion8bit" else 2)
    for n, slot in enumerate(eight_bit.names(state), 1):
        exact = theirs[f"qmap{n}"][theirs[f"state{n}"].long()] * theirs[f"absmax{n}"][torch.arange(300) // block].view(
            3, 100
        )
        eight_bit.assert_encodes(eight_bit.moment(state, slot), exact, slot, steps=0.5)
    assert optimizer.state_dict()["param_groups"][0].keys().isdisjoint({"alpha", "t_alpha"})
    optimizer.step()


def test_a_second_moment_that_it_has_rounded_to_zero_is_raised_only_under_a_first():
    optimizer, params, saved = reader("AdamW8bit", optim.AdamW)
    theirs = saved["state"][0][WRAPPED]
    theirs["state2"][0, :2], theirs["state1"][0, 0] = 0, theirs["qmap1"].abs().argmin()
    optimizer.load_state_dict(saved)
    second = optimizer.state[params[0]]["exp_avg_sq"][0]
    assert second[0] == 0
    assert second[1] == theirs["qmap2"][1] / 2 * theirs["absmax2"][0]


@pytest.mark.parametrize(
    ("name", "cls"),
    [
        *((name, optim.Lion) for name in ("AdamW8bit", "RMSprop8bit", "SGD8bit")),
        *((name, optim.AdamW) for name in ("Lion8bit", "AdEMAMix8bit", "LAMB8bit")),
        ("AdamW8bit", optim.Lamb),
        ("SGD8bit", optim.SGD),
    ],
)
def test_the_state_of_another_update_is_refused(name, cls):
    optimizer, _, saved = reader(name, cls, state_bits=8)
    with pytest.raises(ValueError, match="bitsandbytes"):
        optimizer.load_state_dict(saved)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("absmax1", lambda scales: scales.repeat(2)),
        ("absmax2", lambda scales: scales / 0),
        ("qmap1", lambda levels: levels[1:]),
        ("qmap2", lambda levels: None),
        ("state1", torch.flatten),
        ("state2", torch.Tensor.int),
        ("state2", torch.Tensor.float),
    ],
)
def test_damaged_state_is_refused_with_nothing_changed(key, damage):
    optimizer, _, saved = reader("AdamW8bit", optim.AdamW, state_bits=8)
    optimizer.step()
    before, theirs = snapshot(optimizer), saved["state"][0][WRAPPED]
    theirs[key] = damage(theirs[key])
    with pytest.raises(ValueError, match=rf"state\[0\]\['state{key[-1]}'\]"):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OURS)
def test_the_state_of_its_gpu_kernels(name):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    params = parameters("cuda", shapes=[(1100, 1001), (16, 32, 3, 3), (5,)])
    params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
    step_together(theirs := getattr(bitsandbytes.optim, name)(params, lr=0.01, weight_decay=0.01), steps=5)
    (ours := OURS[name](own := twins(params))).load_state_dict(copy.deepcopy(theirs.state_dict()))
    step_together(ours, theirs)
    # It decays after the update, and we before.
    torch.testing.assert_close(own, params, rtol=0, atol=1e-5)
