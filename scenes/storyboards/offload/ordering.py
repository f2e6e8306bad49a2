"""The order of the model's row: that in which the layers run, even where no one pass runs them all."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby, takewhile

from simulator.trace.events import Compute, Module, Step
from simulator.trace.trace import Run


def in_running_order(run: Run) -> list[Module]:
    declared = sorted(run.modules.values(), key=lambda module: module.order)
    computes, steps = run.select(Compute), run.select(Step)
    if not steps:
        return declared
    ran, in_use = {compute.module for compute in computes}, {unit for compute in computes for unit in compute.units}
    # A module that never runs, but whose weights others use, is only a name for them.
    names = [module.name for module in declared if module.name in ran or not in_use.issuperset(module.units)]
    paths = _paths(computes, steps)
    row = next(paths, [])
    for path in paths:
        _merge(path, row, names)
    for name in names:
        if name not in ran:
            row.insert(_beside_its_kin(name, row, names), name)
    return [run.modules[name] for name in row]


def _paths(computes: list[Compute], steps: list[Step]) -> Iterator[list[str]]:
    """The layers of each pass, by their first turn in it. What ran between two passes counts as a pass."""
    edges = sorted(edge for step in steps for edge in (step.t, step.end))
    for _, together in groupby(computes, key=lambda compute: bisect_right(edges, compute.t)):
        yield list(dict.fromkeys(compute.module for compute in together))


def _merge(path: list[str], row: list[str], declared: list[str]) -> None:
    """Adds the path's new layers to the row, each between the layers that ran before and after it."""
    known = set(row)
    for index, name in enumerate(path):
        if name not in known:
            earliest = row.index(path[index - 1]) + 1 if index else 0
            latest = next((row.index(later) for later in path[index:] if later in known), len(row))
            row.insert(max(earliest, min(latest, _beside_its_kin(name, row, declared))), name)


def _beside_its_kin(name: str, row: list[str], declared: list[str]) -> int:
    """Next to the layer declared before or after it, whichever is named more like it."""
    placed, index = set(row), declared.index(name)
    before = next((other for other in reversed(declared[:index]) if other in placed), None)
    after = next((other for other in declared[index:] if other in placed), None)
    if after is not None and (before is None or _likeness(name, after) > _likeness(name, before)):
        return row.index(after)
    return 0 if before is None else row.index(before) + 1


def _likeness(name: str, other: str) -> int:
    """How many parents they have in common."""
    return sum(takewhile(bool, map(str.__eq__, name.split("."), other.split("."))))
