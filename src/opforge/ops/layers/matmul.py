"""torch's settings for matrix products on a GPU, which the layer ops follow."""

from __future__ import annotations

import functools
import logging

import torch

from opforge.old_torch import has_matmul_setting

_matmul = torch.backends.cuda.matmul
_FLAGS = list(filter(has_matmul_setting, ("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation")))
# From torch 2.9 on, reading `allow_tf32` raises in a program that has set this.
_HAS_PRECISION = has_matmul_setting("fp32_precision")


def allows_tf32() -> bool:
    return bool(_matmul.fp32_precision == "tf32" if _HAS_PRECISION else _matmul.allow_tf32)


def settings() -> tuple[object, ...]:
    """Those that decide which kernels a layer runs."""
    return allows_tf32(), torch.are_deterministic_algorithms_enabled(), *(getattr(_matmul, name) for name in _FLAGS)


def suggest_tf32(op: str, device: torch.device) -> None:
    """Say once how to get the speed of a native op that uses TF32 unasked."""
    if device.type == "cuda" and not allows_tf32():
        _suggest_once(op, device)


@functools.cache
def _suggest_once(op: str, device: torch.device) -> None:
    if not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8:
        logging.getLogger("opforge").warning(
            "opforge's %s op is multiplying float32 matrices in full precision, as torch is set to. DeepSpeed's own op "
            "uses TF32, which is several times as fast and keeps 10 bits of each factor. To allow it, call "
            'torch.set_float32_matmul_precision("high")',
            op,
        )
