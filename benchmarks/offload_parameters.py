"""Time whole training iterations with the weights offloaded. Needs a GPU of 40 GB, and 128 GB of memory."""

import functools
import time

import psutil
import torch
import transformers
from iterations import (
    LIMIT,
    RATES,
    cap_allocator,
    deepspeed_iteration,
    main,
    make_model,
    memory,
    milliseconds,
    seconds,
    some_weights,
    timeline,
    torch_iteration,
)

import opforge
from opforge.optim import AdamW

BATCH, LENGTH, PASSES = 8, 2048, 4
MISTRAL = transformers.MistralConfig(num_hidden_layers=15, use_cache=False)
_LLAMA_13B = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40, "num_attention_heads": 40}
CAPPED = {
    "7B": (transformers.MistralConfig(use_cache=False), 11 * 2**30),
    "13B": (transformers.LlamaConfig(**_LLAMA_13B, use_cache=False), 22 * 2**30),
}
"""Models that train on one sequence, and the GPU memory that each may take."""
_ITERATIONS = {1: 5, PASSES: 3}


def offloaded_model(config):
    """Its random weights are drawn once it is offloaded, because the cores would take minutes."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    opforge.offload_parameters(model.to_empty(device="cpu"))
    return model.apply(model._init_weights).train()


def ours(model, batch, **options):
    return torch_iteration(model, batch, AdamW(model.parameters(), **RATES, max_grad_norm=LIMIT, **options))


def zero_3(model, batch, passes):
    return deepspeed_iteration(
        model, batch, passes, {"stage": 3, "offload_param": {"device": "cpu", "pin_memory": True}}
    )


def fsdp_offload(model, batch):
    """With our optimizer in its smallest form, which makes FSDP2 faster than torch's does."""
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    for module in (*model.model.layers, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy())
    return ours(model, batch, state_bits=8, stochastic_rounding=True)


in_8_bits = functools.partial(ours, offload="cpu", state_bits=8)
WITH_OFFLOAD_PARAMETERS = {
    "offload_parameters": in_8_bits,
    "stochastic_rounding": functools.partial(in_8_bits, stochastic_rounding=True),
    "float32 state": functools.partial(ours, offload="cpu"),
    **dict.fromkeys(CAPPED, in_8_bits),
}
CONTENDERS = {
    "in GPU memory": functools.partial(torch_iteration, optimizer=None),
    **WITH_OFFLOAD_PARAMETERS,
    "offload_gradients": functools.partial(in_8_bits, offload_gradients=True),
    "DeepSpeed": functools.partial(zero_3, passes=1),
    "DeepSpeed, accumulating": functools.partial(zero_3, passes=PASSES),
    "FSDP2": fsdp_offload,
}
# DeepSpeed's engine is made for one number of backward passes a step.
_PASSES = dict.fromkeys((*CAPPED, "DeepSpeed"), (1,)) | {"DeepSpeed, accumulating": (PASSES,)}


def measure(name):
    config, cap = CAPPED.get(name, (MISTRAL, None))
    if cap:
        cap_allocator(cap)
    base, start, batch = psutil.Process().memory_info().rss, time.perf_counter(), 1 if cap else BATCH
    model = (offloaded_model if name in WITH_OFFLOAD_PARAMETERS else make_model)(config)
    model.gradient_checkpointing_enable()
    result, before = {"parameters": model.num_parameters(), "ms": {}}, some_weights(model)
    iteration = CONTENDERS[name](model, batch)
    tokens = torch.randint(config.vocab_size, (PASSES * batch, LENGTH), device="cuda")
    all_passes = _PASSES.get(name, (1, PASSES))
    first = functools.partial(iteration, tokens[: all_passes[0] * batch])
    seconds(first)
    result["seconds to the first step"] = round(time.perf_counter() - start, 1)
    seconds(first)
    if not cap:
        torch.cuda.reset_peak_memory_stats()
    for passes in all_passes:
        times = [seconds(functools.partial(iteration, tokens[: passes * batch])) for _ in range(_ITERATIONS[passes])]
        result["ms"][passes] = milliseconds(times)
    after = some_weights(model)
    if name != "in GPU memory" and (torch.equal(before, after) or not after.isfinite().all()):
        raise RuntimeError(f"{name} has not trained")
    return result | memory(base) | ({"timeline": timeline(first)} if name == "offload_parameters" else {})


if __name__ == "__main__":
    main(__doc__, CONTENDERS, measure, "offload_parameters.json", ("deepspeed",))
