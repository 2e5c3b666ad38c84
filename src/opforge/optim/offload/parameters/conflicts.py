"""The models and the wrappers with which `offload_parameters` cannot be right."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import Module

from opforge import tensors
from opforge.optim.offload.settings import has_several_ranks
from opforge.torch_internals import is_dtensor

_FOR_SEVERAL_GPUS = "It is for one GPU: on several, use ZeRO or FSDP2 with their own offload"
_WRAPPERS = {
    "DistributedDataParallel": f"DDP. {_FOR_SEVERAL_GPUS}",
    "DataParallel": "DataParallel, which the Trainer uses when it sees several GPUs. Set CUDA_VISIBLE_DEVICES to one",
    "FullyShardedDataParallel": f"FSDP. {_FOR_SEVERAL_GPUS}",
    "FSDPModule": f"FSDP2. {_FOR_SEVERAL_GPUS}",
    "DeepSpeedEngine": 'DeepSpeed\'s engine. Set "offload_param" in the DeepSpeed config instead',
}
"""By the name of a class, so that none of them has to be imported."""


def _conflict(other: str) -> ValueError:
    return ValueError(f"offload_parameters cannot be used with {other}")


def wrapper_error(kind: type) -> ValueError | None:
    return next((_conflict(_WRAPPERS[cls.__name__]) for cls in kind.__mro__ if cls.__name__ in _WRAPPERS), None)


def check_modules(model: Module) -> None:
    modules = list(model.modules())
    for error in filter(None, map(wrapper_error, set(map(type, modules)))):
        raise error
    for attributes in map(vars, modules):
        if "_hf_hook" in attributes:
            raise _conflict("accelerate's offload hooks. Load the model on the CPU, without a device_map")
        if "group_offloading" in getattr(attributes.get("_diffusers_hook"), "hooks", ()):
            raise _conflict("the group offloading of diffusers. Use only one of the two")
    if has_several_ranks():
        raise _conflict(f"several ranks, as under DDP. {_FOR_SEVERAL_GPUS}")


def check_parameters(params: dict[str, Tensor]) -> None:
    for name, param in params.items():
        if hasattr(param, "ds_id"):
            raise _conflict(_WRAPPERS["DeepSpeedEngine"])
        if is_dtensor(param):
            raise _conflict(f"FSDP2 or other DTensor parameters. {_FOR_SEVERAL_GPUS}")
        if problem := _problem(param):
            raise ValueError(f"offload_parameters: the parameter {name!r} {problem}")
    names, values = list(map(repr, params)), list(params.values())
    footprint = tensors.Footprint("offload_parameters", names.__getitem__, values, [True] * len(values))
    footprint.check(values, list(map(Tensor.data_ptr, values)))


def _problem(param: Tensor) -> str | None:
    if type(param) is not torch.nn.Parameter:
        return f"is a {type(param).__name__}. Only plain parameters can be offloaded, not lazy or quantized ones"
    if param.is_meta:
        return "is on the meta device, so it has no values. Load the model on the CPU"
    if param.is_complex() or not tensors.is_in_memory(param):
        return "must be real and dense, and on the CPU or a CUDA GPU"
    if param.grad is not None:
        return "has a gradient. Call model.zero_grad() first"
    return None
