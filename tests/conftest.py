import os
import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings
from packaging.version import Version

from opforge.compiler import forget_plans
from opforge.compiler.runtime import backends, cpu, llvm

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
pytest.register_assert_rewrite("support")

_MASKS = {"avx2": ("haswell", "+avx2,+f16c,+fma"), "sse2": ("x86-64", "+sse2")}
# Our refusal of offload_gradients, and torch's of float16 arithmetic on the CPU.
_LACKING_BEFORE = [("2.1", "register_post_accumulate_grad_hook, which torch"), ("2.2", "not implemented for 'Half'")]
_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--ptxas", help="assemble the GPU's form of each kernel that the tests use, with this program")


def pytest_ignore_collect(collection_path):
    """On Windows, async_io cannot be imported."""
    return (os.name != "posix" and collection_path.name == "transfers") or None


def pytest_collectstart():
    """Before each module, because importing torch's own test cases loads another profile."""
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For parallel runs: tests that share a launch or most of the memory go to one worker, and slow ones first."""
    for item in items:
        if item.get_closest_marker("huge"):
            item.add_marker(pytest.mark.xdist_group("huge"))
        elif "tmp_path_factory" in item.fixturenames and "tmp_path" not in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    items.sort(key=lambda item: not any(map(item.get_closest_marker, ("engine", "network"))))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    for marker in item.iter_markers("needs"):
        for package, release in marker.kwargs.items():
            if not find_spec(package) or Version(version(package)) < Version(release):
                pytest.skip(f"needs {package} {release}")
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("needs Linux or macOS")
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        # Hypothesis may report a group.
        errors = getattr(error, "exceptions", [error])
        for release, message in _LACKING_BEFORE:
            if torch.__version__ < release and all(message in str(each) for each in errors):
                pytest.skip(f"needs torch {release}")
        raise


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    forget_plans()


@pytest.fixture(autouse=True)
def _assemble_kernels(pytestconfig):
    if not (assembler := pytestconfig.getoption("ptxas")):
        yield
        return
    from support import ptxas

    with ptxas.assembling_new_kernels(assembler):
        yield


@pytest.fixture
def use_backend(monkeypatch):
    """Switch to a backend, and return the device whose tensors it serves."""
    from support import simulated_gpu

    host, gpu_of = llvm.host(), backends.gpu_of

    def use(name):
        forget_plans()
        target = host
        if name in _MASKS:
            if not host.has(name):
                pytest.skip(f"this processor has no {name}")
            target = llvm.Target(host.triple, *_MASKS[name])
        simulated = name == "simulated" and simulated_gpu.get()
        monkeypatch.setattr(backends, "gpu_of", (lambda device: simulated) if simulated else gpu_of)
        monkeypatch.setattr(cpu, "target", lambda: target)
        monkeypatch.setenv("OPFORGE_BACKEND", "eager" if name.endswith("eager") else "")
        return torch.device("cuda", 0) if name.startswith("cuda") else torch.device("cpu")

    return use


@pytest.fixture(
    params=["host", "avx2", "sse2", "eager", "simulated", _CUDA, pytest.param("cuda-eager", marks=pytest.mark.gpu)]
)
def any_backend(request, use_backend):
    """The device, once for each backend and instruction set."""
    return use_backend(request.param)


@pytest.fixture(params=["host", "eager", _CUDA])
def backend(request, use_backend):
    """The device, once for each of the three backends."""
    return use_backend(request.param)


@pytest.fixture(params=["host", "eager", "simulated", _CUDA])
def each_schedule(request, use_backend):
    """As `backend`, and with the GPU's schedules on the CPU."""
    return use_backend(request.param)


@pytest.fixture(params=["host", _CUDA])
def device(request, use_backend):
    """The device, once for each compiled backend."""
    return use_backend(request.param)


@pytest.fixture
def machine(tmp_path, request):
    """A toolchain of its own, for the test to break."""
    # Imported late, so that pytest rewrites its asserts.
    from support.machines import Machine

    return Machine(tmp_path, real_torch=bool(request.node.get_closest_marker("gpu")))
