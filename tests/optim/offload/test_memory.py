"""Host memory that is too small, and GPU memory that must stay free."""

import os

import pytest
import torch
from support import gpus
from support.numerics import assert_same, parameters, snapshot, step_together, twins

from opforge import optim
from opforge.compiler.runtime import driver
from opforge.host import cgroups, free_memory
from opforge.optim.offload import _warn_about_gpu_memory, buckets
from opforge.storage import pinning

MIB = 2**20
VERSIONS = {
    "0::/job/task": {
        "job/task/memory.max": "max",
        "job/task/memory.current": 1,
        "job/memory.max": 100 * MIB,
        "job/memory.current": 99 * MIB,
        "job/memory.stat": f"anon 5\nactive_file {MIB}\ninactive_file {2 * MIB}",
    },
    "3:cpu:/other\n2:memory:/job": {
        "memory/job/memory.limit_in_bytes": 100 * MIB,
        "memory/job/memory.usage_in_bytes": 99 * MIB,
        "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * MIB}",
    },
}


@pytest.fixture(params=VERSIONS, ids=["cgroup 2", "cgroup 1"])
def four_mib_left(request, tmp_path, monkeypatch):
    for name, content in {"membership": request.param, **VERSIONS[request.param]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_the_need_is_named_before_anything_is_allocated(has_gpu, four_mib_left, monkeypatch, small_buckets):
    gpu = gpus.Simulated().install(monkeypatch) if has_gpu else gpus.Simulated()
    params = parameters("cpu", torch.bfloat16, [(MIB // 4,)] * 4)
    optimizer = optim.AdamW([{"params": [param]} for param in params], offload="cpu")
    with pytest.raises(MemoryError, match=r"needs 12\.0 MiB more .* cgroup limit of 100\.0 MiB has 4\.0 MiB left"):
        optimizer.step()
    assert (gpu.allocated, optimizer.state) == ([], {})
    optim.AdamW(params[:1], offload="cpu").step()


def test_the_first_gradient_names_the_need_of_the_state_too(four_mib_left, monkeypatch, small_buckets):
    gpu, param = gpus.Simulated().install(monkeypatch), torch.nn.Parameter(torch.ones(MIB, dtype=torch.bfloat16))
    optimizer = optim.AdamW([param], offload="cpu", offload_gradients=True, max_grad_norm=1.0)
    with pytest.raises(MemoryError, match=r"needs 14\.0 MiB more"):
        param.sum().backward()
    assert (gpu.allocated, optimizer.state) == ([], {})


def test_the_machines_own_memory_counts():
    with pytest.raises(MemoryError, match=r"needs 1048576\.00 GiB more"):
        free_memory.require(2**50, "this")


def test_memory_that_cannot_be_pinned_is_used_with_a_warning(monkeypatch, caplog):
    def refuse(index):
        raise RuntimeError("the NVIDIA driver could not pin host memory")

    monkeypatch.setattr(driver, "Context", refuse)
    pinning._warn_unpinned.cache_clear()
    (block := pinning.HostBlock(4096)).pin(0)
    assert not block.is_pinned
    assert "not pinned" in caplog.text


def test_where_little_can_be_pinned_the_transfer_buffers_are(offload, monkeypatch):
    gpu, blocks = gpus.Simulated().install(monkeypatch), []
    monkeypatch.setattr(buckets, "size_for", lambda elements: 1024)

    def allocate(size):
        blocks.append(block := pinning.HostBlock(size))
        block.is_pinned = sum(each.size for each in blocks) <= 4 * 1024 * 4
        return block

    gpu.allocate, stepped = allocate, gpus.count_elements(monkeypatch)
    params = parameters("cpu", torch.bfloat16, [(5000,), (33, 257)])
    plain = optim.AdamW(twins(params), state_bits=8, max_grad_norm=1.0)
    offloaded = optim.AdamW(params, state_bits=8, max_grad_norm=1.0, **offload)
    for optimizer in (offloaded, plain):
        optimizer.zero_grad()
        sum(param.sin().sum() for param in optimizer.param_groups[0]["params"]).backward()
        optimizer.step()
    assert [block.is_pinned for block in blocks] == [True, *[False] * (1 + offload["offload_gradients"])]
    assert offloaded._offload._pipelines[gpu]._host_block is blocks[0]
    assert stepped["gpu"] == 0
    assert_same(snapshot(offloaded), snapshot(plain))


@pytest.mark.parametrize(("stochastic", "limit"), [(False, 3.6), (True, 2.6)])
def test_the_host_memory_of_8_bit_state(offload, stochastic, limit, monkeypatch):
    gpu = gpus.Simulated().install(monkeypatch)
    monkeypatch.setattr(buckets, "size_for", lambda elements: elements // 64)
    params = [torch.nn.Parameter(torch.ones(MIB // 4, dtype=torch.bfloat16)) for _ in range(4)]
    optimizer = optim.AdamW(params, state_bits=8, stochastic_rounding=stochastic, max_grad_norm=1.0, **offload)
    sum(param.sum() for param in params).backward()
    optimizer.step()
    assert sum(gpu.allocated) < (limit + 2 * offload["offload_gradients"]) * MIB


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_pinned_memory_is_released_and_stays_out_of_forks():
    torch.cuda.init()
    for _ in range(3):
        # The same addresses come again, and could not be pinned twice.
        (block := pinning.HostBlock(8 * MIB)).pin(0)
        assert block.is_pinned
        assert block.tensor(torch.uint8, 9, 64).is_pinned()
        if not (child := os.fork()):
            del block
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        del block


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [None, 8])
def test_the_gpu_holds_a_small_part_of_the_state_at_most(bits):
    params = parameters("cuda", torch.bfloat16, [(MIB,)] * 100)
    optimizer, resumed = (optim.AdamW(params, offload="cpu", max_grad_norm=1.0, state_bits=bits) for _ in range(2))
    assert gpus.peak_of(optimizer.step) < 100 * MIB
    assert gpus.peak_of(lambda: resumed.load_state_dict(optimizer.state_dict())) == 0
    assert gpus.peak_of(resumed.step) < 100 * MIB


@pytest.mark.gpu
def test_backward_holds_a_small_part_of_the_gradients_at_most():
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, device="cuda") for _ in range(60)))
    inputs = torch.ones(1, 1024, device="cuda")
    model(inputs).sum().backward()
    model.zero_grad()
    optimizer = optim.SGD(model.parameters(), offload="cpu", offload_gradients=True, max_grad_norm=1.0)
    for _ in range(2):
        # However far the host runs ahead.
        torch.cuda._sleep(200_000_000)
        assert gpus.peak_of(lambda: model(inputs).sum().backward()) < 60 * MIB
    optimizer.step()


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [32, 8])
def test_a_full_gpu_leaves_the_step_to_the_cores(bits, caplog, monkeypatch):
    _warn_about_gpu_memory.cache_clear()
    params = parameters("cuda", torch.bfloat16, [(MIB,)] * 20)
    offloaded, plain = optim.AdamW(params, offload="cpu", state_bits=bits), optim.AdamW(twins(params), state_bits=bits)
    step_together(offloaded, plain)
    stepped = gpus.count_elements(monkeypatch)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        offloaded.step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    plain.step()
    assert (stepped["gpu"], "no free memory" in caplog.text) == (0, True)
    assert_same(snapshot(offloaded), snapshot(plain))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*empty")
def test_a_cuda_graph_is_refused():
    optimizer = optim.AdamW(parameters("cuda"), offload="cpu")
    with pytest.raises(RuntimeError, match="cannot capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
