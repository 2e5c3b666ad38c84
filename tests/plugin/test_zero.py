"""The real engine, with no toolchain, against plain PyTorch."""

import itertools

import pytest
import torch
from support import references, training
from support.engine import Runs
from support.numerics import assert_same
from support.processes import deepspeed_is_at_least

pytestmark = [pytest.mark.deepspeed, pytest.mark.engine]

ON_CPU = list(itertools.product((0, 1, 2, 3), (False, True), ("fp32", "bf16")))
ON_GPU = list(itertools.product((1, 2, 3), (False, True), ("fp32", "bf16", "fp16")))
LAUNCHES = [("deepspeed", 2), *(pytest.param(("torchrun", ranks), marks=pytest.mark.slow) for ranks in (1, 2))]
if not deepspeed_is_at_least("0.14.1"):
    # These reduce only a GPU's tensors without ZeRO. The gloo of their time lacks bfloat16 and ZeRO-3's all-gather.
    ON_CPU, LAUNCHES = [case for case in ON_CPU if case[0] in (1, 2) and case[2] == "fp32"], [("python", 1)]


def _jobs(cases):
    return {str(case): {"config": training.config(*case)} for case in cases}


def _check(runs, case, device):
    _, offload, precision = case
    result = runs[str(case)]
    assert result["op"] == "opforge.ops.optimizers." + ("cpu_adam" if offload else "fused_adam")
    # Some of DeepSpeed's wrappers step once on zero gradients to make the state, whatever the optimizer.
    assert result["idle_steps"] <= 1
    expected = training.plain_run(precision, runs.ranks, device=device, idle_steps=result["idle_steps"])
    training.assert_same_run(result["weights"], expected, precision)


@pytest.fixture(scope="module", params=LAUNCHES, ids=str)
def cpu_runs(request, tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("zero"), _jobs(ON_CPU), *request.param)


@pytest.mark.parametrize("case", ON_CPU, ids=str)
def test_matches_plain_pytorch(cpu_runs, case):
    _check(cpu_runs, case, "cpu")


def test_each_rank_names_each_op_once(cpu_runs):
    for op in ("cpu_adam", "fused_adam"):
        assert cpu_runs.output.count(f"[opforge] {op}: compiled for the CPU") == cpu_runs.ranks


@pytest.fixture(scope="module")
def gpu_runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("zero"), _jobs(ON_GPU), "deepspeed", accelerator="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_GPU, ids=str)
def test_matches_plain_pytorch_on_a_gpu(gpu_runs, case):
    assert "[opforge] fused_adam: compiled for the GPU" in gpu_runs.output
    _check(gpu_runs, case, "cuda")


LION = {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1}
ADAGRAD = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
TYPES = {
    "Lion": (2, False, "Lion", LION, "FusedLion", references.Lion),
    "Lion, offload": (2, True, "Lion", LION, "DeepSpeedCPULion", references.Lion),
    "Adagrad, offload": (2, True, "Adagrad", ADAGRAD, "DeepSpeedCPUAdagrad", torch.optim.Adagrad),
}
CLIENTS = {
    "AdamW": (2, "AdamW", training.ADAM, torch.optim.AdamW),
    "AdamW, ZeRO-3": (3, "AdamW", training.ADAM, torch.optim.AdamW),
    "Adagrad": (1, "Adagrad", ADAGRAD, torch.optim.Adagrad),
    "Lion": (2, "Lion", LION, references.Lion),
    "Lamb": (0, "Lamb", training.ADAM, references.Lamb),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def other_runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("others")
    jobs = {
        name: {"config": training.config(stage, offload, "fp32", {"type": kind, "params": params})}
        for name, (stage, offload, kind, params, *_) in TYPES.items()
    }
    for name, (stage, kind, params, _) in CLIENTS.items():
        jobs[f"client {name}"] = {"config": training.config(stage, False, "fp32"), "client": (kind, params)}
    for name, part in (
        ("first", {"steps": (0, 2), "save": str(folder)}),
        ("rest", {"steps": (2, 4), "load": str(folder)}),
    ):
        jobs[name] = {"config": training.config(2, False, "fp32"), "client": ("AdamW", training.ADAM), **part}
    zero = training.config(2, False, "fp32") | {"zero_allow_untested_optimizer": True}
    jobs["clipping"] = {"config": zero, "client": ("AdamW", {"max_grad_norm": 1.0})}
    jobs["flat Lamb"] = {"config": zero, "client": ("Lamb", {})}
    jobs["Lamb"] = {"config": training.config(0, False, "fp32", {"type": "Lamb", "params": {"lr": 0.01}})}
    if deepspeed_is_at_least("0.18.3"):
        jobs["Muon"] = {"config": training.config(2, False, "fp32", {"type": "Muon", "params": {"lr": 0.01}})}
    return Runs(folder, jobs, accelerator=request.param, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1)


def _assert_matches(result, reference, params):
    assert result["idle_steps"] <= 1
    expected = training.plain_run(
        "fp32", 1, lambda masters: reference(masters, **params), idle_steps=result["idle_steps"]
    )
    training.assert_same_run(result["weights"], expected, "fp32")


@pytest.mark.parametrize("name", TYPES)
def test_other_optimizer_types(other_runs, name):
    *_, params, expected_class, reference = TYPES[name]
    if "Lion" in name and not deepspeed_is_at_least("0.11"):
        pytest.skip("this DeepSpeed has no Lion")
    assert other_runs[name]["optimizer"] == expected_class
    _assert_matches(other_runs[name], reference, params)


@pytest.mark.parametrize("name", ["Lamb", "Muon"])
def test_lamb_and_muon_lower_the_loss(other_runs, name):
    if name == "Muon":
        if not deepspeed_is_at_least("0.18.3"):
            pytest.skip("this DeepSpeed does not compile Muon")
        assert other_runs.output.count("opforge runs DeepSpeed's Muon eagerly") == 1
    model = training.make_model()
    before = sum(training.loss_of(model, step, 0) for step in range(training.STEPS))
    model.load_state_dict(dict(zip(model.state_dict(), other_runs[name]["weights"], strict=True)))
    assert sum(training.loss_of(model, step, 0) for step in range(training.STEPS)) < before


@pytest.mark.parametrize("name", CLIENTS)
def test_our_classes_as_client_optimizers(other_runs, name):
    *_, params, reference = CLIENTS[name]
    _assert_matches(other_runs[f"client {name}"], reference, params)


def test_a_client_optimizer_resumes(other_runs):
    assert_same(other_runs["rest"]["weights"], other_runs["client AdamW"]["weights"])


def test_norms_of_partitions_are_refused(other_runs):
    assert '"gradient_clipping"' in other_runs.error("clipping")
    assert "Lamb needs the norm of each parameter" in other_runs.error("flat Lamb")
