"""The slow tests, and the tests on other releases and platforms. All steps together download about 15 GB."""

import argparse
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

from devtools import emulators
from devtools.emulators import MissingTool
from devtools.environments import ROOT, VENVS, environment, overlay, pytest

_FOR_TESTS = ("pytest-xdist", "hypothesis")
# The oldest releases need the NumPy, the pydantic and the setuptools of their time.
_OF_2023 = ("numpy<2", "pydantic<2", "setuptools<80", "pynvml<12", "transformers==4.43.4", *_FOR_TESTS)
_ENVIRONMENTS = {
    "2.0": ("torch==2.0.0", "deepspeed==0.9.3", *_OF_2023),
    "2.1": ("torch==2.1.2", "deepspeed==0.12.6", *_OF_2023),
    "2.14": ("torch==2.14.1", "deepspeed", "setuptools", "transformers", "accelerate", "expecttest", *_FOR_TESTS),
}
_TORCH_OF_DEEPSPEED = dict.fromkeys(("0.9.3", "0.11.1", "0.12.6", "0.13.5", "0.14.0"), "2.1") | {"0.10.3": "2.0"}
_FOR_TRANSFORMERS_4 = ("huggingface-hub<1", "requests", "certifi", "charset-normalizer", "idna", "urllib3")
_QUICK = ("-m", "not (slow or network or huge)")
_IN_ONE_PROCESS = ("-m", "not (slow or engine or network or huge)")
_ON_OLD_RELEASES = ("tests/ops", "tests/plugin/test_hook.py", "tests/plugin/test_sparse_attention.py")
_KERNELS = ("tests/test_released.py", "tests/compiler", "tests/rules")


def _with_torch(release):
    return environment("", VENVS / f"torch-{release}", _ENVIRONMENTS[release])


def _slow(arguments):
    pytest(environment(), "-m", "slow", *arguments)


def _deepspeed(release, arguments):
    python = environment()
    pytest(python, "-m", "deepspeed and not native", *arguments, env=overlay(python, f"deepspeed=={release}"))


def _old_deepspeed(release, torch, arguments):
    """On its CUDA accelerator, whose engine cannot start here, and then on its CPU accelerator."""
    python = _with_torch(torch)
    env = overlay(python, f"deepspeed=={release}")
    pytest(python, "-m", "deepspeed and not (engine or native or slow)", *_ON_OLD_RELEASES, *arguments, env=env)
    env["PYTHONPATH"] += os.pathsep + str(ROOT / "tests" / "support" / "without_intel")
    selection = ("tests/plugin/test_zero.py::test_matches_plain_pytorch", "tests/ops/inference/injection")
    pytest(python, "-m", "deepspeed and not slow", "-k", "not hybrid", *selection, *arguments, env=env)


def _transformers(release, tokenizers, arguments):
    python = environment()
    env = overlay(python, f"transformers=={release}", f"tokenizers=={tokenizers}", *_FOR_TRANSFORMERS_4)
    pytest(python, "-p", "no:huggingface_hub", "-m", "deepspeed", "tests/ops/inference", *arguments, env=env)


def _torch(release, arguments):
    pytest(_with_torch(release), *(_QUICK if release == "2.14" else _IN_ONE_PROCESS), *arguments)


def _llvmlite(release, numba, selection, arguments):
    python = environment()
    env = overlay(python, f"llvmlite=={release}", f"numba=={numba}", "numpy<2.3")
    pytest(python, *_IN_ONE_PROCESS, *selection, *arguments, env=env)


def _ptxas(arguments):
    """CUDA 12.9 is the one release that knows both Pascal and Blackwell."""
    python = environment()
    if sys.platform != "linux":
        raise MissingTool("needs Linux")
    folder = overlay(python, "nvidia-cuda-nvcc-cu12==12.9.86")["PYTHONPATH"]
    assembler = Path(folder, "nvidia", "cuda_nvcc", "bin", "ptxas")
    kernels = ("tests/test_released.py", "tests/ops", "tests/optim/eight_bit/test_step.py")
    pytest(python, *_IN_ONE_PROCESS, f"--ptxas={assembler}", *kernels, *arguments)


def _windows(arguments):
    python, env = emulators.windows()
    pytest(python, *_QUICK, *arguments, env=env)


def _aarch64(arguments):
    # Its Python cannot start another, so there are no workers.
    selection = ("--numprocesses", 0, "tests/test_released.py", "tests/rules", "tests/compiler/language")
    pytest(emulators.aarch64(), *_IN_ONE_PROCESS, *selection, *arguments)


STEPS = {
    "slow": _slow,
    **{
        f"deepspeed-{release}": functools.partial(_deepspeed, release)
        for release in ("0.14.5", "0.16.9", "0.19.4", "0.19.9", "0.20.3")
    },
    **{
        f"deepspeed-{release}": functools.partial(_old_deepspeed, release, torch)
        for release, torch in _TORCH_OF_DEEPSPEED.items()
    },
    "transformers-4.43": functools.partial(_transformers, "4.43.4", "0.19.1"),
    "transformers-4.57": functools.partial(_transformers, "4.57.1", "0.22.1"),
    **{f"torch-{release}": functools.partial(_torch, release) for release in _ENVIRONMENTS},
    "llvmlite-0.44": functools.partial(_llvmlite, "0.44.0", "0.61.2", ()),
    "llvmlite-0.45": functools.partial(_llvmlite, "0.45.0", "0.62.1", _KERNELS),
    "ptxas": _ptxas,
    "windows": _windows,
    "aarch64": _aarch64,
}


def _outcome(name, arguments):
    print(f"\n== {name}", flush=True)
    start = time.monotonic()
    try:
        STEPS[name](arguments)
    except MissingTool as reason:
        return f"skipped: {reason}"
    except subprocess.CalledProcessError:
        return "FAILED"
    return f"passed in {time.monotonic() - start:.0f} s"


def main(arguments):
    parser = argparse.ArgumentParser(
        "./dev matrix", description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument("--only", action="append", choices=STEPS, metavar="STEP", help=", ".join(STEPS))
    options, for_pytest = parser.parse_known_args(arguments)
    outcomes = {name: _outcome(name, for_pytest) for name in options.only or STEPS}
    print("", *(f"{name:20}{outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(int("FAILED" in outcomes.values()))
