"""What an engine needs from a GPU. A real one and the emulation differ only in allocation, copy and clock."""

from typing import Any, Protocol

import torch

# A point in the device's own order of work: a clock reading here, a timing event on CUDA.
Mark = Any


class Device(Protocol):
    torch_device: torch.device
    emulated: bool
    description: str

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Bytes in the tier that computes, 64-byte aligned, with a storage of their own."""

    def allocate_host(self, nbytes: int) -> torch.Tensor:
        """Bytes in CPU RAM that `copy` reads at full speed."""

    def copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        """Copies, converting the dtype if need be, before any work that follows."""

    def mark(self) -> Mark:
        """Notes this point in the work, without waiting for it."""

    def time_of(self, mark: Mark) -> int:
        """When the mark was reached, on the clock of `time.perf_counter_ns`. May wait for it."""
