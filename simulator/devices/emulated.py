"""A GPU tier for machines without one: separate RAM, capped at the budget, filled by real copies."""

import time

import torch

from simulator.devices.base import Mark


class EmulatedGpu:
    torch_device = torch.device("cpu")
    emulated = True
    description = "GPU emulated in RAM"

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.allocations: list[torch.Tensor] = []
        self._allocated = 0

    def allocate(self, nbytes: int) -> torch.Tensor:
        if self._allocated + nbytes > self.capacity:
            raise MemoryError(f"the emulated GPU has {self.capacity - self._allocated} bytes free, not {nbytes}")
        self._allocated += nbytes
        self.allocations.append(self.allocate_host(nbytes))
        return self.allocations[-1]

    def allocate_host(self, nbytes: int) -> torch.Tensor:
        # Zeroing touches every page now, so that no timed copy pays for page faults.
        return torch.zeros(nbytes, dtype=torch.uint8, device="cpu")

    def copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        destination.copy_(source)

    def mark(self) -> Mark:
        return time.perf_counter_ns()

    def time_of(self, mark: Mark) -> int:
        return int(mark)
