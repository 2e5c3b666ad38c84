"""The quantized formats in float64, read and written bit by bit, with nothing from opforge."""

import numpy as np
import torch

from support.numerics import assert_rounds_to

# A scale is two or three float32 operations, and so is a value's place on its grid.
ARITHMETIC = 4 * torch.finfo(torch.float32).eps
FLOAT_FORMATS = {"E2M1": (2, 1), "E3M2": (3, 2), "E4M3": (4, 3), "E5M2": (5, 2), "E4M7": (4, 7)}


def exact(tensor):
    return tensor.detach().cpu().double()


def _fields(data, bits, order):
    string = np.unpackbits(data.cpu().contiguous().view(torch.uint8).numpy().ravel(), bitorder=order)
    weights = 1 << np.arange(bits)
    return torch.from_numpy(string.reshape(-1, bits) @ (weights if order == "little" else weights[::-1]))


def unsigned_integers(data, groups, bits):
    return _fields(data, bits, "big").view(groups, -1)


def integers(data, groups, bits):
    fields = unsigned_integers(data, groups, bits)
    return torch.where(fields >= 2 ** (bits - 1), fields - 2**bits, fields)


def dequantized(data, params, bits, dtype=torch.float16):
    """One row for each group. The op rounds to float32 first."""
    params = exact(params)
    centre = params[:, 1:] if params.shape[1] == 2 else 0
    return (integers(data, len(params), bits) * params[:, :1] + centre).float().to(dtype)


def grid(x, bits, symmetric):
    """The step and the centre of each row."""
    top = (x.abs() if symmetric else x).amax(1, keepdim=True)
    bottom = -top if symmetric else x.amin(1, keepdim=True)
    return torch.where(top == bottom, 1.0, (top - bottom) / 2**bits), (top + bottom) / 2


def assert_quantized(x, data, params, bits, symmetric):
    """The params are the groups' grids, and each integer is the one nearest to its value."""
    x = exact(x).reshape(len(params), -1)
    step, centre = grid(x, bits, symmetric)
    assert (data.dtype, params.dtype) == (torch.int8, torch.float32)
    torch.testing.assert_close(
        exact(params), step if symmetric else torch.cat([step, centre], 1), rtol=ARITHMETIC, atol=0
    )
    places = ((x - centre) / step).clamp(max=2 ** (bits - 1) - 1)
    slack = ARITHMETIC * x.abs().amax(1, keepdim=True) / step
    assert ((integers(data, len(params), bits) - places).abs() <= 0.5 + slack).all()


def assert_fed_back(x, before, after, results, bits, symmetric):
    """LoCo with a beta of 0.75: x and the error were quantized together, and the error has taken up what was lost."""
    wanted = (exact(x).flatten() + exact(before).flatten()).half()
    assert_quantized(wanted, *results, bits, symmetric)
    lost = exact(wanted) - exact(dequantized(*results, bits)).flatten()
    assert_rounds_to(after.flatten(), 0.75 * exact(before).flatten() + 0.25 * lost)


def summed_in_half(data, params, bits, parts):
    total = torch.zeros((), dtype=torch.float16)
    for part in dequantized(data, params, bits).view(parts, -1):
        total = (total.double() + part.double()).half()
    return total


def swizzled(x, slices, nodes, devices):
    partitions = x.flatten().chunk(nodes * devices)
    order = [node * devices + device for device in range(devices) for node in range(nodes)]
    return torch.cat([partitions[rank].chunk(slices)[piece] for piece in range(slices) for rank in order])


def magnitudes(exponent_bits, mantissa_bits):
    """What each code without its sign stands for."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    return torch.tensor(
        [
            (mantissa / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
            for exponent in range(2**exponent_bits)
            for mantissa in range(steps)
        ],
        dtype=torch.float64,
    )


def small_floats(packed, exponent_bits, mantissa_bits):
    """The unscaled values of each row, and its scale."""
    table = magnitudes(exponent_bits, mantissa_bits)
    codes = _fields(packed[:, :-4], 1 + exponent_bits + mantissa_bits, "little").view(len(packed), -1)
    scales = packed[:, -4:].cpu().flatten().clone().view(torch.float32)
    return torch.cat([table, -table])[codes], exact(scales)[:, None]


def every_code(bits, scale):
    """One packed row."""
    string = (np.arange(2**bits)[:, None] >> np.arange(bits) & 1).astype(np.uint8)
    data = torch.from_numpy(np.packbits(string.ravel(), bitorder="little"))
    return torch.cat([data, torch.tensor([scale]).view(torch.uint8)])[None]


def assert_float_quantized(x, packed, exponent_bits, mantissa_bits, *, nearest=True):
    """The scale maps each group's largest value to the format's, and each code is the nearest, or a neighbour."""
    x, table = exact(x).reshape(len(packed), -1), magnitudes(exponent_bits, mantissa_bits)
    values, scales = small_floats(packed, exponent_bits, mantissa_bits)
    expected = x.abs().amax(1, keepdim=True) / table[-1]
    torch.testing.assert_close(scales, expected, rtol=ARITHMETIC, atol=0)
    assert torch.equal(values.signbit(), x.signbit())
    wanted = (x.abs() / expected).nan_to_num(0)
    above = torch.searchsorted(table, wanted).clamp(1, len(table) - 1)
    low, high, slack = table[above - 1], table[above], ARITHMETIC * (wanted + table[2**mantissa_bits])
    assert ((values.abs() == low) | (values.abs() == high) | ((values.abs() - wanted).abs() <= slack)).all()
    if nearest:
        assert ((values.abs() - wanted).abs() <= (high - low) / 2 + slack).all()


def awkward_groups(groups, size, dtype, device):
    """Random groups of very different scales; the first are zero, constant, all positive, and have an outlier."""
    x = torch.randn(groups + 4, size) * torch.logspace(-3, 2, groups + 4)[torch.randperm(groups + 4), None]
    x[0], x[1], x[2], x[3, -1] = 0, -0.37, x[2].abs() + 1, 3e4
    return x.to(device, dtype)
