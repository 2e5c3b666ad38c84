"""Fine-tune all of a causal language model on one GPU, with as much of it on the host as the card requires.

It says which kind of offload it has chosen, and why. All kinds give the same result.
With --state-bits 8, a model of 7B weights fits a card of 12 GB and a host with 64 GB.
Run the same command again to resume from the last checkpoint. It also runs with no GPU.
"""

import argparse
import os
from pathlib import Path

import modes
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
        "--offload",
        choices=("none", "state", "gradients", "parameters"),
        help="what to keep on the host; each includes those before it (default: the fastest that fits)",
    )
    parser.add_argument(
        "--gpu-memory", type=positive(float), metavar="GIB", help="take no more of the card's memory than this"
    )
    parser.add_argument(
        "--roomy", action="store_true", help="keep activations rather than compute them again: faster, if they fit"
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


def free_gpu_memory(limit):
    import torch

    free, total = torch.cuda.mem_get_info()
    if limit is None or limit * 2**30 >= free:
        return free
    torch.cuda.set_per_process_memory_fraction(limit * 2**30 / total)
    return limit * 2**30


def choose_offload(parser, arguments, model, free):
    """`free` is None without a GPU."""
    if arguments.offload:
        return arguments.offload, "--offload asks for it."
    if free is None:
        return "none", "There is no GPU, so all is on the host already."
    estimates = modes.estimate(model, arguments.batch * arguments.length, arguments.state_bits, not arguments.roomy)
    try:
        mode, reasons = modes.choose(estimates, free)
    except ValueError as error:
        parser.error(f"no kind of offload fits. {error}\nLower --batch or --length, or try one with --offload")
    return mode.name, reasons


def main():
    parser, arguments = parse_arguments()
    text = texts.read(parser, arguments.file)
    # Given several GPUs, the Trainer would copy the model to each.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    import torch
    import transformers

    import opforge
    from opforge.optim import AdamW

    has_gpu = torch.cuda.is_available()
    has_bfloat16 = has_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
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
    free = free_gpu_memory(arguments.gpu_memory) if has_gpu else None
    offload, reasons = choose_offload(parser, arguments, model, free)
    print(f"Offload: {offload}. {reasons}")
    if offload == "parameters":
        opforge.offload_parameters(model, "cuda" if has_gpu else "cpu")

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
    options = {"lr": arguments.lr, "max_grad_norm": 1.0}
    options |= {"state_bits": 8} if arguments.state_bits == 8 else {"master_weights": True}
    if offload != "none":
        options |= {"offload": "cpu", "offload_gradients": offload == "gradients"}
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
