"""The same bits as with `master_weights` under the Trainer, Lightning, DDP and FSDP2, and their checkpoints."""

import importlib.util
import json

import pytest
from support.processes import SCRIPTS, launch, run

pytestmark = pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
_ALLOCATOR_UNIT = 512


def results(job, ranks, folder, accelerator):
    if ranks > 1:
        launch("torchrun", ranks, "train_offloaded.py", job, folder, accelerator=accelerator)
    else:
        run(SCRIPTS / "train_offloaded.py", job, folder, accelerator=accelerator, HF_HUB_OFFLINE=1)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("transformers", "lightning"))), reason="needs both")
def test_the_trainer_and_lightning(accelerator, tmp_path):
    for name, result in results("frontends", 1, tmp_path, accelerator)[0].items():
        assert list(result["distances"].values()) == [0] * 5, (name, result)
        assert len(result["loads"]) == 2
        for load in result["loads"]:
            assert load["on host"]
            # Lightning copies one tensor after the other to the GPU, and each comes straight back.
            assert load["peak"] <= (load["largest"] + _ALLOCATOR_UNIT if name == "lightning" else 0)


def test_ddp_and_fsdp2(accelerator, tmp_path):
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no FSDP2")
    for rank in results("ranks", 2, tmp_path, accelerator):
        assert rank["ddp"]["distances"] == rank["fsdp"]["distances"] == [0] * 3
        assert "offload_gradients is for one process" in rank["ddp"]["refusal"]
        assert "does not support FSDP2" in rank["fsdp"]["refusal"]
