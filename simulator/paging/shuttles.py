"""Carry rows between a table and the tier that computes."""

import statistics
import time
from typing import Any

import numpy as np
import torch

from simulator.devices.base import Device
from simulator.paging.matrices import Array, MemoryMatrix
from simulator.paging.table import ROWS, Table

_KERNELS = r"""
extern "C" __global__
void move(WORD* table, const long long* ids, WORD* rows, long long count, long long width, int back) {
    long long threads = (long long)gridDim.x * blockDim.x;
    for (long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x; at < count * width; at += threads) {
        WORD* home = table + ids[at / width] * width + at % width;
        if (back) *home = rows[at]; else rows[at] = *home;
    }
}
"""
_WORDS = {16: "uint4", 8: "unsigned long long", 4: "unsigned int", 2: "unsigned short", 1: "unsigned char"}
_THREADS = 256


class TorchShuttle:
    """Picks the rows on the host, then copies them. Without a GPU, the picked rows are the emulated tier."""

    name = "torch"

    def __init__(self, table: Table, device: torch.device) -> None:
        self._table, self._device = table, device
        self._dtype = torch.from_numpy(np.zeros(0, table.dtype)).dtype

    def gather(self, name: str, ids: Array) -> torch.Tensor:
        matrix = self._table.matrix(name)
        if self._device.type == "cpu" or not isinstance(matrix, MemoryMatrix) or not len(ids):
            return torch.from_numpy(self._table.get(name, ids)).to(self._device)
        staging = torch.empty(len(ids), matrix.row_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        torch.index_select(matrix.memory, 0, torch.from_numpy(ids), out=staging)
        return staging.to(self._device, non_blocking=True).view(self._dtype)

    def scatter(self, name: str, ids: Array, rows: torch.Tensor) -> None:
        if rows.is_cuda:
            rows = torch.empty(rows.shape, dtype=rows.dtype, device="cpu", pin_memory=True).copy_(rows)
        self._table.put(name, ids, rows.numpy())


class CupyShuttle(TorchShuttle):
    """A kernel reads and writes the pinned table itself, on torch's stream. All its buffers are torch's."""

    name = "cupy"

    def __init__(self, table: Table, device: torch.device) -> None:
        import cupy

        super().__init__(table, device)
        self._cupy = cupy
        self._kernels = {size: cupy.RawKernel(_KERNELS.replace("WORD", word), "move") for size, word in _WORDS.items()}

    def gather(self, name: str, ids: Array) -> torch.Tensor:
        rows = torch.empty(len(ids), self._table.width(name), dtype=self._dtype, device=self._device)
        self._move(self._table.matrix(name), ids, rows, back=False)
        return rows

    def scatter(self, name: str, ids: Array, rows: torch.Tensor) -> None:
        self._move(self._table.matrix(name, to_write=True), ids, rows.contiguous(), back=True)
        torch.cuda.current_stream(self._device).synchronize()  # The host may read the table as soon as this returns.

    def _move(self, matrix: Any, ids: Array, rows: torch.Tensor, back: bool) -> None:
        if not len(ids):
            return
        cupy, word = (
            self._cupy,
            next(size for size in _WORDS if matrix.row_bytes % size == 0 and rows.data_ptr() % size == 0),
        )
        width, on_gpu = matrix.row_bytes // word, torch.from_numpy(ids).to(self._device)
        with (
            torch.cuda.device(self._device),
            cupy.cuda.Device(self._device.index),
            cupy.cuda.Stream.from_external(torch.cuda.current_stream(self._device)),
        ):
            pinned = cupy.cuda.UnownedMemory(matrix.memory.data_ptr(), matrix.memory.nbytes, matrix, self._device.index)
            table = cupy.ndarray((matrix.memory.nbytes,), cupy.uint8, cupy.cuda.MemoryPointer(pinned, 0))
            arguments = (
                table,
                cupy.from_dlpack(on_gpu),
                cupy.from_dlpack(rows),
                np.int64(len(ids)),
                np.int64(width),
                np.int32(back),
            )
            self._kernels[word]((min(2**16, -(-len(ids) * width // _THREADS)),), (_THREADS,), arguments)


def round_trip_seconds(shuttle: TorchShuttle, table: Table, device: torch.device) -> float:
    """Of 4,096 rows, written back unchanged."""
    ids, times = np.unique(np.random.default_rng(0).integers(table.rows, size=4096)), []
    for _ in range(7):
        start = time.perf_counter()
        rows = shuttle.gather(ROWS, ids)
        shuttle.scatter(ROWS, ids, rows) if table.writable else torch.cuda.current_stream(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def choose_shuttle(table: Table, device: Device) -> TorchShuttle:
    """Which of the two is faster depends on the link and the row's width, so both are tried on this very table."""
    plain = TorchShuttle(table, device.torch_device)
    if device.emulated or table.store != "cpu":
        return plain
    try:
        kernels = CupyShuttle(table, device.torch_device)
        return min((plain, kernels), key=lambda shuttle: round_trip_seconds(shuttle, table, device.torch_device))
    except (ImportError, RuntimeError, AttributeError):  # No CuPy, or one that does not suit this CUDA or torch.
        return plain
