"""Units side by side on one scale, merged into groups where their labels would not fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from scenes.storyboards.offload.cast import Cast
from scenes.widgets import theme
from scenes.widgets.shapes import Box, Key, Label, Picture
from scenes.widgets.theme import Color, Type
from scenes.widgets.typesetting import first_fitting, width_of

_LABEL_PADDING = 8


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
    """Consecutive layers with the same home are merged until a label such as `12–19` fits."""
    digits = cast.longest_number
    alone, together = (width_of(text, Type.SMALL, True) + _LABEL_PADDING for text in (digits, f"{digits}–{digits} "))
    runs: list[list[Seat]] = []
    for this in seats:
        last = runs[-1][-1] if runs else None
        if last and max(last.box.width, this.box.width) < alone and _follows(cast, last.unit, this.unit):
            runs[-1].append(this)
        else:
            runs.append([this])
    groups = []
    for run in runs:
        each = int(together / max(1e-9, span(run).width / len(run))) + 1
        count = max(1, len(run) // each)
        groups += [run[len(run) * i // count : len(run) * (i + 1) // count] for i in range(count)]
    return groups


def _follows(cast: Cast, before: str, after: str) -> bool:
    number = cast.number(before)
    return number is not None and cast.number(after) == number + 1 and cast.homes.get(before) == cast.homes.get(after)


def span(seats: Sequence[Seat]) -> Box:
    return replace(seats[0].box, width=seats[-1].box.right - seats[0].box.x)


def block(cast: Cast, name: Key, seats: Sequence[Seat], fill: Color, z: int = 1) -> Picture:
    """One block, keyed by `name` and its units. Its width is exactly its bytes; the gap around it is a stroke."""
    units = tuple(seat.unit for seat in seats)
    box = span(seats)
    edge = theme.PANEL if box.width > 7 else None
    picture: Picture = {(*name, units): replace(box, fill=fill, stroke=edge, stroke_width=3, z=z)}
    options = cast.labels(units[0]) if len(units) == 1 else [f"{cast.number(units[0])}–{cast.number(units[-1])}"]
    # All numbers get the size that suits the longest, so that a row of them looks even.
    longest = options[0] if options and cast.number(units[0]) is None else cast.longest_number
    size = Type.LABEL if width_of(longest, Type.LABEL, bold=True) + 24 <= box.width and not seats[1:] else Type.SMALL
    if text := first_fitting(options, box.width - _LABEL_PADDING, size, bold=True):
        color = theme.TEXT if fill == theme.STORED else theme.INK
        picture["label", *name, units] = Label(text, *box.centre, size, color, 0.5, bold=True, z=z + 2)
    return picture
