"""Each optimizer under offload, its state_dicts, and what is refused."""

import copy
import gc
import math
import pickle
import signal
import weakref

import pytest
import torch
from support import gpus
from support.numerics import assert_rounds_to, assert_same, parameters, snapshot, step_together, twins
from support.references import CASES, pair

from opforge import optim
from opforge.optim.offload import buckets, pipeline

SHAPES = [(), (0, 3), (7, 5), (1031,), (9, 101)]
ELEMENTWISE = [case for case in CASES if case != "lamb"]


def two(gpu, cls=optim.AdamW, dtype=torch.bfloat16, **options):
    """An offloaded optimizer and a plain one, on equal parameters."""
    params = parameters(gpu.device, dtype, SHAPES)
    return cls(params, offload="cpu", **options), cls(twins(params), master_weights=True, **options)


def params_of(optimizer):
    return optimizer.param_groups[0]["params"]


def on_the_host(optimizer):
    tensors = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return tensors and all(tensor.is_cpu for tensor in tensors)


@pytest.mark.parametrize("case", ELEMENTWISE)
def test_masters_follow_torch_in_float64(case, gpu):
    params = parameters(gpu.device, torch.bfloat16, SHAPES)
    exact = twins(params, torch.float64, "cpu")
    ours, reference = pair(case, params, exact, offload="cpu")
    step_together(ours, reference, steps=4)
    assert on_the_host(ours)
    for param, expected in zip(params, exact, strict=True):
        master = ours.state[param]["master_weight"]
        assert_rounds_to(master, expected, steps=4, at_least=1)
        assert_same(param.detach(), master.bfloat16())


@pytest.mark.parametrize(("cls", "dtype"), [(optim.SGD, torch.float32), (optim.AdamW, torch.float64)])
def test_wide_parameters_need_no_master(gpu, cls, dtype):
    offloaded, plain = two(gpu, cls, dtype)
    step_together(offloaded, plain, steps=2)
    torch.testing.assert_close(snapshot(offloaded), snapshot(plain), rtol=1e-14, atol=0, check_device=False)


def test_momentum_and_a_rate_tensor_that_change_later(gpu):
    offloaded, plain = two(gpu, optim.SGD, lr=torch.tensor(0.1, device=gpu.device), dampening=0.5)
    step_together(offloaded, plain)
    for optimizer in (offloaded, plain):
        optimizer.param_groups[0]["momentum"] = 0.9
        optimizer.param_groups[0]["lr"].mul_(0.5)
    step_together(offloaded, plain, steps=2)
    assert_same(snapshot(offloaded), snapshot(plain))


def test_clip_grad_norm_is_honoured(gpu):
    offloaded, plain = two(gpu)
    for optimizer in (offloaded, plain):
        assert torch.nn.utils.clip_grad_norm_(params_of(optimizer), 0.5) > 1
        optimizer.step()
    assert_same(snapshot(offloaded), snapshot(plain))


def test_grad_scaler_unscales_and_skips(gpu):
    offloaded, plain = two(gpu, dtype=torch.float16, max_grad_norm=1.0)
    for found in (0.0, 1.0, 0.0):
        for optimizer in (offloaded, plain):
            optimizer.grad_scale, optimizer.found_inf = torch.tensor([8.0, found], device=gpu.device)
        step_together(offloaded, plain)
        assert bool(offloaded.step_skipped) == bool(found)
    assert_same(snapshot(offloaded), snapshot(plain))


def test_state_dicts_cross_both_ways_and_do_not_move_the_optimizer(gpu):
    offloaded, plain = two(gpu)
    step_together(offloaded, plain, steps=2)
    saved = copy.deepcopy((offloaded.state_dict(), plain.state_dict()))
    assert_same(saved[0]["state"], saved[1]["state"])
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    assert {type(state) for state in saved[0]["state"].values()} == {dict}

    loaded_plain = optim.AdamW(twins(params_of(plain)))
    loaded_plain.load_state_dict(saved[0])
    loaded_offloaded = optim.AdamW(twins(params_of(plain)), offload="cpu")
    loaded_offloaded.load_state_dict(saved[1])
    assert on_the_host(loaded_offloaded)
    step_together(plain, loaded_plain, loaded_offloaded, steps=2)
    assert_same([snapshot(loaded_plain), snapshot(loaded_offloaded)], [snapshot(plain)] * 2)
    assert {tensor.device for state in loaded_plain.state.values() for tensor in state.values()} == {gpu.device}


def test_each_state_tensor_saves_alone(gpu):
    optimizer, _ = two(gpu)
    optimizer.step()
    for state in optimizer.state.values():
        assert state["exp_avg"].untyped_storage().nbytes() == 4 * state["exp_avg"].numel()


def test_loading_leaves_an_earlier_state_dict_as_it_was(gpu):
    optimizer, other = two(gpu)
    optimizer.step()
    step_together(other, steps=2)
    earlier = optimizer.state_dict()
    expected = copy.deepcopy(earlier)
    optimizer.load_state_dict(copy.deepcopy(other.state_dict()))
    optimizer.step()
    assert_same(earlier["state"], expected["state"])


def test_state_that_is_edited_replaced_or_dropped_is_honoured(gpu):
    offloaded, plain = two(gpu)
    step_together(offloaded, plain)
    for optimizer in (offloaded, plain):
        scalar, _, matrix, vector, last = (optimizer.state[param] for param in params_of(optimizer))
        scalar["step"] = 7
        matrix["exp_avg"] = torch.ones(5, 7, device=gpu.device).t()
        vector["exp_avg_sq"].data = vector["exp_avg_sq"] * 2
        vector["master_weight"].add_(1)
        last.clear()
    step_together(offloaded, plain, steps=2)
    assert_same(snapshot(offloaded), snapshot(plain))


def test_a_parameter_that_changes_its_layout(gpu):
    offloaded, plain = two(gpu)
    step_together(offloaded, plain)
    for optimizer in (offloaded, plain):
        params_of(optimizer)[-1].data = params_of(optimizer)[-1].data.t().contiguous().t()
    step_together(offloaded, plain)
    assert params_of(offloaded)[-1].stride() != params_of(offloaded)[-1].grad.stride()
    assert_same(snapshot(offloaded), snapshot(plain))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_is_offloaded_too(gpu, duplicate, monkeypatch):
    optimizer, _ = two(gpu)
    optimizer.step()
    other, stepped = duplicate(optimizer), gpus.count_elements(monkeypatch)
    step_together(optimizer, other)
    assert sum(stepped.values()) == 2 * sum(param.numel() for param in params_of(optimizer))
    assert_same(snapshot(other), snapshot(optimizer))


def test_a_step_counts_as_a_write_and_may_run_in_inference_mode(gpu):
    offloaded, plain = two(gpu)
    loss = params_of(offloaded)[2].square().sum()
    with torch.inference_mode():
        step_together(offloaded, plain)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    step_together(offloaded, plain)
    assert_same(snapshot(offloaded), snapshot(plain))


@pytest.mark.parametrize("cls", [optim.AdamW, optim.Adagrad])
def test_memory_is_taken_once_in_the_first_step(cls, monkeypatch, small_buckets):
    gpu = gpus.Simulated().install(monkeypatch)
    optimizer, _ = two(gpu, cls)
    assert (gpu.allocated, optimizer.state) == ([], {})
    optimizer.step()
    taken = list(gpu.allocated)
    optimizer.load_state_dict(optimizer.state_dict())
    step_together(optimizer, steps=2)
    assert gpu.allocated == taken


def test_memory_goes_with_the_optimizer(gpu):
    optimizer, _ = two(gpu)
    optimizer.step()
    buffer = weakref.ref(optimizer._offload._allocator[params_of(optimizer)[0]].buffers.by_name["exp_avg"])
    del optimizer
    gc.collect()
    assert buffer() is None


@pytest.mark.parametrize("elements", [125_000_000, 1_557_611_200, 70_000_000_000])
def test_the_buffers_are_a_small_part_of_the_model(elements):
    assert pipeline.HOST_BUFFERS * 4 * buckets.size_for(elements) < 0.3 * elements


@pytest.mark.parametrize(("pins", "backend"), [(False, ""), (True, "eager")])
def test_the_cores_do_it_all_without_pinned_memory_or_compiled_kernels(pins, backend, monkeypatch, small_buckets):
    monkeypatch.setenv("OPFORGE_BACKEND", backend)
    offloaded, plain = two(gpus.Simulated(pins=pins).install(monkeypatch))
    stepped = gpus.count_elements(monkeypatch)
    step_together(offloaded, plain)
    assert stepped["gpu"] == 0 < stepped["cores"]
    assert_same(snapshot(offloaded), snapshot(plain))


def test_a_fast_gpu_takes_more_than_a_slow_one(monkeypatch):
    monkeypatch.setattr(buckets, "size_for", lambda elements: 50)
    fractions = []
    for speed in (0, 1):
        optimizer, _ = two(gpus.Simulated(speed).install(monkeypatch))
        stepped = gpus.count_elements(monkeypatch)
        optimizer.step()
        fractions.append(stepped["gpu"] / sum(stepped.values()))
    assert fractions[0] < 0.2 < 0.6 < fractions[1]


def _in_the_second_bucket(monkeypatch, act, stage="_step_on_cores"):
    original, calls = getattr(pipeline.Pipeline, stage), iter(range(1000))

    def step(*arguments):
        if next(calls) == 1:
            act()
        return original(*arguments)

    monkeypatch.setattr(pipeline.Pipeline, stage, step)


def test_ctrl_c_waits_for_the_end_of_the_step(gpu, monkeypatch):
    offloaded, plain = two(gpu)
    _in_the_second_bucket(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            offloaded.step()
    finally:
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    plain.step()
    assert_same(snapshot(offloaded), snapshot(plain))


@pytest.mark.parametrize("stage", ["_fetch", "_step_on_cores", "_step_on_gpu"])
def test_half_a_step_cannot_be_continued_or_saved(gpu, stage, monkeypatch):
    offloaded, plain = two(gpu)
    _in_the_second_bucket(monkeypatch, lambda: 1 / 0, stage)
    with pytest.raises(ZeroDivisionError):
        offloaded.step()
    for use in (offloaded.step, offloaded.state_dict, lambda: pickle.dumps(offloaded)):
        with pytest.raises(RuntimeError, match="failed half way"):
            use()
    offloaded.load_state_dict(plain.state_dict())
    offloaded.step()


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (optim.Lamb, {}, "Lamb does not support"),
        (optim.AdamW, {"offload": "nvme"}, 'offload must be "cpu" or None'),
        (optim.AdamW, {"offload": True}, 'offload must be "cpu" or None'),
        (optim.AdamW, {"stochastic_rounding": True}, "cannot be used with stochastic_rounding"),
        (optim.AdamW, {"master_weights": False}, "implies master_weights"),
        (optim.AdamW, {"offload_gradients": True}, "needs max_grad_norm"),
        (optim.AdamW, {"offload_gradients": "yes"}, "must be True or False"),
        (optim.AdamW, {"offload": None, "offload_gradients": True, "max_grad_norm": math.inf}, "needs offload="),
    ],
)
def test_refused_options(cls, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cls(parameters(), **{"offload": "cpu"} | options)


def test_offload_is_not_an_option_of_a_group():
    with pytest.warns(UserWarning, match="'offload' in a parameter group has no effect"):
        optim.AdamW([{"params": parameters(), "offload": "cpu"}])


@pytest.mark.parametrize("fault", ["gaps", "complex", "overlap", "sparse", "state"])
def test_bad_tensors_are_refused_before_anything_changes(gpu, fault):
    good, memory = parameters(gpu.device, shapes=SHAPES), torch.ones(8, device=gpu.device)
    tensors = {"gaps": [memory[::2]], "complex": [memory.cfloat()], "overlap": [memory[:5], memory[3:]]}
    bad = list(map(torch.nn.Parameter, tensors.get(fault, [memory])))
    for param in bad:
        param.grad = torch.ones_like(param).to_sparse() if fault == "sparse" else torch.ones_like(param)
    optimizer = optim.AdamW([{"params": good}, {"params": bad}], offload="cpu")
    if fault == "state":
        optimizer.state[bad[0]]["exp_avg"] = torch.ones(1)
    before = snapshot(optimizer)
    with pytest.raises((ValueError, RuntimeError), match=fault):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_groups_that_share_memory_are_refused(gpu):
    (param,) = parameters(gpu.device, shapes=[(9,)])
    alias = torch.nn.Parameter(param.detach())
    alias.grad = param.grad
    with pytest.raises(ValueError, match="overlaps"):
        optim.AdamW([{"params": [param]}, {"params": [alias]}], offload="cpu").step()


def test_other_devices_are_refused():
    with pytest.raises(ValueError, match="not on meta"):
        optim.AdamW(parameters("meta"), offload="cpu").step()
