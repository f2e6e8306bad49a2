"""Matrices with the same rows, such as weights and their optimizer's state, that are saved as one."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from simulator.errors import InputError
from simulator.paging import matrices
from simulator.paging.folder import Folder, write_npy, writing
from simulator.paging.matrices import Array, LoggedMatrix, Matrix, MemoryMatrix, as_tensor
from simulator.paths import PathLike, expanded
from simulator.trace.quantities import format_bytes

Allocate = Callable[[int], torch.Tensor]
ROWS, STATE = "rows", "state"
_CHUNK_BYTES = 2**24


def in_ram(nbytes: int) -> torch.Tensor:
    return torch.from_numpy(np.zeros(nbytes, np.uint8))


def chunk_ranges(rows: int, row_bytes: int) -> Iterator[range]:
    step = max(1, _CHUNK_BYTES // row_bytes)
    return (range(start, min(rows, start + step)) for start in range(0, rows, step))


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


def _raw(array: Array) -> Array:
    return np.ascontiguousarray(array).view(np.uint8)


class Table:
    def __init__(self, rows: int, dtype: np.dtype[Any], store: str, allocate: Allocate) -> None:
        if store not in ("cpu", "disk"):
            raise InputError(f"Unknown store {store!r}. Use cpu or disk.")
        self.rows, self.dtype, self.store = rows, dtype, store
        self.notes: dict[str, Any] = {}  # saved with the rows
        self.folder: Folder | None = None
        self.writable = True
        self._allocate = allocate
        self._matrices: dict[str, Matrix] = {}
        self._entries: dict[str, dict[str, Any]] = {}
        self._closed = False
        self._usual_store, self._process = store, os.getpid()
        self.lock = threading.RLock()

    @classmethod
    def create(
        cls,
        shape: tuple[int, int],
        dtype: np.dtype[Any],
        chunks: Iterable[Array] | None,
        store: str,
        path: PathLike | None,
        allocate: Allocate = in_ram,
    ) -> "Table":
        """`chunks` are the rows in order, or None for zeros."""
        table = cls(shape[0], dtype, store, allocate)
        if path is None and store == "cpu":
            table.add(ROWS, shape[1], chunks)
            return table
        if path is None:
            weakref.finalize(table, _remove, path := tempfile.mkdtemp(prefix="tracereel-table-"), os.getpid())
        with Folder.created(expanded(path).absolute()) as table.folder:
            table.add(ROWS, shape[1], chunks)
            table.save()
        return table

    @classmethod
    def open(cls, path: PathLike, store: str | None, writable: bool, allocate: Allocate = in_ram) -> "Table":
        folder = Folder(expanded(path).absolute(), writable)
        try:
            manifest = folder.manifest()
            table = cls(manifest["rows"], np.dtype(manifest["dtype"]), store or manifest["store"], allocate)
            table.folder, table.writable, table.notes = folder, writable, manifest["notes"]
            table._usual_store = manifest["store"]
            for name, entry in manifest["matrices"].items():
                table._entries[name], table._matrices[name] = entry, table._load(name, entry)
        except BaseException as error:
            folder.close()
            if isinstance(error, OSError | ValueError | LookupError | TypeError | EOFError):
                raise InputError(f"The table {path} is damaged: {error}. Restore it from a copy.") from error
            raise
        return table

    @classmethod
    def over(cls, array: Array) -> "Table":
        """Read-only, and read in place."""
        table = cls(len(array), array.dtype, "disk", in_ram)
        table.writable, table._matrices[ROWS] = False, MemoryMatrix(as_tensor(array.view(np.uint8)))
        return table

    def __contains__(self, name: str) -> bool:
        return name in self._matrices

    def matrix(self, name: str, to_write: bool = False) -> Matrix:
        if self._closed or (to_write and not self.writable):
            raise InputError(
                "This table is closed. Open it again." if self._closed else "This table is open for reading only."
            )
        if to_write and self.folder is not None and self._process != os.getpid():
            raise InputError(
                "This table's writer is the process that opened it, and this one is a fork. Write from there."
            )
        return self._matrices[name]

    def width(self, name: str) -> int:
        return self._matrices[name].row_bytes // self.dtype.itemsize

    def get(self, name: str, ids: Array) -> Array:
        with self.lock:
            rows = self.matrix(name).get(ids)
        return rows.view(self.dtype) if len(ids) else np.zeros((0, self.width(name)), self.dtype)

    def put(self, name: str, ids: Array, values: Array) -> None:
        with self.lock, writing(self.folder.path if self.folder else "the table"):
            self.matrix(name, to_write=True).put(ids, _raw(values))

    def chunks(self, name: str) -> Iterator[Array]:
        return (
            self.get(name, np.arange(span.start, span.stop))
            for span in chunk_ranges(self.rows, self.matrix(name).row_bytes)
        )

    def add(self, name: str, width: int, chunks: Iterable[Array] | None = None) -> None:
        row_bytes = width * self.dtype.itemsize
        entry: dict[str, Any] = {
            "width": width,
            "base": None,
            "index": None,
            "segment": max(1, matrices.SEGMENT_BYTES // row_bytes),
        }
        if self.store == "cpu":
            self._entries[name], self._matrices[name] = entry, self._in_memory(row_bytes, chunks or ())
            return
        assert self.folder is not None
        with writing(self.folder.path):
            if chunks is not None:
                entry["base"] = self.folder.new_name(name)
                write_npy(self.folder.file(entry["base"]), self.dtype, (self.rows, width), chunks)
            self._entries[name], self._matrices[name] = entry, self._load(name, entry)

    def save(self) -> None:
        self.matrix(ROWS, to_write=True)
        if (folder := self.folder) is None:
            raise InputError("This table has no path to be saved to. Give path= when creating it, or export it.")
        logged = [matrix for matrix in self._matrices.values() if isinstance(matrix, LoggedMatrix)]
        try:
            with self.lock, writing(folder.path):
                entries = {name: self._written(folder, name) for name in self._matrices}
                for matrix in logged:
                    matrix.protect_current(only=False)
                folder.commit(
                    {
                        "rows": self.rows,
                        "dtype": self.dtype.str,
                        "store": self._usual_store,
                        "matrices": entries,
                        "notes": self.notes,
                    }
                )
                for matrix in logged:
                    matrix.protect_current(only=True)
        finally:
            with suppress(OSError):
                folder.sweep()

    def close(self) -> None:
        """Changes since the last save are dropped."""
        self._closed = True
        for matrix in self._matrices.values():
            if isinstance(matrix, LoggedMatrix):
                matrix.close()
        if self.folder is not None:
            self.folder.close()

    def _written(self, folder: Folder, name: str) -> dict[str, Any]:
        matrix, entry, file = self._matrices[name], self._entries[name], folder.new_name(name)
        if isinstance(matrix, LoggedMatrix):
            index = matrix.snapshot()
            write_npy(folder.file(file), index.dtype, index.shape, [index])
            return entry | {"index": file}
        write_npy(folder.file(file), self.dtype, (self.rows, entry["width"]), self.chunks(name))
        return entry | {"base": file, "index": None}

    def _in_memory(self, row_bytes: int, chunks: Iterable[Array]) -> MemoryMatrix:
        try:
            memory, start = self._allocate(self.rows * row_bytes).view(self.rows, row_bytes), 0
        except MemoryError:
            raise InputError(
                f"{format_bytes(self.rows * row_bytes)} of rows do not fit in RAM. Use the disk store."
            ) from None
        for chunk in chunks:
            memory[start : (start := start + len(chunk))] = as_tensor(_raw(chunk))
        return MemoryMatrix(memory)

    def _load(self, name: str, entry: dict[str, Any]) -> Matrix:
        folder, row_bytes = self.folder, entry["width"] * self.dtype.itemsize
        assert folder is not None
        base = (
            None
            if entry["base"] is None
            else as_tensor(np.load(folder.file(entry["base"]), mmap_mode="r").view(np.uint8))
        )
        if base is not None and base.shape != (self.rows, row_bytes):
            raise ValueError(f"{entry['base']} has the wrong shape")
        saved = None if entry["index"] is None else np.load(folder.file(entry["index"]))
        matrix: Matrix
        if base is not None and saved is None and not (self.store == "disk" and folder.writable):
            matrix = MemoryMatrix(base)
        else:
            matrix = LoggedMatrix(
                self.rows, row_bytes, base, folder.file(f"{name}.log"), entry["segment"], saved, folder.writable
            )
        if self.store == "disk":
            return matrix
        return self._in_memory(
            row_bytes, (matrix.get(np.arange(span.start, span.stop)) for span in chunk_ranges(self.rows, row_bytes))
        )
