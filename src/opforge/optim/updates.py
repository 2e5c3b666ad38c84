"""What an optimizer declares: its rule, the state that the rule keeps, and the stages that run before it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from opforge.compiler import Rule
from opforge.optim.options import ParamGroup, is_zero
from opforge.rules.codecs import Codec, Shape, Start, like_parameter


class Slot(NamedTuple):
    """A value that the rule keeps for each parameter from one step to the next."""

    name: str
    """The name of the rule's argument and result, and the key in the state_dict."""
    shape: Shape = like_parameter
    start: Start = 0.0
    codec: Codec | None = None
    """None leaves the choice to the group's options, such as `master_weights`."""
    when: str | None = None
    """A hyperparameter. While that is zero or false, the slot is not made and the rule is called without it."""
    set_by_first_step: bool = False
    """Whether the rule sets it when `step` is 1. Saved state may then lack it, and making it restarts the count."""
    moves_weights: bool = False
    """Whether it moves weights whose gradient is zero. It is then sparse while the gradients are, to know its rows."""
    moment: Literal[1, 2] | None = None
    """Lets `state_bits=8` store it in blocks: 1 if it has a sign and starts at zero, 2 if it is a sum of squares."""

    def is_used(self, group: ParamGroup) -> bool:
        return self.when is None or not (group[self.when] is None or is_zero(group[self.when]))


class Stage(NamedTuple):
    """An earlier run of the rule, which writes nothing and returns sums over each tensor."""

    sums: tuple[str, ...]
    """Their names. Later runs get them as arguments, added up over the shards of a DTensor."""


LinearRule = Callable[..., tuple[Tensor, float, dict[str, Tensor]]]
"""The rule on torch's sparse tensors. It gets what the rule gets but for `param`, and the count before this step.

It changes nothing, and returns what to add to the weights, a factor for that, and the new slots.
"""


def _no_flags(group: ParamGroup) -> Mapping[str, bool]:
    return {}


@dataclass(frozen=True, eq=False)
class Update:
    """The rule gets `param`, `grad`, its slots, hyperparameters and flags, and `step` if it has that argument."""

    name: str
    """Saved in each group, so that another update's state_dict is refused."""
    rule: Rule
    hyperparameters: tuple[str, ...]
    """The group's keys that the rule takes as numbers; `betas` becomes `beta1` and `beta2`."""
    slots: tuple[Slot, ...] = ()
    stages: tuple[Stage, ...] = ()
    flags: Callable[[ParamGroup], Mapping[str, bool]] = _no_flags
    """The arguments that the rule may branch on. It is traced once for each combination."""
    sparse_unless: str | None = None
    """A hyperparameter. While that is zero, a sparse gradient steps only its own rows, and otherwise it is made dense.

    None refuses sparse gradients.
    """
    linear: LinearRule | None = None
    """For a rule that is linear on those rows. With float32 or float64 and no options, it spares gathering them."""
    from_bitsandbytes: Callable[[ParamGroup], ParamGroup | None] | None = None
    """Gets a group that bitsandbytes saved. It returns the settings that this implies, or None for another update's."""
