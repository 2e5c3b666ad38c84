"""What `explain` concludes from a log."""

# ruff: noqa: E501 (a log's line stays whole)

import re

import pytest
from support.logs import AFTER, BEFORE, LINE, MANGLINGS, PACKAGES, explained, failed_build, ids
from support.released import DATA

from opforge import ops
from opforge.doctor import catalogue
from opforge.doctor.logs.explain import SERVED

CAUSES = catalogue.causes()
# These are blamed only where no compiler has failed.
WITHOUT_A_BUILD = ("stale-lock", "extension-not-built", "windows-text-encoding", "embedded-python-setup")


def log_for(id):
    return CAUSES[id].example + "\n" if id in WITHOUT_A_BUILD else failed_build(CAUSES[id].example)


def test_the_catalogue_is_whole():
    assert CAUSES.keys() >= set((DATA / "released_causes.txt").read_text().split())
    marks = {sign.subject for sign in catalogue.signs()} - CAUSES.keys()
    assert all(marks >= {*sign.when, *sign.unless} for sign in catalogue.signs())
    assert all(CAUSES.keys() >= set(cause.replaces) for cause in CAUSES.values())


@pytest.mark.parametrize("id", CAUSES)
def test_each_cause_however_its_log_is_mangled(id):
    (cause,) = explained(log_for(id)).causes
    assert (cause.id, cause.line) == (id, 1 if id in WITHOUT_A_BUILD else LINE)
    assert cause.evidence.split() == CAUSES[id].example.split()
    assert {name: ids(mangle(log_for(id))) for name, mangle in MANGLINGS.items()} == {name: [id] for name in MANGLINGS}


@pytest.mark.parametrize(("nvcc", "id"), [("8.0", "nvcc-too-old-for-gpu"), ("13.0", "nvcc-dropped-arch")])
def test_the_toolkits_version_decides_which_way_an_architecture_is_unsupported(nvcc, id):
    assert ids(f"/usr/local/cuda-{nvcc}/bin/nvcc -c a.cu\nnvcc fatal : Unsupported gpu architecture 'compute_70'") == [
        id
    ]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("fatal error: Python.h: No such file", "sudo apt install python3.11-dev"),
        ("CUDA_HOME does not exist, unable to compile", "nvidia/label/cuda-12.1.0 "),
        ("unsupported GNU version! gcc versions later than 8 are not", "gxx=8\n"),
        ("std_function.h:530:146: error: parameter packs not expanded with", "gxx=10\n"),
        ("Unsupported gpu architecture 'compute_120'", "nvidia/label/cuda-12.8.0 "),
    ],
)
def test_fixes_have_the_versions_that_the_log_shows(message, expected):
    assert expected in "\n".join(explained(failed_build(message)).causes[0].fixes)


def test_two_causes_once_each_however_many_ranks_repeat_them():
    two = CAUSES["gcc-too-old"].example + "\n" + CAUSES["nvcc-gcc11-std-function"].example
    causes = explained(failed_build(two) * 8).causes
    assert [(cause.id, cause.line) for cause in causes] == [
        ("gcc-too-old", LINE),
        ("nvcc-gcc11-std-function", LINE + 1),
    ]


@pytest.mark.parametrize(
    "log",
    [
        "",
        BEFORE + AFTER,
        "AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'",
        "ninja: build stopped: subcommand failed.",
        "[rank1]: ImportError: No module named 'fused_adam'",
        "ImportError: /c/torch_extensions/py311_cu121/op/op.so: cannot open shared object file: No such file or directory",
        "error: metadata-generation-failed",
        "RuntimeError: Unable to JIT load the async_io op due to it not being compatible",
        "ModuleNotFoundError: No module named 'deepspeed.ops.adam.cpu_adam_op'",
        "['train.py'] exits with return code = -9",
        failed_build("nvcc fatal   : redefinition of argument 'optimize'"),
        failed_build("[Errno 2] No such file or directory: '/data/a'\n/usr/local/cuda/bin/nvcc -c a.cu"),
        failed_build("[Errno 13] Permission denied: '/data/a'\n/home/u/torch_extensions/op/build.ninja"),
        failed_build('    1702     raise RuntimeError("Ninja is required to load C++ extensions")'),
        failed_build('File "torch/utils/file_baton.py", line 42, in wait'),
    ],
)
def test_symptoms_are_not_causes(log):
    assert explained(log).as_json() == {"verdict": "not-enough-information", "causes": []}


@pytest.mark.parametrize(
    "noise",
    [
        "",
        "/usr/bin/ld: cannot find -laio\ncollect2: error: ld returned 1 exit status",
        "libcufile.so: undefined reference to `std::ios_base@GLIBCXX_3.4'\ncollect2: error: ld returned 1 exit status",
        "test.c\nLINK : fatal error LNK1181: cannot open input file 'aio.lib'",
        "Installed CUDA version 12.1 does not match the version torch was compiled with 11.8.Detected `DS_SKIP_CUDA_CHECK=1`",
        "[WARNING] quantizer compatibility check failed (CUDA_HOME does not exist, unable to compile CUDA op(s))",
        "Could not load dynamic library 'libcudart.so.11.0'; dlerror: libcudart.so.11.0: cannot open shared object file",
        "Failed to load image Python extension: '/torchvision/image.so: undefined symbol: _ZN3c104impl8GPUTrace'",
        "Attempted to use ninja as the BuildExtension backend but we could not find ninja.",
        "OSError: [Errno 28] No space left on device: 'checkpoint-500'",
        "CUDA error: an illegal instruction was encountered",
    ],
)
@pytest.mark.parametrize("ending", ["torch.OutOfMemoryError: CUDA out of memory.", "exits with return code = -9"])
def test_harmless_lines_beside_another_failure(noise, ending):
    built = BEFORE.replace("FAILED: cpu_adam.o", "Time to load cpu_adam op: 41.2 seconds")
    assert explained(f"{built}{noise}\n{ending}\n").verdict == "no-build-failure"


def test_output_that_stops_at_the_lock_is_a_guess():
    start = "Using /home/u/.cache/torch_extensions/py311_cu121 as PyTorch extensions root...\n"
    (cause,) = explained(start * 2).causes
    assert (cause.id, cause.line, "guess" in cause.summary) == ("stale-lock", 2, True)
    assert ids(start + "step 1\n") == []
    assert [ids(f"PyTorch version: {version}\n{start}") for version in ("2.13.0", "2.14.1")] == [["stale-lock"], []]


def ds_report(nvcc, torch_cuda, wheel_cuda, installed="NO"):
    return f"""
op name ................ installed .. compatible
cpu_adam ............... \x1b[93m[{installed}]\x1b[0m ....... [OKAY]
torch version .................... 1.13.1
torch cuda version ............... {torch_cuda}
nvcc version ..................... {nvcc}
deepspeed wheel compiled w. ...... torch 1.13, cuda {wheel_cuda}
"""


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (ds_report("10.0", "11.7", "11.7"), ["cuda-version-mismatch"]),
        (ds_report("10.0", "11.7", "11.7") + AFTER, ["cuda-version-mismatch"]),
        (ds_report("10.0", "11.7", "11.7") + "CUDA out of memory", []),
        (ds_report("10.0", "11.7", "11.7") + CAUSES["ninja-missing"].example, ["ninja-missing"]),
        (ds_report("10.0", "11.7", "11.7") + CAUSES["nvcc-too-old-for-std"].example, ["nvcc-too-old-for-std", "cuda-version-mismatch"]),
        (ds_report("11.3", "11.7", "11.7") + AFTER, []),
        (ds_report("11.0", "11.0", "10.2", installed="YES"), ["torch-version-mismatch"]),
        (ds_report("11.0", "11.0", "10.2"), []),
        (ds_report("11.0", "11.0", "0.0", installed="YES"), []),
        (ds_report("[FAIL] cannot find CUDA_HOME via torch.utils.cpp_extension", "11.7", "11.7") + AFTER, ["cuda-toolkit-missing"]),
    ],
)  # fmt: skip
def test_ds_report_is_evidence(log, expected):
    assert [ids(log), *(ids(MANGLINGS[name](log)) for name in ("one line", "rank", "quoted"))] == [expected] * 4


NO_HEADERS = failed_build(CAUSES["python-headers-missing"].example)


def no_headers_for(op):
    return NO_HEADERS.replace("cpu_adam", op).replace("ds_opt_adam", "x")


@pytest.mark.parametrize("op", [op for op in ops.SERVED if op != "utils"])
def test_the_first_fix_for_a_served_op_is_to_use_ours(op):
    assert explained(no_headers_for(op)).causes[0].fixes[0] == SERVED
    refusal = f"RuntimeError: Unable to JIT load the {op} op due to it not being compatible"
    other_rank = (
        f'File "deepspeed/ops/a.py"\nImportError: /cache/torch_extensions/{op}/{op}.so: cannot open shared object file'
    )
    assert explained(refusal).remark == explained(other_rank).remark == SERVED


@pytest.mark.parametrize("module", ["transformer", "transformers", "transformer_engine"])
def test_a_missing_package_is_not_taken_for_the_transformer_op(module):
    log = f"File \"deepspeed/runtime/engine.py\"\nModuleNotFoundError: No module named '{module}'"
    assert (explained(log).causes, explained(log).remark) == ([], None)


@pytest.mark.parametrize(
    ("log", "upgrade"),
    [
        (NO_HEADERS.replace("python3.11", "python3.8").replace("py311", "py38"), "Python to 3.10"),
        ("torch version .................... 1.13.1\n" + NO_HEADERS, "torch to 2.0"),
        (NO_HEADERS.replace("cu121", "cu116").replace("with 12.1", "with 11.6"), "torch to 2.0"),
        ("DeepSpeed info: version=0.9.2, git-hash=unknown\n" + NO_HEADERS, "DeepSpeed to 0.9.3"),
        (no_headers_for("transformer_engine"), None),
        (no_headers_for("fused_glu"), None),
        (no_headers_for("transformer_inference") + no_headers_for("dc"), None),
        (no_headers_for("pin_memory") + 'File "deepspeed/ops/op_builder/gds.py", line 52, in load', None),
        (NO_HEADERS + "Error building extension 'gds'", None),
        (re.sub("(?i)deepspeed", "colossalai", NO_HEADERS), None),
        ("error: subprocess-exited-with-error\n" + NO_HEADERS, None),
        (failed_build(CAUSES["no-kernel-image"].example), None),
    ],
)
def test_we_claim_to_serve_an_op_only_where_that_is_true(log, upgrade):
    assert explained(NO_HEADERS).causes[0].fixes[0].startswith("opforge serves this op; no build is needed")
    fixes = explained(log).causes[0].fixes
    assert "opforge serves" not in "".join(fixes)
    assert f"upgrade {upgrade}" in fixes[-1] if upgrade else "install opforge" not in fixes[-1]


@pytest.mark.parametrize(
    "log",
    [
        "torch version .................... 2.0.1\n" + NO_HEADERS,
        "DeepSpeed info: version=0.9.3, git-hash=unknown\n" + NO_HEADERS,
        "DeepSpeed info: version=0.10.0, git-hash=unknown\n" + NO_HEADERS,
        NO_HEADERS.replace(PACKAGES, "C:\\env"),
        NO_HEADERS.replace(PACKAGES, "/opt/homebrew/lib"),
    ],
)
def test_old_stacks_windows_and_macos_are_offered_our_op(log):
    assert explained(log).causes[0].fixes[0].startswith("opforge serves this op")
