"""Read and write 1 GiB beside DeepSpeed's native async_io and fio, and see what a busy main thread costs.

Needs a toolchain, libaio's development files and fio. Writes results/nvme.json.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from harness import RESULTS, native

SIZE = 1 << 30
# Block size, queue depth, single submit, overlap events, parallelism.
SETTINGS = {"the config's defaults": (1 << 20, 8, False, True, 1), "depth 32": (1 << 20, 32, False, True, 1)}
FIO = {"fio, depth 8": ("1M", 8), "fio, depth 32": ("1M", 32), "fio, 8 MiB blocks": ("8M", 16)}


def fio(path, action, block, depth):
    options = {"filename": path, "rw": action, "bs": block, "iodepth": depth, "size": SIZE, "direct": 1}
    options |= {"name": "peer", "ioengine": "libaio", "output-format": "json"}
    output = subprocess.check_output(["fio", *(f"--{name}={value}" for name, value in options.items())])
    return json.loads(output)["jobs"][0][action]["bw_bytes"] / 1e9


def rate(transfer):
    start = time.perf_counter()
    assert transfer() == 1
    return SIZE / (time.perf_counter() - start) / 1e9


def prepared(op, settings):
    handle = op.aio_handle(*settings)
    return handle, handle.new_cpu_locked_tensor(SIZE // 8, torch.empty(0, dtype=torch.int64)).random_()


def timed(op, settings, path, action):
    handle, buffer = prepared(op, settings)
    return lambda: rate(lambda: getattr(handle, f"sync_p{action}")(buffer, path))


def medians(measures, rounds):
    samples = {name: [] for name in measures}
    for _ in range(rounds):
        for name in random.sample(list(measures), len(measures)):
            samples[name].append(measures[name]())
    return {name: round(statistics.median(values), 3) for name, values in samples.items()}


def count_while(condition):
    """Millions of turns a second of a loop that never lets go of the GIL by itself."""
    start, count = time.perf_counter(), 0
    while condition():
        count += 1
    return count / (time.perf_counter() - start) / 1e6


def contention(ops, path, action, rounds):
    """As in training: the main thread starts a transfer and goes on with its work."""
    ready = {name: prepared(op, SETTINGS["the config's defaults"]) for name, op in ops.items()}

    def submit(name):
        handle, buffer = ready[name]
        getattr(handle, f"async_p{action}")(buffer, path)
        return handle

    def transfer(busy):
        handle = submit("opforge")
        # No public call tells whether a transfer has ended without waiting for it.
        request = handle._queue._current._pending[0].request
        count_while(lambda: busy and not request.finished)
        return handle.wait()

    def turns(name):
        handle, deadline = name and submit(name), time.perf_counter() + 0.2
        result = count_while(lambda: time.perf_counter() < deadline)
        if handle:
            handle.wait()
        return result

    return medians(
        {
            "GB/s, Python idle": lambda: rate(lambda: transfer(False)),
            "GB/s, Python busy": lambda: rate(lambda: transfer(True)),
            "Python's turns, disk idle": lambda: turns(None),
            "Python's turns, beside opforge": lambda: turns("opforge"),
            "Python's turns, beside DeepSpeed": lambda: turns("DeepSpeed"),
        },
        rounds,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    ops = {"opforge": AsyncIOBuilder().load(), "DeepSpeed": native(lambda: AsyncIOBuilder().load())}
    results = {}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        path = str(Path(folder, "file"))
        for action in ("write", "read"):
            fio(path, action, "1M", 8)
            measures = {name: lambda a=action, o=options: fio(path, a, *o) for name, options in FIO.items()}
            for title, settings in SETTINGS.items():
                measures |= {f"{name}, {title}": timed(op, settings, path, action) for name, op in ops.items()}
            results[action] = medians(measures, arguments.rounds)
            results[action] |= contention(ops, path, action, arguments.rounds)
            print(action, results[action], flush=True)
    (RESULTS / "nvme.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
