"""The same bits as without offload under the Trainer, Lightning, DDP and FSDP2, and their checkpoints."""

import importlib.util
import json

import pytest
from support.processes import SCRIPTS, launch, run

_ALLOCATOR_UNIT = 512


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("transformers", "lightning"))), reason="needs both")
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.slow
def test_the_trainer_and_lightning(accelerator, bits, tmp_path):
    run(SCRIPTS / "train_offloaded.py", "frontends", tmp_path, bits, accelerator=accelerator, HF_HUB_OFFLINE=1)
    results = json.loads((tmp_path / "0.json").read_text())
    for name in ("trainer", "lightning"):
        assert list(results[name]["distances"].values()) == [0] * 5, (name, results)
        assert [load["on host"] for load in results[name]["loads"]] == [True, True]
        for load in results[name]["loads"]:
            # Lightning copies one tensor after the other to the GPU, and each comes straight back.
            assert load["peak"] <= (load["largest"] + _ALLOCATOR_UNIT if name == "lightning" else 0)


@pytest.mark.parametrize(
    ("accelerator", "ranks"), [("cpu", 2), *(pytest.param("cuda", ranks, marks=pytest.mark.gpu) for ranks in (1, 2))]
)
@pytest.mark.parametrize("bits", [32, 8])
def test_ddp_and_fsdp2(accelerator, ranks, bits, tmp_path):
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no FSDP2")
    launch(
        "torchrun" if ranks > 1 else "python",
        ranks,
        "train_offloaded.py",
        "ranks",
        tmp_path,
        bits,
        accelerator=accelerator,
    )
    for rank in range(ranks):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert results["ddp"]["distances"] == results["fsdp"]["distances"] == [0] * 3
        assert "does not support FSDP2" in results["fsdp"]["gradients"]
        if ranks > 1:
            assert "offload_gradients is for one process" in results["ddp"]["gradients"]
        else:
            assert results["ddp"]["gradients"] == 0
