"""With `OPFORGE_OPTIMIZER`, the Hugging Face Trainer builds our optimizer in place of its `optim`, and lets it clip."""

from __future__ import annotations

import functools
import math
import sys
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from opforge.plugin import chosen_optimizer, optimizer_choice
from opforge.plugin.guard.progress import say
from opforge.plugin.patches import accelerator, engine

_served: set[int] = set()
"""The ids of the training arguments for which our optimizer was handed out."""
_has_explained: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
"""For each Trainer that was made with the variable set: whether it has said that it uses another optimizer."""
_awaited_norms: WeakKeyDictionary[Any, list[Tensor]] = WeakKeyDictionary()
"""By optimizer."""


def patch(module: ModuleType) -> None:
    # Without accelerate, the Trainer refuses to start.
    if not hasattr(module, "Accelerator"):
        return
    trainer, original_clip = module.Trainer, module.Accelerator.clip_grad_norm_
    original_init, original_choice = trainer.__init__, trainer.get_optimizer_cls_and_kwargs

    @functools.wraps(original_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if text := chosen_optimizer():
            optimizer_choice.parse(text)
        original_init(self, *args, **kwargs)
        if text:
            _served.discard(id(self.args))
            _has_explained[self] = False

    # Trainers that group the parameters themselves call this too.
    @functools.wraps(original_choice)
    def choose(args: Any, *others: Any, **kwargs: Any) -> Any:
        if (text := chosen_optimizer()) and _accelerate_state().distributed_type != "DEEPSPEED":
            return _class_and_keywords(text, args)
        return original_choice(args, *others, **kwargs)

    @functools.wraps(original_clip)
    def clip(self: Any, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        for own in (each for each in _has_explained if each.accelerator is self):
            if (norm := _leave_clipping_to_the_step(own, max_norm, norm_type)) is not None:
                return norm
        return original_clip(self, parameters, max_norm, norm_type)

    module.Accelerator.clip_grad_norm_ = clip
    trainer.__init__, trainer.get_optimizer_cls_and_kwargs = init, staticmethod(choose)


def _accelerate_state() -> Any:
    """The one that all accelerators of the process share."""
    return sys.modules["accelerate.state"].AcceleratorState()


def _class_and_keywords(text: str, args: Any) -> tuple[type, dict[str, Any]]:
    choice, replaced = optimizer_choice.parse(text), str(getattr(args.optim, "value", args.optim))
    if replaced.endswith("lomo"):
        raise ValueError(f"OPFORGE_OPTIMIZER cannot replace optim={replaced!r}, which steps during backward")
    given = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    keywords = {name: value for name, value in given.items() if choice.takes(name)} | choice.options
    if accelerator.has_whole_gradients(_accelerate_state()):
        keywords["max_grad_norm"] = _limit(args)
    try:
        choice.cls([torch.zeros(1)], **keywords)
    except (TypeError, ValueError) as error:
        raise ValueError(f"OPFORGE_OPTIMIZER: {error}") from None
    _served.add(id(args))
    if args.should_log:
        settings = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
        say(f"OPFORGE_OPTIMIZER: the Trainer uses {choice.cls.__name__}({settings}) in place of {replaced}")
    return choice.cls, keywords


def _limit(args: Any) -> float:
    return float(args.max_grad_norm) if (args.max_grad_norm or 0) > 0 else math.inf


def _leave_clipping_to_the_step(trainer: Any, max_norm: float, norm_type: float) -> Tensor | None:
    """The Trainer clips just before each step, and reads the norm only when it logs. So the step can fill that in.

    Returns None if accelerate is to clip.
    """
    args, optimizer = trainer.args, accelerator.unwrapped(trainer.optimizer)
    if id(args) not in _served or not engine.is_ours(optimizer):
        if not _has_explained[trainer] and args.should_log:
            owner = "DeepSpeed manages the" if trainer.is_deepspeed_enabled else "the script has its own"
            say(f"OPFORGE_OPTIMIZER is not used, because {owner} optimizer")
        _has_explained[trainer] = True
        return None
    if "max_grad_norm" not in optimizer.defaults or (max_norm, norm_type) != (_limit(args), 2):
        return None
    # A checkpoint has put its own limit there, but the Trainer's has always come from its arguments.
    for group in optimizer.param_groups:
        group["max_grad_norm"] = _limit(args)
    if optimizer not in _awaited_norms:
        optimizer.register_step_post_hook(_fill_in)
    _awaited_norms.setdefault(optimizer, []).append(norm := torch.tensor(math.nan))
    return norm


def _fill_in(optimizer: Any, *arguments: object) -> None:
    while norms := _awaited_norms[optimizer]:
        norms.pop().data = optimizer.grad_norm
