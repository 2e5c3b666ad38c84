"""The tensor that stands for weights on the host.

It claims to be on the GPU, and has no memory there. A view or a cast of it is another such tensor, and any other
operator runs on a copy that is fetched for it. This all happens below autograd, so the graph, the kernels and the order
of every sum are those of the model in GPU memory. What autograd saves is the stand-in, which backward fetches again.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from opforge import torch_internals
from opforge.optim.offload.parameters.values import Values


class OffloadedTensor(Tensor):
    __torch_function__ = torch_internals.disabled_torch_function

    _contents: Values
    _layout: Tensor
    """The same view of the values, on the meta device."""

    @classmethod
    def of(cls, values: Values, layout: Tensor) -> OffloadedTensor:
        # A view of a parameter shares its version counter, which a tensor made in inference mode cannot have.
        with torch.inference_mode(False):
            self: OffloadedTensor = torch_internals.make_wrapper_subclass(
                cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=values.device
            )
        torch_internals.forbid_address(self)
        self._contents, self._layout = values, layout
        return self

    def _view_of(self, elements: Tensor) -> Tensor:
        elements = elements.view(self.dtype)
        return elements.as_strided(self.shape, self.stride(), elements.storage_offset() + self.storage_offset())

    def _on_gpu(self) -> Tensor:
        return self._view_of(self._contents.on_gpu())

    def on_host(self) -> Tensor:
        """The host's own memory, which the caller may write to."""
        with torch.inference_mode(False):
            return self._view_of(self._contents.for_writing())

    @property
    def data(self) -> Tensor:
        return OffloadedTensor.of(self._contents, self._layout)

    @data.setter
    def data(self, value: Tensor) -> None:
        """`Module.to` assigns this. As with a plain parameter, tensors taken from this one keep the old values."""
        if isinstance(value, OffloadedTensor) and value._contents is self._contents and value._layout is self._layout:
            return
        if not isinstance(self, torch.nn.Parameter) or (value.shape, value.dtype) != (self.shape, self.dtype):
            raise RuntimeError(
                f"offload_parameters keeps these weights as {tuple(self.shape)} of {self.dtype}, so they cannot be "
                f"replaced with {tuple(value.shape)} of {value.dtype}. Convert or resize the model before the call"
            )
        value = value.data
        self._contents = self._contents.successor()
        self.data.copy_(value)

    def data_ptr(self) -> NoReturn:
        raise RuntimeError(
            "offload_parameters has moved these weights to the host, so they have no address on the GPU. "
            "Only torch's own operators can use them: give a custom kernel weight.clone()"
        )

    def tolist(self) -> list[Any]:
        return self.detach().clone().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedTensor(size={tuple(self.shape)}, dtype={self.dtype}, on the host for {self.device})"

    def _as_plain(self, values: Tensor) -> Tensor:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(values, self.requires_grad) if is_parameter else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain(self.on_host()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._as_plain(self.on_host().clone())

    @classmethod
    @torch_internals.disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if composite := torch_internals.composite_kernel(op):
            # Inference mode sends these here whole. `matmul` chooses its kernel by what requires a gradient.
            with torch.overrides.enable_reentrant_dispatch():
                return composite(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"offload_parameters has moved these weights to the host, where {op.name()} cannot work")
        if op.is_view and isinstance(args[0], cls):
            return args[0]._view(op, args[1:], kwargs)
        if op is torch_internals.to_copy_op and args[0]._is_cast_by(**kwargs):
            source, layout = args[0].data, torch.empty_like(args[0]._layout, dtype=kwargs["dtype"])
            return cls.of(source._contents.cast(lambda: op(source._on_gpu(), **kwargs)), layout)
        if written := [each for each in torch_internals.written_arguments(op, args, kwargs) if isinstance(each, cls)]:
            return _write(op, args, kwargs, written)
        args, kwargs = torch_internals.tree_map_only(cls, cls._on_gpu, (args, kwargs))
        return op(*args, **kwargs)

    def _view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        layouts = op(self._layout, *args, **kwargs)
        if not isinstance(layouts, Tensor):
            return [OffloadedTensor.of(self._contents, each) for each in layouts]
        # A stand-in cannot say that its values are yet to be conjugated.
        if layouts.is_conj() or layouts.is_neg():
            return op(self._on_gpu(), *args, **kwargs)
        return OffloadedTensor.of(self._contents, layouts)

    def _is_cast_by(self, dtype: torch.dtype | None = None, device: torch.device | None = None, **others: Any) -> bool:
        keeps_layout = others.get("memory_format") in (None, torch.preserve_format)
        return dtype not in (None, self.dtype) and device in (None, self.device) and keeps_layout


def _write(op: Any, args: Any, kwargs: dict[str, Any], written: list[OffloadedTensor]) -> Any:
    """Run the operator on copies of its own, which then go back to the host."""
    copies = {each._contents: each._contents.on_host().to(each.device, copy=True) for each in written}
    fetched: dict[int, tuple[Tensor, Tensor]] = {}

    def fetch(tensor: OffloadedTensor) -> Tensor:
        plain = tensor._view_of(copies[tensor._contents]) if tensor._contents in copies else tensor._on_gpu()
        fetched[id(plain)] = plain, tensor
        return plain

    plain_args, plain_kwargs = torch_internals.tree_map_only(OffloadedTensor, fetch, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if any(plain.shape != tensor.shape for plain, tensor in fetched.values()):
        raise RuntimeError(f"{op.name()} would resize weights that offload_parameters has moved to the host")
    for values, copy in copies.items():
        values.for_writing().copy_(copy)
    return torch_internals.tree_map_only(Tensor, lambda each: fetched.get(id(each), (each, each))[1], result)


def refuse_offloaded(params: Iterable[Tensor]) -> None:
    """For an optimizer that keeps its state beside the weights."""
    if OffloadedTensor in map(type, params):
        raise ValueError('offload_parameters has moved these weights to the host, so the optimizer needs offload="cpu"')
