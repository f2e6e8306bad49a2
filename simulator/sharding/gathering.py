"""Collects the ranks' per-sample results: each sample once, in the epoch's order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from simulator.errors import InputError
from simulator.ranks.place import Place

# A batch that this rank received: its step, its places in the global batch, and where the padding starts there.
Receipt = tuple[int, range, int]


def gather(values: Any, choices: Sequence[Sequence[Receipt]], place: Place, is_collated: bool) -> Any:
    """`values` belongs to the first of the `choices` that has as many samples. `is_collated` if it is a whole batch."""
    place.require_connection("Gathering")
    counts = [sum(len(places) for _, places, _ in receipts) for receipts in choices]
    problem = None

    def is_column(value: Any) -> bool:
        """A list has an entry for each sample, unless it holds several columns, as the default collate's does."""
        nonlocal problem
        if isinstance(value, tuple):
            return bool(value) and all(isinstance(item, str | bytes) for item in value)
        if not isinstance(value, list):
            return False
        lengths = {len(item) if _has_rows(item) and not isinstance(item, list) else None for item in value}
        could_be_columns = len(lengths) == 1 and lengths <= set(counts)
        if could_be_columns and len(value) in counts and not is_collated:
            problem = (
                f"`gather` cannot tell whether a list of {len(value)} tensors holds one for each sample, or several "
                "results for all of them. Stack them in the first case, and use a tuple in the second."
            )
        return not could_be_columns and not (
            is_collated and all(isinstance(i, list | dict) or _has_rows(i) for i in value)
        )

    columns, shape = tree_flatten(values, is_leaf=is_column)
    lengths = {len(column) if _has_rows(column) else None for column in columns}
    receipts = next((each for each, count in zip(choices, counts, strict=True) if lengths == {count}), None)
    keys = [(step, at) if at < real else None for step, places, real in receipts or () for at in places]
    if receipts is None:
        got = "something with no length" if None in lengths else " and ".join(map(str, lengths))
        problem = (
            f"`gather` needs one value for each sample of the last batch, or of all batches since the last gather. "
            f"Rank {place.rank} has had {counts[-1]} samples since then, and gave {got}."
        )
    sent = [column.detach().cpu().clone() if isinstance(column, torch.Tensor) else column for column in columns]
    # A rank with a problem still takes part, so that all ranks raise and none hangs.
    shares = place.from_each((problem, keys, sent, shape))
    if problem := next((share[0] for share in shares if share[0]), None):
        raise InputError(problem)

    # A rank that got no batch cannot know the others' shapes, so it may pass an empty list.
    shares = [share for share in shares if share[1]] or shares[:1]
    rows: dict[tuple[int, int], int] = {}
    for row, key in enumerate(key for share in shares for key in share[1]):
        if key is not None:
            rows.setdefault(key, row)
    order = [rows[key] for key in sorted(rows)]
    device = next((column.device for column in columns if isinstance(column, torch.Tensor)), None)
    joined = [_joined(parts, order, device) for parts in zip(*(share[2] for share in shares), strict=True)]
    return tree_unflatten(joined, shares[0][3])


def _has_rows(column: Any) -> bool:
    return isinstance(column, list | tuple) or (isinstance(column, torch.Tensor) and column.ndim > 0)


def _joined(parts: Sequence[Any], order: list[int], device: torch.device | None) -> Any:
    if not isinstance(parts[0], torch.Tensor):
        entries = [entry for part in parts for entry in part]
        return [entries[row] for row in order]
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise InputError(f"Cannot gather rows of different shapes, {sorted(shapes)}. Pad them, or pass a list of rows.")
    return torch.cat(list(parts))[torch.tensor(order, dtype=torch.long)].to(device)
