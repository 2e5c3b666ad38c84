"""State format 2: resuming, converting to and from float32, and refusing what is damaged."""

import copy
import io
import math
import pickle

import pytest
import torch
from support import eight_bit, gpus
from support.eight_bit import MODES
from support.numerics import assert_same, parameters, snapshot, step_together, twins
from support.references import CASES
from support.released import DATA

from opforge import optim

pytestmark = pytest.mark.filterwarnings("error:.*state_dict")


def stored(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(("case", "mode"), [*((case, "bfloat16") for case in CASES), *(("adamw", m) for m in MODES)])
def test_resuming_gives_the_bits_of_an_unbroken_run(case, mode, device):
    (cls, arguments), (dtype, options) = CASES[case], MODES[mode]
    params = parameters(device, dtype)
    step_together(unbroken := cls(params, **arguments, **options, seed=3), steps=2)
    alike, bare = cls(twins(params), **options), cls(twins(params, device="cpu" if case != "lamb" else None))
    for optimizer in (alike, bare):
        optimizer.load_state_dict(stored(unbroken))
    step_together(unbroken, alike, bare, unpickled := pickle.loads(pickle.dumps(unbroken)), steps=2)
    assert_same([snapshot(each) for each in (alike, bare, unpickled)], [snapshot(unbroken)] * 3)


def test_only_groups_with_8_bit_state_have_format_2():
    first, second, third = parameters(dtype=torch.bfloat16, shapes=[(3,)] * 3)
    groups = [{"params": first, "state_bits": 8}, {"params": second, "state_bits": 32}, {"params": third}]
    (optimizer := optim.AdamW(groups, master_weights=False)).step()
    saved = optimizer.state_dict()["param_groups"]
    assert [(each["opforge_format"], each.get("state_bits", "no key"), each["master_weights"]) for each in saved] == [
        (2, 8, False),
        (1, "no key", True),
        (1, "no key", False),
    ]
    optimizer.param_groups[0]["state_bits"] = 32
    assert optimizer.state_dict()["param_groups"][0]["opforge_format"] == 2
    optimizer.step()
    assert optimizer.state_dict()["param_groups"][0]["opforge_format"] == 1


def test_torchs_class_cannot_mistake_the_codes_for_moments():
    step_together(ours := optim.AdamW(params := parameters(), state_bits=8))
    (theirs := torch.optim.AdamW(params)).load_state_dict(stored(ours))
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()


def assert_converted(optimizer, source):
    """The 8-bit optimizer's state is the nearest to the other's, whose masters it keeps to 24 bits."""
    for param, own in zip(optimizer.param_groups[0]["params"], source.param_groups[0]["params"], strict=True):
        state, exact = optimizer.state[param], source.state[own]
        assert {*eight_bit.names(state)} == exact.keys() - {"step", "master_weight"}
        assert state["step"].item() == exact.get("step", 1)
        for name in eight_bit.names(state):
            eight_bit.assert_encodes(eight_bit.moment(state, name), exact[name], name, steps=0.5)
        if "master_weight" in exact and "weight_remainder" in state:
            eight_bit.assert_keeps_24_bits(eight_bit.weights(param, state), exact["master_weight"].cpu(), param.dtype)


@pytest.mark.parametrize("case", ["adam-amsgrad-maximize", "sgd", "adagrad"])
def test_torchs_state_loads(case, backend):
    (cls, arguments), params = CASES[case], parameters(backend)
    step_together(theirs := getattr(torch.optim, cls.__name__)(params, **arguments), steps=3)
    (ours := cls(twins(params), state_bits=8)).load_state_dict(stored(theirs))
    assert_converted(ours, theirs)
    ours.step()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("offload", [None, "cpu"])
def test_master_weights_load_even_before_the_model_does(mode, offload, device, monkeypatch):
    if device.type == "cpu":
        gpus.Simulated().install(monkeypatch)
    dtype, options = MODES[mode]
    params = parameters(device, dtype)
    step_together(source := optim.AdamW(params, master_weights=True), steps=3)
    (ours := optim.AdamW(fresh := parameters(device, dtype), **options, offload=offload)).load_state_dict(
        stored(source)
    )
    for param, trained in zip(fresh, params, strict=True):
        param.data.copy_(trained)
    assert_converted(ours, source)
    ours.step()
    assert all(("weight_remainder" in ours.state[p]) == (mode in ("bfloat16", "float16")) for p in fresh)
    assert not any("master_weight" in ours.state[param] for param in fresh)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", ["load", "option"])
def test_the_way_back_to_float32_loses_nothing_and_torch_reads_it(mode, way, device):
    dtype, options = MODES[mode]
    params = parameters(device, dtype)
    step_together(ours := optim.AdamW(params, **options), steps=3)
    before = [
        (eight_bit.weights(p, state), {n: eight_bit.moment(state, n) for n in eight_bit.names(state)})
        for p, state in ours.state.items()
    ]
    if way == "load":
        saved, ours = stored(ours), optim.AdamW(params, state_bits=32)
        ours.load_state_dict(saved)
    else:
        ours.param_groups[0].update(state_bits=32, stochastic_rounding=False, lr=0, betas=(1 - 1e-12, 1 - 1e-12))
        ours.step()
    saved = stored(ours)
    assert saved["param_groups"][0]["opforge_format"] == 1
    for param, state, (weights, moments) in zip(params, saved["state"].values(), before, strict=True):
        assert state.keys() - {"master_weight"} == {"step", *moments}
        torch.testing.assert_close({name: state[name].cpu().double() for name in moments}, moments, rtol=0, atol=1e-11)
        torch.testing.assert_close(state.get("master_weight", param).cpu().double(), weights, rtol=2**-23, atol=0)
    (theirs := torch.optim.AdamW(twins(params, torch.float32))).load_state_dict(saved)
    theirs.step()


def test_turning_it_on_converts_in_the_next_step_or_not_at_all(device):
    params = parameters(device, torch.bfloat16)
    step_together(
        ours := optim.AdamW(params, master_weights=True), source := optim.AdamW(twins(params), master_weights=True)
    )
    ours.param_groups[0]["state_bits"] = 8
    (loaded := optim.AdamW(twins(params), state_bits=8)).load_state_dict(stored(source))
    before, params[-1].grad = snapshot(ours), params[-1].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        ours.step()
    assert_same(snapshot(ours), before)
    step_together(ours, loaded)
    assert_same(snapshot(ours), snapshot(loaded))


@pytest.mark.parametrize("reader_is_transposed", [False, True])
def test_blocks_survive_a_file_that_forgets_strides_and_a_reader_with_others(reader_is_transposed):
    (param,) = parameters(shapes=[(40, 50)])
    param.data, param.grad = param.data.t().contiguous().t(), param.grad * torch.logspace(-1, 1, 50)
    (writer := optim.AdamW([param], state_bits=8)).step()
    state = (saved := stored(writer))["state"][0]
    state |= {name: value.contiguous() if torch.is_tensor(value) else list(value) for name, value in state.items()}
    own = param.detach().clone() if reader_is_transposed else param.detach().contiguous()
    (reader := optim.AdamW([own])).load_state_dict(saved)
    for name in ("exp_avg", "exp_avg_sq"):
        actual, exact = eight_bit.moment(reader.state[own], name), eight_bit.moment(writer.state[param], name)
        eight_bit.assert_encodes(actual, exact, name, steps=0 if reader_is_transposed else 0.5)


def _set(name, change):
    return lambda state: state.update({name: change(state[name])})


DAMAGE = {
    "no scales": (lambda state: state.pop("exp_avg_scales"), "lacks exp_avg_scales"),
    "no codes": (lambda state: state.pop("exp_avg_sq_codes"), "lacks exp_avg_sq_codes"),
    "short scales": (_set("exp_avg_scales", lambda t: t[1:]), r"has shape \(66,\), but must have shape \(67,\)"),
    "scales in rows": (_set("exp_avg_scales", lambda t: t[None]), r"has shape \(1, 67\)"),
    "rows with no places": (_set("exp_avg_scales", lambda t: torch.full((33, 4), 0.5)), "last column"),
    "flat codes": (_set("exp_avg_codes", torch.flatten), r"has shape \(8481,\), but its parameter has shape"),
    "cast codes": (_set("exp_avg_codes", torch.Tensor.bfloat16), "converted to torch.bfloat16"),
    "cast scales": (_set("exp_avg_sq_scales", torch.Tensor.half), "converted to torch.float16"),
    "cast remainder": (_set("weight_remainder", torch.Tensor.float), "converted to torch.float32"),
    "short remainder": (_set("weight_remainder", lambda t: t[1:]), "weight_remainder'] has shape"),
    "a list": (_set("exp_avg_scales", torch.Tensor.tolist), "has type list"),
    "negative scale": (_set("exp_avg_scales", torch.neg), "negative or not finite"),
    "NaN scale": (lambda state: state["exp_avg_sq_scales"][5].fill_(math.nan), "negative or not finite"),
    "order": (lambda state: state.update(exp_avg_order=(0, 0)), "must list each"),
    "another's": (lambda state: state.update(sum_codes=state["exp_avg_codes"]), "has sum_codes: it is not for adam"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_state_is_refused_with_nothing_changed(name):
    step_together(optimizer := optim.AdamW(parameters(dtype=torch.bfloat16), state_bits=8))
    saved, (damage, message) = stored(optimizer), DAMAGE[name]
    optimizer.step()
    before = snapshot(optimizer)
    damage(saved["state"][6])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


WRITTEN = torch.load(DATA / "state_format_2.pt", weights_only=False)


@pytest.mark.parametrize("name", WRITTEN)
def test_format_2_opens_whole_and_continues(name):
    entry = copy.deepcopy(WRITTEN[name])
    loaded = getattr(optim, name.split()[0])([torch.nn.Parameter(weight) for weight in entry["weights"]])
    loaded.load_state_dict(entry["state_dict"])
    assert_same(loaded.state_dict()["state"], WRITTEN[name]["state_dict"]["state"])
    for optimizer in (loaded, entry["optimizer"]):
        for param, grad in zip(optimizer.param_groups[0]["params"], entry["grads"], strict=True):
            param.grad = grad
        optimizer.step()
        assert_same(snapshot(optimizer), entry["after"])
