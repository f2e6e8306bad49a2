"""Reads `--device`, and finds the GPUs that it asks for."""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from simulator.errors import InputError
from simulator.sizes import parse_rate
from simulator.trace.quantities import counted

if TYPE_CHECKING:
    import torch

    from simulator.devices.base import Device


@dataclass(frozen=True)
class Choice:
    gpus: range  # local CUDA indices; empty for the CPU
    reason: str


def parse_device(device: object) -> str | int:
    """ "auto", "cpu", or a CUDA index."""
    text = str(device).strip().lower()
    if text in ("auto", "cpu", "-1"):
        return "auto" if text == "auto" else "cpu"
    if match := re.fullmatch(r"cuda|(?:cuda:)?([0-9]{1,4})", text):
        return int(match[1] or 0)
    raise InputError(f"Unknown device {device!r}. Use auto, cpu or cuda:N.")


def choose_gpus(device: object, count: int = 1) -> Choice:
    """`count` GPUs in a row. `auto` falls back to the CPU, and `cuda:N` does not."""
    wanted = parse_device(device)
    import torch

    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        found = f"{counted(visible, 'GPU')} {'is' if visible == 1 else 'are'} visible"
    else:
        found = "this torch is built without CUDA" if torch.version.cuda is None else "no GPU is visible"
    if mask is not None and torch.version.cuda is not None:
        found += f" with CUDA_VISIBLE_DEVICES={mask!r}"

    if wanted == "cpu":
        return Choice(range(0), f"as asked, though {found}" if visible else "as asked")
    first = wanted if isinstance(wanted, int) else 0
    if first + count <= visible:
        return Choice(range(first, first + count), "chosen for you" if wanted == "auto" else "as asked")
    if wanted == "auto":
        return Choice(range(0), f"{count} GPUs would be needed, and {found}" if visible else found)
    needed = f"cuda:{first}" + (f" to cuda:{first + count - 1}, one for each rank" if count > 1 else "")
    raise InputError(f"Cannot run on {needed}: {found}. Use --device auto or cpu.")


def open_device(device: object, link: str | float | None = None) -> tuple["Device", str]:
    """The GPU tier for one process, and why it is that one. A paced `link` is emulated, so `auto` then emulates."""
    from simulator.devices.emulated import EmulatedGpu

    rate = None if link is None else parse_rate(link)
    if rate is not None and isinstance(parse_device(device), int):
        raise InputError("Only an emulated link can be paced. Leave out the link, or use the device cpu.")
    choice = choose_gpus(device)
    if not choice.gpus:
        return EmulatedGpu(rate), choice.reason
    if rate is not None:
        return EmulatedGpu(rate), "a paced link is emulated, though a GPU is visible"
    from simulator.devices.cuda import CudaGpu

    return CudaGpu(choice.gpus[0]), choice.reason


def device_at(where: "torch.device") -> "Device":
    """For work that torch has placed already, and that needs only a clock or pinned memory."""
    from simulator.devices.cuda import CudaGpu
    from simulator.devices.emulated import EmulatedGpu

    return CudaGpu(where.index or 0) if where.type == "cuda" else EmulatedGpu()
