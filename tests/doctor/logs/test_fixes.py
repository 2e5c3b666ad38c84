"""A fix fits the log's system, shell, installer, package and versions."""

import os
import re
import string
import subprocess

import pytest
from support.logs import explained

from opforge.doctor import catalogue
from opforge.doctor.findings import finding

CAUSES = catalogue.causes()
MACHINES = {
    "Linux": {},
    "conda": {"conda": ""},
    "a venv": {"venv": ""},
    "uv": {"venv": "", "uv": ""},
    "macOS": {"macos": ""},
    "cmd": {"windows": ""},
    "PowerShell": {"windows": "", "powershell": ""},
    "uv on Windows": {"windows": "", "uv": ""},
    "embedded": {"windows": "", "embedded": "python_embeded"},
}
VERSIONS = {"torch": "2.6", "torch_cuda": "12.6", "python": "3.12", "nvcc": "11.8", "arch": "89"}
PACKAGES = [None, "deepspeed", "flash-attn", "xformers", "mmcv", "vllm", "apex", "my-own-ops"]
# What must not appear in a fix, if the machine has a trait.
FOREIGN = {
    "windows": r"\bexport\b|\bunset\b(?! )|^unset|sudo|\bapt\b|\bbrew\b|\$\(|\$[A-Z]|\bLD_"
    r"|\.so\b|gxx|GCC|--native|With root|&&|^find ",
    "macos": r"sudo|\bapt\b|gxx=|\.exe|Visual Studio|administrator|nvidia/label",
    "linux": r"^set |\$env:|\.exe|Visual Studio|administrator|\bbrew\b|xcode|WSL",
    "powershell": r"^set |%[A-Z_]+%",
    "uv": r"^pip ",
    "embedded": r"^pip |^python |^conda ",
    "venv": r"CONDA_PREFIX|^conda install",
}


def variants(id):
    """Every set of facts that one of the cause's signs can bring, with and without versions, for each package."""
    subjects = {id}.union(*CAUSES[id].instead_of.values())
    brought = [{}, *(sign.given for sign in catalogue.signs() if sign.subject in subjects and sign.given)]
    for name, rows in catalogue.vocabulary("words").items():
        if isinstance(rows, dict) and any(f"{{@{name}}}" in sign.text for sign in CAUSES[id].evidence):
            brought += [{name: word, **row} for word, row in list(rows.items())[:1]]
    for package in PACKAGES:
        for extra in brought:
            for known in ({"arch": "89"}, VERSIONS):
                yield ({"package": package} if package else {}) | known | extra


def traits_of(id, machine):
    """A cause that only one system has is its own evidence of that system."""
    traits = {"linux"} - ({"linux"} if machine.keys() & {"windows", "macos"} else set()) | machine.keys()
    own = CAUSES[id].given.keys() & {"linux", "windows", "macos"}
    is_elsewhere = own - traits or ("conda" in CAUSES[id].given and machine.keys() - {"conda"})
    return None if is_elsewhere else traits


@pytest.mark.parametrize("id", CAUSES)
def test_every_fix_fits_every_machine(id):
    scripts = set()
    for name, machine in MACHINES.items():
        if (traits := traits_of(id, machine)) is None:
            continue
        for facts in variants(id):
            fixes = finding(id, "", machine | facts).fixes
            assert fixes, (name, facts)
            assert len(set(fixes)) == len(fixes), (name, facts)
            text = "\n".join(fixes)
            for trait in traits & FOREIGN.keys():
                assert not re.search(FOREIGN[trait], text, re.MULTILINE), (name, text)
            assert not re.search(r"(?<!\$)\{\w+\}", text), text
            needs_root = [fix.startswith(("With root", "As administrator")) for fix in fixes]
            assert needs_root == sorted(needs_root), (name, fixes)
            if "windows" not in traits:
                scripts.update(fix.partition("\n")[2] for fix in fixes)
            if facts.get("package") == "my-own-ops":
                assert not re.search("^.*pip install.*my-own-ops", text, re.MULTILINE)
    if os.name == "posix":
        subprocess.run(["/bin/sh", "-n"], input="\n".join(scripts), text=True, check=True)


@pytest.mark.parametrize("id", CAUSES)
def test_every_fix_is_shown_to_someone(id):
    """A misspelt value or condition would hide a fix for ever."""
    shown = {fix for on in MACHINES.values() for facts in variants(id) for fix in finding(id, "", on | facts).fixes}
    shared = {fix.text for cause in CAUSES.values() if cause.id != id for fix in cause.fixes}
    for fix in CAUSES[id].fixes:
        start = next(string.Formatter().parse(fix.text.partition("\n")[0]))[0].removesuffix(":")
        assert fix.text in shared or any(each.startswith(start) for each in shown), fix.text


def test_only_deepspeeds_own_failures_are_mended_by_installing_it():
    facts = {"package": "mmcv", "arch": "89"}
    assert {id for id in CAUSES if re.search("deepspeed|DS_BUILD", "".join(finding(id, "", facts).fixes))} == {
        *("libaio-missing", "libaio-probe-fails", "prebuild-incompatible-op", "cpu-backend-selected"),
        *("deepspeed-too-old-for-torch", "windows-unsupported-op", "deepspeed-source-incomplete"),
    }


NO_NINJA = "RuntimeError: Ninja is required to load C++ extensions"
OOM = "fatal error: compiler is out of heap space"
BAD_SYMBOL = "ImportError: /env/lib/python3.12/site-packages/{}.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (f'File "D:\\e\\a.py"\n{OOM}', 'set "MAX_JOBS=1"'),
        (f'File "c:\\users\\a.py"\n{OOM}', 'set "MAX_JOBS=1"'),
        (f"C:/Users/a/op.cu\n{OOM}", 'set "MAX_JOBS=1"'),
        (f"PS D:\\work> pip install .\n{OOM}", '$env:MAX_JOBS = "1"'),
        (f"PS D:\\work> wsl\n/env/lib/python3.12/site-packages/a.py\n{OOM}", "export MAX_JOBS=1"),
        (f"/mnt/c/Users/a/op.cu\n{OOM}", "export MAX_JOBS=1"),
        (f'"except OSError as e:\\n pass"\n{OOM}', "export MAX_JOBS=1"),
        (f"D:\\app\\python_embeded\\Lib\\a.py\n{NO_NINJA}", ".\\python_embeded\\python.exe -m pip install ninja"),
        (f"The build backend returned an error\n{NO_NINJA}", "\nuv pip install ninja"),
        ("/a/.venv/lib/python3.12\nc++: command not found", 'conda create -p "$HOME/conda-gxx" -c conda-forge gxx=11'),
        ("/a/miniconda3/lib/python3.12\nc++: command not found", "conda install -c conda-forge gxx=11"),
        ("/opt/homebrew/lib\nc++: command not found", "xcode-select --install"),
        (BAD_SYMBOL.format("flash_attn_2_cuda"), "export FLASH_ATTENTION_FORCE_BUILD=TRUE"),
        (BAD_SYMBOL.format("torch_scatter/_version"), "Python 3.12, from https://data.pyg.org/whl"),
        ("/e/site-packages/deepspeed/a.py\n" + BAD_SYMBOL.format("vllm/_C"), "--no-binary vllm vllm"),
        ("/conda/envs/mmcv/bin/python\n" + BAD_SYMBOL.format("mine"), "in the source of the package"),
        (
            "xFormers was built for:\n PyTorch 2.7.0+cu126 with CUDA 1206 (you have 2.9.1+cu128)",
            'pip install --upgrade xformers "torch==2.9.1" --index-url https://download.pytorch.org/whl/cu128',
        ),
        (
            "Building wheel for mamba_ssm (pyproject.toml) ... error\nModuleNotFoundError: No module named 'torch'",
            "pip install --no-build-isolation mamba-ssm",
        ),
        ("a.h:1:10: fatal error: EGL/egl.h: No such file or directory", "sudo apt install libegl1-mesa-dev"),
        ('a.cu(90): error: identifier "FLT_MAX" is undefined', "#include <cfloat>"),
        (
            "D:\\a\nCUDA_HOME environment variable is not set\ntorch cuda version ........ 12.1",
            "CUDA\\v12.1",
        ),
    ],
)
def test_the_log_decides(log, expected):
    (cause,) = explained(log).causes
    assert expected in "\n".join(cause.fixes)
