"""The import hook, in fresh interpreters."""

import importlib.util
import re
import shutil
from pathlib import Path

import pytest
from support.machines import NO_OTHER_COMPILERS
from support.processes import SCRIPTS, deepspeed_is_at_least, launch, run

import opforge
from opforge import ops

LOAD = "from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder\n"
NOT_EVERYWHERE = ("deepspeed_shm_comm", "pin_memory", "utils", "reflow_cpu_adam", "reflow_cpu_lion")
FIRST_RELEASES = {"evoformer_attn": "0.11.0", "cpu_lion": "0.11.0", "fused_lion": "0.11.0", "fp_quantizer": "0.14.1"}
FIRST_RELEASES |= dict.fromkeys(("inference_core_ops", "ragged_ops", "ragged_device_ops", "cutlass_ops"), "0.14.0")
IN_THIS_RELEASE = [
    name
    for name in ops.SERVED
    if name not in (*NOT_EVERYWHERE, *["sparse_attn"] * deepspeed_is_at_least("0.19.7"))
    and deepspeed_is_at_least(FIRST_RELEASES.get(name, "0"))
]


def test_starting_python_imports_nothing_but_the_hook():
    code = "import sys; print(*sorted(name for name in sys.modules if name.startswith(('opforge', 'torch', 'llvm'))))"
    assert run("-c", code).stdout.split() == ["opforge", "opforge.plugin"]
    source = Path(importlib.util.find_spec("opforge").origin).parents[1]
    code = f"import os, sys; sys.path.insert(0, {str(source)!r}); old = {{*sys.modules}}; import opforge; "
    assert run("-S", "-c", code + "print(*sorted({*sys.modules} - old))").stdout.split() == [
        "opforge",
        "opforge.plugin",
    ]


@pytest.mark.deepspeed
@pytest.mark.parametrize(
    "command",
    [
        ("-c", "from deepspeed.env_report import cli_main; cli_main()"),
        pytest.param(("-m", "deepspeed.env_report", "--hide_operator_status"), marks=pytest.mark.slow),
    ],
)
def test_ds_report_shows_our_version_and_ops(command):
    rows = re.findall(r"^opforge (\w+).* \.+ (.*)", run(*command, OPFORGE_NATIVE="fused_lamb").stdout, re.MULTILINE)
    assert [name for name, _ in rows] == ["version", "serves", "leaves"]
    version, served, native = (value.split(", ") for _, value in rows)
    assert (version, native) == ([opforge.__version__], ["fused_lamb"])
    assert {*IN_THIS_RELEASE} - {*served} == {"fused_lamb"}


def test_importing_compiles_nothing_and_starts_no_process():
    code = """
import sys, torch
started = []
starts = ("subprocess", "os.fork", "os.exec", "os.system")
sys.addaudithook(lambda event, _: event.startswith(starts) and started.append(event))
import opforge.optim, opforge.experimental, opforge.ops
for name in opforge.ops.SERVED:
    opforge.ops.load(name)
assert not started and "llvmlite" not in sys.modules, started
"""
    run("-c", code)


@pytest.mark.deepspeed
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_op_loads_and_is_reported_compatible(accelerator):
    code = f"""
import deepspeed, deepspeed.env_report, opforge.ops
for name in {IN_THIS_RELEASE}:
    assert deepspeed.ops.__compatible_ops__[name] is True, name
    assert getattr(deepspeed.ops.op_builder, opforge.ops.SERVED[name].builder)().load().__name__.startswith("opforge")
deepspeed.env_report.op_report()
assert ("sparse_attn" in deepspeed.ops.__compatible_ops__) == {not deepspeed_is_at_least("0.19.7")}
if "{accelerator}" == "cpu":
    assert ("reflow_cpu_adam" in deepspeed.ops.__compatible_ops__) == {deepspeed_is_at_least("0.20.3")}
"""
    if deepspeed_is_at_least("0.16.9"):
        code += "assert deepspeed.ops.op_builder.FPQuantizerBuilder.get_quant_range(8) == 480"
    lines = run("-c", code, accelerator=accelerator).stdout.splitlines()
    for name in IN_THIS_RELEASE:
        assert any(line.startswith(f"{name} .") and "[OKAY]" in line for line in lines)


@pytest.mark.deepspeed
@pytest.mark.posix
def test_probes_that_need_nvcc_do_not_stop_the_import():
    """What a GPU machine without a toolkit does to the probes, on any machine."""
    code = """
import torch, types
torch.cuda.is_available, torch.cuda.device_count, torch.version.cuda = lambda: True, lambda: 1, "12.1"
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=8, minor=0)
torch.cuda.get_device_capability = lambda *_, **__: (8, 0)
import sys; sys.modules["triton"] = None
import deepspeed
from deepspeed.ops.op_builder import InferenceBuilder
assert InferenceBuilder().is_compatible() is False
for name in ("fused_adam", "fp_quantizer", "evoformer_attn", "spatial_inference"):
    assert deepspeed.ops.__compatible_ops__.get(name, name in ("fp_quantizer", "evoformer_attn")), name
InferenceBuilder().load()
"""
    settings = {"accelerator": "cuda", "CXX": "absent++", "OPFORGE_NATIVE": "transformer_inference"}
    output = run("-c", NO_OTHER_COMPILERS + code, check=False, **settings).stdout
    assert "transformer_inference op could not be built" in output
    assert "Cause: cuda-home-invalid" in output


@pytest.mark.deepspeed
def test_a_spawned_child_is_served():
    assert "child: opforge.ops.cpu_adam" in run(SCRIPTS / "spawn_child.py").stdout


@pytest.mark.deepspeed
def test_disable_leaves_deepspeed_alone():
    result = run("-c", LOAD + "CPUAdamBuilder().load()", check=False, OPFORGE_DISABLE=1)
    assert result.returncode != 0
    assert "opforge]" not in result.stdout
    assert "in jit_load" in result.stdout


@pytest.mark.deepspeed
def test_native_picks_single_ops():
    code = NO_OTHER_COMPILERS + LOAD + "FusedAdamBuilder().load(); CPUAdamBuilder().load()"
    output = run("-c", code, check=False, OPFORGE_NATIVE="cpu_adam, cpu-lion", CXX="absent++").stdout
    assert "[opforge] fused_adam" in output
    assert "[opforge] cpu_adam:" not in output
    assert "cpu_adam op could not be built" in output
    assert "OPFORGE_NATIVE has no effect on 'cpu-lion'" in output


@pytest.mark.deepspeed
def test_import_opforge_works_after_deepspeed_where_no_pth_file_is_read():
    code = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "opforge" not in type(finder).__module__]
del sys.modules["opforge"], sys.modules["opforge.plugin"]
import deepspeed, opforge
"""
    assert "[opforge] cpu_adam" in run("-c", code + LOAD + "CPUAdamBuilder().load()").stdout


@pytest.fixture
def deepspeed_copy(tmp_path):
    source = Path(importlib.util.find_spec("deepspeed").origin).parent
    return Path(shutil.copytree(source, tmp_path / "deepspeed", ignore=shutil.ignore_patterns("csrc")))


@pytest.mark.deepspeed
def test_an_unknown_deepspeed_gets_one_warning_and_still_works(deepspeed_copy):
    builder = deepspeed_copy / "ops" / "op_builder" / "builder.py"
    builder.write_text(builder.read_text().replace("def load(", "def obtain("))
    code = LOAD + "print(CPUAdamBuilder().name, hasattr(CPUAdamBuilder.is_compatible, '__wrapped__'))"
    output = run("-c", code, cwd=deepspeed_copy.parent).stdout
    assert output.count("opforge") == output.count("opforge does not recognise") + output.count("Upgrade opforge") == 2
    assert "cpu_adam False" in output


@pytest.mark.deepspeed
def test_a_patch_that_does_not_fit_stops_only_its_own_op(deepspeed_copy):
    for path in (deepspeed_copy / "module_inject").rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"DS_BloomContainer", b"Renamed"))
    code = LOAD + "CPUAdamBuilder().load(); import deepspeed; deepspeed.ops.op_builder.InferenceBuilder().load()"
    output = run("-c", code, check=False, cwd=deepspeed_copy.parent).stdout
    assert "[opforge] cpu_adam" in output
    assert re.search("DS_BloomContainer.* set OPFORGE_NATIVE=transformer_inference$", output)


@pytest.mark.deepspeed
@pytest.mark.parametrize("first", ["deepspeed", "op_builder"])
def test_a_source_checkout_with_a_top_level_op_builder(deepspeed_copy, first):
    shutil.copytree(deepspeed_copy / "ops" / "op_builder", deepspeed_copy.parent / "op_builder")
    code = f"import {first}\n{LOAD}print(CPUAdamBuilder.__module__, CPUAdamBuilder().load().__name__)"
    output = run("-c", code, cwd=deepspeed_copy.parent).stdout
    # From 0.20.4, only DeepSpeed's setup.py takes its builders from the top-level package.
    package = "deepspeed.ops.op_builder" if deepspeed_is_at_least("0.20.4") else "op_builder"
    assert re.search(rf"^{package}\S*cpu_adam opforge.ops.cpu_adam$", output, re.MULTILINE)


def test_another_projects_op_builder_is_left_alone(tmp_path):
    (tmp_path / "op_builder").mkdir()
    (tmp_path / "op_builder" / "builder.py").write_text("class OpBuilder:\n    load = jit_load = is_compatible = 1")
    assert run("-c", "import op_builder.builder as b; print(b.OpBuilder.load)", cwd=tmp_path).stdout == "1\n"


def test_a_missing_export_names_the_way_out():
    with pytest.raises(AttributeError, match="OPFORGE_NATIVE=cpu_adam"):
        ops.load("cpu_adam").adam_from_the_future  # noqa: B018


@pytest.mark.deepspeed
@pytest.mark.engine
def test_inference_all_reduce_goes_through_torch_distributed():
    assert launch("torchrun", 2, "all_reduce.py").stdout.count("sum: 3.0") == 2
