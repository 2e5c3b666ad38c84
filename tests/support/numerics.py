"""Every tolerance, and the comparisons that use them."""

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ODD_SHAPES = [(), (1,), (0, 3), (7, 5), (3, 1, 11), (4099,), (33, 257)]

# A rule is about ten float32 operations on values up to the tensor's largest.
_ARITHMETIC = 4 * torch.finfo(torch.float32).eps


def assert_rounds_to(actual, exact, *, steps=1, neighbours=False, at_least=0):
    """`actual` is the float64 `exact`, computed in float32 and rounded to nearest (or to either neighbour).

    `at_least` is the size of the operands, for a tensor so short that all its values may have cancelled.
    """
    info, exact = torch.finfo(actual.dtype), exact.detach().cpu()
    finite = exact[exact.isfinite()]
    scale = max(finite.abs().max().item() if finite.numel() else 0, at_least * (finite.numel() < 10))
    arithmetic = 1e-14 if actual.dtype == torch.float64 else _ARITHMETIC
    rounding = info.eps * (1 if neighbours else 0.5)
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        exact,
        rtol=steps * rounding,
        atol=steps * (arithmetic * scale + rounding * info.smallest_normal),
        equal_nan=True,
    )


def assert_same(actual, expected):
    """Exactly equal; nested containers are compared element by element."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def gradient(like):
    """Random, but away from zero: there the normalising optimizers amplify rounding without bound."""
    noise = torch.randn(like.shape)
    return (noise + noise.sign() / 2).to(like.device, like.dtype)


def parameters(device="cpu", dtype=torch.float32, shapes=ODD_SHAPES):
    params = [torch.nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]
    for param in params:
        param.grad = gradient(param)
    return params


def twins(params, dtype=None, device=None):
    copies = [torch.nn.Parameter(param.detach().to(device, dtype, copy=True)) for param in params]
    for copy, param in zip(copies, params, strict=True):
        copy.grad = None if param.grad is None else param.grad.to(device, dtype, copy=True)
    return copies


def step_together(*optimizers, steps=1):
    """Give each optimizer's parameters the same new gradients, and step."""
    lists = [[param for group in each.param_groups for param in group["params"]] for each in optimizers]
    for _ in range(steps):
        for first, *others in zip(*lists, strict=True):
            first.grad = gradient(first)
            for other in others:
                other.grad = first.grad.to(other.device, other.dtype, copy=True)
        for optimizer in optimizers:
            optimizer.step()


def _copy(value):
    return value.to_dense().clone() if isinstance(value, torch.Tensor) else value


def snapshot(optimizer):
    """Copies of all the weights and state."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = [{name: _copy(value) for name, value in (optimizer.state.get(param) or {}).items()} for param in params]
    return [param.detach().clone() for param in params], states
