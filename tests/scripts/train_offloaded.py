"""Offload under the Trainer, Lightning, DDP and FSDP2: how far each run ends from the same run without it."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from support import gpus, training
from support.processes import leave_process_group

from opforge import optim
from opforge.tensors import size_in_bytes

FOLDER = Path(sys.argv[2])
GPU = gpus.for_a_script(bucket_size=200)
STEPS = gpus.iterations(GPU)
PRECISION = {"state_bits": 8} if sys.argv[3] == "8" else {}
PLAIN = PRECISION or {"master_weights": True}
MODES = {
    "state": {"offload": "cpu", **PRECISION},
    "gradients": {"offload": "cpu", "offload_gradients": True, **PRECISION},
}
loads = []


class AdamW(optim.AdamW):
    """Holds up another stream in each step."""

    def __init__(self, params, **options):
        super().__init__(params, **training.ADAM, **options)
        self.steps = 0

    def step(self, closure=None):
        self.steps += 1
        GPU.delay(self.steps)
        return super().step(closure)


def compare(train):
    """`train(options, resume)` returns the weights. It saves half way, and resumes from there if told to."""
    expected, results = train(PLAIN, False), {}
    for mode, options in MODES.items():
        results[mode] = training.distance(train(options, False), expected)
        results[f"{mode}, resumed"] = training.distance(train(options, True), expected)
    results["resumed without offload"] = training.distance(train(PLAIN, True), expected)
    return {"distances": results, "loads": [loads.pop() for _ in range(len(loads))]}


def watch_loading(cls, method, optimizer_of):
    original = getattr(cls, method)

    def watched(self, *arguments, **keywords):
        peak = gpus.peak_of(lambda: original(self, *arguments, **keywords))
        optimizer = optimizer_of(self)
        tensors = [tensor for state in optimizer.state.values() for tensor in state.values()]
        if tensors and optimizer._offload:
            largest = max(size_in_bytes(tensor) for tensor in tensors)
            loads.append({"peak": peak, "largest": largest, "on host": all(tensor.is_cpu for tensor in tensors)})

    setattr(cls, method, watched)


def trainer():
    import transformers
    from train_trainer import make_model

    watch_loading(transformers.Trainer, "_load_optimizer_and_scheduler", lambda self: self.optimizer.optimizer)
    tokens = torch.randint(50, (16, 8), generator=torch.Generator().manual_seed(0))

    def train(options, resume):
        arguments = transformers.TrainingArguments(
            FOLDER / "run",
            max_steps=STEPS,
            save_steps=STEPS // 2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=0,
            warmup_steps=1,
            use_cpu=not torch.cuda.is_available(),
            report_to=[],
            disable_tqdm=True,
        )
        model = make_model(torch.bfloat16)
        model.gradient_checkpointing_enable()
        transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
            optimizer_cls_and_kwargs=(AdamW, {"max_grad_norm": 0.5, **options}),
        ).train(resume_from_checkpoint=str(FOLDER / "run" / f"checkpoint-{STEPS // 2}") if resume else None)
        return list(model.parameters())

    return compare(train)


def lightning():
    import lightning

    watch_loading(lightning.pytorch.strategies.Strategy, "load_optimizer_state_dict", lambda self: self.optimizers[0])

    class Module(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.model, self.options = training.make_model(), options

        def training_step(self, batch, index):
            return training.loss_of(self.model, self.current_epoch % training.STEPS, index)

        def on_train_epoch_end(self):
            if self.current_epoch + 1 == STEPS // 2:
                self.trainer.save_checkpoint(FOLDER / "half.ckpt")

        def configure_optimizers(self):
            return AdamW(self.parameters(), max_grad_norm=0.5, **self.options)

    def train(options, resume):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        module = Module(options)
        lightning.Trainer(
            devices=1,
            max_epochs=STEPS,
            precision="bf16-true",
            accumulate_grad_batches=2,
            default_root_dir=FOLDER,
            **quiet,
        ).fit(module, torch.utils.data.DataLoader([0, 1]), ckpt_path=FOLDER / "half.ckpt" if resume else None)
        return list(module.parameters())

    return compare(train)


def frontends():
    warnings.filterwarnings("error", ".*copied back")
    return {"trainer": trainer(), "lightning": lightning()}


def ranks():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if GPU.device.type == "cuda":
        torch.cuda.set_device(GPU.device)
    # NCCL does not let two ranks share a GPU.
    dist.init_process_group("nccl" if GPU.device.type == "cuda" and os.environ["WORLD_SIZE"] == "1" else "gloo")
    mesh = init_device_mesh(GPU.device.type, (dist.get_world_size(),))
    wrappers = {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp": lambda model: fully_shard(model, mesh=mesh)}

    def train(engine, options, first=0):
        model = wrappers[engine](training.make_model().to(GPU.device, torch.bfloat16))
        optimizer = AdamW(model.parameters(), max_grad_norm=0.5, **options)
        for step in range(first, STEPS):
            if step == STEPS // 2:
                state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
                (dcp.load if first else dcp.save)(state, checkpoint_id=FOLDER / engine)
                set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
            training.loss_of(model, step % training.STEPS, dist.get_rank()).backward()
            optimizer.step()
            optimizer.zero_grad()
        shards = [
            getattr(tensor, "_local_tensor", tensor) for state in optimizer.state.values() for tensor in state.values()
        ]
        assert "offload" not in options or all(shard.is_cpu for shard in shards)
        return [getattr(param, "_local_tensor", param) for param in model.parameters()]

    results = {}
    for engine in wrappers:
        expected = train(engine, PLAIN)
        distances = [training.distance(train(engine, MODES["state"], STEPS // 2), expected)]
        distances.append(training.distance(train(engine, MODES["state"]), expected))
        distances.append(training.distance(train(engine, PLAIN, STEPS // 2), expected))
        results[engine] = {"distances": distances}
        try:
            results[engine]["gradients"] = training.distance(train(engine, MODES["gradients"]), expected)
        except ValueError as error:
            results[engine]["gradients"] = str(error)
    results["rank"] = dist.get_rank()
    leave_process_group()
    return results


if __name__ == "__main__":
    outcome = {"frontends": frontends, "ranks": ranks}[sys.argv[1]]()
    (FOLDER / f"{outcome.pop('rank', 0)}.json").write_text(json.dumps(outcome))
