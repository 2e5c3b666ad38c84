"""With `OPFORGE_OPTIMIZER`, the Hugging Face Trainer builds our optimizer in place of its `optim`, and lets it clip."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from opforge.plugin import chosen_optimizer, optimizer_choice
from opforge.plugin.guard.progress import say
from opforge.plugin.patches import accelerator, engine

_served: set[int] = set()
"""The ids of the training arguments for which our optimizer was handed out."""


def patch(module: ModuleType) -> None:
    trainer = module.Trainer
    original_init, original_choice = trainer.__init__, trainer.get_optimizer_cls_and_kwargs

    @functools.wraps(original_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if text := chosen_optimizer():
            optimizer_choice.parse(text)
        original_init(self, *args, **kwargs)
        if text:
            _served.discard(id(self.args))
            self.accelerator.clip_grad_norm_ = _ClippingInTheStep(self)

    # Trainers that group the parameters themselves call this too.
    @functools.wraps(original_choice)
    def choose(args: Any, *others: Any, **kwargs: Any) -> Any:
        if (text := chosen_optimizer()) and _accelerate_state().distributed_type != "DEEPSPEED":
            return _class_and_keywords(text, args)
        return original_choice(args, *others, **kwargs)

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


class _ClippingInTheStep:
    """Stands in for one accelerator's `clip_grad_norm_`, which the Trainer calls just before each step.

    The Trainer reads the norm only when it logs, after the step. So it gets a tensor that the step fills in.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._original: Callable[..., Any] = trainer.accelerator.clip_grad_norm_
        self._hooked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._norms: list[torch.Tensor] = []
        self._has_explained = False

    def __call__(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        args, optimizer = self._trainer.args, accelerator.unwrapped(self._trainer.optimizer)
        if id(args) not in _served or not engine.is_ours(optimizer):
            self._explain()
        elif "max_grad_norm" in optimizer.defaults and (max_norm, norm_type) == (_limit(args), 2):
            # A checkpoint has put its own limit there, but the Trainer's has always come from its arguments.
            for group in optimizer.param_groups:
                group["max_grad_norm"] = _limit(args)
            if optimizer not in self._hooked:
                self._hooked.add(optimizer)
                optimizer.register_step_post_hook(functools.partial(_fill_in, self._norms))
            self._norms.append(torch.tensor(math.nan))
            return self._norms[-1]
        return self._original(parameters, max_norm, norm_type)

    def _explain(self) -> None:
        if not self._has_explained and self._trainer.args.should_log:
            owner = "DeepSpeed manages the" if self._trainer.is_deepspeed_enabled else "the script has its own"
            say(f"OPFORGE_OPTIMIZER is not used, because {owner} optimizer")
        self._has_explained = True


def _fill_in(norms: list[torch.Tensor], optimizer: Any, *arguments: object) -> None:
    while norms:
        norms.pop().data = optimizer.grad_norm
