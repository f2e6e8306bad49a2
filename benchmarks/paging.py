"""A SparseAdam step with 4,096 ids of width 128, beside `nn.Embedding(sparse=True)` in memory, taking turns.

python -m benchmarks.paging [steps] [growth] [cuda]
"""

import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn, optim

import tracereel
from benchmarks.timing import race
from simulator.devices.cuda import CudaGpu
from simulator.paging.arrays import new_table
from simulator.paging.shuttles import CupyShuttle, TorchShuttle, round_trip_seconds
from simulator.paging.table import ROWS

IDS, DIM, MILLION = 4096, 128, 10**6


def stepping(table: Any, optimizer: optim.Optimizer) -> Callable[[], None]:
    generator, gradient = torch.Generator().manual_seed(0), torch.randn(IDS, DIM)

    def step() -> None:
        table(torch.randint(table.num_embeddings, (IDS,), generator=generator)).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def paged(rows: int, store: str, path: Path | None = None) -> Callable[[], None]:
    table = tracereel.PagedEmbedding(rows, DIM, store=store, path=path, device="cpu")
    for _ in table.pager.table.chunks(ROWS):  # Warms the page cache.
        pass
    return stepping(table, tracereel.PagedOptimizer(table, optim.SparseAdam))


def milliseconds(runners: dict[str, Callable[[], None]], rounds: int = 30) -> list[float]:
    """Ten steps a turn, so that the log's occasional cleaning counts."""
    tens: dict[str, Callable[[], object]] = {name: partial(_ten_times, step) for name, step in runners.items()}
    race(tens, 5)
    return [100 * seconds for seconds in race(tens, rounds).values()]


def _ten_times(step: Callable[[], None]) -> None:
    for _ in range(10):
        step()


def steps(folder: Path) -> None:
    stock = nn.Embedding(MILLION, DIM, sparse=True)
    runners = {
        "stock": stepping(stock, optim.SparseAdam(stock.parameters())),
        "cpu": paged(MILLION, "cpu"),
        "disk": paged(MILLION, "disk", folder / "t"),
    }
    theirs, cpu, disk = milliseconds(runners)
    print(
        f"1 million rows: {theirs:.1f} ms in memory; cpu {cpu / theirs:.2f} times that (target 1.5), disk "
        f"{disk / theirs:.2f} (2.5)"
    )
    sizes = []
    for _ in range(4):
        for _ in range(300):
            runners["disk"]()
        sizes.append(sum(path.stat().st_size for path in (folder / "t").iterdir()) / (3 * MILLION * DIM * 4))
    print("Disk use after each 300 more steps, in tables with their state:", ", ".join(f"{size:.2f}" for size in sizes))


def anonymous_megabytes() -> float:
    found = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1000 if found else float("nan")


def growth(folder: Path) -> None:
    small = paged(MILLION, "disk", folder / "small")
    small()
    before = anonymous_megabytes()
    one, ten = milliseconds({"small": small, "large": paged(10 * MILLION, "disk", folder / "large")})
    print(
        f"On disk: {one:.1f} ms at 1 million rows, {ten:.1f} ms at 10 million: {ten / one - 1:+.0%} (target: under 30%)"
    )
    print(f"That 5.1 GB table took {anonymous_megabytes() - before:.0f} MB more anonymous memory (target: under 500)")


def cuda(folder: Path) -> None:
    device = CudaGpu(0)
    table = new_table(MILLION, DIM, "float32", "normal", 0, 1, "cpu", None, device.allocate_host)
    for kind in (TorchShuttle, CupyShuttle):
        seconds = round_trip_seconds(kind(table, device.torch_device), table, device.torch_device)
        print(f"{device.description}, {kind.name}: {seconds * 1e6:.0f} µs to gather and scatter {IDS} rows")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["growth", "steps", *["cuda"] * torch.cuda.is_available()]:
        with tempfile.TemporaryDirectory() as temporary:
            {"steps": steps, "growth": growth, "cuda": cuda}[part](Path(temporary))
