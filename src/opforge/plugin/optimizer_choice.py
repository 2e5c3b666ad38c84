"""Read `OPFORGE_OPTIMIZER`: the name of one of our optimizers, and then its options, all separated by commas."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

_FROM_THE_TRAINER = {
    "lr": "learning_rate",
    "betas": "adam_beta1 and adam_beta2",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}
_NO_OPTIONS = ("params", "options", "foreach", "fused", "capturable", "differentiable")
_WORDS = {"true": True, "false": False, "none": None}
_AROUND = " \t\r\n\"'"


class Choice(NamedTuple):
    cls: type
    options: dict[str, Any]

    def takes(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.cls).parameters


def parse(text: str) -> Choice:
    """Case, spaces, quotes and empty items do not matter."""
    from opforge import optim

    name, *items = [item for item in (each.strip(_AROUND) for each in text.split(",")) if item] or [""]
    classes = {each.lower(): getattr(optim, each) for each in optim.__all__}
    if (cls := classes.get(name.lower())) is None:
        raise _error(
            f"there is no optimizer {name!r}. Start with one of {_listed(optim.__all__)}, "
            "and then give options separated by commas"
        )
    keywords = {*inspect.signature(cls).parameters, *optim.options.Options.__annotations__}
    valid, options = keywords.difference(_FROM_THE_TRAINER, _NO_OPTIONS), {}
    for item in items:
        key, _, value = (part.strip(_AROUND) for part in item.partition("="))
        if key.lower() in _FROM_THE_TRAINER:
            raise _error(f"{key} comes from the Trainer. Set {_FROM_THE_TRAINER[key.lower()]} in its arguments")
        if key.lower() not in valid:
            raise _error(f"{cls.__name__} has no option {key!r}. It has {_listed(valid)}")
        if not value:
            raise _error(f"{key} needs a value, as in state_bits=8 or stochastic_rounding=true")
        if key.lower() in options:
            raise _error(f"{key} is given twice")
        options[key.lower()] = _value(value.lower())
    return Choice(cls, options)


def _value(text: str) -> object:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return _WORDS.get(text, text)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


def _error(message: str) -> ValueError:
    return ValueError(f"OPFORGE_OPTIMIZER: {message}")
