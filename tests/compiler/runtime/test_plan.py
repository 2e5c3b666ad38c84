"""Odd tensors give the right answer, and impossible ones an error with nothing changed."""

import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.memory import HUGE, huge, own_parts
from support.numerics import DTYPES, assert_rounds_to, assert_same
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map

from opforge import optim, torch_internals
from opforge.compiler import CallSite, Signature, trace
from opforge.compiler.runtime import stub

AXPY = trace("axpy", lambda y, x: {"y": y + 2 * x}, Signature(("y", "x")))


def axpy(*operands, site=None):
    (site or CallSite()).prepare(AXPY, list(operands))(())


@st.composite
def views(draw, shape):
    """A function that cuts a tensor of this shape, in any order and with any gaps, from a flat buffer."""
    order = draw(st.permutations(range(len(shape))))
    strides, reach = [0] * len(shape), 1
    for dimension in order:
        strides[dimension] = reach = reach * draw(st.sampled_from([1, 1, 1, 2]))
        reach *= max(shape[dimension], 1)
    offset = draw(st.integers(0, 9))
    return offset + reach + 40, lambda buffer: buffer.as_strided(shape, strides, offset)


@given(data=st.data(), shapes=st.lists(st.lists(st.integers(0, 9), max_size=4), min_size=1, max_size=4))
def test_any_strides_and_dtypes_and_nothing_else_is_touched(backend, data, shapes):
    buffers, cuts = [], []
    for shape in shapes * 2:
        size, cut = data.draw(views(shape))
        buffers.append(torch.randint(-9, 9, (size,)).to(backend, data.draw(st.sampled_from([*DTYPES, torch.float64]))))
        cuts.append(cut)
    expected = [buffer.clone() for buffer in buffers]
    for y in range(len(shapes)):
        cuts[y](expected[y]).add_(2 * cuts[y + len(shapes)](expected[y + len(shapes)]))
    axpy(*(cut(buffer) for cut, buffer in zip(cuts, buffers, strict=True)))
    assert_same(buffers, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda y: torch.rand_like(y, memory_format=torch.channels_last),
        lambda y: torch.rand_like(y, memory_format=torch.contiguous_format),
        lambda y: torch.rand(5, device=y.device).expand(y.shape),
        lambda y: torch._neg_view(torch.rand_like(y)),
    ],
)
def test_inputs_beside_a_channels_last_output(backend, make):
    y = torch.rand(2, 3, 4, 5, device=backend).contiguous(memory_format=torch.channels_last)
    x = make(y)
    exact = y.double() + 2 * x.double()
    axpy(y, x)
    assert_rounds_to(y, exact)


def test_an_address_that_is_no_multiple_of_the_element_size():
    y = torch.frombuffer(bytearray(4001), dtype=torch.float32, offset=1)
    axpy(y, torch.ones(1000))
    assert y.tolist() == [2] * 1000


def test_interleaved_outputs_and_shared_inputs_are_fine(backend):
    matrix, x = torch.zeros(50, 3, device=backend), torch.ones(50, device=backend)
    matrix[:, 2] = 5
    axpy(matrix[:, 0], matrix[:, 1], x, matrix[:, 2])
    assert matrix.unique(dim=0).tolist() == [[2, 10, 5]]
    axpy(matrix[:, 0], matrix[:, 1], x, x)
    assert matrix.unique(dim=0).tolist() == [[4, 12, 5]]


def _freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


BAD = {
    "size": (lambda y, x: (y, x[:-1]), ValueError, r"sizes must match.*x\[1\] has shape \(11,\)"),
    "shape": (lambda y, x: (y.view(3, 4), x.view(4, 3)), ValueError, "sizes must match"),
    "device": (lambda y, x: (y, x.to("meta")), ValueError, r"one device.*x\[1\] is on meta"),
    "sparse": (lambda y, x: (y, x.to_sparse()), RuntimeError, "sparse"),
    "integer": (lambda y, x: (y, x.int()), TypeError, "torch.int32"),
    "none": (lambda y, x: (y, None), TypeError, "must be a tensor"),
    "input is output": (lambda y, x: (y, y), ValueError, "overlaps"),
    "input overlaps output": (lambda y, x: (y[:7], y[5:]), ValueError, "overlaps"),
    "other dtype in output": (lambda y, x: (y, y.view(torch.bfloat16)[3:15]), ValueError, "overlaps"),
    "expanded output": (lambda y, x: (y[:1].expand(12), x), ValueError, "overlaps"),
    "sliding output": (lambda y, x: (y.as_strided((3, 4), (2, 1)), x.view(3, 4)), ValueError, "overlaps"),
    "freed input": (lambda y, x: (y, _freed(x)), RuntimeError, "freed"),
    "freed output": (lambda y, x: (_freed(y), x), RuntimeError, "freed"),
}


@pytest.mark.parametrize("warm", [False, True], ids=["first call", "after a good call"])
@pytest.mark.parametrize("name", BAD)
def test_bad_operands_change_nothing(backend, each_tier, name, warm):
    spoil, error, message = BAD[name]
    good, y, x = torch.rand(3, 12, device=backend).unbind()
    site = CallSite()
    if warm:
        axpy(good, y, x, x.clone(), site=site)
    before = good.clone(), y.clone()
    bad_y, bad_x = spoil(y, x)
    with pytest.raises(error, match=message):
        axpy(good, bad_y, x, bad_x, site=site)
    assert_same((good, y), before)


def test_outputs_that_overlap_each_other(backend):
    buffer = torch.zeros(20, device=backend)
    with pytest.raises(ValueError, match=r"y\[1\] overlaps y\[0\]"):
        axpy(buffer[:11], buffer[9:], *torch.ones(2, 11, device=backend))
    assert not buffer.any()


@pytest.mark.gpu
def test_cpu_and_gpu_together_are_refused():
    with pytest.raises(ValueError, match="one device"):
        axpy(torch.zeros(3, device="cuda"), torch.zeros(3))


@pytest.fixture(params=["stub", "Python check", "new plan"])
def each_tier(request, monkeypatch):
    if request.param == "stub":
        assert stub.binder()
        return
    monkeypatch.setattr(stub, "binder", lambda: None)
    assert torch_internals.same_layouts([torch.ones(1)])
    if request.param == "new plan":
        monkeypatch.setattr(torch_internals, "same_layouts", lambda tensors: None)


def test_a_site_follows_its_tensors(device, each_tier):
    site, y, kept = CallSite(), torch.zeros(4, 4, device=device), []
    for change in (torch.clone, torch.t, lambda t: t[:2], torch.Tensor.bfloat16, torch.clone, lambda t: t.repeat(9, 9)):
        kept.append((y.data, y.clone()))
        y.data = change(y.data.clone())
        x = torch.randint(9, y.shape).to(y)
        expected = y + 2 * x
        axpy(y, x, site=site)
        assert_same(y, expected)
    assert all(torch.equal(old, copy) for old, copy in kept)


def test_a_site_notices_a_negated_input(device, each_tier):
    site, y, x = CallSite(), torch.zeros(5, device=device), torch.ones(5, device=device)
    for sign in (1, -1, 1):
        y.zero_()
        axpy(y, x if sign > 0 else torch._neg_view(x), site=site)
        assert y.tolist() == [2 * sign] * 5


@pytest.mark.skipif(not hasattr(torch, "_lazy_clone"), reason="this torch has no lazy clones")
def test_memory_that_a_lazy_clone_shares_is_copied_before_a_write(device, each_tier):
    site, y, x = CallSite(), torch.zeros(5, device=device), torch.ones(5, device=device)
    clones = []
    for _ in range(3):
        axpy(y, x, site=site)
        clones.append(torch._lazy_clone(y))
    assert [clone.tolist() for clone in clones] == [[2] * 5, [4] * 5, [6] * 5]


def test_each_write_raises_the_version_of_what_it_changes(device, each_tier):
    site, base, x = CallSite(), torch.zeros(8, device=device), torch.ones(5, device=device)
    for count in range(1, 4):
        axpy(base[3:], x, site=site)
        assert (base._version, x._version) == (count, 0)
    with torch.inference_mode():
        axpy(y := torch.zeros(5, device=device), x, site=site)
    assert y.tolist() == [2] * 5


def test_a_launch_keeps_its_tensors_alive(device, each_tier):
    site, operands = CallSite(), [torch.zeros(1 << 20, device=device), torch.ones(1 << 20, device=device)]
    site.prepare(AXPY, operands)
    launch, y = site.prepare(AXPY, operands), operands[0]
    operands.clear()
    torch.full((1 << 20,), 7.0, device=device)
    launch(())
    assert_same(y, torch.full((1 << 20,), 2.0))


def test_a_site_keeps_no_tensor_alive(device):
    site, y = CallSite(), torch.zeros(5, device=device)
    axpy(y, y.clone(), site=site)
    storage = StorageWeakRef(y.untyped_storage())
    del y
    gc.collect()
    assert storage.expired()


def test_autograd_notices_the_write(backend):
    y = torch.ones(3, device=backend, requires_grad=True)
    loss = (y * y).sum()
    axpy(y, torch.ones(3, device=backend))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map(lambda arg: arg.inner if isinstance(arg, cls) else arg, (args, kwargs or {}))
        return tree_map(lambda out: cls(out) if isinstance(out, torch.Tensor) else out, function(*args, **kwargs))


def test_a_wrapper_subclass_goes_eager(caplog):
    y = Wrapper(torch.zeros(5))
    axpy(y, Wrapper(torch.ones(5)))
    assert y.inner.tolist() == [2] * 5
    assert "a tensor subclass" in caplog.text


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(device):
    param = torch.nn.Parameter(huge(1, device))
    param.grad = huge(1, device)
    param.grad[-1] = 4096
    optimizer = optim.SGD([param], lr=0.5, max_grad_norm=float("inf"))
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx((HUGE - 1 + 4096**2) ** 0.5, rel=1e-6)
    assert param[-1] == -2048
    assert all(part.min() == part.max() == 0.5 for part in own_parts(param.detach()[:-1]))
