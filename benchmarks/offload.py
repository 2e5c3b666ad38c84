"""Time whole training iterations of GPT-2 XL with each kind of offload. Needs a GPU, torchao and 64 GB of memory."""

import functools
import statistics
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

from opforge import optim

BATCH, LENGTH = 4, 1024
XL = transformers.GPT2Config(n_layer=48, n_embd=1600, n_head=25, use_cache=False)
CAPPED = {
    "capped": (transformers.GPT2Config(n_layer=33, n_embd=2560, n_head=32, use_cache=False), 10 * 2**30, 1),
    "Mistral-7B": (transformers.MistralConfig(use_cache=False), 22 * 2**30, 4),
}
"""Larger models, with activation checkpointing: the GPU memory that each may take, and its backward passes a step."""
_SECONDS, _FEWEST_ITERATIONS = 4, 5


def ours(model, **options):
    return torch_iteration(model, BATCH, optim.AdamW(model.parameters(), **RATES, max_grad_norm=LIMIT, **options))


def no_offload(model):
    return torch_iteration(model, BATCH, torch.optim.AdamW(model.parameters(), **RATES, fused=True), clips=True)


def zero_offload(model, is_native=True):
    return deepspeed_iteration(model, BATCH, 1, {"stage": 2}, is_native)


def torchao_offload(model):
    from torchao.optim import CPUOffloadOptimizer

    return torch_iteration(
        model, BATCH, CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, **RATES, fused=True)
    )


def fsdp_offload(model):
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    for module in (*model.float().transformer.h, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return torch_iteration(model, BATCH, torch.optim.AdamW(model.parameters(), **RATES, fused=True), clips=True)


with_gradients = functools.partial(ours, offload="cpu", offload_gradients=True)
CONTENDERS = {
    "offload": functools.partial(ours, offload="cpu"),
    "offload_gradients": with_gradients,
    "8-bit": functools.partial(ours, offload="cpu", state_bits=8),
    "8-bit, offload_gradients": functools.partial(with_gradients, state_bits=8),
    "8-bit, stochastic_rounding": functools.partial(ours, offload="cpu", state_bits=8, stochastic_rounding=True),
    "DeepSpeed": zero_offload,
    "DeepSpeed on opforge": functools.partial(zero_offload, is_native=False),
    "torchao": torchao_offload,
    "FSDP2": fsdp_offload,
    "none": no_offload,
    "capped": with_gradients,
    "Mistral-7B": functools.partial(with_gradients, state_bits=8),
}


def measure(name):
    config, cap, passes = CAPPED.get(name, (XL, None, 1))
    if cap:
        cap_allocator(cap)
    model = make_model(config)
    count, tokens = model.num_parameters(), torch.randint(config.vocab_size, (passes * BATCH, LENGTH), device="cuda")
    if cap:
        model.gradient_checkpointing_enable()
    else:
        model(tokens, labels=tokens).loss.backward()
        model.zero_grad()
    before = some_weights(model)
    base, start = psutil.Process().memory_info().rss, time.perf_counter()
    iteration = functools.partial(CONTENDERS[name](model), tokens)
    seconds(iteration)
    until_first_step = time.perf_counter() - start
    seconds(iteration)
    torch.cuda.reset_peak_memory_stats()
    times = []
    while len(times) < _FEWEST_ITERATIONS or sum(times) < _SECONDS:
        times.append(seconds(iteration))
    if torch.equal(before, some_weights(model)):
        raise RuntimeError(f"{name} has not trained")
    result = {
        "parameters": count,
        "ms": milliseconds(times),
        "set-up seconds": round(until_first_step - statistics.median(times), 1),
        **memory(base),
    }
    return result | (
        {"timeline": timeline(iteration)} if name in ("offload", "8-bit", "8-bit, offload_gradients") else {}
    )


if __name__ == "__main__":
    main(__doc__, CONTENDERS, measure, "offload.json", ("deepspeed", "torchao"))
