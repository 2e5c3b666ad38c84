"""Every byte comes back, and the calls return what DeepSpeed asserts on."""

import fcntl
import os
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.transfers import as_bytes, held, intercepted, noise

from opforge.doctor.report import disks
from opforge.ops.io import async_io
from opforge.ops.io.async_io import aio_handle
from opforge.storage import memory
from opforge.tensors import size_in_bytes


def test_return_values(handle, path):
    data, back = noise(4096), noise(4096)
    assert [handle.write(data, path, False), handle.read(back, path, True), handle.wait()] == [0, 0, 0]
    assert [handle.sync_pwrite(data, path), handle.sync_pread(back, path)] == [1, 1]
    assert [handle.pwrite(data, path, True, False), handle.pread(back, path, False, False)] == [1, 1]
    assert [handle.async_pwrite(data, path, 0), handle.async_pread(back, path, 0), handle.wait()] == [0, 0, 2]
    assert [handle.pread(back, path, validate=False, **{"async": True}), handle.sync_pread(back, path)] == [0, 2]
    assert [handle.async_pread(back, path), handle.read(back, path, False), handle.wait()] == [0, 0, 1]
    settings = (4096, 2, False, False, True)
    assert [async_io.aio_write(data, str(path), *settings), async_io.aio_read(back, str(path), *settings)] == [0, 0]
    assert (path.read_bytes(), as_bytes(back), path.stat().st_mode & 0o777) == (as_bytes(data), as_bytes(data), 0o600)


def test_settings():
    handle = aio_handle(block_size=4096, queue_depth=3, single_submit=True, overlap_events=False, num_threads=4)
    names = ("block_size", "queue_depth", "single_submit", "overlap_events", "thread_count", "intra_op_parallelism")
    assert [getattr(handle, f"get_{name}")() for name in (*names, "alignment")] == [4096, 3, True, False, 4, 4, 2048]
    with pytest.raises(ValueError, match="queue_depth must be from 1"):
        aio_handle(queue_depth=0)


@pytest.mark.parametrize("size", [0, 1, 511, 512, 513, 4096, 8191, 100_001])
@pytest.mark.parametrize(("offset", "shift"), [(0, 0), (512, 0), (3, 0), (4096, 1), (2**32 + 512, 512)])
def test_any_size_offset_and_address(handle, path, size, offset, shift):
    data, back = (noise(shift + size + 1, locked=True) for _ in range(2))
    around = back[:shift].clone(), back[-1].clone()
    path.write_bytes(b"")
    os.truncate(path, offset + size + 7)
    handle.sync_pwrite(data[shift:-1], path, offset)
    handle.sync_pread(back[shift:-1], path, offset)
    with path.open("rb") as file:
        file.seek(offset)
        assert file.read() == as_bytes(data[shift:-1]) + bytes(7) == as_bytes(back[shift:-1]) + bytes(7)
    assert all(map(torch.equal, around, (back[:shift], back[-1])))


@pytest.mark.huge
@pytest.mark.slow
def test_more_than_4_gib(path):
    if pytest.importorskip("psutil").virtual_memory().available < 6 * 2**30:
        pytest.skip("needs 6 GiB of free memory")
    data = memory.locked(2**29 + 1001, torch.int64)
    torch.arange(data.numel(), out=data)
    # One request, which Linux cuts short just below 2 GiB.
    try:
        assert aio_handle(2**31 - 512, 1).sync_pwrite(data, path) == aio_handle().sync_pread(data.zero_(), path) == 1
    finally:
        path.unlink()
    assert all(
        torch.equal(part, torch.arange(n << 24, (n << 24) + len(part))) for n, part in enumerate(data.split(1 << 24))
    )


VIEWS = {
    "transposed": lambda tensor: tensor.t(),
    "with gaps": lambda tensor: tensor[:, ::2],
    "a scalar": lambda tensor: tensor[1, 1],
    "a parameter": torch.nn.Parameter,
    "negated": torch._neg_view,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("pinned", [False, True])
def test_devices_dtypes_and_strides(device, path, view, pinned):
    def make():
        values = torch.randn(64, 48).bfloat16()
        if pinned:
            values = (
                values.pin_memory()
                if device.type == "cuda"
                else memory.locked(3072, values.dtype).view(64, 48).copy_(values)
            )
        return VIEWS[view](values if pinned else values.to(device))

    data, back, handle = make(), make(), aio_handle()
    version = back._version
    handle.async_pwrite(data, path)
    handle.async_pread(back, path)
    assert handle.wait() == 2
    assert torch.equal(back, data)
    assert back._version > version
    assert path.read_bytes() == as_bytes(data.detach().resolve_neg())


def test_an_unpinned_tensor_may_change_or_go_once_its_write_has_started(handle, path):
    data, locked = noise(50_000), noise(50_000, locked=True)
    expected = as_bytes(data) + as_bytes(locked)
    with held() as release:
        handle.async_pwrite(locked, path, 65536)
        handle.async_pwrite(data, path)
        data.zero_()
        assert handle.free_cpu_locked_tensor(locked)
        del data, locked
        release.set()
        assert handle.wait() == 2
    assert path.read_bytes()[:50_000] + path.read_bytes()[65536:] == expected


@pytest.mark.parametrize("flags", [0, os.O_DIRECT, os.O_APPEND])
def test_a_descriptor_stays_the_callers(handle, path, flags):
    data, fd = noise(100_001, locked=True), os.open(path, os.O_CREAT | os.O_WRONLY | flags)
    assert (handle.async_pwrite(data[:1024], fd, 0), handle.wait()) == (0, 1)
    assert handle.async_pwrite(data[1024:], fd=fd, file_offset=1024) == 0
    os.close(fd)
    assert (handle.wait(), path.read_bytes()) == (1, as_bytes(data))


def test_short_transfers_are_continued(handle, path):
    data, back = noise(30_000), noise(30_000)
    with intercepted(lambda call, fd, address, count, offset: call(fd, address, min(count, 1536), offset)):
        handle.sync_pwrite(data, path)
        handle.sync_pread(back, path)
    assert path.read_bytes() == as_bytes(data) == as_bytes(back)


def test_block_size_queue_depth_and_parallelism_are_honoured(handle, path):
    together, counts, threads = threading.Barrier(4, timeout=60), [], set()

    def watch(call, fd, address, count, offset):
        counts.append(count)
        threads.add(threading.get_native_id())
        together.wait()
        return call(fd, address, count, offset)

    with intercepted(watch):
        handle.sync_pwrite(noise(12 * 8192), path)
    assert (counts, len(threads)) == ([8192] * 12, 4)


def directness(handle, tensor, path):
    """How many bytes went directly, and how many through the cache."""
    moved = []

    def watch(call, fd, address, count, offset):
        moved.append((bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT), call(fd, address, count, offset)))
        return moved[-1][1]

    with intercepted(watch):
        handle.sync_pwrite(tensor, path)
    assert path.read_bytes()[: size_in_bytes(tensor)] == as_bytes(tensor)
    return [sum(count for direct, count in moved if direct == wanted and count > 0) for wanted in (True, False)]


def test_direct_io_where_alignment_allows_and_one_word_where_not(handle, path, caplog):
    if not disks.examine(str(path.parent)).direct_io:
        pytest.skip("the temporary folder has no direct I/O")
    data = noise(40_000, locked=True)
    assert directness(handle, data[:32768], path) == [32768, 0]
    assert "page cache" not in caplog.text
    for _ in range(2):
        assert directness(handle, data[: 32768 + 5], path) == [32768, 5]
        assert directness(handle, data[1:8193], path) == [0, 8192]
    assert caplog.text.count("through the page cache") == 2


def test_tmpfs(handle, caplog):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert directness(handle, noise(8192), Path(folder, "file")) == [0, 8192]
        assert disks.examine(folder).direct_io is False
    assert "has no direct I/O" in caplog.text


def test_a_disk_with_larger_sectors(handle, path, caplog):
    if not disks.examine(str(path.parent)).direct_io:
        pytest.skip("the temporary folder has no direct I/O")

    def picky(call, fd, address, count, offset):
        # The kernel answers a negative offset with the same error as a misaligned one.
        refuses = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT and (count % 4096 or offset % 4096)
        return call(fd, address, count, -1 if refuses else offset)

    data = noise(5 * 4096 + 512)
    with intercepted(picky):
        assert handle.sync_pwrite(data, path) == 1
    assert (path.read_bytes(), "refused direct I/O" in caplog.text) == (as_bytes(data), True)
    assert directness(handle, data, path) == [5 * 4096, 512]


SPANS = st.one_of(st.integers(0, 20_000), st.integers(0, 40).map(lambda sectors: 512 * sectors))
STEPS = st.tuples(
    st.sampled_from(["write", "write", "read", "wait"]), st.booleans(), st.booleans(), SPANS, SPANS, SPANS
)


@given(st.lists(STEPS, max_size=25))
def test_random_operations_match_a_bytearray(handle, steps):
    tensors = [noise(41_000), noise(41_000, locked=True)]
    memories, files, started = [bytearray(as_bytes(tensor)) for tensor in tensors], [bytearray(), bytearray()], 0
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in "ab"]
        for each in paths:
            each.touch()
        for action, which_tensor, which_file, start, offset, size in [*steps, ("wait", 0, 0, 0, 0, 0)]:
            view, expected, file = (
                tensors[which_tensor][start : start + size],
                memories[which_tensor],
                files[which_file],
            )
            if action == "wait":
                assert handle.wait() == started
                assert [*map(as_bytes, tensors), *map(Path.read_bytes, paths)] == [*memories, *files]
                started = 0
            elif action == "write":
                started += 1 + handle.async_pwrite(view, paths[which_file], offset)
                if size:
                    file += bytes(max(offset - len(file), 0))
                    file[offset : offset + size] = expected[start : start + size]
            elif offset + size <= len(file):
                started += 1 + handle.async_pread(view, paths[which_file], offset)
                expected[start : start + size] = file[offset : offset + size]
