"""Sort a model's parameters into the blocks that travel together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.nn import Module, ModuleList, RNNBase

Choice = Module | type[Module] | str
"""A module or a class of modules, or the name of either."""
_LONGEST_RESIDENT_VECTOR = 1 << 16


def _stays_on_gpu(param: Tensor, module: Module) -> bool:
    """Biases and the weights of norms are small, and fused kernels read them by address, as cuDNN does an RNN's."""
    is_vector = param.dim() < 2 and param.numel() <= _LONGEST_RESIDENT_VECTOR
    return is_vector or not param.numel() or isinstance(module, RNNBase)


def split(model: Module, choices: Choice | Iterable[Choice] | None) -> list[list[Tensor]]:
    """In the model's order. Each weight outside the blocks is a block too, and a tied weight is in its first one."""
    if isinstance(choices, Module | str) or not isinstance(choices, Iterable | None):
        choices = [choices]
    chosen = set(_repeated(model) if choices is None else (each for one in choices for each in _named(model, one)))
    owners: dict[Tensor, Module | Tensor] = {}

    def claim(module: Module, block: Module | None) -> None:
        block = module if module in chosen else block
        for param in module.parameters(recurse=False):
            if not _stays_on_gpu(param, module):
                owners.setdefault(param, param if block is None else block)
        for child in module.children():
            claim(child, block)

    claim(model, None)
    blocks = defaultdict(list)
    for param, owner in owners.items():
        blocks[owner].append(param)
    return list(blocks.values())


def _repeated(module: Module) -> Iterator[Module]:
    """The members of the outermost lists, which is where Hugging Face models keep their layers too."""
    if isinstance(module, ModuleList) and len(module) > 1:
        yield from module.children()
    else:
        for child in module.children():
            yield from _repeated(child)


def _named(model: Module, choice: Choice) -> Iterator[Module]:
    """A list stands for its members."""
    if not isinstance(choice, Module | type | str):
        raise TypeError(f"blocks must be modules, classes of modules or the names of either, not {choice!r}")
    modules = model.named_modules(remove_duplicate=False)
    found = [each for name, each in modules if choice in (each, name, type(each), type(each).__name__)]
    if not found:
        subject = f"the given {type(choice).__name__}" if isinstance(choice, Module) else repr(choice)
        raise ValueError(f"blocks: {subject} is not among the model's modules, their classes or their names")
    for module in found:
        yield from module.children() if isinstance(module, ModuleList) else [module]
