"""Up to 0.14.0, DeepSpeed chooses its CPU accelerator if it can import this. Nothing else starts without a GPU."""

import types

_C = types.SimpleNamespace(_has_xpu=lambda: False)
