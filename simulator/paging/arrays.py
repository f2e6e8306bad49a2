"""Tables from seeded values, arrays and `.npy` files, and back to `.npy`."""

import operator
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simulator.errors import InputError
from simulator.paging.folder import write_npy, writing
from simulator.paging.matrices import Array
from simulator.paging.table import ROWS, Allocate, Table, chunk_ranges, in_ram
from simulator.paths import PathLike, expanded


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
    shape, kind = checked_shape((rows, dim)), checked_dtype(dtype)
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
    shape, kind = checked_shape(array.shape), checked_dtype(array.dtype)
    chunks = (
        np.asarray(array[span.start : span.stop], kind) for span in chunk_ranges(shape[0], shape[1] * kind.itemsize)
    )
    return Table.create(shape, kind, chunks, store, path, allocate)


def as_array(source: Any) -> Array:
    try:
        if isinstance(source, str | os.PathLike):
            return np.lib.format.open_memmap(expanded(source), mode="r")
        return np.asarray(source.detach().cpu() if isinstance(source, torch.Tensor) else source)
    except (OSError, ValueError, TypeError, EOFError) as error:
        named = source if isinstance(source, str | os.PathLike) else f"that {type(source).__name__}"
        raise InputError(
            f"Cannot read {named} as an array or a .npy file: {getattr(error, 'strerror', None) or error}."
        ) from None


def export(table: Table, path: PathLike) -> None:
    target = expanded(path).absolute()
    with writing(target), tempfile.TemporaryDirectory(prefix=".tracereel-", dir=target.parent) as folder:
        write_npy(draft := Path(folder, "draft"), table.dtype, (table.rows, table.width(ROWS)), table.chunks(ROWS))
        draft.replace(target)


def checked_shape(shape: tuple[Any, ...]) -> tuple[int, int]:
    if len(shape) != 2 or not all(isinstance(size, int | np.integer) and size > 0 for size in shape):
        raise InputError(f"A table needs a number of rows and a width, both from 1, not {shape}.")
    return operator.index(shape[0]), operator.index(shape[1])


def checked_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        kind = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        kind = np.dtype(object)
    if kind.kind not in "biufc":
        raise InputError(f"A table holds one of NumPy's number types, and {dtype} is not one.")
    return kind.newbyteorder("=")
