"""DeepSpeed's old CPU accelerator imports this before its class is made.

It gets what the engine needs: gloo, and streams and events that do nothing.
"""

import contextlib
import os

import torch
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator


class _Idle:
    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args: True


def _complete(cls):
    cls.communication_backend_name = lambda self: "gloo"
    cls.device_count = lambda self: int(os.environ.get("LOCAL_SIZE", 1))
    cls.stream = lambda self, stream: contextlib.nullcontext()
    cls.Stream = cls.Event = _Idle
    cls.current_stream = cls.default_stream = lambda self, index=None: _Idle()
    cls.pin_memory = lambda self, tensor, align_bytes=1: tensor
    cls.supported_dtypes = lambda self: [torch.float32, torch.bfloat16]
    torch.Tensor.record_stream = lambda self, stream: None


DeepSpeedAccelerator.__init_subclass__ = classmethod(_complete)
