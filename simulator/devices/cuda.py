"""A real GPU: pinned host memory, a stream for copies, and events that order and time both streams."""

import mmap
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from simulator.devices.base import GPU_ALIGNMENT, Copies, Mark
from simulator.errors import InputError
from simulator.trace.quantities import format_bytes

# `elapsed_time` is float32 milliseconds: within this many nanoseconds of an anchor, it still resolves a microsecond.
_ANCHOR_LIFE = 4 * 10**9


@dataclass(slots=True, eq=False)
class _Mark:
    event: Any = None  # None for a moment on the host
    time: int = 0
    anchor: "_Mark | None" = None  # until `time` has been read from the event
    # What must have come first. Host and GPU clocks agree only to microseconds, which could seem to reverse that.
    after: tuple["_Mark", ...] = ()


class CudaGpu:
    emulated = False
    alignment = GPU_ALIGNMENT
    link_rate: int | None = None
    timing = False

    def __init__(self, index: int, cuda: Any = torch.cuda) -> None:
        """Every call names its device and stream, since the current ones belong to the calling thread."""
        self.torch_device = torch.device("cuda", index)
        self.description = str(cuda.get_device_name(index))
        self._cuda, self._index = cuda, index
        self._link = cuda.Stream(index)
        self._clock = cuda.Stream(index)  # always idle, so that an anchor waits for no work
        self._compute = cuda.current_stream(index)
        self._anchor = _Mark()
        self._compute_follows: tuple[_Mark, ...] = ()
        self._unpinners: list[weakref.finalize[..., CudaGpu]] = []

    def allocate(self, nbytes: int) -> torch.Tensor:
        try:
            memory = torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)
        except torch.OutOfMemoryError:
            free = format_bytes(self._cuda.mem_get_info(self._index)[0])
            raise InputError(
                f"{self.torch_device} has {free} free, too little for {format_bytes(nbytes)}. Lower the GPU budget."
            ) from None
        # The allocator may hand out memory that queued compute still uses, and must not reuse it under a copy.
        self._link.wait_stream(self._cuda.current_stream(self._index))
        memory.record_stream(self._link)
        return memory

    def allocate_host(self, nbytes: int) -> torch.Tensor:
        """Pinned by hand: torch's pinned pool rounds each request up to a power of two, which would break budgets."""
        pages = mmap.mmap(-1, max(1, nbytes), access=mmap.ACCESS_COPY)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
        runtime = self._cuda.cudart()
        with self._cuda.device(self._index):
            if int(runtime.cudaHostRegister(memory.data_ptr(), len(pages), 0)):
                # The error stays pending until a kernel launch reports it, and that must not be the caller's next.
                with suppress(RuntimeError):
                    torch.ones(1, device=self.torch_device)
                raise InputError(f"Cannot pin {format_bytes(nbytes)} of CPU RAM for the GPU. Lower the CPU budget.")
        self._unpinners.append(weakref.finalize(self, _unpin, runtime, self._link, memory))
        self._unpinners[-1].atexit = False
        return memory[:nbytes]

    def unpin(self) -> None:
        while self._unpinners:
            self._unpinners.pop()()

    def enter(self) -> None:
        """Also at each mark and wait, since a forward pass may itself move to another stream."""
        stream = self._cuda.current_stream(self._index)
        if stream != self._compute:
            stream.wait_stream(self._compute)
            self._compute = stream

    def is_on_the_compute_queue(self) -> bool:
        return bool(self._cuda.current_stream(self._index) == self._compute)

    def mark(self) -> Mark:
        self.enter()
        mark = self._record(self._compute, self._compute_follows)
        self._compute_follows = (mark,)
        return mark

    def host_mark(self, after: Mark | None = None) -> Mark:
        return _Mark(time=time.perf_counter_ns(), after=(after,) if after and self.timing else ())

    def send(self, copies: Copies, after: Mark | None, ready_on_host: Mark | None = None) -> tuple[Mark, Mark]:
        if after is not None:
            self._link.wait_event(after.event)
        start = self._record(self._link, tuple(filter(None, (after, ready_on_host))))
        with self._cuda.stream(self._link):
            for destination, source in copies:
                self._copy(destination, source)
        return start, self._record(self._link, (start,))

    def wait_for(self, mark: Mark) -> None:
        self.enter()
        self._compute.wait_event(mark.event)
        self._compute_follows = (*self._compute_follows, mark) if self.timing else ()

    def finish(self, mark: Mark) -> None:
        mark.event.synchronize()

    def time_of(self, mark: Mark) -> int:
        unresolved: list[_Mark] = [mark]
        while unresolved:
            last = unresolved[-1]
            if earlier := [each for each in last.after if each.anchor or each.after]:
                unresolved += earlier
                continue
            if last.anchor is not None:
                last.event.synchronize()
                last.time = last.anchor.time + round(last.anchor.event.elapsed_time(last.event) * 1e6)
            last.time = max([last.time, *(each.time for each in last.after)])
            last.anchor, last.after = None, ()
            unresolved.pop()
        return int(mark.time)

    def _copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        # Converting on the GPU would take a temporary there, outside the budget.
        destination.copy_(source.to(destination.dtype), non_blocking=True)

    def _record(self, stream: Any, after: tuple[_Mark, ...]) -> _Mark:
        timing = self.timing
        if timing and time.perf_counter_ns() - self._anchor.time > _ANCHOR_LIFE:
            anchor = self._cuda.Event(enable_timing=True)
            anchor.record(self._clock)
            anchor.synchronize()
            self._anchor = _Mark(anchor, time.perf_counter_ns())
        mark = _Mark(
            self._cuda.Event(enable_timing=timing), 0, self._anchor if timing else None, after if timing else ()
        )
        mark.event.record(stream)
        return mark


def _unpin(runtime: Any, link: Any, memory: torch.Tensor) -> None:
    link.synchronize()
    runtime.cudaHostUnregister(memory.data_ptr())
