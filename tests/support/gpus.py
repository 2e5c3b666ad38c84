"""What offload is tested on: a simulated GPU, and a real one whose streams are delayed one after another."""

import gc
import random
import threading
from collections import deque
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import pytest
import torch

from opforge.optim.offload import buckets, pipeline, streams
from opforge.storage.pinning import HostBlock


class Event:
    def __init__(self, stream):
        self.stream, self.done = stream, False

    def query(self):
        self.stream.gpu.run_some()
        return self.done

    def synchronize(self):
        with self.stream.gpu.lock:
            while not self.done:
                self.stream.advance()


class Stream:
    def __init__(self, gpu):
        self.gpu, self.pending = gpu, deque()

    def submit(self, work):
        self.pending.append(work)
        self.gpu.run_some()

    def record_event(self):
        event = Event(self)
        self.submit(lambda: setattr(event, "done", True))
        return event

    def wait(self, event):
        self.submit(event.synchronize)

    def keep(self, tensor):
        pass

    @torch.no_grad()
    def advance(self):
        self.pending.popleft()()


class Current(Stream):
    """The test's own torch calls run at once, so this stream does too."""

    def submit(self, work):
        work()


class AtOnce(Executor):
    def submit(self, work, *arguments):
        (future := Future()).set_result(work(*arguments))
        return future


class Simulated:
    """A "GPU" whose tensors are on the CPU. With `speed` 0 a stream runs only when something waits for it."""

    device = torch.device("cpu")

    def __init__(self, speed=0.0, seed=0, pins=True):
        self.speed, self.random, self.pins = speed, random.Random(seed), pins
        self.streams, self._current, self.allocated = [], Current(self), []
        self.lock = threading.RLock()

    def run_some(self):
        with self.lock:
            while (busy := [stream for stream in self.streams if stream.pending]) and self.random.random() < self.speed:
                self.random.choice(busy).advance()

    def new_submitter(self):
        """A real thread would make a run at any other speed than 0 unrepeatable."""
        return AtOnce() if self.speed else ThreadPoolExecutor(1)

    def new_stream(self):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def current_stream(self):
        return self._current

    def allocate(self, size):
        self.allocated.append(size)
        block = HostBlock(size)
        block.is_pinned = self.pins
        return block

    def is_capturing(self):
        return False

    def install(self, monkeypatch):
        monkeypatch.setattr(streams, "gpu_for", lambda device: self)
        return self

    def delay(self, iteration):
        pass


class Delayed:
    """In each iteration one stream, or none, is delayed before everything that it is given."""

    device = torch.device("cuda", 0)
    _CYCLES = 1_000_000

    def install(self, monkeypatch):
        self.streams, self.slow = [], None
        new_stream, submit = streams.Gpu.new_stream, streams.Stream.submit

        def recorded(gpu):
            self.streams.append(new_stream(gpu))
            return self.streams[-1]

        def late(stream, work):
            if stream is self.slow:
                submit(stream, lambda: torch.cuda._sleep(self._CYCLES))
            submit(stream, work)

        monkeypatch.setattr(streams.Gpu, "new_stream", recorded)
        monkeypatch.setattr(streams.Stream, "submit", late)
        return self

    def delay(self, iteration):
        """Call this wherever the current stream should fall behind."""
        choices = [*self.streams, "current", None]
        self.slow = choices[iteration % len(choices)]
        if self.slow == "current":
            torch.cuda._sleep(10 * self._CYCLES)


def count_elements(monkeypatch):
    """A dict of how many elements the cores and the GPU have each stepped."""
    counts = {"cores": 0, "gpu": 0}
    on_cores, on_gpu = pipeline.Pipeline._step_on_cores, pipeline.Pipeline._step_on_gpu

    def cores(self, fetched):
        counts["cores"] += fetched.step.bucket.size
        return on_cores(self, fetched)

    def gpu(self, step, *rest):
        counts["gpu"] += step.bucket.size
        return on_gpu(self, step, *rest)

    monkeypatch.setattr(pipeline.Pipeline, "_step_on_cores", cores)
    monkeypatch.setattr(pipeline.Pipeline, "_step_on_gpu", gpu)
    return counts


def for_a_script(bucket_size):
    """The GPU that there is, for the rest of this process."""
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(buckets, "size_for", lambda elements: bucket_size)
    return (Delayed() if torch.cuda.is_available() else Simulated()).install(monkeypatch)


def iterations(gpu):
    return 50 if gpu.device.type == "cuda" else 4


def peak_of(work):
    """The most GPU memory that `work` takes."""
    if not torch.cuda.is_available():
        work()
        return 0
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before
