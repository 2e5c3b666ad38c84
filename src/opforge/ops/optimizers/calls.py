"""What the optimizer ops share: ids, cached call sites, and the shapes of their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from torch import Tensor

from opforge.compiler import Graph, elementwise
from opforge.host import signals
from opforge.ops.opaque import untraced
from opforge.scalars import check_number
from opforge.tensors import require_memory
from opforge.workspace import Workspace, writing_to

Setting = TypeVar("Setting")

_COPY_CHUNK = 1 << 22
CONVERSION_ERRORS = (RuntimeError, TypeError, ValueError)
"""What Python and torch raise for a number that is none."""


class OptimizerTable(dict[int, Setting]):
    """What `create_*` was told, by optimizer id."""

    def __init__(self, op: str) -> None:
        super().__init__()
        self._op = op

    def __missing__(self, optimizer_id: int) -> NoReturn:
        raise ValueError(f"{self._op}: unknown optimizer id {optimizer_id!r}: never created, or destroyed")

    def require(self, optimizer_id: int) -> Setting:
        return self[optimizer_id]

    def destroy(self, optimizer_id: int) -> int:
        """Uses no global, because `__del__` may call it while Python shuts down."""
        self.pop(optimizer_id, None)
        return 0


def check_numbers(op: str, **settings: object) -> None:
    """The updates call this only after an error: on a small tensor, checking first would show in their time."""
    for name, value in settings.items():
        try:
            check_number(f"{op}: {name}", value)
        except TypeError as error:
            raise error from None


def update_lists(graph: Graph, lists: Sequence[Sequence[Tensor]], scalars: tuple[float, ...]) -> None:
    """A multi-tensor call, whose lists are the gradients, the parameters and then the state."""
    if len(lists) != len(graph.tensors):
        _refuse_lists(graph, lists)
    count = len(lists[0])
    operands: list[Tensor] = []
    for tensors in lists:
        if len(tensors) != count:
            _refuse_lists(graph, lists)
        operands += tensors
    if count == 1:
        operands[0], operands[1] = operands[1], operands[0]
        elementwise(graph.name, operands, (graph,), scalars)
    elif count:
        operands[:count], operands[count : 2 * count] = lists[1], lists[0]
        # A plan for several entries holds their addresses, so each list needs its own.
        elementwise(graph.name, operands, (id(operands[-1]), graph), scalars)


def _refuse_lists(graph: Graph, lists: Sequence[Sequence[Tensor]]) -> NoReturn:
    first, second, *state = graph.tensors
    wanted, lengths = ", ".join((second, first, *state)), [len(tensors) for tensors in lists]
    raise ValueError(f"{graph.name}: expected lists of one length for {wanted}; got lengths {lengths}")


def with_copy(op: str, tensors: tuple[Tensor, ...], copy: Tensor | None) -> tuple[Tensor, ...]:
    """A parameter, its gradient and its state, and the destination for a copy of the new weights if there is one."""
    return tensors if copy is None else (*tensors, shaped_like(op, tensors[0], copy))


@untraced
def shaped_like(op: str, param: Tensor, copy: Tensor) -> Tensor:
    """The destination for a copy of the new weights, which only has to have as many elements."""
    if not isinstance(copy, Tensor) or not copy.is_floating_point():
        raise TypeError(f"{op}: the copy of the parameters must be a floating-point tensor")
    if copy.shape == param.shape:
        return copy
    if copy.numel() != param.numel() or not copy.is_contiguous():
        raise ValueError(
            f"{op}: sizes must match, but the copy has shape {tuple(copy.shape)} "
            f"and param has shape {tuple(param.shape)}"
        )
    return copy.view(param.shape)


def copying(op: str, update: Callable[..., int], param_index: int) -> Callable[..., int]:
    """Make the `*_update_copy` of DeepSpeed up to 0.14.2, whose last argument is usually on the GPU."""

    @untraced
    def update_copy(*arguments: Any) -> int:
        *rest, copy = arguments
        param = rest[param_index]
        copy = shaped_like(op, param, copy)
        if copy.device == param.device:
            return update(*rest, copy=copy)
        if 0 in (stride for size, stride in zip(copy.shape, copy.stride(), strict=True) if size > 1):
            raise ValueError(f"{op}: the copy of the parameters overlaps itself in memory")
        require_memory(f"{op}: the copy of the parameters", copy)
        (workspace := Workspace()).set_aside(param.device, min(param.numel(), _COPY_CHUNK) * copy.element_size())
        with signals.Deferred():
            update(*rest)
            workspace.release()
            with writing_to([copy]):
                _copy_to_device(param, copy)
        return 0

    return update_copy


def _copy_to_device(param: Tensor, copy: Tensor) -> None:
    """In pieces, because torch converts the dtype in a temporary as large as what it copies."""
    if not (param.is_contiguous() and copy.is_contiguous()):
        copy.detach().copy_(param.detach())
        return
    sources, targets = (tensor.detach().view(-1).split(_COPY_CHUNK) for tensor in (param, copy))
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


def check_adam_scalars(op: str, step: int, beta1: float, beta2: float, bias_correction: bool) -> None:
    """Refuse what would make the bias correction divide by zero, and every weight NaN."""
    if bias_correction and not (step >= 1 and 0.0 <= beta1 < 1.0 and 0.0 <= beta2 < 1.0):
        raise ValueError(
            f"{op}: step must be at least 1 and betas in [0, 1), got step={step}, betas=({beta1}, {beta2})"
        )
