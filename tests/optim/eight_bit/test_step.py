"""A step with `state_bits=8`: its numbers, its bits on each device, its memory, and what it works with."""

import io
import math

import pytest
import torch
from support import eight_bit, gpus
from support.eight_bit import MODES
from support.numerics import ODD_SHAPES, assert_rounds_to, assert_same, parameters, snapshot, step_together, twins
from support.references import BASIC, CASES, REFERENCES, clipped

from opforge import optim

SHAPES = [*ODD_SHAPES, (127,), (128,), (129,)]
each_mode = pytest.mark.parametrize("mode", MODES)


def check_one_step(case, mode, device, steps_before=2):
    """From the decoded state, the reference in float64 must reach what our next step encodes."""
    (cls, arguments), (dtype, options) = CASES[case], MODES[mode]
    params = parameters(device, dtype, SHAPES)
    step_together(ours := cls(params, **arguments, **options, max_grad_norm=1.0), steps=steps_before)
    exact = [torch.nn.Parameter(eight_bit.weights(param, ours.state[param])) for param in params]
    reference = clipped(REFERENCES[cls], 1.0, norms=[])(exact, **arguments)
    for param, twin in zip(params, exact, strict=True):
        if moments := {name: eight_bit.moment(ours.state[param], name) for name in eight_bit.names(ours.state[param])}:
            reference.state[twin] = moments | {"step": torch.tensor(float(steps_before))}
    step_together(ours, reference)
    for param, twin in zip(params, exact, strict=True):
        state = ours.state[param]
        # torch 2.2's SGD keeps None where it has no momentum.
        kept = {name for name, value in reference.state[twin].items() if value is not None}
        assert set(eight_bit.names(state)) == kept - {"step"}
        for name in eight_bit.names(state):
            eight_bit.assert_encodes(eight_bit.moment(state, name), reference.state[twin][name], name)
        assert ("weight_remainder" in state) == (mode in ("bfloat16", "float16"))
        if "weight_remainder" in state:
            eight_bit.assert_keeps_24_bits(eight_bit.weights(param, state), twin, dtype)
        else:
            assert_rounds_to(param, twin, neighbours=mode == "stochastic", at_least=1)


@pytest.mark.parametrize("case", CASES)
def test_every_optimizer_steps_as_its_reference_does(case, backend):
    check_one_step(case, "bfloat16", backend)


@pytest.mark.parametrize("mode", [*MODES][1:])
@pytest.mark.parametrize("case", ["adamw", "lamb"])
def test_every_kind_of_weight_steps_as_the_reference_does(case, mode, device):
    check_one_step(case, mode, device)


@each_mode
@pytest.mark.parametrize("other", ["avx2", "sse2", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_same_bits_on_every_device_and_at_any_address(mode, other, use_backend):
    def run(device, offset):
        torch.manual_seed(0)
        params = [torch.randn(size) for size in (1, 129, 5000, 1 << 13)]
        params = [torch.cat([param[:offset], param]).to(device, dtype)[offset:] for param in params]
        optimizer = optim.AdamW(params, **options, seed=2**40 + 1)
        for step in range(3):
            for param in params:
                grad = torch.randn(len(param)) * torch.logspace(-25, 3, len(param))
                grad[5::97], grad[7::97], grad[9::97] = (math.inf, math.nan, 0) if step else (0, 0, 0)
                param.grad = grad.to(param)
            optimizer.step()
        return snapshot(optimizer)

    dtype, options = MODES[mode]
    expected = run(use_backend("host"), 0)
    assert_same([run(use_backend(other), offset) for offset in (0, 1)], [expected] * 2)


def test_the_bits_do_not_depend_on_the_threads_but_on_the_seed():
    def run(threads, seed):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        step_together(
            optimizer := optim.AdamW(parameters("cpu", torch.bfloat16, [(100_003,)]), state_bits=8, seed=seed)
        )
        return snapshot(optimizer)[1][0]["exp_avg_codes"]

    before = torch.get_num_threads()
    try:
        assert_same(run(1, 0), run(3, 0))
        assert not torch.equal(run(1, 0), run(1, 1))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("mode", "limit"), [("bfloat16", 3.2), ("stochastic", 2.2), ("float32", 2.2)])
def test_the_states_size_in_memory_and_in_a_file(mode, limit, device):
    dtype, options = MODES[mode]
    params = parameters(device, dtype, [(1000, 333), (333,), (50_001,)])
    (optimizer := optim.AdamW(params, **options)).step()
    weights, tensors = sum(map(torch.numel, params)), [t for state in optimizer.state.values() for t in state.values()]
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) < file.tell() < limit * weights


@pytest.mark.gpu
def test_no_step_or_load_has_float32_state_on_the_gpu():
    params = parameters("cuda", torch.bfloat16, [(1 << 20,)] * 8)
    (float32 := optim.AdamW(twins(params, device="cpu"), master_weights=True)).step()
    torch.cuda.reset_peak_memory_stats()
    before, optimizer = torch.cuda.memory_allocated(), optim.AdamW(params, state_bits=8, max_grad_norm=1.0)
    optimizer.load_state_dict(float32.state_dict())
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < 3.2 * (8 << 20)


@pytest.mark.parametrize("case", BASIC)
def test_a_skipped_step_changes_no_bit(case, device):
    cls, arguments = BASIC[case]
    params = parameters(device, torch.bfloat16)
    step_together(optimizer := cls(params, **arguments, state_bits=8, max_grad_norm=1.0), steps=2)
    before = snapshot(optimizer)
    params[-1].grad[3, 3] = math.inf
    optimizer.step()
    assert optimizer.step_skipped
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_grad_scaler(dtype, device):
    if not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this torch has no scaler for the CPU")
    params, scaler = parameters(device, dtype), torch.amp.GradScaler(device.type, 256.0)
    scaled, plain = (optim.AdamW(each, state_bits=8) for each in (params, twins(params)))
    for overflows in (False, True, False):
        for param, twin in zip(params, plain.param_groups[0]["params"], strict=True):
            param.grad = scaler.scale(twin.grad).to(dtype)
        params[0].grad.mul_(math.inf if overflows else 1)
        scaler.step(scaled)
        scaler.update()
    plain.step(), plain.step()
    assert_same(snapshot(scaled), snapshot(plain))


@pytest.mark.gpu
@each_mode
def test_a_cuda_graph_draws_new_noise_on_each_replay(mode):
    dtype, options = MODES[mode]
    params = parameters("cuda", dtype)
    captured, plain = (optim.AdamW(each, **options, max_grad_norm=1.0) for each in (params, twins(params)))
    captured.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for _ in range(3):
        graph.replay()
    for _ in range(4):
        plain.step()
    assert_same(snapshot(captured), snapshot(plain))


def test_it_is_an_option_of_a_group():
    def keys(optimizer):
        optimizer.step()
        return [{"exp_avg", "master_weight", "weight_remainder"} & state.keys() for state in optimizer.state.values()]

    first, second = parameters(dtype=torch.bfloat16, shapes=[(3,), (4,)])
    expected = [{"weight_remainder"}, {"exp_avg", "master_weight"}]
    assert keys(optim.AdamW([{"params": first}, {"params": second, "state_bits": 32}], state_bits=8)) == expected
    assert keys(optim.AdamW([{"params": first, "state_bits": 8}, {"params": second}], master_weights=True)) == expected


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        *((torch.float32, {"state_bits": bits}, "must be 8, 32 or None") for bits in (4, 16, "8", 8.0, True, 0)),
        (torch.bfloat16, {"state_bits": 32, "stochastic_rounding": True}, "turn stochastic_rounding off"),
        (torch.float16, {"state_bits": 8, "stochastic_rounding": True}, "or state_bits=8 alone"),
        (torch.complex64, {"state_bits": 8}, "state_bits=8 does not support complex"),
    ],
)
def test_what_cannot_work_is_refused_by_name(dtype, options, message):
    with pytest.raises(ValueError, match=message):
        optim.AdamW(parameters(dtype=dtype), **options)
    optimizer = optim.AdamW(parameters(dtype=dtype))
    optimizer.param_groups[0].update(options)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.parametrize(("cls", "arguments"), [(optim.SGD, {"momentum": 0.9}), (optim.Adagrad, {})])
def test_sparse_gradients_are_made_dense_with_a_warning(cls, arguments, device):
    params = parameters(device, torch.bfloat16, [(50, 7)])
    params[0].grad[::2] = 0
    sparse, dense = (cls(each, **arguments, state_bits=8) for each in (params, twins(params)))
    params[0].grad = params[0].grad.to_sparse(1)
    with pytest.warns(UserWarning, match="because state_bits=8 cannot step rows"):
        sparse.step()
    dense.step()
    assert_same(snapshot(sparse), snapshot(dense))


def test_float64_weights_keep_their_precision():
    params = parameters(dtype=torch.float64)
    step_together(optim.AdamW(params, state_bits=8), torch.optim.AdamW(exact := twins(params)))
    torch.testing.assert_close(params, exact, rtol=0, atol=1e-14)


def moments_of(optimizer, param):
    return [eight_bit.moment(optimizer.state[param], name) for name in ("exp_avg", "exp_avg_sq")]


RELAYOUTS = {
    "channels last": lambda weights: weights.contiguous(memory_format=torch.channels_last),
    "with gaps": lambda weights: (
        torch.stack([weights, weights], -1).permute(1, 0, 2, 3, 4).contiguous()[..., 0].transpose(0, 1)
    ),
    "float16": lambda weights: weights.half(),
    "float32": lambda weights: weights.float(),
}


@pytest.mark.parametrize("name", RELAYOUTS)
def test_the_state_follows_a_converted_parameter(name, device):
    """With betas near 1 a step leaves the moments alone, so a scale that has lost its block would show."""
    (param,) = parameters(device, torch.bfloat16, [(3, 20, 5, 7)])
    param.grad *= torch.logspace(-1, 1, 20, device=device).view(20, 1, 1).bfloat16()
    (optimizer := optim.AdamW([param], state_bits=8)).step()
    optimizer.param_groups[0].update(lr=0, betas=(1 - 1e-12, 1 - 1e-12))
    for convert in (RELAYOUTS[name], lambda weights: weights.bfloat16().contiguous()):
        before, param.grad = moments_of(optimizer, param), None
        param.data = convert(param.data)
        weights, param.grad = param.detach().clone(), torch.zeros(param.shape).to(param)
        optimizer.step()
        for actual, exact, slot in zip(moments_of(optimizer, param), before, ("exp_avg", "exp_avg_sq"), strict=True):
            eight_bit.assert_encodes(actual, exact, slot, steps=0.5)
        assert_same(param.detach(), weights)
        assert ("weight_remainder" in optimizer.state[param]) == (param.dtype != torch.float32)


def test_codes_without_their_scales_start_afresh_and_numbers_in_their_place_are_encoded():
    (param,) = parameters(shapes=[(300,)])
    (optimizer := optim.AdamW([param], state_bits=8, betas=(0.5, 0.5))).step()
    state = optimizer.state[param]
    del state["exp_avg_scales"], state["exp_avg_sq_scales"], state["exp_avg_sq_codes"]
    state["exp_avg_sq"] = torch.full((300,), 4.0)
    param.grad.zero_()
    with pytest.warns(UserWarning, match="lacks exp_avg_codes and exp_avg_scales"):
        optimizer.step()
    assert_same(moments_of(optimizer, param), [torch.zeros(300).double(), torch.full((300,), 2.0).double()])


@pytest.mark.parametrize("way", ["step", "load"])
def test_numbers_that_are_assigned_beside_the_codes_replace_them(way, device):
    (param,) = parameters(device, torch.bfloat16, [(300,)])
    step_together(optimizer := optim.AdamW([param], lr=0, state_bits=8, betas=(0.5, 0.5)), steps=3)
    master = param.detach().float() * (1 + 2**-10)
    optimizer.state[param] |= {"exp_avg": torch.full((300,), 4.0), "master_weight": master}
    if way == "load":
        optimizer.load_state_dict(optimizer.state_dict())
    param.grad.zero_()
    optimizer.step()
    state = optimizer.state[param]
    assert state.keys().isdisjoint({"exp_avg", "master_weight"})
    eight_bit.assert_encodes(eight_bit.moment(state, "exp_avg"), torch.full((300,), 2.0), "exp_avg")
    eight_bit.assert_keeps_24_bits(eight_bit.weights(param, state), master.cpu(), torch.bfloat16)


@pytest.mark.parametrize("name", ["exp_avg_codes", "exp_avg_sq_scales", "weight_remainder"])
@pytest.mark.parametrize("offload", [None, "cpu"])
def test_state_that_has_been_cast_is_refused(name, offload, monkeypatch):
    gpus.Simulated().install(monkeypatch)
    (param,) = parameters(dtype=torch.bfloat16, shapes=[(300,)])
    step_together(optimizer := optim.AdamW([param], state_bits=8, offload=offload), steps=2)
    optimizer.state[param][name] = optimizer.state[param][name].bfloat16()
    before = snapshot(optimizer)
    with pytest.raises(TypeError, match=f"{name} must stay .* converted to torch.bfloat16"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_adagrad_shares_only_float_state_between_processes():
    (optimizer := optim.Adagrad(params := parameters(shapes=[(3,)]))).share_memory()
    assert optimizer.state[params[0]]["sum"].is_shared()
    with pytest.raises(ValueError, match="state_bits=8 cannot share memory"):
        optim.Adagrad(params, state_bits=8).share_memory()
