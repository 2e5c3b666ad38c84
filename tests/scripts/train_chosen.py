"""The Trainer and TRL with `OPFORGE_OPTIMIZER`, which must be set when this starts."""

import contextlib
import functools
import io
import json
import os
import sys
import warnings

import torch
import transformers.trainer
from support import gpus, training
from train_trainer import FOLDER, SGD, ZERO_OFFLOAD, make_model, train

from opforge import optim

gpus.for_a_script(bucket_size=200)
warnings.filterwarnings("error", ".*copied back")
HALF_WAY = str(FOLDER / "run" / "checkpoint-2")


def run(choice, make_optimizer=None, start=train, **settings):
    os.environ["OPFORGE_OPTIMIZER"] = choice
    try:
        with contextlib.redirect_stderr(said := io.StringIO()):
            trainer, weights = start(make_optimizer, **{"max_grad_norm": 0.5} | settings)
    except ValueError as error:
        return {"error": str(error)}
    optimizer = trainer.optimizer.optimizer
    return {
        "weights": weights,
        "class": type(optimizer).__module__,
        "state": sorted(next(iter(optimizer.state.values()))),
        "norms": [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row],
        "said": [line for line in said.getvalue().splitlines() if "OPFORGE_OPTIMIZER" in line],
    }


def beside(expected, actual):
    distance = training.distance(actual["weights"], expected["weights"])
    return {**actual, "weights": None, "distance": distance, "expected norms": expected["norms"]}


def plain():
    results = {"no limit": beside(run("", max_grad_norm=0), run("AdamW", max_grad_norm=0))}
    results["float32"] = beside(expected := run(""), run("AdamW"))
    run("")
    results["from torch's checkpoint"] = beside(expected, run("AdamW,state_bits=8", resume=HALF_WAY))
    changed = {"resume": HALF_WAY, "max_grad_norm": 0.1, "save_only_model": True}
    results["new limit"] = beside((run(""), run("", **changed))[1], (run("AdamW"), run("AdamW", **changed))[1])

    by_hand = functools.partial(optim.AdamW, **training.ADAM, state_bits=8, max_grad_norm=0.5)
    expected = run("", by_hand, dtype=torch.bfloat16, max_grad_norm=0)
    for choice in ("AdamW,state_bits=8,offload=cpu", "AdamW,state_bits=8,offload=cpu,offload_gradients=true"):
        results[choice] = beside(expected, run(choice, dtype=torch.bfloat16))
        results[f"{choice} resumed"] = beside(expected, run(choice, dtype=torch.bfloat16, resume=HALF_WAY))

    own = functools.partial(torch.optim.SGD, **SGD)
    results["the script's own"] = beside(run("", own), run("AdamW,state_bits=8", own))
    results["float16"] = beside(
        run("", own, weight_decay=0),
        run("SGD,momentum=0.9,state_bits=8", dtype=torch.float16, scale=2.0**15, weight_decay=0),
    )
    return results | {choice: run(choice) for choice in ("AdamX", "AdamW,state_bits=4", "Lamb,offload=cpu")}


def supervised(make_optimizer, resume=None, **settings):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("?abcdefg")}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    common = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
    own = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1, "bf16": False, "max_length": 8}
    trainer = trl.SFTTrainer(
        model := make_model(),
        trl.SFTConfig(FOLDER / "run", use_cpu=not torch.cuda.is_available(), **common, **own, **settings),
        train_dataset=datasets.Dataset.from_dict({"text": ["a b c d e f", "g f e d c b"] * 16}),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?"),
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer, list(model.parameters())


def under_trl():
    fit, choice = functools.partial(run, start=supervised), "AdamW,state_bits=8,offload=cpu"
    expected = fit("")
    results = {"float32": beside(expected, fit("AdamW")), "8-bit": beside(expected, unbroken := fit(choice))}
    return results | {"resumed": beside(unbroken, fit(choice, resume=HALF_WAY))}


def under_deepspeed():
    return run("AdamW,state_bits=8", deepspeed=ZERO_OFFLOAD) | {"weights": None}


if __name__ == "__main__":
    job = {"plain": plain, "trl": under_trl, "deepspeed": under_deepspeed}[sys.argv[1]]
    (FOLDER / "results.json").write_text(json.dumps(job()))
