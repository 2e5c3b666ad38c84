"""Fine-tune all of a causal language model on one GPU, with the optimizer's state and the gradients on the host.

With --state-bits 8, a model of 7B weights fits a card of 24 GB and a host with 64 GB.
Run the same command again to resume from the last checkpoint. It also runs with no GPU.
"""

import argparse
import os
from pathlib import Path

import texts


def positive(kind):
    def number(text):
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    texts.add_argument(parser)
    parser.add_argument("--output", type=Path, required=True, help="folder for the checkpoints and the finished model")
    for name, default, meaning in (
        ("--steps", 100, "optimizer steps in all"),
        ("--save-every", 50, "steps between checkpoints"),
        ("--length", 512, "tokens in a sequence"),
        ("--batch", 4, "sequences in a backward pass"),
        ("--accumulate", 1, "backward passes in a step"),
        ("--lr", 1e-5, "learning rate at the start"),
    ):
        parser.add_argument(name, type=positive(type(default)), default=default, help=f"{meaning} (default: {default})")
    parser.add_argument(
        "--roomy", action="store_true", help="keep gradients and activations on the GPU: faster, if they fit"
    )
    parser.add_argument(
        "--state-bits",
        type=int,
        choices=(8, 32),
        default=32,
        help="8 takes a quarter of the state's memory (default: 32)",
    )
    return parser, parser.parse_args()


def last_checkpoint(folder):
    """Its step and path. The Trainer writes this file last, so a checkpoint without it was cut short."""
    whole = [path.parent for path in folder.glob("checkpoint-*/trainer_state.json")]
    numbered = {int(number): str(path) for path in whole if (number := path.name.partition("-")[2]).isdecimal()}
    return max(numbered.items(), default=(0, None))


def main():
    parser, arguments = parse_arguments()
    text = texts.read(parser, arguments.file)
    # Given several GPUs, the Trainer would copy the model to each.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    import torch
    import transformers

    from opforge.optim import AdamW

    has_bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    try:
        config = transformers.AutoConfig.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load the model {arguments.model!r}: {error}")
    if arguments.length > (longest := getattr(config, "max_position_embeddings", arguments.length)):
        parser.error(f"--length is {arguments.length}, and this model takes {longest} tokens at most")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    rows = texts.rows(parser, text, tokenizer, arguments.length, arguments.batch)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.bfloat16 if has_bfloat16 else torch.float32
    )
    if not arguments.roomy:
        model.gradient_checkpointing_enable()

    settings = transformers.TrainingArguments(
        arguments.output,
        max_steps=arguments.steps,
        save_steps=arguments.save_every,
        save_total_limit=2,
        per_device_train_batch_size=arguments.batch,
        gradient_accumulation_steps=arguments.accumulate,
        # Our optimizer clips.
        max_grad_norm=0,
        dataloader_pin_memory=False,
        logging_steps=10,
        report_to=[],
        disable_tqdm=False,
    )
    options = {"lr": arguments.lr, "max_grad_norm": 1.0, "offload": "cpu", "offload_gradients": not arguments.roomy}
    options["state_bits"] = arguments.state_bits
    trainer = transformers.Trainer(
        model,
        settings,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        processing_class=tokenizer,
        data_collator=transformers.default_data_collator,
        optimizer_cls_and_kwargs=(AdamW, options),
    )
    reached, checkpoint = last_checkpoint(arguments.output)
    if reached >= arguments.steps:
        parser.error(f"{checkpoint!r} has reached --steps already: raise it, or choose another --output")
    if checkpoint:
        print(f"Resuming from {checkpoint!r}")
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    print(f"Saved the model in {str(arguments.output)!r}")


if __name__ == "__main__":
    main()
