"""Self-tests of FastGen's ops, against formulas in float64."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from opforge import ops
from opforge.doctor.report.self_tests.comparison import compare, on_device, random

_SILU, _GATED_SILU = 2, 5


def _dtype_for_products(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" and torch.__version__ < "2.2" else torch.float16


def _core(op: ModuleType, device: torch.device) -> None:
    x, y, gamma, weight = exact = random((3, 32), (3, 32), (32,), (48, 32))
    own_x, own_y, own_gamma, own_weight = on_device(device, exact, _dtype_for_products(device))
    norm, total, wide, out = (own_x.new_empty(3, width) for width in (32, 32, 48, 24))
    op.rms_pre_norm(norm, total, own_x, own_y, own_gamma, 1e-5)
    op.blas_linear(wide, norm, own_weight)
    op.gated_activation(out, wide, None, _GATED_SILU)
    expected = ((x + y) * ((x + y).square().mean(1, keepdim=True) + 1e-5).rsqrt() * gamma) @ weight.T
    compare([total, out], [x + y, functional.silu(expected[:, ::2]) * expected[:, 1::2]])


def _ragged(op: ModuleType, device: torch.device) -> None:
    (exact,) = random((3, 5))
    (weight,), buffer = on_device(device, [exact]), torch.zeros(512, dtype=torch.uint8, device=device)
    op.allocate_view_on(weight, buffer, 256).copy_(op.allocate_fast_host_buffer(weight).copy_(exact))
    compare([op.allocate_view_like((5, 3), (1, 5), weight, buffer, 256)], [exact.T])


def _ragged_device(op: ModuleType, device: torch.device) -> None:
    """A prompt of 6 tokens and then a seventh, in blocks of 4, with 2 query heads of 16 and 1 key head."""

    def mirrored(values: object, dtype: torch.dtype = torch.int32) -> Tensor:
        tensor = torch.tensor(values, dtype=dtype, device=device)
        ops.load("ragged_ops").allocate_fast_host_buffer(tensor).copy_(tensor)
        return tensor

    (exact,) = random((7, 64))
    (qkv,), table = on_device(device, [exact], torch.float16), mirrored([[[2, 0]]])
    cache, out, atoms = qkv.new_zeros(3, 4, 2, 1, 16), qkv.new_zeros(7, 32), torch.zeros(1, 8, dtype=torch.int32)
    for seen, new in ((0, 6), (6, 1)):
        counts, sequences, tables = mirrored([new, 1]), mirrored([[0, new, seen, 0]]), [table.data_ptr()]
        pointers, rows = mirrored(tables, torch.int64), slice(seen, seen + new)
        q, k, v = qkv[rows].split((32, 16, 16), 1)
        op.kv_rotary_embeddings(cache, q, k, v, 16, 100.0, counts, sequences, mirrored([0] * new), pointers)
        op.build_atoms(atoms, counts, sequences, pointers, 128, 4)
        op.flash_attn_by_atoms(out[rows], q, *cache.unbind(2), atoms.to(device), 0.25, True)

    heads = exact.view(7, 4, 16).transpose(0, 1)
    angles = torch.arange(7.0)[:, None] * 100.0 ** (torch.arange(8.0, dtype=torch.float64) / -8)
    turned = torch.complex(*heads[:3].chunk(2, -1)) * (1j * angles).exp()
    scores = (turned[:2] @ turned[2].mH).real / 4 + torch.full((7, 7), -torch.inf).triu(1)
    compare([out], [(scores.softmax(-1) @ heads[3]).transpose(0, 1).flatten(1)])


def _cutlass(op: ModuleType, device: torch.device) -> None:
    x, weights, biases = exact = random((5, 16), (3, 16, 24), (3, 24))
    own = on_device(device, exact, _dtype_for_products(device))
    op.moe_gemm(out := own[0].new_empty(5, 24), *own, torch.tensor([2, 2, 5], device=device), _SILU)
    experts = [0, 0, 2, 2, 2]
    compare([out], [functional.silu((x[:, None] @ weights[experts])[:, 0] + biases[experts])])


SELF_TESTS: dict[str, Callable[[ModuleType, torch.device], None]] = {
    "inference_core_ops": _core,
    "ragged_ops": _ragged,
    "ragged_device_ops": _ragged_device,
    "cutlass_ops": _cutlass,
}
