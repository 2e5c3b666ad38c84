"""Race whole training iterations on a GPU, for the two offload benchmarks.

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

RATES = {"lr": 1e-5, "weight_decay": 0.01}
LIMIT = 1.0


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


def milliseconds(times):
    return [round(1000 * pick(times), 1) for pick in (statistics.median, min, max)]


def memory(base):
    """`base` is the size of the resident set before the contender took any."""
    return {
        "host bytes": psutil.Process().memory_info().rss - base,
        "peak host bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "GPU bytes": torch.cuda.max_memory_allocated(),
    }


def cap_allocator(size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)


def deepspeed_iteration(model, batch, passes, zero, is_native=True):
    """With AdamW offloaded, and `zero` as the rest of ZeRO's settings."""
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": batch,
        "gradient_accumulation_steps": passes,
        "gradient_clipping": LIMIT,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": RATES},
        "zero_optimization": zero | {"offload_optimizer": {"device": "cpu", "pin_memory": True}},
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    if engine.basic_optimizer.ds_opt_adam.__name__.startswith("opforge") == is_native:
        raise RuntimeError("DeepSpeed is on the wrong op")

    def iteration(tokens):
        for part in tokens.split(batch):
            engine.backward(engine(part, labels=part).loss)
            engine.step()

    return iteration


def torch_iteration(model, batch, optimizer, clips=False):
    def iteration(tokens):
        for part in tokens.split(batch):
            model(part, labels=part).loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        if optimizer:
            optimizer.step()
        (optimizer or model).zero_grad()

    return iteration


def get_ready(name, folder):
    """What is not set-up: imports, the process group, and DeepSpeed's build."""
    if name.startswith("DeepSpeed") and "opforge" not in name:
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
    """Also where FSDP2 or ZeRO-3 keeps them."""
    param = next(param for name, param in model.named_parameters() if "mlp" in name)
    weights = getattr(param, "ds_tensor", getattr(param, "_local_tensor", param))
    return weights.detach().flatten()[:4096].to("cpu", torch.float32)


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


def host_memory_rate():
    """GB/s that the cores read and write in an addition in place."""
    first, second = torch.ones(1 << 29), torch.ones(1 << 29)
    return round(3 * 2**31 / statistics.median(seconds(lambda: first.add_(second)) for _ in range(5)) / 1e9)


def contend(name, folder, measure):
    get_ready(name, folder)
    (folder / f"{name}.ready").touch()
    if sys.stdin.readline():
        (folder / f"{name}.json").write_text(json.dumps(measure(name)))
    # Freeing pinned memory piece by piece takes longer than the benchmark.
    os._exit(0)


def race(names, folder):
    command = (sys.executable, sys.argv[0], "--folder", folder, "--as")
    children = {name: subprocess.Popen([*command, name], stdin=subprocess.PIPE, text=True) for name in names}
    while not all((folder / f"{name}.ready").exists() or child.poll() for name, child in children.items()):
        time.sleep(0.1)
    for name, child in children.items():
        child.communicate("go\n")
        result = {"failed": child.returncode} if child.returncode else json.loads((folder / f"{name}.json").read_text())
        print(name, {key: value for key, value in result.items() if key != "timeline"}, flush=True)
        yield name, result


def main(description, names, measure, file, peers):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=names, default=list(names))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / file)
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if arguments.contender:
        contend(arguments.contender, arguments.folder, measure)
    machine = {
        "GPU": torch.cuda.get_device_name(),
        "cores": torch.get_num_threads(),
        "link GB/s": link_rates(),
        "host memory GB/s": host_memory_rate(),
        "versions": {name: version(name) for name in ("torch", "transformers", *peers)},
    }
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, result in race(arguments.only, Path(folder)):
            results[name] = result
            arguments.output.write_text(json.dumps({"machine": machine, "runs": results}) + "\n")
    sys.exit(any("failed" in result for result in results.values()))
