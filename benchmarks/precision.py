"""Train one model in each precision, beside bitsandbytes and flashoptim; `report.py` plots the held-out losses.

It needs a GPU, as flashoptim does. The text is the source of Python's own library. Each run has its own process.
"""

import argparse
import json
import multiprocessing
import sysconfig
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from opforge.optim import AdamW

MODEL = "EleutherAI/pythia-14m"
TASKS = {"fine-tuned": 1e-5, "from scratch": 1e-3}
"""Their rates. The second starts from random weights of the same shapes."""
STEPS, WARM_UP, EVERY = 1000, 50, 50
LENGTH, BATCH, HELD_OUT = 256, 8, 128


def bitsandbytes_adamw(params, **settings):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(params, **settings)


def flashoptim_adamw(params, **settings):
    import flashoptim

    return flashoptim.FlashAdamW(params, **settings)


RUNS = {
    "float32": (torch.float32, torch.optim.AdamW, {}),
    "float32, another seed": (torch.float32, torch.optim.AdamW, {}),
    "float32, state_bits=8": (torch.float32, AdamW, {"state_bits": 8}),
    "master_weights": (torch.bfloat16, AdamW, {"master_weights": True}),
    "master_weights, another seed": (torch.bfloat16, AdamW, {"master_weights": True}),
    "stochastic_rounding": (torch.bfloat16, AdamW, {"stochastic_rounding": True}),
    "state_bits=8": (torch.bfloat16, AdamW, {"state_bits": 8}),
    "state_bits=8, stochastic_rounding": (torch.bfloat16, AdamW, {"state_bits": 8, "stochastic_rounding": True}),
    "plain bfloat16": (torch.bfloat16, AdamW, {}),
    "flashoptim": (torch.bfloat16, flashoptim_adamw, {}),
    # Last, because it waits for the GPU after each tensor, which is slow while other runs share it.
    "bitsandbytes": (torch.bfloat16, bitsandbytes_adamw, {}),
}


def tokenized(model):
    """Rows in a random order. Whole files are held out, and come first."""
    library = Path(sysconfig.get_path("stdlib"))
    in_packages = (path for path in library.glob("*/*.py") if path.parent.name not in ("test", "site-packages"))
    paths = sorted([*library.glob("*.py"), *in_packages])
    tokenizer, generator = transformers.AutoTokenizer.from_pretrained(model), torch.Generator().manual_seed(0)

    def rows(paths):
        texts = tokenizer([path.read_text("utf-8") for path in paths], verbose=False)["input_ids"]
        whole = torch.tensor([token for text in texts for token in text]).unfold(0, LENGTH, LENGTH)
        return whole[torch.randperm(len(whole), generator=generator)]

    return rows(paths[::10])[:HELD_OUT].clone(), rows([path for n, path in enumerate(paths) if n % 10])


def train(task, run, model_name, data):
    """The seed chooses the order of the rows, and the random weights. All runs start from bfloat16 values."""
    warnings.filterwarnings("ignore", ".*bfloat16 moments")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(int("another seed" in run))
    (dtype, make, options), (held_out, rows) = RUNS[run], (each.cuda() for each in torch.load(data))
    order = torch.cat([torch.randperm(len(rows)) for _ in range(STEPS * BATCH // len(rows) + 1)]).cuda().split(BATCH)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model = model if task == "fine-tuned" else transformers.AutoModelForCausalLM.from_config(model.config)
    for param in model.cuda().parameters():
        param.data = param.data.bfloat16().to(dtype)
    # Every run is scored by one float32 model, so that only its weights count.
    judge = transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.float32).cuda().eval()
    optimizer, losses = make(model.parameters(), lr=TASKS[task], weight_decay=0.01, **options), {}
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, WARM_UP, STEPS)
    for step in range(STEPS + 1):
        if step % EVERY == 0:
            judge.load_state_dict(model.state_dict())
            with torch.no_grad():
                scores = [judge(batch, labels=batch).loss for batch in held_out.split(BATCH)]
            losses[step] = round(torch.stack(scores).mean().item(), 4)
        model(batch := rows[order[step]], labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help=f"a folder that holds {MODEL}, if the Hub is out of reach")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), help="the other runs' results are kept")
    parser.add_argument("--processes", type=int, default=6, help="runs at a time, each with 5 GB of the GPU")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "precision.json")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    versions = {name: version(name) for name in ("torch", "transformers", "bitsandbytes", "flashoptim")}
    saved = json.loads(arguments.output.read_text()) if arguments.output.exists() else {}
    results = {"versions": versions, "tasks": saved["tasks"] if saved.get("versions") == versions else {}}
    pool = ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn"))
    with TemporaryDirectory() as folder, pool:
        torch.save(tokenized(arguments.model), data := Path(folder, "rows.pt"))
        pairs = [(task, run) for run in arguments.only for task in TASKS]
        jobs = {pair: pool.submit(train, *pair, arguments.model, data) for pair in pairs}
        for (task, run), job in jobs.items():
            losses = results["tasks"].setdefault(task, {})[run] = job.result()
            print(f"{task}, {run}: {losses[0]} to {losses[STEPS]}", flush=True)
            arguments.output.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
