"""Small models of each family that kernel injection serves, beside their plain copies."""

import copy
import inspect
from unittest import mock

import pytest
import torch

from opforge.ops import graph_capture
from support.layers import assert_near
from support.processes import deepspeed_is_at_least

VOCABULARY = 97
# Two layers and the head are about twenty rounded steps deep, as `layers.BLOCK` counts them.
STEPS = 16
_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
_NEOX, _LLAMA = {**_SIZES, "intermediate_size": 96}, {**_SIZES, "intermediate_size": 112, "rms_norm_eps": 1e-3}
# With transformers 4.x, only its eager attention does this.
_SCALED_BY_LAYER = {"scale_attn_by_inverse_layer_idx": True, "attn_implementation": "eager"}
DECODERS = {
    "gpt2": ("GPT2", _SIZES),
    "gpt2-options": ("GPT2", {**_SIZES, "n_inner": 320, "activation_function": "gelu", **_SCALED_BY_LAYER}),
    "gpt-neo": ("GPTNeo", {**_SIZES, "num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 5}),
    "gpt-j": ("GPTJ", {**_SIZES, "rotary_dim": 8}),
    "neox": ("GPTNeoX", _NEOX),
    "neox-sequential": ("GPTNeoX", {**_NEOX, "use_parallel_residual": False}),
    "opt": ("OPT", {**_SIZES, "ffn_dim": 256, "word_embed_proj_dim": 64}),
    "opt-post-norm": ("OPT", {**_SIZES, "ffn_dim": 256, "word_embed_proj_dim": 32, "do_layer_norm_before": False}),
    "bloom": ("Bloom", _SIZES),
    "llama": ("Llama", _LLAMA),
    "llama-grouped": ("Llama", {**_LLAMA, "num_key_value_heads": 2}),
    "llama-scaled": ("Llama", {**_LLAMA, "rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 3.0}}),
}
ENCODERS = {
    "bert": ("Bert", {**_SIZES, "intermediate_size": 96}),
    "roberta": ("Roberta", {**_SIZES, "intermediate_size": 256}),
    "distilbert": ("DistilBert", {"dim": 64, "n_heads": 4, "n_layers": 2, "hidden_dim": 256}),
}


def make(name, **options):
    """With weights large enough that every norm, bias and head matters."""
    transformers = pytest.importorskip("transformers")
    prefix, sizes = (DECODERS | ENCODERS)[name]
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    options = ids | sizes | options
    attention = {key: options.pop(key) for key in ["attn_implementation"] if key in options}
    config = getattr(transformers, f"{prefix}Config")(**options)
    if name in DECODERS:
        model = transformers.AutoModelForCausalLM.from_config(config, **attention)
        model.generation_config.eos_token_id = None
    else:
        model = transformers.AutoModel.from_config(config, **attention)
    for key, param in model.named_parameters():
        is_gain = param.dim() == 1 and key.endswith("weight")
        param.data.normal_(float(is_gain), 0.2 if param.dim() == 1 else 0.1)
    return model.eval().requires_grad_(False)


def _not_numbers(*args, empty=torch.empty, **kwargs):
    """So that a weight that DeepSpeed leaves uninitialised always shows."""
    tensor = empty(*args, **kwargs)
    return tensor.fill_(torch.nan) if tensor.is_floating_point() and not tensor.requires_grad else tensor


def inject(model, dtype=torch.float32, **options):
    """The injected model, and a copy of the plain one with the same weights, on the CPU.

    That is in float32, because transformers' float64 masks turn padding into NaN.
    """
    import deepspeed

    heads = model.config.num_attention_heads
    if getattr(model.config, "num_key_value_heads", heads) != heads and not deepspeed_is_at_least("0.11"):
        pytest.skip("DeepSpeed refuses grouped heads")
    reference = copy.deepcopy(model.to(dtype)).float()
    with mock.patch.object(torch, "empty", _not_numbers):
        engine = deepspeed.init_inference(model, dtype=dtype, replace_with_kernel_inject=True, **options)
    assert any("DeepSpeed" in type(module).__name__ for module in engine.module.modules())
    return engine.module, reference


def batch(lengths, side="left"):
    """Token ids and their mask."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return torch.randint(3, VOCABULARY, mask.shape) * mask, mask


def generated(model, ids, mask=None, tokens=8, **options):
    mask = torch.ones_like(ids) if mask is None else mask
    options |= {"max_new_tokens": tokens, "do_sample": False, "output_scores": True, "return_dict_in_generate": True}
    result = model.generate(ids.to(model.device), attention_mask=mask.to(model.device), **options)
    return result.sequences.cpu(), torch.stack(result.scores).cpu()


def assert_generates_alike(ours, reference, *arguments, **options):
    """For float32, where no choice of token is close enough to turn on rounding."""
    (tokens, scores), (expected, exact) = (generated(each, *arguments, **options) for each in (ours, reference))
    assert tokens.tolist() == expected.tolist()
    assert_near({"scores": scores}, {"scores": exact.double()}, STEPS)


def step(model, ids, past=None, **options):
    """The logits and the cache, under whichever name this transformers has for it."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    with torch.no_grad():
        output = model(ids.to(model.device), use_cache=True, **{name: past}, **options)
    return output.logits, output[name]


def assert_logits(logits, reference, ids):
    """They are those of the last tokens of `ids`."""
    assert_near({"logits": logits}, {"logits": reference(ids).logits[:, -logits.shape[1] :].double()}, STEPS)


class Recorder(graph_capture.Stream):
    """In place of a GPU's stream: a replay runs the work again, on the same tensors."""

    def record(self, work):
        result = work()
        return (lambda: result.copy_(work())), result
