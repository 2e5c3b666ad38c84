"""8-bit state, decoded in float64 by the formulas of the docs and with none of opforge's code."""

import torch

BLOCK = 128
SIGNED = ("exp_avg", "momentum_buffer")
MODES = {
    "bfloat16": (torch.bfloat16, {"state_bits": 8}),
    "stochastic": (torch.bfloat16, {"state_bits": 8, "stochastic_rounding": True}),
    "float16": (torch.float16, {"state_bits": 8}),
    "float32": (torch.float32, {"state_bits": 8}),
}


def _moved(numbers, steps, bits):
    """float32 numbers, with `steps` added to their bits from that bit on."""
    return (numbers.float().view(torch.int32) + (steps.int() << bits)).view(torch.float32).double()


def moment(state, name):
    codes = state[f"{name}_codes"].cpu()
    order = state.get(f"{name}_order", tuple(range(codes.dim())))
    scales = torch.empty([codes.shape[n] for n in order]).permute([order.index(n) for n in range(len(order))])
    spread = state[f"{name}_scales"].cpu().repeat_interleave(BLOCK)[: codes.numel()]
    scales.permute(order).view(-1).copy_(spread)
    if name not in SIGNED:
        finer = scales.view(torch.int32) % 4
        return torch.where(codes == 255, torch.inf, _moved(_moved(scales, -finer, 0), codes, 20 - finer))
    magnitude = torch.where(codes % 128 == 127, torch.inf, _moved(scales, codes % 128, 20) - scales)
    return torch.where(codes < 128, magnitude, -magnitude).float().double()


def weights(param, state):
    param = param.detach().cpu()
    if "weight_remainder" not in state:
        return param.double()
    is_normal = param.isfinite() & (param.abs() > torch.finfo(param.dtype).smallest_normal)
    remainder = state["weight_remainder"].cpu() * is_normal
    return _moved(param, remainder, 8 if param.dtype == torch.bfloat16 else 5)


def names(state):
    return [key.removesuffix("_codes") for key in state if key.endswith("_codes")]


def assert_encodes(actual, exact, name, steps=1):
    """Within `steps` steps of the grid. They are up to an eighth of a value, and even near the block's scale."""
    exact = exact.detach().cpu().double()
    finite = exact[exact.isfinite()].abs()
    near_zero = (finite.max().item() if finite.numel() else 0) * (2.0**-18 if name in SIGNED else 2.0**-30)
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=steps / 8, atol=near_zero + 2.0**-129)


def assert_keeps_24_bits(actual, exact, dtype):
    """Within a 256th of the gap between weights, beside float32's own error. float16's subnormals have no remainder."""
    info = torch.finfo(dtype)
    torch.testing.assert_close(actual, exact.detach().double(), rtol=info.eps / 256, atol=2e-6)
