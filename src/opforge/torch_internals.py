"""Every private name of torch's that opforge uses.

Each is looked up once, here. Where this torch lacks one, a public equivalent takes its place or, if there is none,
calling it raises an error that names the feature.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import importlib
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def find(path: str, fallback: Any) -> Any:
    """`path` is "module:attribute", and the attribute may have dots."""
    module, _, attribute = path.partition(":")
    try:
        return operator.attrgetter(attribute)(importlib.import_module(module))
    # Up to torch 2.1, `torch.backends` answers an unknown name with an AssertionError.
    except (AssertionError, AttributeError, ImportError):
        return fallback


def _missing(name: str, feature: str) -> RuntimeError:
    return RuntimeError(
        f"{feature} needs {name}, which torch {torch.__version__} does not have: upgrade opforge, or use another torch"
    )


def require(path: str, feature: str) -> Any:
    """The function, or one that raises when it is called, so that the other features still work."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise _missing(path.replace(":", "."), feature)

    return find(path, refuse)


# Autograd and autocast


def _write_nothing(tensor: Tensor) -> None:
    """An empty view shares the tensor's version counter."""
    tensor.detach().as_strided((0,), (1,)).zero_()


_increment_version = find("torch._C:_increment_version", _write_nothing)


def _mark_each_changed(tensors: Sequence[Tensor]) -> None:
    # A loop that runs no Python for each tensor.
    collections.deque(map(_increment_version, itertools.filterfalse(Tensor.is_inference, tensors)), maxlen=0)


def _version_counter() -> Callable[[Sequence[Tensor]], None]:
    try:
        torch._C._increment_version([])
    except (AttributeError, RuntimeError, TypeError):
        # Older releases take one tensor at a time.
        return _mark_each_changed
    return torch._C._increment_version


mark_changed = _version_counter()
"""Tell autograd about a write that it could not see."""

is_forward_grad_enabled: Callable[[], bool] = require(
    "torch._C:_is_fwd_grad_enabled", "dropout in DeepSpeed's transformer layer"
)
current_backward_id: Callable[[], int] = require("torch._C:_current_graph_task_id", "offload_gradients")
"""-1 outside a backward pass."""
current_autograd_node: Callable[[], object] = require("torch._C:_current_autograd_node", "offload_gradients")
call_after_backward: Callable[[Callable[[], None]], None] = require(
    "torch.autograd:Variable._execution_engine.queue_callback", "offload_gradients"
)


@contextlib.contextmanager
def _autocast_disabled() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


may_autocast: Callable[[], bool] = find("torch._C:_is_any_autocast_enabled", lambda: True)
_DisableAutocast = find("torch._C:_DisableAutocast", None)
autocast_disabled: Callable[[], contextlib.AbstractContextManager[None]] = (
    _DisableAutocast if hasattr(_DisableAutocast, "__enter__") else _autocast_disabled
)


class _Computed:
    """A property that an instance may still override."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type) -> object:
        return self if instance is None else self._function(instance)


def declare_unscaling(optimizer_class: Any, unscales: Callable[[Any], bool]) -> None:
    """Where true, GradScaler sets `grad_scale` and `found_inf` on the optimizer. Elsewhere it unscales and skips."""
    optimizer_class._step_supports_amp_scaling = _Computed(unscales)


is_symbolic_zero: Callable[[Tensor], bool] = find("torch:Tensor._is_zerotensor", lambda tensor: False)
"""Autograd keeps some gradients, such as that of `sgn`, as zeros that have no memory."""


# Modes

has_dispatch_mode: Callable[[], object] = find("torch._C:_len_torch_dispatch_stack", lambda: True)
"""Whether something, such as a counter of operations, may be watching torch's operators."""
_dispatch_modes = find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
_FakeMode = find("torch._subclasses.fake_tensor:FakeTensorMode", ())
_function_modes: Callable[[], int] = find("torch._C:_len_torch_function_stack", lambda: 0)
_pop_function_mode = require("torch.overrides:_pop_mode_temporarily", "a call under a torch function mode")
_pop_dispatch_modes = require("torch.utils._python_dispatch:_disable_current_modes", "a call under a dispatch mode")
_is_fake = find("torch._subclasses.fake_tensor:is_fake", lambda tensor: False)
_NO_MODE = contextlib.nullcontext()


as_plain_tensors = find("torch._C:DisableTorchFunctionSubclass", contextlib.nullcontext)
"""A context in which subclasses' `__torch_function__` is skipped, for speed."""


def has_mode() -> bool:
    return bool(has_dispatch_mode() or _function_modes())


def has_fake_mode() -> bool:
    return bool(has_dispatch_mode()) and any(isinstance(mode, _FakeMode) for mode in _dispatch_modes())


def outside_modes(operands: Iterable[object] = ()) -> contextlib.AbstractContextManager[None]:
    """Keep fake tensors, a default device and other modes away from the tensors that we make and compute with.

    Dispatch modes stay if any of the operands is fake, since it means nothing without its mode.
    """
    return _modes_popped(operands) if has_dispatch_mode() or _function_modes() else _NO_MODE


@contextlib.contextmanager
def _modes_popped(operands: Iterable[object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(_function_modes()):
            stack.enter_context(_pop_function_mode())
        if has_dispatch_mode() and not any(map(_is_fake, operands)):
            stack.enter_context(_pop_dispatch_modes())
        yield


# torch.compile

_disable_dynamo = find("torch._compile:_disable_dynamo", None)


def disable_dynamo(function: Function) -> Function:
    """`torch.compiler.disable`, but dynamo, which takes seconds to import, is imported only at the first call."""
    disabled: Function = (_disable_dynamo or _disable_once_imported)(function)
    return disabled


def _disable_once_imported(function: Callable[..., Any]) -> Any:
    disabled = functools.cache(lambda: sys.modules["torch._dynamo"].disable(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled() if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


set_frame_hook: Callable[[object], object] = find("torch._C:_dynamo.eval_frame.set_eval_frame", lambda hook: None)
"""Replace the function by which torch.compile takes over Python's frames, and return the old one.

With None for the length of a call, it does what `torch.compiler.disable` does, in far less time and without dynamo.
"""


_TensorGuards = require("torch._C:_dynamo.guards.TensorGuards", "comparing layouts")


def _layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """torch.compile's test of whether its arguments have these tensors' types, dtypes, devices, sizes and strides."""
    # torch 2.0 reads the last of these, and later releases the others.
    all_static = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None, "dynamic_shapes": False}
    test: Callable[..., bool] = _TensorGuards(*tensors, **all_static).check
    return test


@functools.cache
def _guards_work() -> bool:
    sample = torch.empty(3, 2, dtype=torch.float32, device="cpu")[1:]
    try:
        others = sample.t(), sample[:1], sample.view(torch.int32), sample.to("meta"), negated_view(sample), None
        is_like = _layout_guard([sample])
        return is_like(sample.clone()) and not any(map(is_like, others))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def same_layouts(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """`_layout_guard`, if it has passed a trial."""
    return _layout_guard(tensors) if _guards_work() else None


_empty_strided = {type: find(f"torch._C:_dynamo.guards._empty_strided_{type}", None) for type in ("cpu", "cuda")}


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device, quick: bool = True
) -> Callable[[], Tensor]:
    """If `quick`, this skips the modes and, with what torch.compile's own code calls, most of `torch.empty`'s time."""
    function = _empty_strided.get(device.type) if quick else None
    if function and (device.type == "cpu" or _gpu_count() == 1):
        return functools.partial(function, shape, strides, dtype)

    def allocate() -> Tensor:
        if function and _current_gpu() == device.index:
            tensor: Tensor = function(shape, strides, dtype)
            return tensor
        with outside_modes() if quick else _NO_MODE:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


_gpu_count = functools.cache(torch.cuda.device_count)
_current_gpu = find("torch._C:_cuda_getDevice", torch.cuda.current_device)


def uncompiled(function: object) -> Callable[..., Any] | None:
    """What `torch.compile` made this function from, or None if it did not make it."""
    return getattr(function, "_torchdynamo_orig_callable", None)


# The host stub

lazy_clone: Callable[[Tensor], Tensor | None] = find("torch:_lazy_clone", lambda tensor: None)
"""A clone that shares its memory until either is written to, or None in a torch that has no such tensors."""
negated_view: Callable[[Tensor], Tensor] = require("torch:_neg_view", "the host stub")


def address_of_impl(tensor_or_storage: Any) -> int:
    return int(tensor_or_storage._cdata)


_storage_use_count = find("torch._C:_storage_Use_Count", None)


def storage_users(tensor: Tensor) -> int | None:
    """A count that is one higher for each tensor that shares this one's memory, or None if this torch cannot tell."""
    return int(_storage_use_count(address_of_impl(tensor.untyped_storage()))) if _storage_use_count else None


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table, which follows later assignments."""
    return module._parameters


def version(tensor: Tensor) -> int:
    return int(tensor._version)


# Operators and streams


def aten_operator(name: str, feature: str) -> Any:
    return require(f"torch:ops.aten.{name}.default", feature)


def parameters_of(aten_operator: Any) -> list[str]:
    """Their names, or none if this torch lacks the operator."""
    return [each.name for each in aten_operator._schema.arguments] if hasattr(aten_operator, "_schema") else []


chosen_attention_kernel: Callable[..., int | None] = find("torch:_fused_sdp_choice", lambda *arguments: None)


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor], non_blocking: bool = False) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=non_blocking)


def _add_each(targets: Sequence[Tensor], terms: Sequence[Tensor] | float) -> None:
    for number, target in enumerate(targets):
        target.add_(terms[number] if isinstance(terms, Sequence) else terms)


def _copy_as(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.view(*shape).clone()


def _public_stream_handle(device_index: int) -> int:
    return int(torch.cuda.current_stream(device_index).cuda_stream)


foreach_copy: Callable[..., None] = find("torch:_foreach_copy_", _copy_each)
foreach_add: Callable[[list[Tensor], list[Tensor] | float], None] = find("torch:_foreach_add_", _add_each)
untracked_view: Callable[[Tensor, Sequence[int]], Tensor] = find("torch:ops.aten._unsafe_view.default", _copy_as)
"""The tensor in another shape, which autograd does not take for a view. The original must not be used again."""
current_stream_handle: Callable[[int], int] = find("torch._C:_cuda_getCurrentRawStream", _public_stream_handle)
flatten_dense_tensors: Callable[[Sequence[Tensor]], Tensor] = require(
    "torch._utils:_flatten_dense_tensors", "the utils op"
)
unflatten_dense_tensors: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]] = require(
    "torch._utils:_unflatten_dense_tensors", "the utils op"
)


# Tensor subclasses

disabled_torch_function = require("torch._C:_disabled_torch_function_impl", "offload_gradients")
make_wrapper_subclass = require("torch:Tensor._make_wrapper_subclass", "offload_gradients")
tree_map_only = require("torch.utils._pytree:tree_map_only", "offload_gradients")
to_copy_op = require("torch:ops.aten._to_copy.default", "offload_gradients")
foreach_zero_op = require("torch:ops.aten._foreach_zero_.default", "offload_gradients")
_tree_flatten = require("torch.utils._pytree:tree_flatten", "offload_gradients")


forbid_address: Callable[[Tensor], None] = find("torch._C:_set_throw_on_mutable_data_ptr", lambda tensor: None)
"""Make a C++ extension raise an error, where it would get a null pointer."""
after_state_dict = require("torch.nn:Module._register_state_dict_hook", "offload_parameters")
_swap_tensors = require("torch.utils:swap_tensors", "offload_parameters")
_use_count: Callable[[Tensor], int] = require("torch:Tensor._use_count", "offload_parameters")
_has_kernel = require("torch._C:_dispatch_has_kernel_for_dispatch_key", "offload_parameters")


@functools.cache
def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """torch's definition of an operator in terms of others, if that is the only one."""
    has = functools.partial(_has_kernel, op.name())
    if not has("CompositeImplicitAutograd") or has("CPU") or has("ADInplaceOrView"):
        return None
    return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def can_replace_in_place(param: Tensor) -> bool:
    """Not while a weak reference, a view or an autograd graph refers to it."""
    return not weakref.getweakrefcount(param) and _use_count(param) == 1


def replace_in_place(param: Tensor, new: Tensor) -> None:
    """Make the object `param` the tensor `new`. It keeps its attributes and its hooks."""
    vars(new).update(vars(param) | vars(new))
    _swap_tensors(param, new)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            # Assigning the table registers it with autograd, for the new tensor.
            setattr(param, name, hooks)


def is_grad_scaler_op(op: Any) -> bool:
    return "_amp_foreach" in op.name()


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that an aten operator writes to, with lists flattened."""
    if not hasattr(op, "_schema"):
        raise _missing("OpOverload._schema", "offload_gradients")
    if not op._schema.is_mutable:
        return []
    parameters = op._schema.arguments
    given = {**dict(zip((parameter.name for parameter in parameters), args, strict=False)), **kwargs}
    written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return list(_tree_flatten(written)[0])


# Sparse tensors


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values, which torch's public methods give only for a coalesced tensor."""
    return tensor._indices(), tensor._values()


def coalesced_tensor(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """The indices must be sorted and distinct."""
    tensor = torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
    return _mark_coalesced(tensor, True)


_mark_coalesced: Callable[[Tensor, bool], Tensor] = find("torch:Tensor._coalesced_", lambda t, _: t.coalesce())


# Sharded parameters


def is_dtensor(tensor: object) -> bool:
    # Its module has moved between releases, and takes long to import.
    return hasattr(tensor, "_local_tensor")


def local_tensor(dtensor: Any) -> Tensor:
    """This rank's part of a DTensor, without the autograd function that `to_local` goes through."""
    part: Tensor = dtensor._local_tensor
    return part


def dtensor_like(dtensor: Any, part: Tensor, shape: torch.Size | None = None) -> Tensor:
    """A DTensor that is split as the given one is. Unlike with `from_local`, `part` stays on its own device."""
    layout = {} if shape is None else {"shape": shape, "stride": torch.empty(shape, device="meta").stride()}
    try:
        meta = dtensor._spec.tensor_meta._replace(dtype=part.dtype, **layout)
        spec = dataclasses.replace(dtensor._spec, tensor_meta=meta)
    except AttributeError as error:
        raise _missing("DTensor._spec.tensor_meta", "offload or 8-bit state with FSDP2") from error
    result: Tensor = type(dtensor)(part, spec, requires_grad=False)
    return result


def is_fsdp1_parameter(param: Tensor) -> bool:
    return hasattr(param, "_is_flat_param") or hasattr(param, "_fsdp_flattened")


# The extension builder. These look their names up when called, because importing it searches for a CUDA toolkit.


def cuda_arch_flags() -> list[str]:
    """The flags that torch would give nvcc. Without them, nvcc builds for its default architecture."""
    return list(find("torch.utils.cpp_extension:_get_cuda_arch_flags", list)())


def build_directory(extension: str) -> str:
    """The folder that torch builds the extension in. This makes it."""
    return str(require("torch.utils.cpp_extension:_get_build_directory", "a guarded build")(extension, False))


def forget_build(extension: str) -> None:
    """Make torch treat the next build of this extension as the first in this process."""
    find("torch.utils.cpp_extension:JIT_EXTENSION_VERSIONER.entries", {}).pop(extension, None)
