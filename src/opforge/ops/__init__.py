"""The DeepSpeed ops that opforge serves. Each module has the exports of the native one, in `__all__`."""

from __future__ import annotations

import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn

if TYPE_CHECKING:
    import torch


class Op(NamedTuple):
    name: str
    builder: str
    """The name of DeepSpeed's builder class."""
    modules: tuple[str, ...]
    """The modules under `opforge.ops` that hold the op's exports."""
    runs_on: Literal["cpu", "accelerator", "torch.distributed", "files", "memory", "torch"]
    compiled_for: tuple[str, ...] = ("cpu", "cuda")
    """On other types of device, the op is made of PyTorch's own kernels."""
    has_matrix_work: bool = False
    """Whether the op has matrix products, which PyTorch's kernels do on every device."""
    feature: str = ""
    """For an op that only some releases have a use for: a folder of DeepSpeed's that those have."""

    @property
    def is_fastgens(self) -> bool:
        return self.modules[0].startswith("inference.fastgen")


def _with_matrix_work(name: str, builder: str, module: str, compiled_for: tuple[str, ...] = ("cpu", "cuda")) -> Op:
    return Op(name, builder, (module,), "accelerator", compiled_for, has_matrix_work=True)


UNAVAILABLE = dict.fromkeys(("async_io", "gds") * (os.name == "nt"), "does not work on Windows; use Linux or WSL")
"""The ops that neither we nor DeepSpeed have for this system, and why."""

SERVED = {
    op.name: op
    for op in (
        Op("cpu_adam", "CPUAdamBuilder", ("optimizers.cpu_adam", "optimizers.zenflow"), "cpu"),
        Op("cpu_adagrad", "CPUAdagradBuilder", ("optimizers.cpu_adagrad",), "cpu"),
        Op("cpu_lion", "CPULionBuilder", ("optimizers.cpu_lion",), "cpu"),
        Op("reflow_cpu_adam", "ReflowCPUAdamBuilder", ("optimizers.reflow_adam",), "cpu", feature="runtime/reflow"),
        Op("reflow_cpu_lion", "ReflowCPULionBuilder", ("optimizers.reflow_lion",), "cpu", feature="runtime/reflow"),
        Op("fused_adam", "FusedAdamBuilder", ("optimizers.fused_adam",), "accelerator"),
        Op("fused_lamb", "FusedLambBuilder", ("optimizers.fused_lamb",), "accelerator"),
        Op("fused_lion", "FusedLionBuilder", ("optimizers.fused_lion",), "accelerator"),
        Op("deepspeed_shm_comm", "ShareMemCommBuilder", ("io.shm_comm",), "torch.distributed"),
        Op("async_io", "AsyncIOBuilder", ("io.async_io",), "files"),
        Op("pin_memory", "PinMemoryBuilder", ("io.pin_memory",), "memory"),
        Op("utils", "UtilsBuilder", ("io.byte_casts",), "torch"),
        Op("quantizer", "QuantizerBuilder", ("quantization.quantizer",), "accelerator"),
        Op("fp_quantizer", "FPQuantizerBuilder", ("quantization.fp_quantizer",), "accelerator"),
        _with_matrix_work("transformer", "TransformerBuilder", "layers.transformer", ("cuda",)),
        _with_matrix_work("stochastic_transformer", "StochasticTransformerBuilder", "layers.transformer", ("cuda",)),
        _with_matrix_work("evoformer_attn", "EvoformerAttnBuilder", "layers.evoformer_attn", ("cuda",)),
        Op("random_ltd", "RandomLTDBuilder", ("layers.random_ltd",), "accelerator", ("cuda",)),
        Op("spatial_inference", "SpatialInferenceBuilder", ("layers.spatial_inference",), "accelerator", ("cuda",)),
        Op("sparse_attn", "SparseAttnBuilder", ("layers.sparse_attn",), "torch", feature="ops/sparse_attention"),
        _with_matrix_work("transformer_inference", "InferenceBuilder", "inference.injection.exports"),
        _with_matrix_work("inference_core_ops", "InferenceCoreBuilder", "inference.fastgen.core_ops"),
        Op("ragged_ops", "RaggedUtilsBuilder", ("inference.fastgen.ragged_ops",), "torch"),
        _with_matrix_work("ragged_device_ops", "RaggedOpsBuilder", "inference.fastgen.device_ops"),
        _with_matrix_work("cutlass_ops", "InferenceCutlassBuilder", "inference.fastgen.cutlass_ops"),
    )
    if op.name not in UNAVAILABLE
}


def asked_native() -> set[str]:
    """The names in OPFORGE_NATIVE, whether or not we serve them."""
    return {name.strip() for name in os.environ.get("OPFORGE_NATIVE", "").split(",")} - {""}


def load(name: str) -> ModuleType:
    """Return what DeepSpeed gets in place of the compiled extension."""

    def missing(export: str) -> NoReturn:
        raise AttributeError(
            f"opforge's {name} has no {export!r}. If this DeepSpeed needs it, upgrade opforge, or set "
            f"OPFORGE_NATIVE={name} to build DeepSpeed's own op"
        )

    module = ModuleType(f"{__name__}.{name}")
    vars(module)["__getattr__"] = missing
    for part in SERVED[name].modules:
        source = importlib.import_module(f"{__name__}.{part}")
        vars(module).update({export: getattr(source, export) for export in source.__all__})
    return module


def device_of(name: str, accelerator: str) -> torch.device:
    """Where the op's tensors usually are, given the type of device that DeepSpeed trains on."""
    import torch

    if SERVED[name].runs_on == "accelerator" and accelerator == "cuda" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def describe(name: str, accelerator: str) -> str:
    """Say what will do the op's work."""
    from opforge import compiler

    runs_on = SERVED[name].runs_on
    if runs_on in ("torch", "torch.distributed"):
        return f"handed to {runs_on}"
    if runs_on == "memory":
        return "page-aligned, locked host memory"
    if runs_on == "files":
        from opforge.storage.transfers import worker

        return worker.describe()
    device = device_of(name, accelerator)
    if device.type not in SERVED[name].compiled_for:
        return f"handed to torch's own {device.type.upper()} kernels"
    return "torch's own matrix kernels; the rest is " * SERVED[name].has_matrix_work + compiler.describe(device)


def obstacle(name: str, accelerator: str) -> str | None:
    """Why DeepSpeed's own op would be faster than ours here, unless the user has asked for the eager backend."""
    from opforge import compiler, old_torch

    op, device = SERVED[name], device_of(name, accelerator)
    # FastGen's native ops need a package that is for NVIDIA's GPUs alone, and cannot be mixed with ours.
    has_rival = op.runs_on in ("cpu", "accelerator") and not op.is_fastgens
    if not has_rival or device.type not in op.compiled_for or compiler.is_eager_chosen():
        return None
    lacks_graphs = op.has_matrix_work and device.type == "cuda" and not old_torch.can_capture_by_thread
    return compiler.reason_for_eager(device) or ("its CUDA graphs need torch 2.1" if lacks_graphs else None)
