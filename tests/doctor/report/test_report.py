"""`opforge report` on machines where something is absent, broken or switched off."""

import json
from functools import partial

import pytest
import torch
from support.machines import cause_ids, needs_a_compiler
from support.processes import deepspeed_is_at_least
from torch.utils._pytree import tree_flatten

from opforge import cli, ops
from opforge.doctor.report import self_tests
from opforge.doctor.report.self_tests import optimizers
from opforge.doctor.toolchain import probes
from opforge.doctor.toolchain.build_setup import Setup

pytestmark = needs_a_compiler
on_the_cpu_accelerator = pytest.mark.skipif(not deepspeed_is_at_least("0.14.1"), reason="it needs Intel's extension")
OPTIMIZERS = list(optimizers.SELF_TESTS)
ON_TENSORS = [name for name, op in ops.SERVED.items() if op.runs_on == "accelerator" and name not in OPTIMIZERS]


def works(report, key="ops"):
    return {op["name"]: op["works"] for op in report[key]}


def config(machine, settings):
    (path := machine.folder / "config.json").write_text(json.dumps(settings))
    return path


@pytest.mark.deepspeed
@on_the_cpu_accelerator
def test_with_no_toolchain_all_served_ops_work(machine):
    path = config(machine, {"optimizer": {"type": "adamw"}, "zero_optimization": {"cpu_offload": True}})
    report = machine.report("--config", path, PATH="")
    assert (report["ok"], report["plugin_active"], works(report, "config")) == (True, True, {"cpu_adam": True})
    assert works(report).items() >= {(name, True) for name in ops.SERVED} | {("deepspeed_ccl_comm", None)}
    assert not [*(machine.folder / "home").iterdir(), *(machine.folder / "tmp").iterdir()]


@on_the_cpu_accelerator
def test_the_text(machine):
    result = machine.run("-m", "opforge", "report", OPFORGE_BACKEND="eager", OPFORGE_NATIVE="fused_adam,fused_lamb")
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "Plug-in: active on DeepSpeed's cpu accelerator" in rows
    assert "cpu_adam ok eager PyTorch, because OPFORGE_BACKEND=eager is set" in rows
    assert "evoformer_attn ok handed to torch's own CPU kernels" in rows
    assert "fused_adam - needs a native build" in rows
    assert "fused_lamb - this DeepSpeed does not have it on its cpu accelerator" in rows
    assert (result.returncode, rows[-1]) == (0, "All that was asked about works.")


@on_the_cpu_accelerator
@pytest.mark.slow
def test_a_config_that_needs_native_ops(machine):
    zero = {"stage": 3, "offload_optimizer": {"device": "nvme"}, "zero_quantized_weights": True}
    path = config(machine, {"zero_optimization": zero, "compile": {"deepcompile": True}})
    machine.shim(
        "c++", f'case "$*" in *-laio*) echo "ld: cannot find -laio"; exit 1;; esac\nexec {machine.compiler} "$@"'
    )
    report = machine.report("--config", path, OPFORGE_NATIVE="cpu_adam,async_io")
    assert works(report, "config") == {"cpu_adam": True, "async_io": False, "quantizer": True, "dc": False}
    assert cause_ids(report) == ["libaio-missing", "cpu-backend-selected"]


def test_nvme_paths(machine):
    (machine.folder / "file").touch()
    zero = {"stage": 3}
    for key, path in (("offload_optimizer", "new/folder"), ("offload_param", "file/folder")):
        zero[key] = {"device": "nvme", "nvme_path": str(machine.folder / path)}
    report = machine.report("--config", config(machine, {"zero_optimization": zero}), PATH="")
    good, bad = report["disks"]
    assert works(report, "config") == {"cpu_adam": True, "async_io": True}
    assert (good["writable"], good["free_bytes"] > 0, (machine.folder / "new").exists()) == (True, True, False)
    assert (bad["writable"], "Not a directory" in bad["detail"], report["ok"]) == (False, True, False)


@pytest.mark.parametrize(
    ("start_up", "detail"),
    [
        ("import os; os.environ['OPFORGE_DISABLE'] = '1'", "OPFORGE_DISABLE is set"),
        ("import sys; del sys.modules['opforge'], sys.modules['opforge.plugin'], sys.meta_path[0]", "opforge.pth"),
    ],
)
def test_an_inactive_plugin_is_a_failure(machine, start_up, detail):
    machine.at_start_up(start_up)
    report = machine.report()
    assert (report["ok"], report["plugin_active"], detail in report["plugin_detail"]) == (False, False, True)


def test_without_deepspeed_all_is_well(machine):
    machine.at_start_up("import sys; sys.modules['deepspeed'] = None")
    report = machine.report()
    assert (report["ok"], report["versions"]["deepspeed"], works(report)) == (
        True,
        None,
        dict.fromkeys(ops.SERVED, True),
    )


def test_without_torch_the_toolchain_is_still_tried(machine):
    machine.at_start_up("import sys; sys.modules['torch'] = None")
    report = machine.report("--native")
    assert (report["problems"], report["toolchain"]["cxx_works"]) == (["torch is not installed."], True)


@pytest.mark.parametrize(
    ("package", "code", "message", "causes"),
    [
        ("torch", "import os; os.kill(os.getpid(), 11)", "Caught signal 11", []),
        ("deepspeed", "from os import packaging_", "ImportError: cannot import name 'packaging_'", []),
        (
            "deepspeed",
            "raise ImportError(\"No module named 'pkg_resources'\")",
            "pkg_resources",
            ["setuptools-incompatible"],
        ),
    ],
)
def test_a_package_that_fails_to_import(machine, package, code, message, causes):
    (machine.folder / "site" / f"{package}.py").write_text(code)
    report = machine.report()
    (problem,) = report["problems"]
    assert problem.lower().startswith(f"{package} fails to import")
    assert (message in problem, cause_ids(report), works(report)["cpu_adam"]) == (True, causes, package != "torch")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_wrong_answer_is_noticed(name, device, monkeypatch):
    assert self_tests.check(name, device.type).startswith("compiled for")
    step = optimizers._step
    monkeypatch.setattr(optimizers, "_step", lambda *arguments: (step(*arguments), arguments[2][-1].add_(1e-5)))
    with pytest.raises(ArithmeticError, match="wrong answer"):
        self_tests.check(name, device.type)


def test_on_a_gpu_each_op_says_whose_kernels_do_its_work(monkeypatch):
    monkeypatch.setattr(ops, "device_of", lambda *_: torch.device("cuda", 0))
    monkeypatch.setenv("OPFORGE_BACKEND", "eager")
    ours = "eager PyTorch, because OPFORGE_BACKEND=eager is set"
    assert ops.describe("quantizer", "cuda") == ops.describe("spatial_inference", "cuda") == ours
    assert ops.describe("transformer", "cuda") == f"torch's own matrix kernels; the rest is {ours}"
    assert ops.describe("random_ltd", "cuda") == ours


@pytest.mark.parametrize("name", ON_TENSORS)
def test_a_wrong_answer_of_a_layer_or_a_quantizer_is_noticed(name, device):
    op = ops.load(name)
    self_tests.SELF_TESTS[name](op, device)

    def spoil(function, *arguments):
        """Some functions return their results, and the others fill their arguments."""
        results = function(*arguments)
        for each in tree_flatten(arguments if results is None else results)[0]:
            if isinstance(each, torch.Tensor) and each.is_floating_point() and each.numel():
                each.data[(-1,) * each.dim()] += 1 + each.abs().max()
        return results

    vars(op).update(
        {key: partial(spoil, value) for key, value in vars(op).items() if callable(value) and key.islower()}
    )
    with pytest.raises(ArithmeticError, match="wrong answer"):
        self_tests.SELF_TESTS[name](op, device)


@pytest.mark.parametrize(
    ("script", "evidence"), [("kill -SEGV $$", "Caught signal 11"), ("sleep 60", "did not finish")]
)
def test_a_probe_that_crashes_or_hangs_is_a_finding(machine, monkeypatch, script, evidence):
    monkeypatch.setattr(probes, "ASKING_SECONDS", 0.5)
    (finding,) = probes.Prober(Setup(), machine.folder).cxx({"CXX": str(machine.shim("c++", script))})
    assert (finding.id, evidence in finding.evidence) == ("toolchain-damaged", True)


def test_a_probe_that_loads_and_miscounts_is_called_wrong(machine):
    script = f'case "$*" in *probe.cpp*) sed -i "s/= 1;/= 2;/" probe.cpp;; esac\nexec {machine.compiler} "$@"'
    prober = probes.Prober(Setup(), machine.folder)
    assert prober.cxx({"CXX": machine.compiler}) == []
    (finding,) = prober.cxx({"CXX": str(machine.shim("c++", script))})
    assert (finding.id, finding.evidence.endswith("gave a wrong answer: 84 for 42")) == ("toolchain-damaged", True)


@pytest.mark.parametrize("arguments", [[], ["report", "--config", "absent.json"], ["build"], ["explain", "a", "b"]])
def test_wrong_usage_exits_with_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
