"""Units side by side on one scale, merged into groups where their labels would not fit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from math import isclose

from scenes.storyboards.offload.cast import Cast
from scenes.widgets.shapes import Box
from scenes.widgets.theme import Type
from scenes.widgets.typesetting import width_of
from simulator.trace.quantities import number_ranges

LABEL_PADDING = 8


@dataclass(frozen=True)
class Seat:
    """Where a unit, or the part of it that one file holds, is drawn."""

    unit: str
    box: Box


def seat(sizes: Iterable[tuple[str, int]], x: float, y: float, height: float, scale: float) -> list[Seat]:
    seats = []
    for unit, size in sizes:
        seats.append(Seat(unit, Box(x, y, size * scale, height)))
        x += size * scale
    return seats


def grouped(cast: Cast, seats: Sequence[Seat]) -> list[list[Seat]]:
    """Layers too narrow for their numbers are merged until a label such as `12–19` fits, by home where that can be."""
    alone, together = _label_widths(cast)

    def is_sliver(seat: Seat) -> bool:
        return cast.number(seat.unit) is not None and seat.box.width < alone

    by_home = _runs(seats, lambda a, b: is_sliver(a) and is_sliver(b) and _follows(cast, a.unit, b.unit))
    runs: list[list[Seat]] = []
    # Prefetch spreads the residents among the other layers, which leaves no run long enough for a label.
    for nameless, stretch in groupby(by_home, key=lambda run: is_sliver(run[0]) and span(run).width < together):
        parts = list(stretch)
        whole = [seat for part in parts for seat in part]
        runs += [whole] if nameless and span(whole).width >= together else parts
    groups = []
    for run in runs:
        each = _per_label(cast, span(run).width / len(run))
        count = max(1, len(run) // each) if _is_range(_numbers(cast, run)) else 1
        groups += [run[len(run) * i // count : len(run) * (i + 1) // count] for i in range(count)]
    return groups


def grouped_in_cache(cast: Cast, seats: Sequence[Seat]) -> list[list[Seat]]:
    """Groups end at fixed layer numbers, so that they do not shift whenever a layer comes or goes."""
    alone, _ = _label_widths(cast)

    def belong_together(a: Seat, b: Seat) -> bool:
        numbers, width = _numbers(cast, [a, b]), max(a.box.width, b.box.width)
        if len(numbers) < 2 or width >= alone or not isclose(a.box.right, b.box.x):
            return False
        each = _per_label(cast, width)
        return numbers[0] // each == numbers[1] // each

    return _runs(sorted(seats, key=lambda seat: seat.box.x), belong_together)


def _runs(seats: Sequence[Seat], belong_together: Callable[[Seat, Seat], bool]) -> list[list[Seat]]:
    runs: list[list[Seat]] = []
    for this in seats:
        if runs and belong_together(runs[-1][-1], this):
            runs[-1].append(this)
        else:
            runs.append([this])
    return runs


def _label_widths(cast: Cast) -> list[float]:
    """The room for one number, and for a range."""
    digits = cast.longest_number
    return [width_of(text, Type.SMALL, True) + LABEL_PADDING for text in (digits, f"{digits}–{digits} ")]


def _per_label(cast: Cast, layer_width: float) -> int:
    return int(_label_widths(cast)[1] / max(1e-9, layer_width)) + 1


def _follows(cast: Cast, before: str, after: str) -> bool:
    number = cast.number(before)
    return number is not None and cast.number(after) == number + 1 and cast.homes.get(before) == cast.homes.get(after)


def _numbers(cast: Cast, seats: Sequence[Seat]) -> list[int]:
    return sorted({number for seat in seats if (number := cast.number(seat.unit)) is not None})


def _is_range(numbers: list[int]) -> bool:
    return all(b == a + 1 for a, b in pairwise(numbers))


def group_labels(cast: Cast, seats: Sequence[Seat]) -> list[str]:
    """What the numbered layers among `seats` may be called together, best first."""
    numbers = _numbers(cast, seats)
    if len(numbers) < 2:
        return list(map(str, numbers))
    extent, count = f"{numbers[0]}–{numbers[-1]}", len(numbers)
    if _is_range(numbers):
        return [extent]
    return [", ".join(number_ranges(numbers)), f"{count} layers among {extent}", f"{count} layers"]


def span(seats: Sequence[Seat]) -> Box:
    return replace(seats[0].box, width=seats[-1].box.right - seats[0].box.x)
