"""The tensor in `.grad` while the gradient is on the host.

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

from opforge import torch_internals
from opforge.optim.offload.gradients.transfer import GradientBuffer, GradientOffloader

NO_GRAD_SCALER = (
    "offload_gradients cannot be used with GradScaler, and neither can offload_parameters, which implies it: "
    "train in bfloat16, or leave it out"
)

_aten = torch.ops.aten


class OffloadedGradient(Tensor):
    __torch_function__ = torch_internals.disabled_torch_function

    offloader: GradientOffloader
    _buffer: GradientBuffer
    _generation: int
    _param: weakref.ref[Tensor]

    @classmethod
    def of(cls, param: weakref.ref[Tensor], offloader: GradientOffloader, buffer: GradientBuffer) -> OffloadedGradient:
        host = buffer.host
        self: OffloadedGradient = torch_internals.make_wrapper_subclass(
            cls, host.shape, strides=host.stride(), dtype=host.dtype, device=offloader.gpu.device
        )
        self.offloader, self._buffer, self._generation, self._param = offloader, buffer, buffer.generation, param
        return self

    @property
    def buffer(self) -> GradientBuffer:
        if self._generation != self._buffer.generation:
            raise RuntimeError("offload_gradients has reused this gradient's memory: to keep one, use grad.clone()")
        return self._buffer

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """As in `grad.data = grad.data / 2`, and in `Module.to`."""
        param = self._param()
        if param is None or not isinstance(param.grad, OffloadedGradient) or param.grad.buffer is not self.buffer:
            return
        if value.device == param.device:
            param.grad = value.detach()
        else:
            # `model.cpu()` cannot move the weights of `offload_parameters`, so their gradients stay too.
            self._enqueue(value.detach(), adds=False)

    def _enqueue(self, values: Tensor, adds: bool) -> None:
        own = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device=self.device).copy_(values)
        self.offloader.enqueue(self.buffer, own, adds)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedGradient(size={tuple(self.shape)}, dtype={self.dtype}, on the host for {self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in _IN_PLACE and (result := _IN_PLACE[op](*args, **(kwargs or {}))) is not NotImplemented:
            return result
        if torch_internals.is_grad_scaler_op(op):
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
    fetched: dict[GradientBuffer, Tensor] = {}
    owners: dict[int, Tensor] = {}

    def fetch(gradient: OffloadedGradient) -> Tensor:
        if gradient.buffer not in fetched:
            fetched[gradient.buffer] = gradient.offloader.fetch(gradient.buffer)
        owners[id(fetched[gradient.buffer])] = gradient
        return fetched[gradient.buffer]

    real_args, real_kwargs = torch_internals.tree_map_only(OffloadedGradient, fetch, (args, kwargs))
    result = op(*real_args, **real_kwargs)
    for gradient in torch_internals.written_arguments(op, args, kwargs):
        if isinstance(gradient, OffloadedGradient):
            if fetched[gradient.buffer].shape != gradient.shape:
                raise RuntimeError(f"{op.name()} would resize a gradient that offload_gradients has moved to the host")
            gradient.offloader.enqueue(gradient.buffer, fetched[gradient.buffer], adds=False)
    return torch_internals.tree_map_only(Tensor, lambda tensor: owners.get(id(tensor), tensor), result)


def _alias(self: OffloadedGradient) -> Tensor:
    return OffloadedGradient.of(self._param, self.offloader, self.buffer)


def _add(self: Tensor, other: Any, *, alpha: float = 1) -> Any:
    """How autograd accumulates."""
    if not isinstance(self, OffloadedGradient) or type(other) is not Tensor or alpha != 1 or other.is_sparse:
        return NotImplemented
    if (other.shape, other.dtype, other.device) != (self.shape, self.dtype, self.device):
        return NotImplemented
    self._enqueue(other, adds=True)
    return self


def _zero(self: OffloadedGradient) -> Tensor:
    self.buffer.is_zero = True
    return self


def _zero_all(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.zero_()


def _norm(self: OffloadedGradient, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if ord != 2 or dim is not None or keepdim:
        return NotImplemented
    return self.offloader.read(self.buffer).sqrt().to(dtype or self.dtype)


def _copy_to_host(self: OffloadedGradient, *, device: torch.device | None = None, **options: Any) -> Any:
    """Lightning moves the model to the CPU when it is done."""
    if device is None or device.type != "cpu":
        return NotImplemented
    self.offloader.read(self.buffer)
    self.offloader.gpu.current_stream().record_event().synchronize()
    return torch_internals.to_copy_op(self.buffer.host, **options)


def _multiply(self: Tensor, factor: Any) -> Any:
    """The Trainer clips on every step, if only to infinity."""
    is_plain = type(factor) is Tensor and not factor.dim()
    return self if is_plain and factor.item() == 1 else NotImplemented


_IN_PLACE: dict[object, Callable[..., Any]] = {
    _aten.detach.default: _alias,
    _aten.alias.default: _alias,
    _aten.add_.Tensor: _add,
    _aten.zero_.default: _zero,
    torch_internals.foreach_zero_op: _zero_all,
    _aten.linalg_vector_norm.default: _norm,
    torch_internals.to_copy_op: _copy_to_host,
    _aten.mul_.Tensor: _multiply,
}
