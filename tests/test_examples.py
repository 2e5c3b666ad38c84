"""The demo, and the Python in the docs."""

import re
import runpy

import pytest
from support.processes import ROOT, run

DEMO = ROOT / "examples" / "finetune.py"
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if "```python" in page.read_text("utf-8")
]


INFERENCE = ROOT / "docs" / "inference.md"


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.engine
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.needs(transformers="5")
def test_the_inference_page_runs_without_a_toolchain(accelerator):
    """In a process of its own, because it starts torch.distributed."""
    output = run("-c", "\n".join(blocks_of(INFERENCE)), accelerator=accelerator).stdout
    assert {"transformer_inference", "ragged_device_ops"} <= set(re.findall(r"\[opforge\] (\w+):", output))


@pytest.mark.parametrize("page", [page for page in PAGES if page != INFERENCE], ids=lambda page: page.name)
def test_python_in_the_docs_runs(page):
    names = {}
    for block in blocks_of(page):
        exec(compile(block, page.name, "exec"), names)
    assert "torch" in names


def test_the_troubleshooting_page_is_up_to_date():
    generate = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    assert generate["troubleshooting"]() == (ROOT / "docs" / "troubleshooting.md").read_text("utf-8")


@pytest.mark.network
def test_the_demo_lowers_the_loss(tmp_path):
    (tmp_path / "my text.txt").write_text("The café opens at nine.\r\n" * 200, encoding="utf-16")
    output = run(DEMO, tmp_path / "my text.txt", "--steps", 3).stdout
    assert "Compilers on PATH: none" in output
    assert re.search(r"cpu_adam: compiled for the CPU .* in \d+ ms", output)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", output).groups())
    assert after < before


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), (b"caf\xe9", "not UTF-8 or UTF-16")])
def test_the_demo_names_a_bad_file(tmp_path, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    result = run(DEMO, tmp_path / "text", check=False)
    assert (result.returncode, message in result.stdout) == (2, True)
