"""Synthetic gradients that tell a good 8-bit format from a bad one, beside torch's float32 AdamW."""

import math

import pytest
import torch
from support import eight_bit
from support.eight_bit import MODES
from support.numerics import assert_same
from support.references import BASIC, REFERENCES

from opforge import optim

SIZE = 4000
"""It ends inside a block."""


class Pair:
    def __init__(self, device, mode="float32", start=0.0, cls=optim.AdamW, **arguments):
        dtype, options = MODES[mode]
        arguments = {"lr": 1e-3, "weight_decay": 0} | arguments
        self.param = torch.zeros(SIZE).add(start).to(device, dtype)
        self.exact = self.param.to("cpu", torch.float32, copy=True)
        self.ours, self.reference = (
            cls([self.param], **arguments, **options),
            REFERENCES[cls]([self.exact], **arguments),
        )

    def weights(self):
        return torch.stack([eight_bit.weights(self.param, self.ours.state[self.param]), self.exact.double()])

    def run(self, steps, gradient):
        """How far our weights and torch's have moved."""
        before = self.weights()
        for _ in range(steps):
            self.param.grad = gradient().to(self.param)
            self.exact.grad = self.param.grad.to("cpu", torch.float32, copy=True)
            self.ours.step()
            self.reference.step()
        return self.weights() - before


def noisy():
    return 1 + torch.randn(SIZE) / 2


@pytest.mark.parametrize("fall", [10, 100])
def test_weights_whose_gradients_have_fallen_move_as_in_float32(fall, device):
    pair, sizes = Pair(device), torch.where(torch.arange(SIZE) % 2 == 0, 1.0, 1 / fall)
    pair.run(1000, noisy)
    pair.run(4000, lambda: noisy() * sizes)
    ours, exact = pair.run(500, lambda: noisy() * sizes)
    for part in (ours[::2] / exact[::2], ours[1::2] / exact[1::2]):
        assert part.mean().item() == pytest.approx(1, abs=0.05)
        assert part.std() < 0.3


GRADIENTS = {
    "six orders in a block": lambda: noisy() * torch.logspace(0, -6, 100).repeat(SIZE // 100),
    "twelve orders, with no mean": lambda: torch.randn(SIZE) * torch.logspace(6, -6, 100).repeat(SIZE // 100),
    "rare": lambda: torch.randn(SIZE) * (torch.rand(SIZE) < 0.003),
    "rare and small beside large": lambda: (
        torch.randn(SIZE) * torch.where(torch.arange(SIZE) % 64 == 0, 1, (torch.rand(SIZE) < 0.01) * 1e-5)
    ),
    "near 1e-9": lambda: noisy() * 1e-9,
    "spikes": lambda: torch.randn(SIZE) * 1e-3 * (1 + 1e6 * (torch.rand(SIZE) < 1e-4)),
}


@pytest.mark.parametrize("eps", [1e-8, 1e-15])
@pytest.mark.parametrize("name", GRADIENTS)
def test_no_update_runs_away(name, eps, device):
    pair = Pair(device, eps=eps)
    largest = torch.stack([pair.run(1, GRADIENTS[name]).abs().amax(1) for _ in range(600)]).amax(0)
    assert largest[0] < 1.75 * largest[1]


@pytest.mark.parametrize("name", ["rare", "near 1e-9"])
def test_rare_and_tiny_gradients_move_weights_as_in_float32(name, device):
    ours, exact = Pair(device).run(1000, GRADIENTS[name])
    assert (ours @ exact / (exact @ exact)).item() == pytest.approx(1, abs=0.02)
    assert (ours - exact).norm() < 0.15 * exact.norm()


def test_in_one_block_four_orders_move_as_in_float32_and_six_move_less(device):
    ours, exact = Pair(device, eps=1e-15).run(1000, GRADIENTS["six orders in a block"]).view(2, -1, 100).mean(1)
    torch.testing.assert_close(ours[:67], exact[:67], rtol=0.05, atol=0)
    assert ((ours / exact)[67:] < 1.05).all()
    assert (ours / exact).min() > 0.02


@pytest.mark.parametrize("mode", ["bfloat16", "stochastic", "float16"])
@pytest.mark.parametrize("start", [1.0, 0.02, 0.0])
def test_16_bit_weights_follow_a_rate_of_1e_6(mode, start, device):
    ours, exact = Pair(device, mode, start, lr=1e-6).run(2000, noisy)
    # float32 itself rounds each such update of a weight near 1, by up to 3%.
    assert ours.mean().item() == pytest.approx(exact.mean().item(), rel=0.08 if mode == "stochastic" else 0.02)
    if mode != "stochastic":
        assert (ours / exact - 1).std() < 0.12


@pytest.mark.parametrize("case", BASIC)
def test_every_optimizer_follows_a_weak_signal_as_its_reference_does(case, device):
    cls, arguments = BASIC[case]
    pair = Pair(
        device, "bfloat16", 1.0, cls, **arguments | {"lr": 0.01 if case == "adagrad" else 1e-4, "weight_decay": 0}
    )
    ours, exact = pair.run(1000, lambda: torch.randn(SIZE) + 0.2)
    assert ours.mean().item() == pytest.approx(exact.mean().item(), rel=0.05)


@pytest.mark.parametrize("mode", MODES)
def test_zero_gradients_move_nothing(mode, device):
    pair = Pair(device, mode, torch.randn(SIZE))
    assert not pair.run(20, lambda: torch.zeros(SIZE)).any()
    assert not pair.run(20, lambda: noisy() * (torch.arange(SIZE) % 2))[0, ::2].any()


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 1e30])
def test_a_gradient_that_overflows_spoils_what_it_does_in_float32_and_no_more(value, device):
    pair, places = Pair(device, "bfloat16"), torch.tensor([5, SIZE - 1])
    pair.run(3, noisy)
    pair.run(1, lambda: noisy().index_fill(0, places, value))
    ours, exact = pair.run(3, noisy)
    assert_same(ours[places], exact[places])
    assert_same(ours.isfinite(), exact.isfinite())
    if not math.isfinite(value):
        torch.testing.assert_close(ours, exact, rtol=0.4, atol=0, equal_nan=True)
