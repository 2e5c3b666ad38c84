"""DDP and FSDP2 on two ranks, and the Trainer and Lightning, against one plain process."""

import importlib.util
import json

import pytest
import torch
from support import eight_bit, training
from support.numerics import assert_same
from support.processes import launch
from support.references import BASIC, REFERENCES, clipped

from opforge import optim


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no FSDP2")
    folder = tmp_path_factory.mktemp("ranks")
    launch("torchrun", 2, "train_ranks.py", "train", folder)
    launch("python", 1, "train_ranks.py", "resume", folder)
    return {path.stem: torch.load(path, weights_only=True) for path in folder.glob("*.pt")}


@pytest.mark.parametrize("case", BASIC)
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_clipped_training_matches_one_process(results, engine, case):
    norms = []
    reference = clipped(REFERENCES[BASIC[case][0]], training.LIMIT, norms)
    expected = training.plain_run("fp32", 2, lambda params: reference(params, **training.arguments(case)))
    assert norms[-1] > training.LIMIT
    for rank in ("rank0", "rank1"):
        training.assert_same_run(results[rank][f"{engine} {case}"]["weights"], expected, "fp32")
        torch.testing.assert_close(results[rank][f"{engine} {case}"]["norm"], norms[-1])


def test_a_nan_on_one_rank_skips_the_step_on_all(results):
    assert [results[rank]["skipped"] for rank in ("rank0", "rank1")] == [True, True]


def test_replicas_share_their_random_bits_and_shards_do_not(results):
    assert_same(results["rank0"]["ddp stochastic"], results["rank1"]["ddp stochastic"])
    assert_same(results["rank0"]["ddp 8-bit"], results["rank1"]["ddp 8-bit"])
    first, second = (results[rank]["sharded coin flips"] for rank in ("rank0", "rank1"))
    assert 0.45 < (first == second).double().mean() < 0.55


@pytest.mark.parametrize("option", ["fp32", "master", "stochastic"])
def test_a_distributed_checkpoint_resumes_on_another_world_size(results, option):
    saved, resumed = results["rank0"][f"checkpoint {option}"], results["resumed"][option]
    assert_same(resumed["state"], saved["state"])
    assert resumed["group"] == saved["group"]
    if option != "stochastic":
        # A shard's random bits depend on how the tensor is cut.
        torch.testing.assert_close(resumed["next"], saved["next"], rtol=1e-6, atol=1e-7)


def test_sharded_8_bit_state_resumes_with_the_same_bits_from_a_small_file(results):
    own = results["rank0"]["8-bit"]
    assert_same([own["resumed"], own["resumed from one file"]], [own["unbroken"]] * 2)
    assert own["bytes a weight"] < 3.2


def test_sharded_8_bit_state_resumes_on_another_world_size(results):
    saved = results["rank0"]["8-bit"]["unbroken"]["moments"]
    for resumed in (results["resumed"]["8-bit"], results["rank0"]["8-bit"]["not sharded"]):
        # The first tensor's shards end on a block.
        assert_same(resumed["moments"][0], saved[0])
        for moments, expected in zip(resumed["moments"], saved, strict=True):
            for name, actual, exact in zip(("exp_avg", "exp_avg_sq"), moments, expected, strict=True):
                eight_bit.assert_encodes(actual, exact, name, steps=0.5)


def test_sharded_state_switches_between_8_bits_and_float32(results):
    switched = results["rank0"]["8-bit"]["switched"]
    assert switched["dtypes"] == ["torch.float32", "torch.bfloat16"]
    for after, before in zip(switched["after"], switched["before"], strict=True):
        for name, actual, exact in zip(("exp_avg", "exp_avg_sq"), after, before, strict=True):
            eight_bit.assert_encodes(actual, exact, name)


@pytest.mark.parametrize("option", [{"max_grad_norm": 1.0}, {"state_bits": 8}])
def test_fsdp1_shards_are_refused_where_they_cannot_work(option):
    param = torch.nn.Parameter(torch.ones(3))
    param.grad, param._fsdp_flattened = torch.ones(3), True
    with pytest.raises(ValueError, match="FSDP1"):
        optim.AdamW([param], **option).step()


def frontend(name, job, tmp_path, accelerator):
    if not importlib.util.find_spec({"trainer": "transformers"}.get(name, name)):
        pytest.skip(f"needs {name}")
    settings = {"accelerator": accelerator, "HF_HUB_OFFLINE": 1}
    launch("python", 1, f"train_{name}.py", job, tmp_path, **settings)
    return json.loads((tmp_path / "results.json").read_text())


ACCELERATORS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("name", ["trainer", "lightning"])
@pytest.mark.needs(transformers="5")
def test_frontends_match_torch_and_resume_exactly(name, accelerator, tmp_path):
    results = frontend(name, "plain", tmp_path, accelerator)
    assert results["moved"] > 0.01
    assert results["from torch"] < 1e-6
    assert results["resumed from unbroken"] == 0


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.needs(transformers="5")
def test_float16_under_the_trainer_is_scaled_and_clipped_as_float32_is(accelerator, tmp_path):
    results = frontend("trainer", "float16", tmp_path, accelerator)
    assert results.pop("resumed from unbroken") == 0
    assert results.pop("after overflows") == [0, 2.0**36]
    for name, result in results.items():
        # The model computes in float16, which has 11 bits.
        assert result["from float32"] < 0.01, name
        assert result["norms"][0] == pytest.approx(result["norms"][1], rel=0.01), name
        assert min(result["norms"][1]) > 0.5


@pytest.mark.deepspeed
@pytest.mark.engine
@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.slow
def test_the_trainer_under_zero_offload(accelerator, tmp_path):
    results = frontend("trainer", "deepspeed", tmp_path, accelerator)
    for name in ("config", "AdamW", "master_weights", "kept SGD", "torch's AdamW"):
        assert results[name]["from torch"] < 1e-6, results[name]
    assert results["config"]["op"] == results["AdamW"]["op"] == "opforge.ops.cpu_adam"
    assert "master_weights has no effect" in results["master_weights"]["warnings"]
    assert "state_bits has no effect" in results["state_bits"]["warnings"]
    assert "replaced" not in results["torch's AdamW"]["warnings"] + results["config"]["warnings"]
    assert results["torch's SGD"]["warnings"].count("accelerate has replaced SGD with DeepSpeedCPUAdam") == 1
    for name, message in {
        "offload": '"offload_optimizer"',
        "kept state_bits": "state_bits=8 cannot be used with ZeRO",
        "Lion": "would drop the lion update",
        "maximize": "would drop maximize",
        "decoupled": "would drop decoupled_weight_decay=True",
        "max_grad_norm": '"gradient_clipping"',
    }.items():
        assert message in results[name]["error"]


@pytest.mark.deepspeed
@pytest.mark.gpu
def test_lightnings_offload_preset(tmp_path):
    results = frontend("lightning", "deepspeed", tmp_path, "cuda")
    assert results["op"] == "opforge.ops.cpu_adam"
    assert results["from torch"] < 1e-6
