"""DeepSpeed's own sparse attention classes, on the releases that have them, with no Triton."""

import copy
import functools
import itertools
import pickle
import random
import re
from types import SimpleNamespace

import pytest
import torch
from support import sparse
from support.layers import ATTENTION
from support.numerics import assert_same
from support.processes import ROOT, run

pytestmark = pytest.mark.deepspeed

HEADS, BLOCK, LENGTH = 2, 16, 192
MODES = list(itertools.product(("add", "mul"), repeat=2))
PER_HEAD, CAUSAL = {"different_layout_per_head": True}, {"attention": "unidirectional"}
CONFIGS = {
    "dense": ("Dense", {}),
    "fixed": ("Fixed", {}),
    "fixed, causal": ("Fixed", CAUSAL),
    "fixed, by head": ("Fixed", PER_HEAD | {"num_different_global_patterns": 2, "horizontal_global_attention": True}),
    "variable": ("Variable", PER_HEAD | {"num_random_blocks": 1, "local_window_blocks": [1, 2, 3]}),
    "variable, causal": ("Variable", CAUSAL | {"global_block_indices": [0, 5], "global_block_end_indices": [2, 6]}),
    "BigBird": ("BigBird", PER_HEAD),
    "BigBird, causal": ("BigBird", CAUSAL),
    "Longformer": ("BSLongformer", {"global_block_indices": [0, 7]}),
    "sliding window": ("LocalSlidingWindow", {}),
}


@pytest.fixture
def package():
    random.seed(0)
    return pytest.importorskip("deepspeed.ops.sparse_attention", reason="this DeepSpeed has no sparse attention")


def _layer(package, name="fixed", modes=("add", "mul"), most=LENGTH + 2 * BLOCK):
    kind, options = CONFIGS[name]
    return package.SparseSelfAttention(getattr(package, f"{kind}SparsityConfig")(HEADS, BLOCK, **options), *modes, most)


def _qkv(length=LENGTH, dtype=torch.float32):
    return {name: torch.randn(2, HEADS, length, 16).to(dtype) for name in ("query", "key", "value")}


def _check(layer, inputs, device="cpu", steps=ATTENTION, **modes):
    blocks = inputs["query"].shape[2] // BLOCK
    reference = functools.partial(sparse.attention, layer.master_layout[:, :blocks, :blocks].cpu(), BLOCK, **modes)
    sparse.assert_same_function(layer.to(device), reference, inputs, device, steps)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("modes", [None, *MODES], ids=str)
def test_every_config_and_mask_mode_equals_masked_dense_attention(package, device, name, modes):
    masks, modes = ("rpe", "key_padding_mask", "attn_mask") if modes else (), modes or MODES[0]
    layer = _layer(package, name, modes)
    for dtype in (torch.float16, torch.float32):
        inputs = _qkv(dtype=dtype) | sparse.random_masks(masks, modes, (2, HEADS, LENGTH, LENGTH), dtype)
        _check(layer, inputs, device, modes=modes)


def test_each_layer_and_length_has_its_own_layout(package):
    layers = [_layer(package, name) for name in ("fixed", "BigBird", "BigBird")]
    for length, layer in itertools.product((LENGTH, 64, LENGTH), layers):
        _check(layer, _qkv(length))


def test_a_loaded_layout_is_used_and_the_same_one_is_not_worked_out_again(package, monkeypatch):
    layer, other = _layer(package, "BigBird"), _layer(package, "BigBird")
    assert not torch.equal(layer.master_layout, other.master_layout)
    _check(layer, _qkv())
    layer.load_state_dict(other.state_dict())
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        _check(each, _qkv())
    layer.load_state_dict(other.state_dict())
    monkeypatch.setattr(layer, "get_layout", None)
    _check(layer, _qkv())


def test_a_transposed_key_and_torch_compile(package):
    layer, (query, key, value) = _layer(package), _qkv().values()
    assert_same(torch.compile(layer, backend="eager")(query, key.mT, value), layer(query, key, value))


def test_a_subclass_gets_its_own_steps(package, device):
    lengths = []

    class Counting(package.SparseSelfAttention):
        def get_ops(self, H, L):
            lengths.append(L)
            return super().get_ops(H, L)

    _check(Counting(package.FixedSparsityConfig(HEADS)), _qkv(dtype=torch.float16), device, 4 * ATTENTION)
    assert lengths == [LENGTH]


def test_the_bert_layer_with_padding(package, device):
    config = SimpleNamespace(hidden_size=32, num_attention_heads=HEADS)
    layer = package.BertSparseSelfAttention(config, package.BSLongformerSparsityConfig(HEADS))
    exact, mask = copy.deepcopy(layer).double(), torch.zeros(2, 1, 1, LENGTH)
    mask[1, ..., 100:] = -torch.inf

    def reference(x):
        q, k, v = (exact.transpose_for_scores(linear(x)) for linear in (exact.query, exact.key, exact.value))
        layout = exact.sparse_self_attention.master_layout[:, :12, :12]
        return sparse.attention(layout, BLOCK, q, k, v, key_padding_mask=mask).transpose(1, 2).flatten(2)

    inputs = {"x": torch.randn(2, LENGTH, 32)}
    sparse.assert_same_function(lambda x: layer.to(device)(x, mask.to(device)), reference, inputs, device, ATTENTION)


@pytest.mark.parametrize(
    ("length", "message"),
    [(LENGTH + 1, "dividable by Block size 16"), (240, "240 tokens, but .* max_seq_length is 224")],
)
def test_a_length_that_does_not_fit_is_named(package, length, message):
    with pytest.raises(ValueError, match=message):
        _layer(package)(**_qkv(length))


def test_the_example_in_the_docs_runs(package):
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "layers.md").read_text("utf-8"), re.DOTALL)
    exec(example, names := {})
    assert names["q"].grad.any()


@pytest.mark.slow
def test_the_modules_import_first_with_no_triton_and_load_the_op_late(package):
    code = """
import sys
sys.modules["triton"] = None
import deepspeed.ops.sparse_attention.softmax as softmax
assert "opforge.ops.layers.sparse_attn" not in sys.modules
from deepspeed.ops.sparse_attention.matmul import MatMul
assert MatMul.__module__.startswith("opforge") and softmax.Softmax.__module__.startswith("opforge")
"""
    assert run("-c", code).stdout.count("[opforge] sparse_attn: ") == 1


@pytest.mark.slow
def test_opforge_native_leaves_deepspeeds_own_code(package):
    code = """
import importlib.util, deepspeed.ops.sparse_attention as package
assert importlib.util.find_spec(package.__name__ + ".matmul").origin.endswith("matmul.py")
assert package.SparseSelfAttention.get_ops.__module__.startswith("deepspeed")
"""
    run("-c", code, OPFORGE_NATIVE="sparse_attn")
