"""What each family of transformers' layers computes.

DeepSpeed's policies hand over a layer's weights, but guess several of its settings. We read those from the layer.
"""

from __future__ import annotations

import math
from operator import attrgetter
from typing import Any, Literal, NamedTuple, NoReturn

from opforge.ops.inference.injection.block import Settings
from opforge.ops.inference.injection.heads import Heads
from opforge.ops.inference.injection.linear import OP
from opforge.rules import activations


class Family(NamedTuple):
    attention: str
    activation: str
    """Where these two modules are in the layer."""
    order: Literal["pre-norm", "post-norm", "parallel"] = "pre-norm"
    is_causal: bool = True
    rotary: Literal["", "halves", "neighbours"] = ""
    is_gated: bool = False
    has_alibi: bool = False
    has_one_norm: bool = False


_BERT = Family("attention.self", "intermediate.intermediate_act_fn", "post-norm", is_causal=False)
_FAMILIES = {
    "gpt2.GPT2Block": Family("attn", "mlp.act"),
    "gpt_neo.GPTNeoBlock": Family("attn.attention", "mlp.act"),
    "gptj.GPTJBlock": Family("attn", "mlp.act", "parallel", rotary="neighbours", has_one_norm=True),
    "gpt_neox.GPTNeoXLayer": Family("attention", "mlp.act", "parallel", rotary="halves"),
    "opt.OPTDecoderLayer": Family("self_attn", "activation_fn"),
    "bloom.BloomBlock": Family("self_attention", "mlp.gelu_impl", has_alibi=True),
    "llama.LlamaDecoderLayer": Family("self_attn", "mlp.act_fn", rotary="halves", is_gated=True),
    "bert.BertLayer": _BERT,
    "roberta.RobertaLayer": _BERT,
    "distilbert.TransformerBlock": Family("attention", "ffn.activation", "post-norm", is_causal=False),
}
_ACTIVATIONS = {
    name: function
    for function, names in {
        activations.gelu: "GELU GELUActivation",
        activations.gelu_tanh: "NewGELUActivation FastGELUActivation PytorchGELUTanh GELUTanh BloomGelu",
        activations.relu: "ReLU",
        activations.silu: "SiLU SiLUActivation",
    }.items()
    for name in names.split()
}


def family_of(original: object) -> Family | None:
    package, *_, module = ["", *type(original).__module__.split(".")][-4:]
    name = f"{module.removeprefix('modeling_')}.{type(original).__name__}"
    return _FAMILIES.get(name) if package == "transformers" else None


def place_of(original: object, family: Family) -> int | None:
    """The layer's number, if it knows it."""
    place: int | None = getattr(attrgetter(family.attention)(original), "layer_idx", None)
    return place


def refuse(original: object, feature: str) -> NoReturn:
    raise NotImplementedError(
        f"{OP}: DeepSpeed's kernel injection cannot run a {type(original).__name__} with {feature}. "
        "Run this model without replace_with_kernel_inject or the hybrid engine"
    )


def settings_of(original: Any, family: Family, config: Any, model_config: Any, index: int) -> Settings:
    """`config` is the one that DeepSpeed has made for the layer."""
    attention, activation = attrgetter(family.attention, family.activation)(original)
    model_config, width = getattr(attention, "config", model_config), config.hidden_size // config.heads
    key_heads = config.heads // getattr(attention, "num_key_value_groups", 1)
    _check(original, family, attention, width)
    if key_heads != config.heads and (config.mp_size > 1 or config.set_empty_params):
        refuse(original, "fewer key heads than query heads, under tensor parallelism or the hybrid engine")
    if type(activation).__name__ not in _ACTIVATIONS or getattr(activation, "approximate", "none") != "none":
        refuse(original, f"the activation {activation!r}")

    rotary = (getattr(attention, "rotary_dim", None) or getattr(attention, "rotary_ndims", width)) * bool(family.rotary)
    # The hybrid engine shares the weights with training, so NeoX's stay in their own order.
    is_grouped = family.has_alibi or (hasattr(attention, "query_key_value") and config.set_empty_params)
    counts = config.heads // config.mp_size, key_heads // config.mp_size
    heads = Heads(*counts, width, rotary, family.rotary == "neighbours", is_grouped)

    scale = 1 / math.sqrt(width) if getattr(attention, "scale_attn_weights", True) and config.scale_attention else 1.0
    scale /= index + 1 if getattr(attention, "scale_attn_by_inverse_layer_idx", False) else 1
    window = (
        model_config.window_size if getattr(getattr(original, "attn", None), "attention_type", "") == "local" else 0
    )
    order: Any = family.order if getattr(original, "use_parallel_residual", True) else "pre-norm"
    order = order if getattr(original, "do_layer_norm_before", True) else "post-norm with the norms swapped"
    function = _ACTIVATIONS[type(activation).__name__]
    return Settings(heads, scale, window, function, family.is_gated, config.epsilon, order, config.transposed_mode)


def _check(original: Any, family: Family, attention: Any, width: int) -> None:
    """For what a policy would drop."""
    names = [name for name, _ in original.named_parameters()]
    features = {
        "cross-attention": any("crossattention" in name for name in names),
        "PEFT adapters (call merge_and_unload() first)": any("base_layer" in name for name in names),
        "biases": family.is_gated and any(name.endswith("bias") for name in names),
        "a head_dim other than hidden_size / heads": getattr(attention, "head_dim", width) != width,
        "is_decoder": not family.is_causal and getattr(original, "is_decoder", False),
        "relative position embeddings": hasattr(attention, "distance_embedding"),
        "apply_residual_connection_post_layernorm": getattr(original, "apply_residual_connection_post_layernorm", 0),
    }
    for feature in filter(features.get, features):
        refuse(original, feature)


def rotary_base(original: Any, family: Family) -> float:
    """For releases of transformers that give a layer its positions, and not their angles."""
    embedding = getattr(attrgetter(family.attention)(original), "rotary_emb", None)
    config = getattr(embedding, "config", None)
    if "Scaling" in type(embedding).__name__ or getattr(embedding, "rope_type", "default") != "default":
        return math.nan
    return float(getattr(embedding, "base", None) or getattr(config, "rope_theta", 10000.0))
