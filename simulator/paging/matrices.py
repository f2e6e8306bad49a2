"""Rows of raw bytes, in RAM or on disk. Ids here are checked already, and distinct wherever rows are written."""

import mmap
import os
import warnings
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
SEGMENT_BYTES = 2**23


class Matrix(Protocol):
    rows: int
    row_bytes: int

    def get(self, ids: Array) -> Array: ...

    def put(self, ids: Array, values: Array) -> None: ...


def as_tensor(array: Array) -> torch.Tensor:
    """Read-only arrays too: torch is only asked to read those."""
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)


def _widened(rows: torch.Tensor) -> torch.Tensor:
    """torch scatters element by element, so wider elements are quicker."""
    whole = rows.numel() and not rows.shape[1] % 8 and not rows.data_ptr() % 8 and not int(rows.storage_offset()) % 8
    return rows.view(torch.int64) if whole else rows


class MemoryMatrix:
    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory
        self.rows, self.row_bytes = memory.shape

    def get(self, ids: Array) -> Array:
        return self.memory.index_select(0, torch.from_numpy(ids)).numpy()

    def put(self, ids: Array, values: Array) -> None:
        target, source = _widened(self.memory), _widened(as_tensor(values))
        if target.dtype != source.dtype:
            target, source = self.memory, as_tensor(values)
        target.index_copy_(0, torch.from_numpy(ids), source)


class LoggedMatrix:
    """A base that never changes, and a log that changed rows are appended to.

    Writing rows in place would dirty far more of the page cache than the rows themselves, and could not be undone
    after a crash. The log is made of segments. One is reused once it holds no current row, and no row of the last save.
    """

    def __init__(
        self,
        rows: int,
        row_bytes: int,
        base: torch.Tensor | None,
        log: Path,
        segment: int,
        saved: Array | None,
        writable: bool,
    ) -> None:
        self.rows, self.row_bytes, self.segment = rows, row_bytes, segment
        self._base = base  # None stands for zeros
        flags = os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY
        self._files = [
            os.fdopen(os.open(path, flags, 0o666), "rb", buffering=0) for path in (log, log.with_suffix(".ids"))
        ]
        # Each row's slot in the log, plus one.
        self._index: Array = np.zeros(rows, np.int32 if rows < 2**27 else np.int64)
        if saved is not None:
            self._index[saved[0]] = saved[1] + 1
        segments = -(-os.fstat(self._files[0].fileno()).st_size // (segment * row_bytes))
        self._live = (
            np.bincount([] if saved is None else saved[1] // segment, minlength=segments).astype(np.int64)
            if segments
            else np.zeros(0, np.int64)
        )
        if len(self._live) > segments or (saved is not None and saved.size and not segments):
            raise ValueError(f"{log.name} is cut short")
        self._saved = self._live > 0
        self._head = self._head_end = 0
        self._log = self._map()

    def get(self, ids: Array) -> Array:
        slots = self._index[ids].astype(np.int64) - 1
        logged = np.flatnonzero(slots >= 0)
        if len(logged) == len(ids):
            return self._log.index_select(0, torch.from_numpy(slots)).numpy()
        if self._base is None:
            values = np.zeros((len(ids), self.row_bytes), np.uint8)
        else:
            values = self._base.index_select(0, torch.from_numpy(ids)).numpy()
        if len(logged):
            values[logged] = self._log.index_select(0, torch.from_numpy(slots[logged])).numpy()
        return values

    def put(self, ids: Array, values: Array) -> None:
        self._append(ids, values)
        while (victim := self._worth_cleaning()) is not None:
            start = victim * self.segment
            owners = np.frombuffer(os.pread(self._files[1].fileno(), 8 * self.segment, 8 * start), np.int64)
            current = owners[self._index[owners] == np.arange(start + 1, start + 1 + len(owners))]
            self._append(current, self.get(current))

    def snapshot(self) -> Array:
        """The logged rows and their slots, once the log is safely on disk."""
        for file in self._files:
            os.fsync(file.fileno())
        rows = np.flatnonzero(self._index)
        return np.stack([rows, self._index[rows] - 1])

    def protect_current(self, only: bool) -> None:
        """Keeps the current rows' segments from reuse. Until a save is certain, those of the one before stay so too."""
        self._saved = (self._live > 0) | (self._saved & (not only))

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _append(self, ids: Array, values: Array) -> None:
        """The index changes only after each write, so a full disk loses no row."""
        while len(ids):
            if self._head == self._head_end:
                self._open_segment()
            count = min(len(ids), self._head_end - self._head)
            for file, data, size in zip(self._files, (values[:count], ids[:count]), (self.row_bytes, 8), strict=True):
                _write_all(file.fileno(), np.ascontiguousarray(data).data.cast("B"), self._head * size)
            before = self._index[ids[:count]]
            self._live[self._head // self.segment] += count
            self._index[ids[:count]] = np.arange(self._head + 1, self._head + 1 + count)
            self._live -= np.bincount((before[before > 0] - 1) // self.segment, minlength=len(self._live))
            self._head, ids, values = self._head + count, ids[count:], values[count:]

    def _open_segment(self) -> None:
        if not ((self._live == 0) & ~self._saved).any():
            more = 1 + len(self._live) // 4
            os.ftruncate(self._files[0].fileno(), (len(self._live) + more) * self.segment * self.row_bytes)
            self._live, self._saved = np.pad(self._live, (0, more)), np.pad(self._saved, (0, more))
            self._log = self._map()
        self._head = int(np.argmax((self._live == 0) & ~self._saved)) * self.segment
        self._head_end = self._head + self.segment

    def _worth_cleaning(self) -> int | None:
        """The emptiest segment, once the reusable ones are on average less than half full."""
        used = (self._live > 0) & ~self._saved
        if self._head_end:
            used[(self._head_end - 1) // self.segment] = False
        if (used.sum() - 2) * self.segment <= 2 * self._live[used].sum():
            return None
        return int(np.argmin(np.where(used, self._live, self.segment + 1)))

    def _map(self) -> torch.Tensor:
        if not len(self._live):
            return torch.zeros(0, self.row_bytes, dtype=torch.uint8, device="cpu")
        pages = mmap.mmap(
            self._files[0].fileno(), len(self._live) * self.segment * self.row_bytes, access=mmap.ACCESS_READ
        )
        return as_tensor(np.frombuffer(pages, np.uint8).reshape(-1, self.row_bytes))


def _write_all(file: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(file, data, offset)
        data, offset = data[written:], offset + written
