"""`RowStore`: a matrix too large for a GPU, or for RAM, that is read and written by row."""

from typing import Any, Self

import numpy as np
import torch

from simulator.errors import InputError
from simulator.paging.arrays import as_array, checked_dtype, checked_shape, export, imported_table, new_table
from simulator.paging.matrices import Array
from simulator.paging.table import ROWS, Allocate, Table, in_ram
from simulator.paths import PathLike, expanded


class RowIndexError(InputError, IndexError):
    """Also an IndexError, as `nn.Embedding` would raise."""


def checked_ids(ids: Any, count: int, what: str = "row") -> Array:
    found = np.asarray(ids.detach().cpu() if isinstance(ids, torch.Tensor) else ids)
    if found.size and found.dtype.kind not in "iu":
        raise InputError(f"Ids must be integers, not {found.dtype}.")
    if found.size and (found.min() < 0 or found.max() >= count):
        wrong = found.min() if found.min() < 0 else found.max()
        raise RowIndexError(f"There is no {what} {wrong}: the table's {what}s run from 0 to {count - 1}.")
    return found.astype(np.int64)


class RowStore:
    """A matrix of any NumPy number type, in RAM (`store="cpu"`) or in memory-mapped files (`store="disk"`).

    `init` is "zeros", "uniform" (from -`scale` to `scale`) or "normal". `path` is a folder that does not exist yet.
    """

    def __init__(
        self,
        rows: int,
        dim: int,
        dtype: Any = "float32",
        *,
        init: str = "zeros",
        seed: int = 0,
        scale: float = 1.0,
        store: str = "cpu",
        path: PathLike | None = None,
    ) -> None:
        self._table = new_table(rows, dim, dtype, init, seed, scale, store, path, _host_memory())

    @classmethod
    def from_array(cls, source: Any, *, store: str = "cpu", path: PathLike | None = None) -> Self:
        """A copy of an array, a tensor or a `.npy` file."""
        return cls._of(imported_table(source, store, path, _host_memory()))

    @classmethod
    def open(cls, path: PathLike, *, store: str | None = None, readonly: bool = False) -> Self:
        """A table's folder, as of its last save. A `.npy` file is read in place, and never written."""
        if not expanded(path).is_file():
            return cls._of(Table.open(path, store, not readonly, _host_memory()))
        array = as_array(path)
        if checked_dtype(array.dtype) != array.dtype or not checked_shape(array.shape) or not array.flags.c_contiguous:
            raise InputError(f"{path} is in Fortran order or a foreign byte order. Copy it with RowStore.from_array.")
        return cls._of(Table.over(array))

    @classmethod
    def _of(cls, table: Table) -> Self:
        store = cls.__new__(cls)
        store._table = table
        return store

    @property
    def shape(self) -> tuple[int, int]:
        return self._table.rows, self._table.width(ROWS)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._table.dtype

    def get(self, ids: Any) -> Array:
        found = checked_ids(ids, self._table.rows)
        return self._table.get(ROWS, found.reshape(-1)).reshape(*found.shape, self.shape[1])

    def put(self, ids: Any, values: Any) -> None:
        """Where an id is repeated, its last row wins."""
        found = checked_ids(ids, self._table.rows)
        rows = self._fitted(values, (*found.shape, self.shape[1])).reshape(-1, self.shape[1])
        distinct, last = np.unique(found.reshape(-1)[::-1], return_index=True)
        self._table.put(ROWS, distinct, rows[::-1][last])

    def add_at(self, ids: Any, values: Any, columns: Any = None) -> None:
        """Adds to whole rows, or to the cells at `columns`. Repeats all count, as in `numpy.add.at`."""
        found = checked_ids(ids, self._table.rows)
        distinct, inverse = np.unique(found, return_inverse=True)
        with self._table.lock:
            rows, inverse = self._table.get(ROWS, distinct), inverse.reshape(found.shape)
            if columns is None:
                np.add.at(rows, inverse, self._fitted(values, (*found.shape, self.shape[1])))
            else:
                cells = self._fitted(checked_ids(columns, self.shape[1], "column"), found.shape, np.dtype(np.int64))
                np.add.at(rows, (inverse, cells), self._fitted(values, found.shape))
            self._table.put(ROWS, distinct, rows)

    def export(self, path: PathLike) -> None:
        """Writes a plain `.npy` file."""
        export(self._table, path)

    def save(self) -> None:
        """Atomic: after a crash or a full disk, the table opens as of the last save that returned, or a later one."""
        self._table.save()

    def close(self) -> None:
        """Lets go of the folder, without saving."""
        self._table.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fitted(self, values: Any, shape: tuple[int, ...], dtype: np.dtype[Any] | None = None) -> Array:
        given, kind = as_array(values), dtype or self.dtype
        fitted = given.astype(kind, copy=False) if given.dtype.kind in "biuf" + "c" * (kind.kind == "c") else None
        if fitted is None or (kind.kind in "biu" and not np.array_equal(fitted, given)):
            raise InputError(f"Those {given.dtype} values do not fit a table of {kind}.")
        try:
            return np.broadcast_to(fitted, shape)
        except ValueError:
            raise InputError(
                f"Values of shape {given.shape} do not fit the shape {shape} that the ids select."
            ) from None


def _host_memory() -> Allocate:
    if not torch.cuda.is_available():
        return in_ram
    from simulator.devices.cuda import CudaGpu

    return CudaGpu(torch.cuda.current_device()).allocate_host
