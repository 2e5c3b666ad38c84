"""What release 0.1.0 computed, saved and documented still holds. `support.released_recorder` wrote the data."""

import json
import pkgutil

import pytest
import torch
from support import released_checkpoints as checkpoints
from support.released import CASES, EXPORTS, digest, recorded

from opforge import ops, optim

pytest.importorskip("llvmlite", reason="the eager backend rounds differently")

EXPORTED = json.loads(EXPORTS.read_text())
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
each_device = pytest.mark.parametrize("device_type", ["cpu", CUDA])


@each_device
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * case.slow) for name, case in CASES.items()]
)
def test_the_same_bits(name, device_type):
    assert digest(CASES[name].compute(device_type)) == recorded(device_type)[name]


def test_only_a_norm_sets_the_devices_apart():
    assert recorded("cpu").keys() == recorded("cuda").keys() == CASES.keys()
    differing = [name for name in CASES if recorded("cpu")[name] != recorded("cuda")[name]]
    assert [name for name in differing if not CASES[name].depends_on_norm] == []


def _assert_resumes(optimizer, name, written_on):
    results, expected = checkpoints.resume(optimizer), checkpoints.load(name, "expected", written_on)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_device=False)
    assert digest(results) == digest(expected)


@each_device
@pytest.mark.parametrize("name", checkpoints.NAMES)
def test_a_state_dict_resumes(name, device_type):
    saved = checkpoints.load(name, "state_dict", device_type)
    optimizer = checkpoints.new_optimizer(name, device_type, saved["weights"])
    optimizer.load_state_dict(saved["state_dict"])
    _assert_resumes(optimizer, name, device_type)


@each_device
@pytest.mark.parametrize("name", checkpoints.NAMES)
def test_a_pickled_optimizer_resumes(name, device_type):
    optimizer = checkpoints.load(name, "optimizer", device_type)
    assert type(optimizer) is getattr(optim, name.split("-")[0])
    _assert_resumes(optimizer, name, device_type)
    if "offload" in name:
        assert all(tensor.is_cpu for state in optimizer.state.values() for tensor in state.values())


@pytest.mark.parametrize("name", [name for name in checkpoints.NAMES if "offload" in name])
def test_an_optimizer_that_was_offloaded_from_a_gpu_resumes_on_the_cpu(name):
    """Only these pickles name the class that holds offloaded state."""
    _assert_resumes(checkpoints.load(name, "optimizer", "cuda", map_location="cpu"), name, "cuda")


@pytest.mark.parametrize(
    "path",
    [
        *(f"opforge.optim:{name}" for name in ("Adam", "AdamW", "SGD", "Adagrad", "Lion", "Lamb")),
        "opforge:optim.AdamW",
        "opforge:experimental.kernel",
        "opforge.experimental:kernel",
        "opforge.cli:main",
    ],
)
def test_a_documented_name_imports(path):
    assert pkgutil.resolve_name(path).__name__ == path.replace(":", ".").rpartition(".")[2]


@pytest.mark.parametrize("op", EXPORTED)
def test_an_op_keeps_its_exports(op):
    if op in ops.UNAVAILABLE:
        pytest.skip("served only on POSIX systems")
    assert set(EXPORTED[op].split()) <= vars(ops.load(op)).keys()
