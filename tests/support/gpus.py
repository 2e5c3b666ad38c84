"""What offload is tested on: a simulated GPU, and a real one whose streams take turns at being slow."""

import gc
import random
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

from opforge.optim.offload import buckets, link, pipeline
from opforge.storage.pinning import Block


class Event:
    def __init__(self, queue):
        self.queue, self.done = queue, False

    def query(self):
        self.queue.gpu.drift()
        return self.done

    def synchronize(self):
        with self.queue.gpu.lock:
            while not self.done:
                self.queue.advance()


class Queue:
    def __init__(self, gpu):
        self.gpu, self.pending = gpu, deque()

    def submit(self, work):
        self.pending.append(work)
        self.gpu.drift()

    def mark(self):
        event = Event(self)
        self.submit(lambda: setattr(event, "done", True))
        return event

    def wait(self, event):
        self.submit(event.synchronize)

    @torch.no_grad()
    def advance(self):
        self.pending.popleft()()


class Current(Queue):
    """The test's own torch calls run at once, so this queue does too."""

    def submit(self, work):
        work()


class AtOnce:
    def submit(self, work, *arguments):
        (future := Future()).set_result(work(*arguments))
        return future


class Simulated:
    """A link to a "GPU" whose tensors are on the CPU. With `haste` 0 a queue runs only when something waits for it."""

    device = torch.device("cpu")

    def __init__(self, haste=0.0, seed=0, pins=True):
        self.haste, self.random, self.pins = haste, random.Random(seed), pins
        self.queues, self._current, self.allocated = [], Current(self), []
        self.lock = threading.RLock()

    def drift(self):
        with self.lock:
            while (busy := [queue for queue in self.queues if queue.pending]) and self.random.random() < self.haste:
                self.random.choice(busy).advance()

    def new_clerk(self):
        """A real thread would make a hasty run unrepeatable."""
        return AtOnce() if self.haste else ThreadPoolExecutor(1)

    def new_queue(self):
        self.queues.append(Queue(self))
        return self.queues[-1]

    def current(self):
        return self._current

    def allocate(self, size):
        self.allocated.append(size)
        block = Block(size)
        block.is_pinned = self.pins
        return block

    def is_capturing(self):
        return False

    def install(self, monkeypatch):
        monkeypatch.setattr(link, "link_to", lambda device: self)
        return self

    def hold_up(self, iteration):
        pass


class Delayed:
    """In each iteration one stream, or none, is held up before everything that it is given."""

    device = torch.device("cuda", 0)
    _CYCLES = 1_000_000

    def install(self, monkeypatch):
        self.queues, self.slow = [], None
        new_queue, submit = link.Link.new_queue, link.Queue.submit

        def recorded(reach):
            self.queues.append(new_queue(reach))
            return self.queues[-1]

        def late(queue, work):
            if queue is self.slow:
                submit(queue, lambda: torch.cuda._sleep(self._CYCLES))
            submit(queue, work)

        monkeypatch.setattr(link.Link, "new_queue", recorded)
        monkeypatch.setattr(link.Queue, "submit", late)
        return self

    def hold_up(self, iteration):
        """Call this wherever the current stream should fall behind."""
        choices = [*self.queues, "current", None]
        self.slow = choices[iteration % len(choices)]
        if self.slow == "current":
            torch.cuda._sleep(10 * self._CYCLES)


def count_lanes(monkeypatch):
    """A dict of how many elements each lane has stepped."""
    counts = {"cores": 0, "gpu": 0}
    on_cores, on_gpu = pipeline.Pipeline._step_on_cores, pipeline.Pipeline._step_on_gpu

    def cores(self, fetched):
        counts["cores"] += fetched.job.bucket.size
        return on_cores(self, fetched)

    def gpu(self, job, *rest):
        counts["gpu"] += job.bucket.size
        return on_gpu(self, job, *rest)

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
