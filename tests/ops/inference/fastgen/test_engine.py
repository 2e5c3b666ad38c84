"""`build_hf_engine` and `put` on the real DeepSpeed, with no toolchain, against transformers."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest
import torch
from support import processes
from support.layers import BLOCK, assert_near
from support.numerics import assert_same

from opforge import ops

pytestmark = [pytest.mark.deepspeed, pytest.mark.needs(deepspeed="0.14")]
slow, gpu = pytest.mark.slow, pytest.mark.gpu

# A ratio of 3 query heads, and every setting here, is one that upstream refuses or ignores.
LLAMA = {"num_key_value_heads": 1, "intermediate_size": 128, "rms_norm_eps": 0.02, "rope_theta": 300.0}
FALCON = {"layer_norm_epsilon": 0.02, "rope_theta": 300.0}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 64, "rope_theta": 300.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def job(family, config, **options):
    return {"family": family, "config": config, **options}


QUICK = {
    "llama": job("llama", LLAMA | {"tie_word_embeddings": True}, mode="graphs"),
    "mistral": job("mistral", LLAMA | {"sliding_window": 100}),
    "mixtral": job("mixtral", LLAMA | {"num_local_experts": 4}),
    "opt": job("opt", {"ffn_dim": 128, "word_embed_proj_dim": 192}),
    "falcon": job("falcon", FALCON),
    "phi": job("phi", {"intermediate_size": 128, "partial_rotary_factor": 0.25, "layer_norm_eps": 0.02}),
    "qwen2": job("qwen2", LLAMA | {"tie_word_embeddings": True}),
    "misuse": job("llama", LLAMA, mode="misuse"),
}
MORE = {
    "bfloat16": job("llama", LLAMA, dtype="bfloat16"),
    "heads of 32": job("llama", LLAMA | {"num_attention_heads": 6, "num_key_value_heads": 6}),
    "heads of 96": job("mistral", LLAMA | {"num_attention_heads": 2, "sliding_window": 70}, mode="graphs"),
    "llama 3": job("llama", LLAMA | {"rope_scaling": LLAMA_3}, mode="graphs"),
    "linear positions": job("llama", LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "falcon 40b": job(
        "falcon", FALCON | {"new_decoder_architecture": True, "num_attention_heads": 6, "num_kv_heads": 2}
    ),
    "opt in graphs": job("opt", QUICK["opt"]["config"], mode="graphs"),
    "phi3": job("phi3", LLAMA | {"sliding_window": 100, "partial_rotary_factor": 0.75}),
    "qwen2_moe": job("qwen2_moe", LLAMA | EXPERTS | {"shared_expert_intermediate_size": 128}),
    "displaced graphs": job("llama", LLAMA, mode="few graphs"),
    "serialized": job("llama", LLAMA, mode="serialized"),
    "fp6": job("llama", LLAMA | {"hidden_size": 256, "num_attention_heads": 2}, mode="fp6"),
}
REFUSED = {
    "alibi is True": job("falcon", {"alibi": True}),
    "multi_query is False": job("falcon", {"multi_query": False}),
    "activation_function is 'gelu'": job("opt", QUICK["opt"]["config"] | {"activation_function": "gelu"}),
    "tie_word_embeddings is False": job("opt", QUICK["opt"]["config"] | {"tie_word_embeddings": False}),
    "rope_type is 'dynamic'": job("llama", LLAMA | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "head_dim is 32": job("llama", LLAMA | {"head_dim": 32}),
    "sliding_window, which only some layers have, allows 50": job(
        "qwen2", LLAMA | {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
    ),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=gpu)])
def served(request, tmp_path_factory):
    """A job's results by name. One process runs all the quick jobs, and one all the others."""
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")

    @functools.cache
    def run(is_quick):
        path = tmp_path_factory.mktemp("fastgen") / "jobs.json"
        path.write_text(json.dumps(QUICK if is_quick else MORE | REFUSED))
        processes.launch("python", 1, Path(__file__).with_name("serve.py"), path, accelerator=request.param)
        return torch.load(path.with_suffix(".pt"), weights_only=True)

    def results(name):
        found = run(name in QUICK)[name]
        assert ("error" in found) == (name in REFUSED), found.get("error")
        return found

    return results


@pytest.mark.engine
@pytest.mark.parametrize("name", [*list(QUICK)[:-1], *(pytest.param(name, marks=slow) for name in MORE)])
def test_logits_are_those_of_transformers(served, name):
    results = served(name)
    assert_near({"logits": results["logits"]}, {"logits": results["expected"]}, BLOCK)
    if (QUICK | MORE)[name].get("mode") == "graphs":
        assert results["graphs"] > 1
    elif name == "displaced graphs":
        assert results["graphs"] == 1


@slow
@pytest.mark.engine
def test_two_ranks_share_a_model(tmp_path):
    pytest.importorskip("transformers")
    path, heads = tmp_path / "jobs.json", {"num_attention_heads": 6, "num_key_value_heads": 2, "sliding_window": 100}
    path.write_text(json.dumps({"mistral": job("mistral", LLAMA | heads)}))
    processes.launch("torchrun", 2, Path(__file__).with_name("serve.py"), path)
    results = torch.load(path.with_suffix(".pt"), weights_only=True)["mistral"]
    assert "error" not in results, results["error"]
    assert_near({"logits": results["logits"]}, {"logits": results["expected"]}, BLOCK)


@slow
@pytest.mark.engine
@pytest.mark.parametrize("message", REFUSED)
def test_what_fastgen_would_get_wrong_is_refused(served, message):
    assert message in served(message)["error"].splitlines()[-1]


@pytest.mark.engine
def test_a_bad_batch_changes_nothing(served):
    results = served("misuse")
    expected = {
        "large id": "IndexError: put: token id 256 of sequence 2 is outside the vocabulary of 256",
        "negative id": "IndexError: put: token id -1 of sequence 0",
        "floats": "TypeError: put: the tokens of sequence 1 must be a tensor of int64 or int32, not torch.float32",
        "empty": "have shape (0,)",
        "twice": "uid 1 is in the batch twice",
        "unequal": "2 uids and 1 tensors",
        "too long": "sequence 0 would have 401 tokens, but the model's max_position_embeddings allows 400",
        "many tokens": "BatchTokenLimitExceeded",
        "many sequences": "BatchSequenceLimitExceeded",
        "no blocks": "KVCacheLimitExceeded",
    }
    for name, message in expected.items():
        assert message in results["errors"][name]
    assert results["is_unchanged"]
    assert_same(results["after"], results["before"])


def test_no_export_that_the_python_names_is_missing():
    folder = Path(importlib.util.find_spec("deepspeed").origin).parent / "inference" / "v2"
    source = "".join(path.read_text() for path in folder.rglob("*.py"))
    named = re.findall(r"(?:inf_module|utils_module|_ragged_utils|Builder\(\)\.load\(\))\.(\w+)", source)
    served = [ops.load(op.name) for op in ops.SERVED.values() if "fastgen" in op.modules[0]]
    assert set(named) == {export for op in served for export in dir(op) if not export.startswith("_")}


@slow
@pytest.mark.engine
@pytest.mark.parametrize("native", ["", "inference_core_ops,ragged_device_ops"])
def test_fastgen_is_patched_only_for_our_ops(native):
    script = """
from deepspeed.inference import InferenceEngineV2
from deepspeed.inference.v2.kernels.ragged_ops import get_q_block_size
from deepspeed.inference.v2.modules.implementations.linear.quantized_linear import fp_quantize
print(*("patches" in f.__code__.co_filename for f in (InferenceEngineV2.put, get_q_block_size, fp_quantize)))
"""
    assert processes.run("-c", script, OPFORGE_NATIVE=native).stdout.split()[-3:] == [str(not native)] * 3
