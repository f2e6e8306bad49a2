"""`RowStore`: a matrix too large for a GPU, or for RAM, that is read and written by row."""

import operator
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from simulator.errors import InputError
from simulator.paging.folder import write_npy, writing
from simulator.paging.matrices import Array
from simulator.paging.table import ROWS, Allocate, PathLike, Table, chunk_ranges, in_ram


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


def new_table(
    rows: int,
    dim: int,
    dtype: Any,
    init: str,
    seed: int,
    scale: float,
    store: str,
    path: PathLike | None,
    allocate: Allocate = in_ram,
) -> Table:
    shape, kind = _checked_shape((rows, dim)), _checked_dtype(dtype)
    if init not in ("zeros", "uniform", "normal") or (init != "zeros" and kind.kind != "f"):
        raise InputError(f"Cannot fill a table of {kind} with {init!r}. Use zeros, or for floats uniform or normal.")

    def chunks() -> Iterator[Array]:
        generator, drawn = np.random.default_rng(seed), np.dtype("f4" if kind.itemsize <= 4 else "f8")
        for span in chunk_ranges(rows, dim * 8):
            size = (len(span), dim)
            values = (
                generator.standard_normal(size, drawn) if init == "normal" else generator.random(size, drawn) * 2 - 1
            )
            yield (values * scale).astype(kind, copy=False)

    return Table.create(shape, kind, None if init == "zeros" else chunks(), store, path, allocate)


def imported_table(source: Any, store: str, path: PathLike | None, allocate: Allocate = in_ram) -> Table:
    array = as_array(source)
    shape, kind = _checked_shape(array.shape), _checked_dtype(array.dtype)
    chunks = (
        np.asarray(array[span.start : span.stop], kind) for span in chunk_ranges(shape[0], shape[1] * kind.itemsize)
    )
    return Table.create(shape, kind, chunks, store, path, allocate)


def as_array(source: Any) -> Array:
    try:
        if isinstance(source, str | os.PathLike):
            return np.lib.format.open_memmap(Path(source).expanduser(), mode="r")
        return np.asarray(source.detach().cpu() if isinstance(source, torch.Tensor) else source)
    except (OSError, ValueError, TypeError, EOFError) as error:
        named = source if isinstance(source, str | os.PathLike) else f"that {type(source).__name__}"
        raise InputError(
            f"Cannot read {named} as an array or a .npy file: {getattr(error, 'strerror', None) or error}."
        ) from None


def export(table: Table, path: PathLike) -> None:
    target = Path(path).expanduser().absolute()
    with writing(target), tempfile.TemporaryDirectory(prefix=".tracereel-", dir=target.parent) as folder:
        write_npy(draft := Path(folder, "draft"), table.dtype, (table.rows, table.width(ROWS)), table.chunks(ROWS))
        draft.replace(target)


def _checked_shape(shape: tuple[Any, ...]) -> tuple[int, int]:
    if len(shape) != 2 or not all(isinstance(size, int | np.integer) and size > 0 for size in shape):
        raise InputError(f"A table needs a number of rows and a width, both from 1, not {shape}.")
    return operator.index(shape[0]), operator.index(shape[1])


def _checked_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        kind = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        kind = np.dtype(object)
    if kind.kind not in "biufc":
        raise InputError(f"A table holds one of NumPy's number types, and {dtype} is not one.")
    return kind.newbyteorder("=")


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
        if not Path(path).expanduser().is_file():
            return cls._of(Table.open(path, store, not readonly, _host_memory()))
        array = as_array(path)
        if (
            _checked_dtype(array.dtype) != array.dtype
            or not _checked_shape(array.shape)
            or not array.flags.c_contiguous
        ):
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
