"""Fine-tune a language model with the Hugging Face Trainer and DeepSpeed's ZeRO-2 CPU offload.

This is an ordinary DeepSpeed script: it never imports opforge.
"""

import argparse
import logging
import os
import shutil
import socket
import tempfile
from pathlib import Path

import texts

LENGTH = 64
BATCH = 4


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    texts.add_argument(parser)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    arguments.text = texts.read(parser, arguments.file)
    return parser, arguments


def become_the_only_rank():
    """What a launcher would do; with one, these are set already."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    alone = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for name, value in alone.items():
        os.environ.setdefault(name, str(value))


def main():
    parser, arguments = parse_arguments()
    become_the_only_rank()
    import torch
    import transformers

    # At this level opforge names the backend of each kernel as it first runs.
    logging.getLogger("opforge").setLevel(logging.INFO)
    logging.getLogger("opforge").addHandler(logging.StreamHandler())
    transformers.logging.set_verbosity_error()
    print("Compilers on PATH:", ", ".join(filter(shutil.which, ("gcc", "c++", "clang", "nvcc", "ninja"))) or "none")

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    rows = texts.rows(parser, arguments.text, tokenizer, LENGTH, BATCH)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    sample = rows[:: max(1, len(rows) // 16)][:16]

    def loss_on_sample():
        with torch.no_grad():
            return model.eval()(sample.to(model.device), labels=sample.to(model.device)).loss.item()

    before = loss_on_sample()
    with tempfile.TemporaryDirectory() as scratch:
        settings = transformers.TrainingArguments(
            scratch,
            deepspeed=str(Path(__file__).with_name("ds_config.json")),
            max_steps=arguments.steps,
            per_device_train_batch_size=BATCH,
            learning_rate=1e-4,
            bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
            dataloader_pin_memory=False,
            logging_steps=5,
            save_strategy="no",
            report_to=[],
            disable_tqdm=False,
        )
        examples = [{"input_ids": row, "labels": row} for row in rows]
        transformers.Trainer(model, settings, train_dataset=examples).train()
    print(f"Loss on a fixed sample of the text: {before:.3f} before, {loss_on_sample():.3f} after")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
