"""A GPU tier for machines without one: separate RAM, capped at the budget, filled by real copies."""

import time

import torch

from simulator.devices.base import CPU_ALIGNMENT, Copies, Mark, copy_on_host


class EmulatedGpu:
    torch_device = torch.device("cpu")
    emulated = True
    description = "GPU emulated in RAM"
    alignment = CPU_ALIGNMENT
    timing = False

    def __init__(self, link_rate: int | None = None) -> None:
        self.link_rate = link_rate
        self.capacity: int | None = None
        self.allocations: list[torch.Tensor] = []

    def allocate(self, nbytes: int) -> torch.Tensor:
        if self.capacity is not None and nbytes > (free := self.capacity - sum(map(len, self.allocations))):
            raise MemoryError(f"the emulated GPU has {free} bytes free, not {nbytes}")
        self.allocations.append(self.allocate_host(nbytes))
        return self.allocations[-1]

    def allocate_host(self, nbytes: int) -> torch.Tensor:
        # Zeroing touches every page now, so that no timed copy pays for page faults.
        return torch.zeros(nbytes, dtype=torch.uint8, device=self.torch_device)

    def unpin(self) -> None:
        pass

    def enter(self) -> None:
        pass

    def is_on_the_compute_queue(self) -> bool:
        return True

    def mark(self) -> Mark:
        return time.perf_counter_ns()

    def host_mark(self, after: Mark | None = None) -> Mark:
        return time.perf_counter_ns()

    def send(self, copies: Copies, after: Mark | None, ready_on_host: Mark | None = None) -> tuple[Mark, Mark]:
        start = time.perf_counter_ns()
        copy_on_host(copies)
        if self.link_rate is not None:
            due = start + sum(destination.nbytes for destination, _ in copies) * 10**9 // self.link_rate
            time.sleep(max(0, due - time.perf_counter_ns()) / 1e9)
        return start, time.perf_counter_ns()

    def wait_for(self, mark: Mark) -> None:
        """A mark here exists only once it has passed."""

    def finish(self, mark: Mark) -> None:
        pass

    def time_of(self, mark: Mark) -> int:
        return int(mark)
