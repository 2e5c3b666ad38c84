"""The package as users get it: with the README's lines, on each platform, and beside what they have."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version
from support.processes import ROOT, run

pytestmark = [pytest.mark.network, pytest.mark.posix]

_LINES = re.findall(r"^(?:uv )?pip install [^#\n]*", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
INSTALL = {words[0]: words for words in map(shlex.split, _LINES)}

TRAIN = """
import torch, deepspeed, sys
from deepspeed.ops.adam import DeepSpeedCPUAdam
param = torch.nn.Parameter(torch.ones(9)); param.grad = torch.ones(9)
DeepSpeedCPUAdam([param], lr=0.25).step()
assert torch.allclose(param, torch.full((9,), 0.75)) and sys.modules["opforge"].__file__.startswith(sys.prefix)
"""


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "devtools", folder / "devtools", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "dev"):
        shutil.copy(ROOT / name, folder)
    return folder


def new_environment(folder, without):
    """A virtual environment that borrows this one's packages, to save installing torch again."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    own = sysconfig.get_path("purelib")

    def left_out(parent, names):
        return [name for name in names if parent == own and any(part in name for part in (*without, "__pycache__"))]

    # uv does not see a package whose folder is a link, and would install another one through that link.
    shutil.copytree(own, packages, ignore=left_out, copy_function=os.symlink, dirs_exist_ok=True)
    return folder / "bin" / "python"


def install(python, tool, location, *others, **settings):
    """Run the README's line for this tool, in a folder that is not the checkout."""
    words = [location if word == "." else word for word in INSTALL[tool]]
    if tool == "uv":
        return run("-m", *words, *others, UV_PYTHON=python, **settings)
    return run("-m", *words, *others, python=python, **settings)


def wheel_of(source):
    run("-m", "build", "--outdir", source.parent, source)
    (wheel,) = source.parent.glob("opforge-*-py3-none-any.whl")
    return wheel


def git_url_of(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
        subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command], cwd=source, check=True
        )
    return f"git+{source.as_uri()}"


def test_the_wheel(source, tmp_path):
    wheel = wheel_of(source)
    names = zipfile.ZipFile(wheel).namelist()
    assert {"opforge.pth", "opforge/py.typed"} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    python = new_environment(tmp_path / "env", without=["opforge"])
    install(python, "pip", wheel)
    assert "[opforge] cpu_adam: compiled" in run("-c", TRAIN, python=python).stdout
    (log := tmp_path / "log").write_text("Ninja is required to load C++ extensions")
    assert "ninja-missing" in run("explain", log, python=python.with_name("opforge")).stdout
    run("-m", "pip", "uninstall", "--yes", "opforge", python=python)
    assert run("-c", "import sys; print('opforge' in sys.modules)", python=python).stdout == "False\n"


@pytest.mark.slow
@pytest.mark.parametrize("locate", [str, wheel_of, git_url_of], ids=["clone", "wheel", "git"])
@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_the_readme_installs_both_without_a_toolchain(source, tmp_path, tool, locate):
    python = new_environment(tmp_path / "env", without=["opforge", "deepspeed", "llvmlite"])
    install(python, tool, locate(source), "--no-cache-dir")
    assert "[opforge] cpu_adam: compiled" in run("-c", TRAIN, python=python).stdout


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["pip", "uv"])
@pytest.mark.parametrize(("numba", "backend"), [("==0.60.0", "eager"), ("==0.61.2", "compiled"), ("", "compiled")])
def test_installing_beside_numba_changes_no_package(source, tmp_path, tool, numba, backend):
    python = new_environment(tmp_path / "env", without=["opforge", "llvmlite", "numpy"])
    run("-m", "pip", "install", "--no-compile", f"numba{numba}", python=python)

    def packages():
        return set(run("-m", "pip", "list", "--format=freeze", python=python).stdout.split())

    before = packages()
    install(python, tool, source)
    assert [name.partition("==")[0] for name in packages() ^ before] == ["opforge"]
    assert not re.search("numba|llvmlite|opforge", run("-m", "pip", "check", python=python, check=False).stdout)
    code = "import numba; assert numba.njit(lambda x: x + 1)(1) == 2" + TRAIN
    assert f"[opforge] cpu_adam: {backend}" in run("-c", code, python=python, CXX="absent++").stdout


def _glibc(machine, newest):
    return [f"manylinux{version}_{machine}" for version in (2014, *(f"_2_{n}" for n in range(17, newest + 1)))]


# By uv's name: pip's tags, and whether llvmlite has a wheel that we can use.
PLATFORMS = {
    "x86_64-manylinux2014": (_glibc("x86_64", 17), True),
    "x86_64-manylinux_2_28": (_glibc("x86_64", 28), True),
    "aarch64-manylinux2014": (_glibc("aarch64", 17), False),
    "aarch64-manylinux_2_28": (_glibc("aarch64", 28), True),
    "x86_64-pc-windows-msvc": (["win_amd64"], True),
    "x86_64-apple-darwin": (["macosx_13_0_x86_64"], True),
    "aarch64-apple-darwin": (["macosx_13_0_arm64"], True),
}


def _resolve_with_uv(source, folder, platform, python, *options, check=True):
    where = ("--dry-run", "--target", folder, "--python-platform", platform, "--python-version", python)
    result = install(sys.executable, "uv", source, *where, *options, check=check)
    return re.findall(r"^ \+ (\S+==\S+)", result.stdout, re.MULTILINE) if check else result


@pytest.mark.slow
@pytest.mark.parametrize("platform", PLATFORMS)
def test_every_package_that_is_chosen_has_a_wheel(source, tmp_path, platform):
    """But for DeepSpeed, whose source compiles nothing. For another platform, pip can resolve only single packages."""
    (tags, has_compiler), python = PLATFORMS[platform], "3.12"
    chosen = _resolve_with_uv(source, tmp_path, platform, python)
    (llvmlite,) = (Version(name.partition("==")[2]) for name in chosen if name.startswith("llvmlite=="))
    assert (llvmlite >= Version("0.44")) == has_compiler
    (pins := tmp_path / "pins.txt").write_text("\n".join(name for name in chosen if not name.startswith("deepspeed==")))
    binary = ("--python-platform", platform, "--python-version", python, "--only-binary=:all:")
    run("-m", "uv", "pip", "compile", "--no-deps", *binary, pins)
    options = ("--dry-run", "--no-deps", "--ignore-installed", "--target", tmp_path, "--python-version", python)
    options += tuple(f"--platform={tag}" for tag in tags)
    output = run("-m", "pip", "install", *options, "--only-binary=llvmlite,numpy", "llvmlite", "numpy").stdout
    assert ".tar.gz" not in output


@pytest.mark.slow
def test_on_musl_the_installer_stops_for_want_of_a_wheel(source, tmp_path):
    result = _resolve_with_uv(source, tmp_path, "x86_64-unknown-linux-musl", "3.12", check=False)
    assert (result.returncode, "No solution found" in result.stdout) == (1, True)


@pytest.mark.slow
def test_one_command_installs_both_whatever_the_shell_has_set(source, tmp_path):
    python = new_environment(tmp_path / "env", without=["opforge", "deepspeed"])
    hostile = {"DS_BUILD_OPS": 1, "DS_BUILD_CPU_ADAM": 1, "PIP_NO_BUILD_ISOLATION": 0}
    run(source / "dev", "install", "--no-cache-dir", python=python, **hostile)
    assert "[opforge] cpu_adam: compiled" in run("-c", TRAIN, python=python).stdout
