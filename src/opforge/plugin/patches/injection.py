"""Give each layer that kernel injection or the hybrid engine makes an adapter to the model's own calling convention."""

from __future__ import annotations

import functools
import logging
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from opforge.plugin import builders

_log = logging.getLogger("opforge")
_OP = "transformer_inference"
_ADAPTER = "_opforge_adapter"
_latest_model: Callable[[], Any] = type(None)


def patch(deepspeed: ModuleType) -> None:
    base, layers, hybrid_engine, bloom, neox, llama = (
        sys.modules.get(f"deepspeed.{name}")
        for name in (
            "module_inject.containers.base",
            "model_implementations.transformers.ds_transformer",
            "runtime.hybrid_engine",
            "module_inject.containers.bloom",
            "module_inject.containers.gptneox",
            "module_inject.containers.llama",
        )
    )
    if not (base and layers and hybrid_engine and bloom and neox and llama and builders.is_served(_OP)):
        return
    _wrap(layers.DeepSpeedTransformerInference, "forward", _forward)
    containers = [base.BaseTransformerContainer]
    for container in containers:
        containers += [each for each in container.__subclasses__() if each not in containers]
        if "create_module" in vars(container):
            _wrap_for_our_op(container, "create_module", _create_module)
    _wrap_for_our_op(bloom.DS_BloomContainer, "__init__", _start_bloom)
    _wrap(neox.GPTNEOXLayerPolicy, "__init__", _start_neox)
    _wrap(llama.LLAMALayerPolicy, "__init__", _start_llama)
    _wrap(llama.DS_LLAMAContainer, "create_module", _create_llama)
    if hasattr(llama, "_get_rope_theta"):
        # It refuses a scaled embedding, but the adapter takes the angles from the model.
        _wrap_for_our_op(llama, "_get_rope_theta", lambda original, attention: attention.rope_theta)
    _wrap(hybrid_engine.DeepSpeedHybridEngine, "_zero3_forward", _layer_by_layer)
    _wrap(hybrid_engine.DeepSpeedHybridEngine, "retake_inference_cache", _retake_cache)
    for name in vars(hybrid_engine).keys() & {"validate_cuda_graph_support", "validate_graph_capture_support"}:
        # Its replays skip the Python that advances a cache.
        _wrap_for_our_op(hybrid_engine, name, lambda *_: "opforge records a graph of its own")
    linear = vars(hybrid_engine).get("LinearLayer", object)
    if hasattr(linear, "_mark_uc_metadata") and not hasattr(linear, "_shape_before_zero3_partition"):
        _wrap(linear, "_mark_uc_metadata", _describe_partition)


def _wrap(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, method)


def _wrap_for_our_op(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """DeepSpeed's own op needs the original, with its refusals."""

    def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if builders.gets_ours(_OP) else original(*args, **kwargs)

    _wrap(owner, name, choose)


def _forward(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    adapter = vars(layer).get(_ADAPTER)
    return adapter(*args, **kwargs) if adapter else original(layer, *args, **kwargs)


def _layer_by_layer(original: Callable[..., Any], engine: Any, number: int) -> Any:
    """This gathers each layer's weights, and adds LoRA's to them, only just before that layer's call."""
    if adapter := vars(engine._inference_containers[number].module).get(_ADAPTER):
        adapter.forbid_graphs()
    return original(engine, number)


def _retake_cache(original: Callable[..., Any], engine: Any) -> Any:
    """In 0.16, the engine's `__getattr__` recurses for ever on a child module, which its workspace is."""
    vars(engine).update((name, child) for name, child in engine.named_children() if name == "workspace")
    return original(engine)


def _describe_partition(original: Callable[..., None], linear: Any) -> None:
    """This fails on the hybrid engine's weights, which ZeRO-3 has flattened. They have no tensor-parallel partition."""
    if linear.mp_group is not None or linear.weight.dim() == 2:
        original(linear)


def _create_module(original: Callable[..., Any], container: Any, config: Any = None) -> Any:
    from opforge.ops.inference.injection import adapter, families

    global _latest_model
    if not container.layer_id:
        # DeepSpeed would load this model's checkpoint under the names of the first family in the process.
        vars(sys.modules["deepspeed.module_inject.replace_module"])["container_g"] = None
    child, config = container.child, config or container.ds_model_config
    uses_triton = getattr(container, "use_triton", False)
    if not (family := families.family_of(child)) or uses_triton:
        _warn_about_family(type(child).__name__ + " with use_triton" * uses_triton)
        return original(container, config)
    model = _latest_model() if container.layer_id and families.place_of(child, family) != 0 else None
    _latest_model = weakref.ref(model := model or adapter.Model())
    config.scale_attention = container.scale_attention
    settings = families.settings_of(child, family, config, container.model_config, len(model.blocks))
    if config.set_empty_params:
        # These reorder NeoX's weights in place, and spoil them unless eval() and train() alternate strictly.
        container.transform_for_inference = container.transform_for_training = lambda: None
    else:
        # The policies assume both sizes, and DeepSpeed cuts a wider weight to fit.
        config.intermediate_size = container._4hh_w.shape[container.mlp_linear_layer]
        config.num_kv = settings.heads.keys * config.mp_size
    layer = original(container, config)
    if family.has_one_norm:
        # DeepSpeed 0.9.3 leaves the second one uninitialised.
        layer.mlp.attn_nw = layer.mlp.attn_nb = None
    vars(layer)[_ADAPTER] = adapter.Adapter(layer, child, family, settings, model)
    _record_hidden_states(child, layer)
    return layer


@functools.cache
def _warn_about_family(name: str) -> None:
    _log.warning(
        "opforge has not checked DeepSpeed's kernel injection of %s, so compare its output with the model's own. It "
        "keeps one cache in each process: beam search and interleaved batches or models give wrong results",
        name,
    )


def _record_hidden_states(original: Any, layer: Any) -> None:
    """From 4.54 on, transformers collects them from the modules of certain classes."""
    for model_class in vars(sys.modules[type(original).__module__]).values():
        recorded = isinstance(model_class, type) and vars(model_class).get("_can_record_outputs")
        if isinstance(recorded, dict) and recorded.get("hidden_states") is type(original):
            recorded["hidden_states"] = [type(original), type(layer)]
    for hook in original._forward_hooks.values():
        if getattr(hook, "__name__", "") == "output_capturing_hook":
            layer.register_forward_hook(hook)


def _start_bloom(original: Callable[..., None], container: Any, **options: Any) -> None:
    """DeepSpeed's own refuses transformers after 4.43, whose cache its layer cannot use. The adapter can."""
    super(type(container), container).__init__(**options)
    container.bigscience_bloom, container.triangular_masking = True, False


def _start_llama(original: Callable[..., None], policy: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """The policy reads two numbers that transformers has moved to the config."""
    original(policy, layer, *args, **kwargs)
    if config := getattr(getattr(layer, "self_attn", None), "config", None):
        theta = (getattr(config, "rope_parameters", None) or vars(config)).get("rope_theta", 10000.0)
        layer.self_attn.num_heads, layer.self_attn.rope_theta = config.num_attention_heads, theta


def _create_llama(original: Callable[..., Any], container: Any, *args: Any, **kwargs: Any) -> Any:
    """Some releases read `config.rope_theta`, which transformers 5 lacks. It must not be saved with the model."""
    attention = container.policy.client_module.self_attn
    if not hasattr(attention, "config") or hasattr(attention.config, "rope_theta"):
        return original(container, *args, **kwargs)
    vars(attention.config)["rope_theta"] = attention.rope_theta
    try:
        return original(container, *args, **kwargs)
    finally:
        del vars(attention.config)["rope_theta"]


def _start_neox(original: Callable[..., None], policy: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """The policy reads two sizes that transformers has moved to the config."""
    original(policy, layer, *args, **kwargs)
    if config := getattr(getattr(layer, "attention", None), "config", None):
        layer.attention.hidden_size, layer.attention.num_attention_heads = (
            config.hidden_size,
            config.num_attention_heads,
        )
    modeling = sys.modules.get("transformers.models.gpt_neox.modeling_gpt_neox")
    # This also runs where nothing is injected, so it must not start a build.
    if modeling and not builders.native_comes_first(_OP):
        type(policy)._orig_layer_class = modeling.GPTNeoXLayer
