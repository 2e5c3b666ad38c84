"""Group kernels apart from any op: packing, threads, streams, and code for processors that CI does not have."""

import contextlib
import gc
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.kernels import cpu_assembly, ptx_of, without_openmp
from support.numerics import assert_same
from support.ptxas import assemble_if_installed

from opforge.compiler import Dispatcher, Layout, Packed, Work, trace_groups
from opforge.compiler.language.vocabulary import group_max
from opforge.compiler.runtime import cpu, cuda, llvm
from opforge.old_torch import itemsize
from opforge.ops.quantization import fp_quantizer, quantizer
from opforge.ops.quantization import graphs as quantizer_graphs
from opforge.rules.quantization import SmallFloat

REALS = Layout(torch.float32)
KERNELS = {
    "integers": quantizer_graphs.quantize(torch.float16, quantizer_graphs.Integers(4, False), True, torch.float16),
    "floats": quantizer_graphs.dequantize_chosen_floats(SmallFloat(4, 7), torch.bfloat16),
}


def _centre(group, x, top):
    top[group, 0] = largest = group_max(x[group])
    x[group] -= largest


CENTRE = trace_groups("centre", _centre, {"x": REALS, "top": Layout(cells=1)})
centre = Dispatcher(lambda op, x: Work(CENTRE, *x.shape, [((len(x), 1), torch.float32)]))


@pytest.mark.parametrize("threads", ["openmp", "python"])
def test_threads_take_each_group_once(monkeypatch, threads):
    monkeypatch.setenv("OPFORGE_THREADS", "3")
    x = -torch.rand(1201, 1001)
    expected = x - x.amax(1, keepdim=True), x.amax(1, keepdim=True)
    with without_openmp() if threads == "python" else contextlib.nullcontext():
        assert_same((x, *centre("centre", (x,), ())), expected)


def test_a_plan_keeps_its_code_alive():
    centre("centre", (torch.ones(2, 3),), ())
    cpu._compile.cache_clear()
    gc.collect()
    assert centre("centre", (torch.ones(2, 3),), ())[0].tolist() == [[1], [1]]


@pytest.mark.parametrize("format", [Packed(1, high_first=True), Packed(3), Packed(12), Packed(16)], ids=str)
def test_packing(each_schedule, format):
    def copy(group, source, target):
        target[group] = source[group]

    def convert(tensor, source, target, dtype):
        graph = trace_groups("copy", copy, {"source": source, "target": target})
        shape = (3, target.row_bytes(40) // itemsize(dtype))
        return Dispatcher(lambda *_: Work(graph, 3, 40, [(shape, dtype)]))("copy", (tensor,), ())[0]

    words = torch.randint(1 << format.bits, (3, 40), dtype=torch.int32, device=each_schedule)
    packed = convert(words, Layout(torch.int32), Layout(format), torch.uint8)
    order = -1 if format.high_first else 1
    number = sum(word << (n * format.bits) for n, word in enumerate(words.flatten().tolist()[::order]))
    assert packed.flatten().tolist() == list(number.to_bytes(packed.numel(), "little"))[::order]
    assert_same(convert(packed, Layout(format), Layout(torch.int32), torch.int32), words)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"])
def test_cpu_code_calls_no_library(kernel, triple):
    assembly = cpu_assembly(KERNELS[kernel], llvm.Target(triple, "generic", ""))
    assert set(re.findall(r"\t(?:callq|bl)\t(\w+)", assembly)) <= {"work", "finish"}


@pytest.mark.parametrize(("kernel", "size"), [("integers", 8000), ("integers", 1 << 20), ("floats", 512)])
@pytest.mark.parametrize(
    ("capability", "header"), [(6, "6.0\n.target sm_50"), (9, "7.0\n.target sm_80")], ids=["old", "new"]
)
def test_ptx(kernel, size, capability, header):
    ptx = ptx_of(KERNELS[kernel], size, capability)
    assert f".version {header}\n" in ptx
    assert f".maxntid {cuda.program(KERNELS[kernel], size, 1, []).schedule.threads}" in ptx
    # LLVM 15 stores at most four bfloat16 values at once.
    assert re.search(r"st\.global\.(v4\.[bfu]32|v2\.[bu]64" + r"|v4\.u16" * llvm.is_llvm_15() + ")", ptx)
    assert not re.search(r"\.extern|\.local|approx|\.ftz|(mul|add|sub)\.f(16|32)", ptx)
    assemble_if_installed(ptx)


def test_no_store_narrows_a_register():
    """NVIDIA's assembler gets that wrong if the register holds a float."""
    single_bytes = quantizer_graphs.quantize(torch.float16, quantizer_graphs.Integers(8, True), False, None), 1
    for graph, size in (single_bytes, (quantizer_graphs.quantize_float(torch.float16, SmallFloat(3, 2), False), 8)):
        ptx = ptx_of(graph, size, 9)
        sources = re.findall(r"st\.global\.[a-z](?:8|16)\s.*, (.*?);", ptx)
        assert sources
        assert all(source == "low" or source.startswith("%rs") for source in sources)


def _round_trips(x):
    data, params = quantizer.quantize(x, len(x), 4, quantizer.Asymmetric)
    packed, back = fp_quantizer.quantize(x, x.shape[1], False, 6, 2), torch.empty_like(x)
    fp_quantizer.dequantize(back, packed, x.shape[1], 2, 3)
    return [data, params, quantizer.dequantize(data, params, len(x), 4, quantizer.Asymmetric), packed, back]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Dynamo|.*Graph break")
def test_inside_torch_compile(device):
    compiled = torch.compile(lambda x: _round_trips(x * 2), backend="aot_eager")
    for size in (8, 8, 16, 24):
        x = torch.randn(4, size).half().to(device)
        assert_same(compiled(x), _round_trips(x * 2))


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [6, 7, None])
def test_the_gpu_gives_the_bytes_of_the_cpu(monkeypatch, capability):
    if capability:
        monkeypatch.setattr(cuda.open_gpu(0), "major_capability", capability)
    x = torch.randn(301, 4104).bfloat16()
    assert_same(_round_trips(x.cuda()), _round_trips(x))


@pytest.mark.gpu
def test_streams_and_graphs():
    x, graph = torch.randn(512, 4096, device="cuda").half(), torch.cuda.CUDAGraph()
    _round_trips(x)
    with torch.cuda.graph(graph):
        replayed = _round_trips(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        on_stream = _round_trips(x.normal_())
    torch.cuda.synchronize()
    graph.replay()
    assert_same([replayed, on_stream], [_round_trips(x)] * 2)


@pytest.mark.gpu
def test_a_thread_that_has_not_used_the_gpu():
    x = torch.randn(8, 64, device="cuda").half()
    expected = [result.cpu() for result in _round_trips(x)]
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(_round_trips, x).result(), expected)


@pytest.mark.gpu
@pytest.mark.huge
def test_offsets_beyond_32_bits():
    x = torch.empty((1 << 32) // 8000 + 100, 8000, dtype=torch.float16, device="cuda").normal_()
    assert_same([result[-50:] for result in _round_trips(x)], _round_trips(x[-50:]))
