"""Code for processors that CI does not have."""

import re

import pytest
import torch
from support.kernels import cpu_assembly, ptx_of
from support.ptxas import assemble_if_installed

from opforge import optim
from opforge.compiler import Graph
from opforge.compiler.runtime import llvm
from opforge.ops.optimizers import graphs
from opforge.optim.graphs import norm_graph, step_graph, variant_of

_ADAMW = optim.AdamW([torch.zeros(1)], stochastic_rounding=True)
_SCALARS = ("lr", "beta1", "beta2", "eps", "weight_decay", "seed_low", "seed_high")
_STOCHASTIC = variant_of(_ADAMW._update, _ADAMW.param_groups[0], torch.bfloat16)
KERNELS = {
    "fp32 with a copy": (graphs.adam_update("cpu_adam", True, True, True), [torch.float32] * 4 + [torch.bfloat16]),
    "fp16": (graphs.adam_update("fused_adam", False, True, False), [torch.float16] * 4),
    "stochastic": (step_graph(_STOCHASTIC, _SCALARS, ("tensor_id", "grad_factor", "skip")), [torch.bfloat16] * 4),
    "norm": (norm_graph(True), [torch.bfloat16]),
}
TARGETS = {
    "aarch64 Linux": (llvm.Target("aarch64-unknown-linux-gnu", "generic", "+neon"), r"fmul\s+v\d+\.4s"),
    "Apple": (llvm.Target("arm64-apple-darwin", "apple-m1", ""), r"fmul\.4s"),
    "SSE2": (llvm.Target("x86_64-unknown-linux-gnu", "x86-64", "+sse2"), r"\tmulps"),
    "AVX2": (llvm.Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+f16c,+fma"), r"vmulps.*ymm"),
    "AVX-512": (llvm.Target("x86_64-unknown-linux-gnu", "sapphirerapids", "+avx512f,+f16c"), r"vmulps.*zmm"),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", TARGETS)
def test_cpu_code_is_vectorised_unfused_and_calls_no_library(name, kernel):
    target, vector_instruction = TARGETS[name]
    assembly = cpu_assembly(Graph.with_dtypes(*KERNELS[kernel]), target)
    assert re.search(vector_instruction, assembly)
    assert not re.search(r"fmadd|fmla", assembly)
    assert set(re.findall(r"\t(?:callq|bl)\t_?(\w+)", assembly)) <= {"work", "finish", "power"}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("capability", "header"), [(6, "6.0\n.target sm_50"), (7, "6.0\n.target sm_70"), (9, "7.0\n.target sm_80")]
)
@pytest.mark.parametrize("entries", [1, 2])
def test_ptx(kernel, capability, header, entries):
    ptx = ptx_of(Graph.with_dtypes(*KERNELS[kernel]), 0, capability, entries)
    assert f".version {header}\n" in ptx
    needs_prepare = entries > 1 or kernel in ("stochastic", "norm")
    assert re.findall(r"\.entry (\w+)", ptx) == ["prepare"] * needs_prepare + ["work"] + ["fold"] * (kernel == "norm")
    assert re.search(r"ld\.global\.(v4\.[bfu]32|v2\.[bu]64)", ptx)
    # The driver may fuse a mul and an add unless they name their rounding.
    assert not re.search(r"\.extern|\.local|approx|\.ftz|fma\.|(mul|add|sub)\.f(32|64)", ptx)
    assemble_if_installed(ptx)
