"""Time whole training iterations of GPT-2 XL with each kind of offload. Needs a GPU, torchao and 64 GB of memory.

Each contender has a process of its own, so that its memory can be told apart. They import together, and run in turn.
"""

import argparse
import functools
import gc
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
import transformers

from opforge import optim

RATES = {"lr": 1e-5, "weight_decay": 0.01}
BATCH, LENGTH, LIMIT = 4, 1024, 1.0
XL = transformers.GPT2Config(n_layer=48, n_embd=1600, n_head=25, use_cache=False)
CAPPED = {
    "capped": (transformers.GPT2Config(n_layer=33, n_embd=2560, n_head=32, use_cache=False), 10 * 2**30, 1),
    "Mistral-7B": (transformers.MistralConfig(use_cache=False), 22 * 2**30, 4),
}
"""Larger models, with activation checkpointing: the GPU memory that each may take, and its backward passes a step."""
_SECONDS, _FEWEST_ITERATIONS = 4, 5


def iteration_of(model, optimizer, clips=False):
    def iteration(tokens):
        for batch in tokens.split(BATCH):
            model(batch, labels=batch).loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
        optimizer.zero_grad()

    return iteration


def ours(model, **options):
    return iteration_of(model, optim.AdamW(model.parameters(), **RATES, max_grad_norm=LIMIT, **options))


def no_offload(model):
    return iteration_of(model, torch.optim.AdamW(model.parameters(), **RATES, fused=True), clips=True)


def zero_offload(model, is_native=True):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": LIMIT,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": RATES},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}},
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    if engine.basic_optimizer.ds_opt_adam.__name__.startswith("opforge") == is_native:
        raise RuntimeError("DeepSpeed is on the wrong op")

    def iteration(tokens):
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()

    return iteration


def torchao_offload(model):
    from torchao.optim import CPUOffloadOptimizer

    return iteration_of(model, CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, **RATES, fused=True))


def fsdp_offload(model):
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    for module in (*model.float().transformer.h, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return iteration_of(model, torch.optim.AdamW(model.parameters(), **RATES, fused=True), clips=True)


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


def make_model(config):
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def timeline(iteration):
    """When each part of the machine is busy, in milliseconds."""
    kinds = torch.profiler.ProfilerActivity
    # The first time starts the profiler.
    for _ in range(2):
        gc.collect()
        with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
            seconds(iteration)
    lanes = {"model": [], "to the host": [], "to the GPU": [], "cores": []}
    for event in profile.profiler.kineto_results.events():
        name, on_gpu = event.name(), event.device_type() == torch.autograd.DeviceType.CUDA
        if on_gpu and not event.is_user_annotation():
            lane = "to the host" if "DtoH" in name else "to the GPU" if "HtoD" in name else "model"
        elif not on_gpu and name.startswith("opforge"):
            lane = "cores"
        else:
            continue
        lanes[lane].append((event.start_ns() / 1e6, (event.start_ns() + event.duration_ns()) / 1e6))
    origin = min(lanes["model"])[0]
    for name, spans in lanes.items():
        merged = []
        for start, end in sorted(spans):
            if merged and start - origin < merged[-1][1] + 0.1:
                merged[-1][1] = max(merged[-1][1], end - origin)
            else:
                merged.append([start - origin, end - origin])
        lanes[name] = [[round(start, 1), round(end, 1)] for start, end in merged]
    return lanes


def get_ready(name, folder):
    """What is not set-up: imports, the process group, and DeepSpeed's build."""
    if name == "DeepSpeed":
        os.environ["OPFORGE_NATIVE"] = "cpu_adam,pin_memory"
    if name.startswith(("DeepSpeed", "FSDP2")):
        os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        backend = "cpu:gloo,cuda:nccl" if name == "FSDP2" else "nccl"
        torch.distributed.init_process_group(backend, f"file://{folder}/{os.getpid()}.group", rank=0, world_size=1)
    if name.startswith("DeepSpeed"):
        from deepspeed.ops.op_builder import CPUAdamBuilder

        CPUAdamBuilder().load()
    if name == "torchao":
        import torchao.optim  # noqa: F401
    small = make_model(transformers.GPT2Config(n_layer=1, n_embd=64, n_head=1))
    small(tokens := torch.zeros(1, 8, dtype=torch.long, device="cuda"), labels=tokens).loss.backward()


def some_weights(model):
    weights = next(param for name, param in model.named_parameters() if "mlp" in name).detach()
    return getattr(weights, "_local_tensor", weights)[0].to("cpu", torch.float32)


def measure(name):
    config, cap, passes = CAPPED.get(name, (XL, None, 1))
    if cap:
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.get_device_properties(0).total_memory)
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
        "ms": [round(1000 * pick(times), 1) for pick in (statistics.median, min, max)],
        "set-up seconds": round(until_first_step - statistics.median(times), 1),
        "host bytes": psutil.Process().memory_info().rss - base,
        "peak host bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "GPU bytes": torch.cuda.max_memory_allocated(),
    }
    return result | (
        {"timeline": timeline(iteration)} if name in ("offload", "8-bit", "8-bit, offload_gradients") else {}
    )


def link_rates():
    """GB/s in each direction, of copies that go one way and of copies that go both ways at once."""
    host = [torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    up, down = ((host[0].cuda(), host[0], torch.cuda.Stream()), (host[1], host[1].cuda(), torch.cuda.Stream()))

    def copy(directions):
        for target, source, stream in directions:
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)

    cases = {"to the GPU": [up], "to the host": [down], "both": [up, down]}
    times = {name: [seconds(functools.partial(copy, each)) for _ in range(5)] for name, each in cases.items()}
    return {name: round(2**30 / statistics.median(own) / 1e9, 1) for name, own in times.items()}


def contend(name, folder):
    get_ready(name, folder)
    (folder / f"{name}.ready").touch()
    if sys.stdin.readline():
        (folder / f"{name}.json").write_text(json.dumps(measure(name)))
    # Freeing pinned memory piece by piece takes longer than the benchmark.
    os._exit(0)


def race(names, folder):
    command = (sys.executable, __file__, "--folder", folder, "--as")
    children = {name: subprocess.Popen([*command, name], stdin=subprocess.PIPE, text=True) for name in names}
    while not all((folder / f"{name}.ready").exists() or child.poll() for name, child in children.items()):
        time.sleep(0.1)
    for name, child in children.items():
        child.communicate("go\n")
        result = {"failed": child.returncode} if child.returncode else json.loads((folder / f"{name}.json").read_text())
        print(name, {key: value for key, value in result.items() if key != "timeline"}, flush=True)
        yield name, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "offload.json")
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if arguments.contender:
        contend(arguments.contender, arguments.folder)
    machine = {
        "GPU": torch.cuda.get_device_name(),
        "cores": torch.get_num_threads(),
        "link GB/s": link_rates(),
        "versions": {name: version(name) for name in ("torch", "transformers", "deepspeed", "torchao")},
    }
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, result in race(arguments.only, Path(folder)):
            results[name] = result
            arguments.output.write_text(json.dumps({"machine": machine, "runs": results}) + "\n")
    sys.exit(any("failed" in result for result in results.values()))


if __name__ == "__main__":
    main()
