"""DeepSpeed's ops and fast PyTorch optimizers, with no compiler needed.

`opforge.pth` imports this module when any Python starts, so it may import nothing that takes time.
"""

from opforge import plugin

TYPE_CHECKING = False
if TYPE_CHECKING:
    from opforge.optim.offload.parameters.model import offload_parameters as offload_parameters

__version__ = "0.1.0"

plugin.install()


def __getattr__(name: str) -> object:
    import importlib

    if name in ("experimental", "optim"):
        return importlib.import_module(f"opforge.{name}")
    if name == "offload_parameters":
        return importlib.import_module("opforge.optim.offload.parameters.model").offload_parameters
    raise AttributeError(f"module 'opforge' has no attribute {name!r}")
