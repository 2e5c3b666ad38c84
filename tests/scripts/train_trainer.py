"""A tiny GPT-2 under the Hugging Face Trainer."""

import copy
import functools
import json
import sys
import warnings
from pathlib import Path

import torch
import transformers
from accelerate.state import AcceleratorState
from support import training

from opforge import optim

FOLDER = Path(sys.argv[2])
ZERO_OFFLOAD = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"},
}
FROM_CONFIG = {
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
}
SGD = {"lr": 0.1, "momentum": 0.9}


def make_model(dtype=torch.float32):
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, **no_dropout)
    return transformers.GPT2LMHeadModel(config).to(dtype)


def train(make_optimizer, dtype=torch.float32, deepspeed=None, resume=None, weight_decay=0.1, scale=None, **others):
    AcceleratorState._reset_state(reset_partial_state=True)
    arguments = transformers.TrainingArguments(
        FOLDER / "run",
        max_steps=4,
        save_steps=2,
        save_strategy="no" if deepspeed else "steps",
        per_device_train_batch_size=4,
        learning_rate=training.ADAM["lr"],
        adam_beta2=training.ADAM["betas"][1],
        adam_epsilon=training.ADAM["eps"],
        weight_decay=weight_decay,
        lr_scheduler_type="constant",
        deepspeed=deepspeed,
        use_cpu=not torch.cuda.is_available() and not deepspeed,
        report_to=[],
        disable_tqdm=True,
        logging_steps=1,
        fp16=bool(scale) and torch.cuda.is_available(),
        **others,
    )
    model = make_model(dtype)
    tokens = torch.randint(50, (16, 8), generator=torch.Generator().manual_seed(0))
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        # Under DeepSpeed the Trainer discards an optimizer that is passed as `optimizers`.
        optimizer_cls_and_kwargs=make_optimizer and (make_optimizer.func, make_optimizer.keywords),
    )
    if scale:
        # accelerate makes no scaler for the CPU.
        accelerator = trainer.accelerator
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler(accelerator.device.type, scale), True
        accelerator.state._mixed_precision = "fp16"
    trainer.train(resume_from_checkpoint=resume)
    return trainer, list(model.parameters())


def plain():
    _, expected = train(functools.partial(torch.optim.AdamW, **training.ADAM))
    _, ours = train(functools.partial(optim.AdamW, **training.ADAM))
    with_options = functools.partial(optim.AdamW, **training.ADAM, master_weights=True, max_grad_norm=0.5)
    _, unbroken = train(with_options, torch.bfloat16)
    _, resumed = train(with_options, torch.bfloat16, resume=str(FOLDER / "run" / "checkpoint-2"))
    return {
        "moved": training.distance(ours, list(make_model().parameters())),
        "from torch": training.distance(ours, expected),
        "resumed from unbroken": training.distance(resumed, unbroken),
    }


def float16():
    """SGD, whose steps show any error in the gradients' size, beside the same run in float32."""
    own = functools.partial(functools.partial, optim.SGD, **SGD, master_weights=True)
    start, results = [param.half() for param in make_model().parameters()], {}
    for name, options, theirs, limit in (
        ("our limit", {"max_grad_norm": 0.5}, 0, 0.5),
        ("its limit", {}, 0.5, 0.5),
        ("no limit", {}, 0, 0),
        ("offload", {"max_grad_norm": 0.5, "offload": "cpu"}, 0, 0.5),
    ):
        exact, expected = train(functools.partial(torch.optim.SGD, **SGD), max_grad_norm=limit)
        trainer, weights = train(own(**options), torch.float16, scale=2.0**15, max_grad_norm=theirs)
        results[name] = {
            "from float32": training.distance(weights, expected) / training.distance(start, expected),
            "norms": [[row["grad_norm"] for row in run.state.log_history[:4]] for run in (trainer, exact)],
        }
    _, resumed = train(
        own(**options), torch.float16, resume=str(FOLDER / "run" / "checkpoint-2"), scale=1.0, max_grad_norm=0
    )
    overflowed, unmoved = train(own(), torch.float16, scale=2.0**40)
    return results | {
        "resumed from unbroken": training.distance(resumed, weights),
        "after overflows": [training.distance(unmoved, start), overflowed.accelerator.scaler.get_scale()],
    }


def offloaded(make_optimizer, expected=None, weight_decay=0.1, **config):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer, weights = train(
                make_optimizer, deepspeed=copy.deepcopy(ZERO_OFFLOAD | config), weight_decay=weight_decay
            )
        except ValueError as error:
            return {"error": str(error)}
    op = getattr(trainer.model_wrapped.basic_optimizer, "ds_opt_adam", None)
    return {
        "from torch": training.distance(weights, expected),
        "op": op and op.__name__,
        "warnings": " ".join(str(warning.message) for warning in caught),
    }


def under_deepspeed():
    _, adamw = train(functools.partial(torch.optim.AdamW, **training.ADAM))
    _, sgd = train(functools.partial(torch.optim.SGD, **SGD))
    _, undecayed = train(functools.partial(torch.optim.AdamW, **training.ADAM), weight_decay=0)
    ours = functools.partial(functools.partial, optim.AdamW, **training.ADAM)
    return {
        "config": offloaded(None, undecayed, weight_decay=0, **FROM_CONFIG),
        "AdamW": offloaded(ours(), adamw),
        "master_weights": offloaded(ours(master_weights=True), adamw),
        "kept SGD": offloaded(functools.partial(optim.SGD, **SGD), sgd, zero_force_ds_cpu_optimizer=False),
        "offload": offloaded(ours(offload="cpu"), zero_force_ds_cpu_optimizer=False),
        "state_bits": offloaded(ours(state_bits=8), adamw),
        "kept state_bits": offloaded(ours(state_bits=8), zero_force_ds_cpu_optimizer=False),
        "Lion": offloaded(functools.partial(optim.Lion)),
        "maximize": offloaded(ours(maximize=True)),
        "decoupled": offloaded(functools.partial(optim.Adam, decoupled_weight_decay=True)),
        "max_grad_norm": offloaded(ours(max_grad_norm=1.0)),
        "torch's AdamW": offloaded(functools.partial(torch.optim.AdamW, **training.ADAM), adamw),
        "torch's SGD": offloaded(functools.partial(torch.optim.SGD, **SGD), sgd),
    }


if __name__ == "__main__":
    (FOLDER / "results.json").write_text(
        json.dumps({"plain": plain, "float16": float16, "deepspeed": under_deepspeed}[sys.argv[1]]())
    )
