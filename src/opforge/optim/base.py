"""The interface of `torch.optim.Optimizer`, for any declared update."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.optim import Optimizer

from opforge.host import signals
from opforge.optim import checkpoints, options
from opforge.optim.offload import Offload
from opforge.optim.offload.host_state import plain_states
from opforge.optim.offload.parameters.placeholder import refuse_offloaded
from opforge.optim.offload.settings import wants_offload
from opforge.optim.options import OFF, OPTIONS, PLACEMENT, Options, ParamGroup
from opforge.optim.state import StepCounts, state_device, state_spec
from opforge.optim.state_keeper import Target
from opforge.optim.step_plan import StepPlanner
from opforge.optim.updates import Slot, Update
from opforge.torch_internals import declare_unscaling, disable_dynamo, has_mode, outside_modes

Params = Iterable[Tensor] | Iterable[ParamGroup] | Iterable[tuple[str, Tensor]]
Loss = TypeVar("Loss")
_OUR_KEYS = {*OFF, "opforge_rule", "opforge_format"}
_HAS_STATE_DICT_HOOKS = hasattr(Optimizer, "register_load_state_dict_pre_hook")
"""From torch 2.1 on."""


class CompiledOptimizer(Optimizer):
    """A subclass declares its `_update`, and its constructor passes the defaults of its groups.

    Attributes:
        grad_norm: With `max_grad_norm`, the norm of the last step's gradients before clipping.
        step_skipped: Whether the last step was left out because its gradients were not finite.
    """

    _update: ClassVar[Update]

    _offload_gradients: bool | None = None
    """None without any offload."""
    _offload: Offload | None = None
    _inherits_limit = True
    """Whether a new group takes `max_grad_norm` from the others, where it may have changed, or from the defaults."""

    grad_norm: Tensor | None
    step_skipped: Tensor

    def __init__(self, params: Params, defaults: ParamGroup, own_options: Options) -> None:
        if unknown := sorted(own_options.keys() - {*OPTIONS, *PLACEMENT}):
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}")
        stored: ParamGroup = {name: value for name, value in own_options.items() if name in OPTIONS}
        if wants_offload(type(self).__name__, self._update, own_options):
            self._offload_gradients = bool(own_options.get("offload_gradients"))
            stored |= {} if options.is_8_bit(stored) else {"master_weights": True}
        # DeepSpeed passes an Adagrad's defaults on to torch's class, which would refuse our keys.
        defaults = defaults | {name: value for name, value in stored.items() if value != OPTIONS[name]}
        options.check_group(OFF | defaults, list(defaults))
        self._reset()
        self._inherits_limit = "max_grad_norm" not in defaults
        # Not the constructor of torch's class: its arguments differ between releases.
        Optimizer.__init__(self, params, defaults)
        self._inherits_limit = True

    def _reset(self) -> None:
        """Reset all that is derived from the state and the groups."""
        # The offload outlives a load, because the state that it has allocated may be loaded again.
        if self._offload_gradients is not None and not self._offload:
            self._offload = Offload(self._offload_gradients, weakref.WeakMethod(self._lacking_bytes))
        self._warn_once = _warning_once(type(self).__name__)
        self._planner = StepPlanner(self._update, self._offload, self._warn_once)
        self._group_keys = {*_OUR_KEYS, *self._update.hyperparameters}
        self.grad_norm = None
        with outside_modes():
            self.step_skipped = self._not_skipped = torch.tensor(False, device="cpu")

    def add_param_group(self, param_group: ParamGroup) -> None:
        self._complete_groups()
        if isinstance(param_group, dict) and self.param_groups and self._inherits_limit:
            param_group.setdefault("max_grad_norm", options.common_max_grad_norm(self.param_groups))
        Optimizer.add_param_group(self, param_group)
        group = self.param_groups.pop()
        self._label(group, OFF)
        if ignored := [name for name in PLACEMENT if name in group]:
            self._warn_once(f"{ignored[0]!r} in a parameter group has no effect: it is a keyword of the optimizer")
        if self._offload:
            self._offload.check(group)
        else:
            refuse_offloaded(group["params"])
        options.check_group(group, list(self.defaults))
        options.check_parameters(group)
        options.common_max_grad_norm([*self.param_groups, group])
        self.param_groups.append(group)
        self._planner.keeper.remember(group["params"])
        if self._offload:
            self._offload.add_hooks(group["params"])

    def _complete_groups(self) -> None:
        """Give the keys that they lack to groups that have been put into `param_groups` by hand."""
        for group in self.param_groups:
            if not self._group_keys <= group.keys():
                self._complete(group)

    def _complete(self, group: ParamGroup) -> None:
        limits = [each["max_grad_norm"] for each in self.param_groups if each.keys() >= _OUR_KEYS]
        if limits and group.get("max_grad_norm", default := self.defaults.get("max_grad_norm")) == default:
            group["max_grad_norm"] = limits[0]
        if not isinstance(params := group["params"], list):
            group["params"] = [params] if isinstance(params, Tensor) else list(params)
        self._label(group, OFF | self.defaults)

    def _label(self, group: ParamGroup, defaults: ParamGroup) -> None:
        group.update(defaults | group)
        group.update(opforge_rule=self._update.name, opforge_format=options.format_of(group))

    def state_dict(self) -> dict[str, Any]:
        self._planner.check_intact()
        self._complete_groups()

        def finish(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            with outside_modes(self._parameters()):
                return checkpoints.to_save(plain_states(saved), self.param_groups, self._update)

        if not _HAS_STATE_DICT_HOOKS:
            return finish(self, Optimizer.state_dict(self))
        # As the first hook, so that the user's own hooks see what is saved.
        with self.register_state_dict_post_hook(finish, prepend=True):
            return Optimizer.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def convert(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            known = tuple(_declared_slots(CompiledOptimizer))
            with outside_modes(self._parameters()), torch.inference_mode(False), torch.no_grad():
                loaded = checkpoints.convert(saved, self.param_groups, self._update, known, bool(self._offload))
            for note in (*loaded.notes, *self._reinterpreted(saved["param_groups"])):
                warnings.warn(f"{type(self).__name__}: {note}", stacklevel=2)
            return loaded.state_dict

        self._complete_groups()
        if not _HAS_STATE_DICT_HOOKS:
            Optimizer.load_state_dict(self, convert(self, state_dict))
            return
        # As the last hook, so that the user's own hooks see the dict as it was saved.
        with self.register_load_state_dict_pre_hook(convert):
            Optimizer.load_state_dict(self, state_dict)

    def _reinterpreted(self, saved_groups: list[ParamGroup]) -> list[str]:
        """What a subclass will make of saved groups that their writer did not mean."""
        return []

    def _parameters(self) -> Iterator[Tensor]:
        for group in self.param_groups:
            yield from group["params"]

    def __getstate__(self) -> dict[str, Any]:
        self._planner.check_intact()
        own = {"_offload_gradients": self._offload_gradients} if self._offload else {}
        return Optimizer.__getstate__(self) | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        with signals.Deferred():
            Optimizer.__setstate__(self, state)
            counts = StepCounts()
            for key, value in self.state.items():
                if isinstance(value, checkpoints.Converted):
                    self.state[key] = value.state
                elif isinstance(key, Tensor) and value and value.get("step") is not None:
                    # Release 0.1.0 pickled the counts as views of one buffer for all.
                    with outside_modes([key]), torch.inference_mode(False):
                        value["step"] = counts.new(
                            value["step"], state_device(key, self._offload_gradients is not None)
                        )
            self._reset()
            self._planner.keeper.remember(self._parameters())
            if self._offload:
                self._offload.resume(self.param_groups, self.state)

    def _unscales(self) -> bool:
        """Whether GradScaler is to leave the unscaling to us. Only where needed: Lightning then refuses to clip."""
        self._complete_groups()
        return any(
            group["max_grad_norm"] is not None
            or group.get("fused")
            or (
                (group["master_weights"] or group.get("state_bits"))
                and any(param.dtype == torch.float16 for param in group["params"])
            )
            for group in self.param_groups
        )

    @staticmethod
    def profile_hook_step(func: Callable[..., Loss]) -> Callable[..., Loss]:
        """torch wraps each class's `step` with this, to run the hooks. So this sees their errors too."""
        with_hooks = Optimizer.profile_hook_step(func)

        @functools.wraps(with_hooks)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Loss:
            try:
                return with_hooks(self, *args, **kwargs)
            except BaseException:
                # GradScaler removes these only after a step that returns, and would multiply the next scale by this.
                if vars(self).keys() >= {"grad_scale", "found_inf"}:
                    del vars(self)["grad_scale"], vars(self)["found_inf"]
                raise

        return step

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Update every parameter that has a gradient. An error leaves everything as it was."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @disable_dynamo
    def _step(self) -> None:
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        planner = self._planner
        last = planner.decision
        try:
            self._complete_groups()
            if has_mode():
                with outside_modes(self._parameters()):
                    planner.step(self.param_groups, self.state, grad_scale, found_inf)
            else:
                planner.step(self.param_groups, self.state, grad_scale, found_inf)
        finally:
            # Also when Ctrl-C has waited for the step to end.
            if (decision := planner.decision) is not last:
                self.grad_norm = decision.grad_norm if decision else None
                self.step_skipped = decision.skipped if decision else self._not_skipped

    def _create_state(self) -> None:
        """Make every parameter's state now, and not in its first step."""
        keeper = self._planner.keeper
        with outside_modes(self._parameters()), keeper.transaction(self.state):
            for group in self.param_groups:
                for param in group["params"]:
                    target = Target(state_spec(self._update.slots, group, param.dtype), group, param.device)
                    keeper.apply(self.state, param, target, keeper.plan(self.state, param, target))

    def _lacking_bytes(self, params: Container[Tensor]) -> int:
        return sum(
            state_spec(self._update.slots, group, param.dtype).lacking_bytes(self.state.get(param) or {}, param)
            for group in self.param_groups
            for param in group["params"]
            if param in params
        )


declare_unscaling(CompiledOptimizer, CompiledOptimizer._unscales)


def _declared_slots(cls: type[CompiledOptimizer]) -> Iterator[Slot]:
    """The slots of every subclass. A state_dict of torch's shows only by these names which optimizer it is for."""
    for subclass in cls.__subclasses__():
        if "_update" in vars(subclass):
            yield from subclass._update.slots
        yield from _declared_slots(subclass)


def _warning_once(optimizer: str) -> Callable[[str], None]:
    warned: set[str] = set()

    def warn(message: str) -> None:
        if message not in warned:
            warnings.warn(f"{optimizer}: {message}", stacklevel=2)
            warned.add(message)

    return warn
