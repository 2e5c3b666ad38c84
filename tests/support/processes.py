"""Run Python as a user with no toolchain would."""

import atexit
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.version import Version

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests" / "scripts"
_ORDINARY_TOOLS = ("sh", "bash", "env", "git", "uname", "df", "dd", "sync", "which", "sed", "basename")


def deepspeed_is_at_least(release):
    return Version(version("deepspeed")) >= Version(release)


@functools.cache
def _bare_folder():
    folder = Path(tempfile.mkdtemp(prefix="opforge-bare-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "tools").mkdir()
    for tool in filter(shutil.which, _ORDINARY_TOOLS * (os.name == "posix")):
        (folder / "tools" / tool).symlink_to(shutil.which(tool))
    return folder


def environment(*, toolchain=False, accelerator="cpu", **extra):
    """Without a toolchain there is no compiler, ninja or CUDA toolkit to find, and no earlier build."""
    ours = ("OPFORGE_", "DS_", "MASTER_", "LOCAL_", "RANK", "WORLD_SIZE")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    # Older releases take the CPU only with Intel's extension, and 0.12.6 crashes if this is set.
    if deepspeed_is_at_least("0.14.1"):
        env["DS_ACCELERATOR"] = accelerator
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        env |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (env.get("PYTHONPATH"), str(ROOT / "tests"))))
    if accelerator == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    if toolchain:
        env["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), env["PATH"]))
    else:
        bare = _bare_folder()
        env = {name: value for name, value in env.items() if name not in ("CC", "CXX", "CUDA_PATH")}
        env |= {"PATH": str(bare / "tools"), "CUDA_HOME": str(bare / "no-cuda")}
        caches = ("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        env |= {name: str(bare / name.lower()) for name in caches}
    return env | {name: str(value) for name, value in extra.items()}


def run(*arguments, python=sys.executable, check=True, cwd=None, **settings):
    """Return the finished process, with its stderr in its stdout."""
    result = subprocess.run(
        [python, *map(str, arguments)],
        env=environment(**settings),
        cwd=cwd or _bare_folder(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert not check or result.returncode == 0, result.stdout[-6000:]
    return result


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(launcher, ranks, script, *arguments, **settings):
    """Start a script of tests/scripts on the loopback interface."""
    port = _free_port()
    command = (SCRIPTS / script, *arguments)
    # Without this, the CPU accelerator of DeepSpeed 0.14 counts its devices with numactl.
    settings["LOCAL_SIZE"] = ranks
    if launcher == "python":
        alone = {
            "RANK": 0,
            "LOCAL_RANK": 0,
            "WORLD_SIZE": 1,
            "CROSS_RANK": 0,
            "CROSS_SIZE": 1,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        return run(*command, **alone, **settings)
    if os.name == "nt":
        pytest.skip("the launchers are not tested on Windows")
    address = ("--master_addr", "127.0.0.1", "--master_port", port)
    if launcher == "torchrun":
        return run("-m", "torch.distributed.run", "--nproc_per_node", ranks, *address, *command, **settings)
    entry = "from deepspeed.launcher.runner import main; main()"
    return run("-c", entry, "--num_gpus", ranks, *address, "--no_local_rank", *command, **settings)


def leave_process_group():
    """End a launched script's collectives.

    A gloo thread needs the GIL to free the tensors of a finished collective, and aborts the process if Python is
    shutting down by then. The pause lets it finish, also where DeepSpeed keeps the group alive.
    """
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        time.sleep(0.2)
