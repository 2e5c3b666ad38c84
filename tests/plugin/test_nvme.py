"""NVMe offload, the fast checkpoint writer and ds_io in the real DeepSpeed, with no toolchain."""

import json
import shutil
import zipfile

import pytest
import torch
from support.numerics import assert_same
from support.processes import SCRIPTS, deepspeed_is_at_least, launch, run

pytestmark = [pytest.mark.deepspeed, pytest.mark.engine, pytest.mark.posix, pytest.mark.needs(deepspeed="0.14")]
GPU = pytest.mark.gpu


def results_of(job, folder, ranks=1, **settings):
    output = launch("torchrun" if ranks > 1 else "python", ranks, "train_nvme.py", folder, job, **settings).stdout
    assert output.count("[opforge] async_io: compiled I/O threads") == ranks
    return json.loads((folder / "results.json").read_text())[job], output


@pytest.mark.parametrize(
    ("accelerator", "ranks"),
    [("cpu", 1), pytest.param("cpu", 2, marks=pytest.mark.slow), pytest.param("cuda", 1, marks=GPU)],
)
def test_nvme_offload_matches_cpu_offload_and_resumes(tmp_path, accelerator, ranks):
    if accelerator == "cpu" and not deepspeed_is_at_least("0.19.4"):
        pytest.skip("this DeepSpeed swaps only from memory that CUDA has pinned")
    results, output = results_of(
        "offload", tmp_path, ranks, accelerator=accelerator, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1
    )
    assert results["moved"] > 0.001
    if deepspeed_is_at_least("0.19.4"):
        assert results["loaded from saved"] == 0
        assert results["optimizer"]["resumed from cpu"] == results["both"]["resumed from cpu"] == 0, results
        assert output.count("has not restored the optimizer's moments") == ranks
    for name in ("optimizer", "both"):
        assert results[name]["from cpu"] == 0, results
        # In units of one layer, of which there are two: master weights and two moments.
        assert results[name]["state on disk"] >= 6
    assert results["both"]["weights on disk"] >= 2


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=GPU)])
def test_the_fast_writers_file_loads(tmp_path, accelerator):
    if not deepspeed_is_at_least("0.19.5" if accelerator == "cpu" else "0.17.1"):
        pytest.skip("this DeepSpeed has no fast writer for this accelerator")
    # Without a GPU, torch cannot pin the writer's buffer.
    assert results_of("fast_writer", tmp_path, accelerator=accelerator, DS_PIN_MEMORY_BACKEND="native")[0] == 0


@pytest.mark.skipif(not deepspeed_is_at_least("0.20.4"), reason="its converter does not use async_io")
def test_the_checkpoint_converters_reader_and_writer_copy_a_file(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = {str(size): torch.randn(size, generator=generator) for size in (1, 1031, 1031**2)}
    source, copy = tmp_path / "source.pt", tmp_path / "copy.pt"
    torch.save(tensors, source)
    assert "[opforge] async_io" in run(SCRIPTS / "copy_checkpoint.py", source, copy).stdout
    assert_same(torch.load(copy), tensors)
    with zipfile.ZipFile(copy) as archive:
        assert archive.testzip() is None


@pytest.mark.skipif(not shutil.which("dd"), reason="ds_io makes its file with dd")
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=GPU)])
def test_ds_io_runs(tmp_path, accelerator):
    if not deepspeed_is_at_least("0.19.4" if accelerator == "cpu" else "0.15.2"):
        pytest.skip("this DeepSpeed has no ds_io for this accelerator")
    entry = "from deepspeed.nvme import ds_io_main; ds_io_main()"
    flags = ("--folder", tmp_path, "--io_size", "8M", "--read", "--loops", 1, "--io_parallel", 2, "--validate")
    if not deepspeed_is_at_least("0.17.1"):
        # Without it, DeepSpeed's own script reads an argument that it never defines.
        flags += ("--handle",)
    assert "Read Speed" in run("-c", entry, *flags, accelerator=accelerator).stdout


@pytest.mark.slow
def test_a_native_async_io_gets_the_native_pin_memory_that_it_links_to():
    if not deepspeed_is_at_least("0.19.5"):
        pytest.skip("this DeepSpeed has no pin_memory")
    code = "from deepspeed.ops.op_builder import AsyncIOBuilder; AsyncIOBuilder().load()"
    output = run("-c", code, check=False, OPFORGE_NATIVE="async_io", CXX="absent++").stdout
    assert "pin_memory op could not be built" in output
    assert "opforge serves this op" in output
