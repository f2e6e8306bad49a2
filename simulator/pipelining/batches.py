"""Cuts a batch into micro-batches and joins the results, through tensors, tuples, lists and dicts."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map, tree_map_only

from simulator.errors import InputError


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.ndim > 0


def row_count(**batches: Any) -> int:
    lengths = {
        name + keystr(path): len(leaf)
        for name, batch in batches.items()
        for path, leaf in tree_leaves_with_path(batch)
        if _has_rows(leaf)
    }
    if len(set(lengths.values())) != 1:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items()) or "there is no tensor"
        raise InputError(f"All tensors of a batch must have the same number of rows, but {found}.")
    return next(iter(lengths.values()))


def split(batch: Any, sizes: Sequence[int], width: int | None = None) -> list[Any]:
    """Stages need equal shapes, so with `width` a short micro-batch repeats its last row. Zeros could give NaN."""

    def piece(start: int, size: int) -> Any:
        rows = torch.arange(start, start + (width or size)).clamp(max=start + size - 1)
        return tree_map(lambda leaf: leaf[rows.to(leaf.device)] if _has_rows(leaf) else leaf, batch)

    return [piece(start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)]


def without_padding(output: Any, size: int, width: int) -> Any:
    def real(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:1] != (width,):
            raise InputError(
                f"The last layer must give one row for each of its {width} input rows, not shape {list(tensor.shape)}."
            )
        return tensor[:size]

    return tree_map_only(torch.Tensor, real, output)


def join(pieces: Sequence[Any]) -> Any:
    return tree_map(lambda *leaves: torch.cat(leaves) if _has_rows(leaves[0]) else leaves[0], *pieces)
