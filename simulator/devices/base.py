"""What an engine needs from a GPU. A real one and the emulation differ only in allocation, copy and clock.

Work goes into two queues: compute, and the link that carries copies. Neither waits for the other unless told to.
"""

import threading
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

# A point in one queue's order of work: a clock reading here, a timing event on CUDA.
Mark = Any
Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]  # (destination, source)
LINK_THREAD = "tracereel-link"
CPU_ALIGNMENT, GPU_ALIGNMENT = 64, 256  # bytes, that a fresh tensor's address is a multiple of


class Device(Protocol):
    torch_device: torch.device
    emulated: bool
    description: str
    # A fresh tensor's, in bytes. Kernels are chosen by alignment, and other kernels round differently.
    alignment: int
    link_rate: int | None  # bytes a second, if copies are paced
    timing: bool  # set while `time_of` will be asked for the marks

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Bytes in the tier that computes."""

    def allocate_host(self, nbytes: int) -> torch.Tensor:
        """Bytes in CPU RAM that `send` reads at full speed."""

    def unpin(self) -> None:
        """Makes all of `allocate_host`'s memory ordinary again."""

    def enter(self) -> None:
        """Compute from here on comes after all earlier compute, whichever thread or stream that was on."""

    def is_on_the_compute_queue(self) -> bool:
        """Whether this thread's kernels go there, with no call of `enter`."""

    def mark(self) -> Mark:
        """Notes this point in the compute queue, without waiting for it."""

    def host_mark(self, after: Mark | None = None) -> Mark:
        """Notes this moment on the host, which knows that `after` has passed."""

    def send(self, copies: Copies, after: Mark | None, ready_on_host: Mark | None = None) -> tuple[Mark, Mark]:
        """Queues copies on the link, to start once `after` has passed. Gives their start and end. Any thread may."""

    def wait_for(self, mark: Mark) -> None:
        """Later compute starts only once `mark` has passed."""

    def finish(self, mark: Mark) -> None:
        """Blocks this thread until `mark` has passed."""

    def time_of(self, mark: Mark) -> int:
        """When the mark was reached, on the clock of `time.perf_counter_ns`. May wait for it."""


def copy_on_host(copies: Copies) -> None:
    """torch spreads a copy over every core, which is quickest alone but starves any compute beside it."""
    one_core = threading.current_thread().name.startswith(LINK_THREAD)
    for destination, source in copies:
        plain = destination.dtype == source.dtype and destination.is_contiguous() and source.is_contiguous()
        if one_core and plain and not destination.is_meta:
            to, of = (tensor.view(-1).view(torch.uint8).numpy() for tensor in (destination, source))
            np.copyto(to, of)
        else:
            destination.copy_(source)
