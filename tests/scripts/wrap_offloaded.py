"""Wrap a model for several GPUs and offload it, in both orders, and write the errors to the file that is named."""

import json
import sys
from pathlib import Path

import deepspeed
import torch
from support import gpus
from torch.distributed.fsdp import fully_shard

import opforge

device = gpus.for_a_script(300).device
deepspeed.init_distributed()
config = {"train_batch_size": 1, "optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 3}}
WRAPPERS = {
    "DDP": torch.nn.parallel.DistributedDataParallel,
    "FSDP2": lambda model: fully_shard(model) or model,
    "DeepSpeed's engine": lambda model: deepspeed.initialize(model=model, config=config)[0],
}


def offload(model):
    return opforge.offload_parameters(model, device)


def error_of(first, second):
    try:
        second(first(torch.nn.Linear(8, 8).to(device)))(torch.ones(8, device=device))
    except ValueError as error:
        return str(error)
    return "no error"


errors = {name: [error_of(wrap, offload), error_of(offload, wrap)] for name, wrap in WRAPPERS.items()}
Path(sys.argv[1]).write_text(json.dumps(errors))
