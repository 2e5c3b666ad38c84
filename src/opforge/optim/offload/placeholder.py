"""What stands in `.grad` while the gradient is on the host.

If `.grad` were None, we could not see `model.zero_grad()`, and would add the next gradient to one that the user
has discarded. This tensor has no memory. It adds, zeroes and gives its norm in place, and for anything else it
fetches the gradient, or refuses.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from opforge.optim.offload.parking import Bay, Parking

NO_GRAD_SCALER = "offload_gradients cannot be used with GradScaler: train in bfloat16, or leave it out"

_aten = torch.ops.aten


class ParkedGradient(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    parking: Parking
    _bay: Bay
    _ticket: int
    _param: weakref.ref[Tensor]

    @classmethod
    def of(cls, param: weakref.ref[Tensor], parking: Parking, bay: Bay) -> ParkedGradient:
        host = bay.host
        self: ParkedGradient = Tensor._make_wrapper_subclass(
            cls, host.shape, strides=host.stride(), dtype=host.dtype, device=parking.link.device
        )
        self.parking, self._bay, self._ticket, self._param = parking, bay, bay.ticket, param
        return self

    @property
    def bay(self) -> Bay:
        if self._ticket != self._bay.ticket:
            raise RuntimeError("offload_gradients has reused this gradient's memory: to keep one, use grad.clone()")
        return self._bay

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """As in `grad.data = grad.data / 2`, and in `Module.to`."""
        param = self._param()
        if param is not None and isinstance(param.grad, ParkedGradient) and param.grad.bay is self.bay:
            param.grad = value.detach()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ParkedGradient(size={tuple(self.shape)}, dtype={self.dtype}, on the host for {self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in _IN_PLACE and (result := _IN_PLACE[op](*args, **(kwargs or {}))) is not NotImplemented:
            return result
        if "_amp_foreach" in op.name():
            raise RuntimeError(NO_GRAD_SCALER)
        if op.namespace != "aten" or op.is_view or torch.Tag.inplace_view in op.tags:
            # A write through the result would be lost.
            raise RuntimeError(
                f"offload_gradients has moved this gradient to the host, where {op.name()} cannot reach it. "
                'Use grad.clone(), or offload="cpu" alone'
            )
        return _on_fetched(op, args, kwargs or {})


def _on_fetched(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    warnings.warn(
        f"opforge: {op.name()} needs a gradient that offload_gradients has moved to the host, so it is copied back, "
        "which is slow. Clip with the optimizer's max_grad_norm only (set the Trainer's to 0)",
        stacklevel=1,
    )
    fetched: dict[Bay, Tensor] = {}
    owners: dict[int, Tensor] = {}

    def fetch(gradient: ParkedGradient) -> Tensor:
        if gradient.bay not in fetched:
            fetched[gradient.bay] = gradient.parking.fetch(gradient.bay)
        owners[id(fetched[gradient.bay])] = gradient
        return fetched[gradient.bay]

    real_args, real_kwargs = tree_map_only(ParkedGradient, fetch, (args, kwargs))
    result = op(*real_args, **real_kwargs)
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    for gradient in tree_flatten(written)[0]:
        if isinstance(gradient, ParkedGradient):
            if fetched[gradient.bay].shape != gradient.shape:
                raise RuntimeError(f"{op.name()} would resize a gradient that offload_gradients has moved to the host")
            gradient.parking.deposit(gradient.bay, fetched[gradient.bay], adds=False)
    return tree_map_only(Tensor, lambda tensor: owners.get(id(tensor), tensor), result)


def _alias(self: ParkedGradient) -> Tensor:
    return ParkedGradient.of(self._param, self.parking, self.bay)


def _add(self: Tensor, other: Any, *, alpha: float = 1) -> Any:
    """How autograd accumulates."""
    if not isinstance(self, ParkedGradient) or type(other) is not Tensor or alpha != 1 or other.is_sparse:
        return NotImplemented
    if (other.shape, other.dtype, other.device) != (self.shape, self.dtype, self.device):
        return NotImplemented
    own = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device=self.device).copy_(other)
    self.parking.deposit(self.bay, own, adds=True)
    return self


def _zero(self: ParkedGradient) -> Tensor:
    self.bay.is_zero = True
    return self


def _zero_all(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.zero_()


def _norm(self: ParkedGradient, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if ord != 2 or dim is not None or keepdim:
        return NotImplemented
    return self.parking.read(self.bay).sqrt().to(dtype or self.dtype)


def _copy_to_host(self: ParkedGradient, *, device: torch.device | None = None, **options: Any) -> Any:
    """Lightning moves the model to the CPU when it is done."""
    if device is None or device.type != "cpu":
        return NotImplemented
    self.parking.read(self.bay)
    self.parking.link.current().mark().synchronize()
    return _aten._to_copy.default(self.bay.host, **options)


def _multiply(self: Tensor, factor: Any) -> Any:
    """The Trainer clips on every step, if only to infinity."""
    is_plain = type(factor) is Tensor and not factor.dim()
    return self if is_plain and factor.item() == 1 else NotImplemented


_IN_PLACE: dict[object, Callable[..., Any]] = {
    _aten.detach.default: _alias,
    _aten.alias.default: _alias,
    _aten.add_.Tensor: _add,
    _aten.zero_.default: _zero,
    _aten._foreach_zero_.default: _zero_all,
    _aten.linalg_vector_norm.default: _norm,
    _aten._to_copy.default: _copy_to_host,
    _aten.mul_.Tensor: _multiply,
}
