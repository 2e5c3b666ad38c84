"""Which patch goes with which module, and what happens if one does not fit."""

from __future__ import annotations

import logging
import sys
from types import ModuleType

from opforge import ops
from opforge.plugin import builders
from opforge.plugin.patches import (
    accelerator,
    dropout,
    ds_report,
    engine,
    fastgen,
    gloo,
    injection,
    muon,
    nvme_resume,
    reflow,
    sparse_attention,
)

_log = logging.getLogger("opforge")
_BUILDER_MODULES = ("deepspeed.ops.op_builder.builder", "op_builder.builder")


def apply(module: ModuleType) -> None:
    if module.__name__ == "accelerate.accelerator":
        accelerator.patch(module)
        return
    if module.__name__ == "transformers.trainer":
        from opforge.plugin.patches import trainer

        trainer.patch(module)
        return
    # A source checkout has its builders under both names, and may have imported either one first.
    for name in _BUILDER_MODULES:
        if name in sys.modules:
            builders.patch_base(sys.modules[name])
    match module.__name__:
        case "deepspeed.accelerator.cpu_accelerator":
            builders.offer_on_cpu(module)
        case "deepspeed.ops.op_builder.all_ops":
            builders.complete_op_list(module)
        case "deepspeed.git_version_info":
            builders.correct_compatibility_table(module)
        case "deepspeed.ops.transformer.transformer" if builders.is_active():
            dropout.keep_under_checkpointing(module)
        case "deepspeed.runtime.zero.muon.original_muon" if builders.is_active():
            muon.allow_eager(module)
        case "deepspeed.runtime.engine":
            engine.guard(module)
            engine.refuse_offloaded_models(module)
            nvme_resume.watch(module)
            gloo.flatten_scales()
        case "deepspeed.inference.v2" if builders.is_active():
            with builders.patching_for(*(name for name, op in ops.SERVED.items() if op.is_fastgens)):
                fastgen.patch(module)
        case "deepspeed":
            _finish(module)
        case "deepspeed.env_report" if builders.is_active():
            ds_report.patch(module)
        case "deepspeed.runtime.reflow.reflow_stage3" if builders.is_active():
            reflow.patch(module)


def _finish(deepspeed: ModuleType) -> None:
    if not builders.is_active():
        _log.warning(
            "opforge does not recognise the op builders of DeepSpeed %s and leaves it unchanged, so it "
            "will compile its own ops. Upgrade opforge, or set OPFORGE_DISABLE=1 to hide this warning.",
            getattr(deepspeed, "__version__", "(unknown version)"),
        )
        return
    builders.warn_about_unknown_native_ops()
    ds_report.patch_if_run_as_main()
    with builders.patching_for("transformer_inference"):
        injection.patch(deepspeed)
    sparse_attention.patch(deepspeed)
