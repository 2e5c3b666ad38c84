"""Runs a GPU kernel's own IR on the CPU, so that its schedules are tested where there is no GPU.

Each thread is a coroutine that stops at every shuffle and barrier. A warp runs as far ahead of the others as the
barriers allow, and the order of threads changes from block to block, so a missing barrier gives a wrong result.
Divergent shuffles, misaligned accesses and failed assertions are errors, as on the device.
"""

import ctypes
import functools
import platform
import re
import threading

import pytest

from opforge.compiler.codegen.ir import Module, Register, constant, i64, pointer_to
from opforge.compiler.codegen.job import word_at
from opforge.compiler.codegen.warps import WARP
from opforge.compiler.runtime import llvm

ERRORS = DIVERGED, MISALIGNED, ASSERTED = "divergent threads", "misaligned address", "device-side assert"
_SHUFFLING, _AT_BARRIER, _DONE = range(3)
_MOST_THREADS, _CONTEXT_BYTES, _STACK_BYTES = 512, 2048, 1 << 16
# Where glibc's ucontext_t has uc_link, and its stack's address and size.
_LINK, _STACK, _STACK_SIZE = 1, 2, 4
_GLOBALS = {
    **dict.fromkeys(("thread", "block", "status", "kernel", "parameters"), 8),
    "states": 8 * _MOST_THREADS,
    "offered": 4 * _MOST_THREADS,
    "published": 4 * _MOST_THREADS,
    "scheduler": _CONTEXT_BYTES,
    "contexts": _CONTEXT_BYTES * _MOST_THREADS,
    "stacks": _STACK_BYTES * _MOST_THREADS,
}
_INTRINSICS = {
    "@llvm.nvvm.read.ptx.sreg.tid.x": "thread_number",
    "@llvm.nvvm.read.ptx.sreg.ctaid.x": "block_number",
    "@llvm.nvvm.shfl.sync.bfly.f32": "shuffle",
    "@llvm.nvvm.barrier0": "barrier",
    "@__assertfail": "fail_assertion",
}
_ACCESS = re.compile(r"^(.* ptr addrspace\(1\) (%\w+)), align (\d+)$", re.MULTILINE)


def _generate_runtime():
    module, g = Module(), {name: Register("ptr", f"@{name}") for name in _GLOBALS}
    for name, size in _GLOBALS.items():
        module.add(f"@{name} = internal global [{size} x i8] zeroinitializer, align 64")

    def libc(f, name, *arguments):
        f.call("void", pointer_to(ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value), *arguments)

    def context(f, thread):
        return f.offset(g["contexts"], f"[{_CONTEXT_BYTES} x i8]", thread)

    def pause(f, state):
        thread = f.load("i64", g["thread"])
        f.store(i64(state), f.offset(g["states"], "i64", thread))
        libc(f, "swapcontext", context(f, thread), g["scheduler"])

    def fail_if(f, condition, error):
        with f.when(f.all(condition, f.op("icmp eq", f.load("i64", g["status"]), 0))):
            f.store(i64(1 + ERRORS.index(error)), g["status"])

    for name in ("thread", "block"):
        with module.function(f"i32 @{name}_number") as f:
            f.do(f"ret {f.load('i32', g[name])}")
    value, distance = Register("float", "%value"), Register("i32", "%distance")
    with module.function("float @shuffle", Register("i32", "%mask"), value, distance, Register("i32", "%last")) as f:
        thread = f.load("i64", g["thread"])
        f.store(value, f.offset(g["offered"], "float", thread))
        pause(f, _SHUFFLING)
        partner = f.op("xor", thread, f.cast("zext", distance, "i64"))
        f.do(f"ret {f.load('float', f.offset(g['published'], 'float', partner))}")
    with module.function("void @barrier") as f:
        pause(f, _AT_BARRIER)
    with module.function("void @fail_assertion") as f:
        fail_if(f, constant("i1", 1), ASSERTED)
    address, align = Register("i64", "%address"), Register("i64", "%align")
    with module.function("void @check_alignment", address, align) as f:
        fail_if(f, f.op("icmp ne", f.op("urem", address, align), 0), MISALIGNED)
    with module.function("internal void @run_thread", attributes="noinline") as f:
        parameters = f.load("ptr", g["parameters"])
        f.call("void", f.load("ptr", g["kernel"]).name, *(word_at(f, parameters, n, "ptr") for n in range(3)))
        f.store(i64(_DONE), f.offset(g["states"], "i64", f.load("i64", g["thread"])))

    kernel, parameters, blocks, threads, waits = (Register("i64", f"%argument{n}") for n in range(5))

    def in_turn(f, index, count):
        is_odd = f.op("icmp ne", f.op("and", f.load("i64", g["block"]), 1), 0)
        return f.select(is_odd, index, f.op("sub", f.op("sub", count, 1), index))

    def state_of(f, thread):
        return word_at(f, g["states"], thread)

    def run_warp(f, first):
        """Up to the next barrier."""
        state = f.variable(i64(_SHUFFLING))
        with f.repeat_while(lambda: f.op("icmp eq", f.op("or", state.get(), f.load("i64", g["status"])), _SHUFFLING)):
            with f.loop(0, WARP) as lane:
                f.store(thread := f.op("add", first, in_turn(f, lane, i64(WARP))), g["thread"])
                libc(f, "swapcontext", g["scheduler"], context(f, thread))
            state.set(state_of(f, first))
            with f.loop(first, f.op("add", first, WARP)) as thread:
                fail_if(f, f.op("icmp ne", state_of(f, thread), state.get()), DIVERGED)
                offered = f.load("float", f.offset(g["offered"], "float", thread))
                f.do(f"store volatile {offered}, {f.offset(g['published'], 'float', thread)}")

    def run_together(f):
        with f.loop(0, threads) as thread:
            own, stack = context(f, thread), f.offset(g["stacks"], f"[{_STACK_BYTES} x i8]", thread)
            libc(f, "getcontext", own)
            for index, word in ((_LINK, g["scheduler"]), (_STACK, stack), (_STACK_SIZE, i64(_STACK_BYTES))):
                f.store(word, f.offset(own, "i64", index))
            libc(f, "makecontext", own, Register("ptr", "@run_thread"), constant("i32", 0))
        goes_on, warps = f.variable(constant("i1", 1)), f.op("udiv", threads, WARP)
        with f.repeat_while(goes_on.get):
            with f.loop(0, warps) as warp:
                run_warp(f, f.op("mul", in_turn(f, warp, warps), WARP))
            with f.loop(0, threads, WARP) as first:
                fail_if(f, f.op("icmp ne", state_of(f, first), state_of(f, 0)), DIVERGED)
            goes_on.set(f.all(f.op("icmp ne", state_of(f, 0), _DONE), f.op("icmp eq", f.load("i64", g["status"]), 0)))

    with module.function("i64 @launch", kernel, parameters, blocks, threads, waits) as f:
        for name, word in (("kernel", kernel), ("parameters", parameters), ("status", i64(0))):
            f.store(word, g[name])
        with f.loop(0, blocks) as index:
            f.store(f.op("sub", f.op("sub", blocks, 1), index), g["block"])
            with f.when(f.op("icmp ne", waits, 0)):
                run_together(f)
            with f.loop(0, f.select(f.op("icmp ne", waits, 0), i64(0), threads)) as thread:
                f.store(in_turn(f, thread, threads), g["thread"])
                f.call("void", "@run_thread")
        f.do(f"ret {f.load('i64', g['status'])}")
    return str(module)


class SimulatedGpu:
    """Stands in for `cuda.Gpu`, as one from before Ampere: x86 cannot convert to bfloat16 without a library."""

    major_capability, name, context = 7, "a simulated GPU", 1

    def __init__(self):
        names = ["launch", "check_alignment", *_INTRINSICS.values()]
        self._runtime = llvm.load(_generate_runtime(), llvm.host(), names)
        self._run = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(self._runtime.addresses["launch"])
        self._kernels, self._lock, self.launches = {}, threading.Lock(), []
        word, number = ctypes.c_uint64, ctypes.c_uint
        self._callbacks = [
            ctypes.CFUNCTYPE(ctypes.c_int, word, *[number] * 7, word, word, word)(self._launch),
            *[ctypes.CFUNCTYPE(ctypes.c_int, word)(lambda argument: 0)] * 3,
        ]
        self.functions = [ctypes.cast(callback, ctypes.c_void_p).value for callback in self._callbacks]

    def current_stream(self):
        return 0

    def load(self, source, names):
        waits = {name: "shfl" in source.split(f"@{name}(")[1].split("\n}")[0] for name in names}
        source = re.sub(
            r"^(declare .*(nvvm|__assertfail)|!).*$|ptx_kernel|byval\(.*?\)", "", source, flags=re.MULTILINE
        )
        source = re.sub(r'^.* asm sideeffect "prefetch.*$', "", source, flags=re.MULTILINE)
        source = source.replace("call void @llvm.trap()\n  unreachable", "ret void")
        for intrinsic, function in _INTRINSICS.items():
            source = source.replace(intrinsic, pointer_to(self._runtime.addresses[function]))
        check = pointer_to(self._runtime.addresses["check_alignment"])
        source = _ACCESS.sub(rf"  call void {check}(ptr addrspace(1) \2, i64 \3)\n\1, align 1", source)
        library = llvm.load(source, llvm.host(), names)
        self._kernels |= {address: (name, waits[name], library) for name, address in library.addresses.items()}
        return list(library.addresses.values())

    def _launch(self, kernel, blocks, _y, _z, threads, *rest):
        name, waits, _ = self._kernels[kernel]
        self.launches.append(name)
        with self._lock:
            return self._run(kernel, rest[-2], blocks, threads, waits)

    def refuse(self, status, job):
        raise RuntimeError(f"the simulated GPU met an error: {ERRORS[status - 1]}")


_shared = functools.cache(SimulatedGpu)


def get():
    if platform.libc_ver()[0] != "glibc" or not (llvm.host().has("f16c") and llvm.host().has("fma")):
        pytest.skip("the simulated GPU needs glibc, and an x86 processor with F16C and FMA")
    return _shared()
