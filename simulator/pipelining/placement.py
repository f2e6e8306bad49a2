"""Which layers go on which stage, and how a batch is cut. Pure functions."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate, chain, pairwise

from simulator.errors import InputError
from simulator.trace.quantities import counted

SCHEDULES = ("forward", "gpipe", "1f1b")
Weights = Mapping[Hashable, int]  # one layer's sizes; a tied weight has the same key in each layer that holds it
Placement = Sequence[int] | Sequence[Sequence[int]]


def place(layers: Sequence[Weights], stages: int, by_hand: Placement | None = None) -> list[range]:
    """Contiguous runs whose largest is as small as can be, and which are otherwise as even as can be."""
    if stages > len(layers):
        raise InputError(
            f"{stages} stages need at least as many layers, and there are {len(layers)}. Use fewer stages."
        )
    if by_hand is not None:
        return _checked(by_hand, len(layers), stages)
    sizes: dict[tuple[int, int], int] = {}
    for start in range(len(layers)):
        seen: dict[Hashable, int] = {}
        for end in range(start + 1, len(layers) + 1):
            sizes[start, end] = sizes.get((start, end - 1), 0) + sum(
                size for key, size in layers[end - 1].items() if key not in seen
            )
            seen.update(layers[end - 1])
    largest, _ = _best(len(layers), stages, lambda cost, span: max(cost, sizes[span]))
    _, edges = _best(
        len(layers), stages, lambda cost, span: cost + (sizes[span] ** 2 if sizes[span] <= largest else math.inf)
    )
    return [range(*span) for span in pairwise(edges)]


def _best(count: int, stages: int, extend: Callable[[float, tuple[int, int]], float]) -> tuple[float, list[int]]:
    best: dict[int, tuple[float, list[int]]] = {0: (0, [0])}
    for stage in range(1, stages + 1):
        best = {
            end: min(
                (extend(cost, (start, end)), [*edges, end]) for start, (cost, edges) in best.items() if start < end
            )
            for end in range(stage, count + 1)
        }
    return best[count]


def _checked(by_hand: Placement, count: int, stages: int) -> list[range]:
    lengths = [each if isinstance(each, int) else len(each) for each in by_hand]
    listed = list(chain.from_iterable(each for each in by_hand if not isinstance(each, int)))
    if len(lengths) != stages or min(lengths) < 1 or sum(lengths) != count or listed not in ([], list(range(count))):
        raise InputError(
            f"The placement {list(by_hand)} does not put {counted(count, 'layer')} on "
            f"{counted(stages, 'stage')}. Give each "
            "stage's number of layers, or their indices: in order, each once, and at least one for each stage."
        )
    return [range(*span) for span in pairwise(accumulate(lengths, initial=0))]


def require_schedule(schedule: str, stages: int, microbatches: int | None) -> None:
    if schedule not in SCHEDULES:
        raise InputError(f"Unknown schedule {schedule!r}. Use {', '.join(SCHEDULES)}.")
    if microbatches is not None and (not isinstance(microbatches, int) or microbatches < 1):
        raise InputError(f"The number of micro-batches must be a whole number from 1, not {microbatches!r}.")
    if schedule == "1f1b" and microbatches is not None and microbatches < stages:
        raise InputError(
            f"1f1b on {stages} stages needs at least {stages} micro-batches, and has {microbatches}. Use "
            "more, or gpipe."
        )


def cut(rows: int, schedule: str, stages: int, microbatches: int | None) -> list[int]:
    """The real rows of each micro-batch. Left to choose, it takes up to four for each stage: a bubble under 20%."""
    if microbatches is None:
        most = min(rows, 4 * stages if stages > 1 else 1)
        microbatches = next((count for count in range(most, 2 * stages - 1, -1) if rows % count == 0), most)
    if not 0 < microbatches <= rows:
        raise InputError(
            f"A batch of {counted(rows, 'row')} cannot fill {counted(microbatches, 'micro-batch')}. Use fewer, "
            "or more rows."
        )
    require_schedule(schedule, stages, microbatches)
    return [rows // microbatches + (index < rows % microbatches) for index in range(microbatches)]
