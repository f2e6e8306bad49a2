"""A stand-in for `torch.cuda` whose streams run nothing until they have to, in the least convenient legal order."""

import ctypes
import threading
import time
from collections import deque
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import nn

from simulator.devices.cuda import CudaGpu

_OUT_OF_MEMORY = 2


class Stream:
    def __init__(self, runtime):
        self.runtime, self.queue = runtime, deque()

    def wait_event(self, event):
        # As on CUDA, waiting for an event that has not been recorded does nothing.
        if event.stream is not None:
            self.add(event)

    def wait_stream(self, other):
        (event := self.runtime.Event()).record(other)
        self.wait_event(event)

    def add(self, work):
        with self.runtime.lock:
            self.queue.append(work)
            self.runtime.hurry()

    def is_blocked(self):
        return isinstance(self.queue[0], Event) and self.queue[0].time is None

    def step(self):
        if self.is_blocked():
            self.queue[0].synchronize()
        elif callable(work := self.queue.popleft()):
            work()

    def synchronize(self):
        with self.runtime.lock:
            while self.queue:
                self.step()


class Event:
    def __init__(self, enable_timing=False):
        self.stream = self.time = None
        self.timed = enable_timing

    def record(self, stream):
        self.stream = stream
        stream.add(lambda: setattr(self, "time", time.perf_counter()))

    def synchronize(self):
        with self.stream.runtime.lock:
            while self.time is None:
                self.stream.step()

    def elapsed_time(self, later):
        assert self.timed and later.timed
        return float(np.float32((later.time - self.time) * 1000))


class Runtime:
    """With `eager_link`, copies run as early as they may; otherwise as late. Compute always runs as late as it may."""

    Event = Event

    def __init__(self, eager_link, pinnable=2**62):
        self.pinned, self._pinnable = {}, pinnable
        self.lock = threading.RLock()
        self.compute, self._others, self._eager_link = Stream(self), [], eager_link
        self._local = threading.local()
        self._hurrying = False

    def hurry(self):
        if self._eager_link and not self._hurrying:
            self._hurrying = True
            for stream in self._others:
                while stream.queue and not stream.is_blocked():
                    stream.step()
            self._hurrying = False

    def Stream(self, index):
        self._others.append(Stream(self))
        return self._others[-1]

    def current_stream(self, index):
        return getattr(self._local, "stream", None) or self.compute

    @contextmanager
    def stream(self, stream):
        before, self._local.stream = self.current_stream(0), stream
        yield
        self._local.stream = before

    def device(self, index):
        return nullcontext()

    def cudart(self):
        return self

    def cudaHostRegister(self, address, size, flags):
        if sum(self.pinned.values()) + size > self._pinnable:
            return _OUT_OF_MEMORY
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]

    def get_device_name(self, index):
        return "deferred double"


class DeferredGpu(CudaGpu):
    """The real class, with memory that lies in RAM."""

    def __init__(self, runtime):
        super().__init__(0, runtime)
        self.torch_device = torch.device("cpu")

    def allocate(self, nbytes):
        return torch.zeros(nbytes, dtype=torch.uint8)

    def _copy(self, destination, source):
        self._cuda.current_stream(0).add(lambda: destination.copy_(source))


class QueuedLayer(nn.Linear):
    """Like a kernel, it is given its weight's address, and reads it only when its turn comes."""

    def forward(self, x):
        memory = (ctypes.c_float * self.weight.numel()).from_address(self.weight.data_ptr())
        weight, out = np.ctypeslib.as_array(memory).reshape(self.weight.shape), np.empty_like(x)
        self.runtime.current_stream(0).add(lambda: np.tanh(x @ weight, out=out))
        return out
