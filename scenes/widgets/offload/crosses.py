"""Crosses on the input's rail, under the layers that never run."""

from collections.abc import Container, Iterator
from itertools import groupby, pairwise

from scenes.widgets import theme
from scenes.widgets.offload.cells import RAIL_Y, Cell
from scenes.widgets.shapes import Key, Label, Line, Picture

_ARM = 7
_KEY_Y = RAIL_Y + 8  # clear of the row's title


def crosses(cells: list[Cell], unused: Container[str]) -> Picture:
    """None if they would run together, since leaving some out would say that those layers run."""
    places = dict(place for cell in cells for place in _places(cell, unused))
    if not places or any(right - left < 2.5 * _ARM for left, right in pairwise(places.values())):
        return {}
    picture = _cross(("cross", "key"), theme.MARGIN + _ARM, _KEY_Y)
    picture["cross", "key", "label"] = Label("unused layer", theme.MARGIN + 2 * _ARM + 10, _KEY_Y, color=theme.MUTED)
    for names, x in places.items():
        picture |= _cross(("cross", names), x, RAIL_Y)
    return picture


def _places(cell: Cell, unused: Container[str]) -> Iterator[tuple[tuple[str, ...], float]]:
    """Neighbours in one cell share a cross."""
    each, before = cell.box.width / len(cell.layers), 0
    for is_unused, layers in groupby(cell.layers, key=lambda layer: all(unit in unused for unit in layer.units)):
        names = tuple(layer.name for layer in layers)
        if is_unused:
            yield names, cell.box.x + each * (before + len(names) / 2)
        before += len(names)


def _cross(name: Key, x: float, y: float) -> Picture:
    return {
        (*name, slope): Line(((x - _ARM, y - slope * _ARM), (x + _ARM, y + slope * _ARM)), theme.TEXT, 3, z=1)
        for slope in (1, -1)
    }
