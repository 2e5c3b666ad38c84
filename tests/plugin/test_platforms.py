"""Which op DeepSpeed gets on ROCm, on Apple silicon, without llvmlite, and with releases that are too old."""

import re
import sys

import pytest
import torch
from support.machines import NO_OTHER_COMPILERS, cause_ids, needs_a_compiler
from support.processes import deepspeed_is_at_least, run

from opforge import compiler, old_torch, ops

pytestmark = pytest.mark.deepspeed

# Only what opforge itself asks of the GPU. The builders, the guard and torch's build are real.
ON_ROCM = """
import sys, torch, deepspeed, deepspeed.env_report
from deepspeed.accelerator import get_accelerator
from deepspeed.ops import op_builder
from opforge import ops
torch.version.hip, type(get_accelerator()).device_name = "6.4", lambda *_: "cuda"
ops.device_of = lambda name, _: torch.device("cuda:0" if ops.SERVED[name].runs_on == "accelerator" else "cpu")
"""
LOAD_TINY_AS_FUSED_ADAM = """
class Tiny(op_builder.builder.OpBuilder):
    absolute_name, sources = lambda _: "deepspeed.ops.tiny_op", lambda _: [sys.argv[1]]
for _ in range(2):
    print("loaded", Tiny("fused_adam").load().__name__)
op_builder.CPUAdamBuilder().load()
"""
STEP = """
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
param = torch.nn.Parameter(torch.ones(9)); param.grad = torch.ones(9)
DeepSpeedCPUAdam([param], lr=0.25).step()
assert torch.allclose(param, torch.full((9,), 0.75))
"""
WITHOUT_LLVMLITE = "import sys; sys.modules['llvmlite'] = None\n"


def _announced(output, op):
    (line,) = re.findall(rf"^\[opforge\] {op}: (?!built|building).*", output, re.MULTILINE)
    return line


@needs_a_compiler
@pytest.mark.parametrize("builds", [True, False])
def test_on_rocm_the_native_gpu_op_comes_first(machine, builds):
    if not builds:
        machine.source.write_text("#include <absent/header.h>")
    machine.source.write_text(machine.source.read_text().replace("PyInit_tiny", "PyInit_fused_adam"))
    result = machine.run("-c", NO_OTHER_COMPILERS + ON_ROCM + LOAD_TINY_AS_FUSED_ADAM, machine.source)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("loaded tiny\n" if builds else "loaded opforge.ops.fused_adam\n") == 2
    line = _announced(result.stdout, "fused_adam")
    assert "ROCm" in line
    assert ("DeepSpeed's own op" if builds else "eager PyTorch") in line
    assert ("absent/header.h" in result.stdout) != builds
    assert "compiled for the CPU" in _announced(result.stdout, "cpu_adam")


def test_on_rocm_asking_for_the_eager_backend_builds_nothing():
    output = run("-c", ON_ROCM + "op_builder.FusedAdamBuilder().load()", OPFORGE_BACKEND="eager").stdout
    assert _announced(output, "fused_adam").endswith("because OPFORGE_BACKEND=eager is set")


def test_on_rocm_ds_report_says_which_ops_are_built_first():
    output = run("-c", ON_ROCM + "from opforge.plugin.patches import ds_report; ds_report._print_rows()").stdout
    always, second = (re.search(f"serves, {when} .* (?<=\\. )(.*)", output)[1] for when in ("with no", "if a build"))
    assert {"cpu_adam", "fused_adam"} & {*always.split(", ")} == {"cpu_adam"}
    assert {"cpu_adam", "fused_adam"} & {*second.split(", ")} == {"fused_adam"}


@pytest.mark.parametrize("native", [True, False])
def test_only_our_inference_op_lifts_deepspeeds_refusals(native):
    if not deepspeed_is_at_least("0.16"):
        pytest.skip("it does not refuse BLOOM")
    pytest.importorskip("transformers", "4.44")
    code = f"""
import types
from opforge.plugin import builders
from deepspeed.module_inject.containers.bloom import DS_BloomContainer
builders._loaded["transformer_inference"] = types.ModuleType("{"native" if native else "opforge.ours"}")
DS_BloomContainer()
"""
    assert ("exceeds version" in run("-c", code, check=False).stdout) == native


def test_without_llvmlite_and_a_compiler_ours_serves_and_says_why():
    output = run("-c", NO_OTHER_COMPILERS + WITHOUT_LLVMLITE + STEP, CXX="absent++").stdout
    assert re.search("eager PyTorch, because .*llvmlite.* the native op", _announced(output, "cpu_adam"))
    assert "cpu_adam op could not be built" in output


@needs_a_compiler
@pytest.mark.slow
@pytest.mark.native
def test_without_llvmlite_a_native_cpu_adam_that_builds_is_used(tmp_path):
    output = run("-c", WITHOUT_LLVMLITE + STEP, toolchain=True, TORCH_EXTENSIONS_DIR=tmp_path).stdout
    assert re.search("DeepSpeed's own op.*llvmlite", _announced(output, "cpu_adam"))


@pytest.mark.skipif(not deepspeed_is_at_least("0.19.9"), reason="it has no builders for Apple silicon")
def test_apple_silicon_gets_our_cpu_adam_and_keeps_its_own_fused_adam():
    code = f"""
import torch.mps
torch.mps.current_allocated_memory = lambda: 0
{STEP}
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder
print(CPUAdamBuilder.__module__, CPUAdamBuilder().is_compatible(), FusedAdamBuilder().load().__name__)
"""
    output = run("-c", code, DS_ACCELERATOR="mps").stdout
    assert "compiled for the CPU" in _announced(output, "cpu_adam")
    assert "deepspeed.ops.op_builder.mps.cpu_adam True MPSFusedAdam" in output


OLD = {
    "torch to 2.0": "import torch; torch.__version__ = type(torch.__version__)('1.13.1+cu117')",
    "DeepSpeed to 0.9.3": """
import importlib.util, runpy, sys, types
path = importlib.util.find_spec("deepspeed").origin.replace("__init__", "git_version_info_installed")
facts = runpy.run_path(path) | {"version": "0.9.2"}
sys.modules["deepspeed.git_version_info_installed"] = types.SimpleNamespace(**facts)
""",
}


@pytest.mark.parametrize("upgrade", OLD)
def test_a_release_that_is_too_old_is_left_alone(upgrade):
    code = "\nfrom deepspeed.ops.op_builder.builder import OpBuilder; print(hasattr(OpBuilder.load, '__wrapped__'))"
    output = run("-c", OLD[upgrade] + code).stdout
    assert output.count(f"upgrade {upgrade} or newer") == 1
    assert output.endswith("False\n")


def test_the_optimizers_refuse_a_torch_that_is_too_old():
    output = run("-c", OLD["torch to 2.0"] + "\nimport opforge.optim", check=False).stdout
    assert "ImportError: opforge does not work with torch 1.13.1+cu117: upgrade torch to 2.0 or newer" in output


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_windows_refuses_async_io_by_name():
    output = run("-c", "from deepspeed.ops.op_builder import AsyncIOBuilder as B; B().load()", check=False).stdout
    assert "async_io" in output.splitlines()[-1]
    assert "Linux" in output


@needs_a_compiler
@pytest.mark.slow
def test_with_an_old_torch_the_doctor_names_the_upgrade_and_the_native_fix(machine):
    machine.at_start_up(OLD["torch to 2.0"])
    (machine.bin / "ninja").unlink()
    report = machine.report("--native")
    (problem,) = report["problems"]
    assert problem.startswith("Upgrade torch to 2.0 or newer")
    assert cause_ids(report) == ["ninja-missing"]
    assert not [op for op in report["ops"] if op["provider"] == "opforge"]


def test_without_cuda_graphs_only_the_layers_put_the_native_op_first(monkeypatch):
    monkeypatch.setattr(ops, "device_of", lambda name, accelerator: torch.device("cuda", 0))
    monkeypatch.setattr(compiler, "reason_for_eager", lambda device: None)
    monkeypatch.setattr(old_torch, "can_capture_by_thread", False)
    first = {name for name in ops.SERVED if ops.obstacle(name, "cuda")}
    assert first == {"transformer", "stochastic_transformer", "evoformer_attn", "transformer_inference"}
