"""How the model's layers are grouped into the cells of its strip, and where those stand."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import groupby

from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.naming import Layer
from scenes.widgets.shapes import Box
from scenes.widgets.theme import LEFT, RIGHT, Type
from scenes.widgets.typesetting import width_of

TOP, HEIGHT = 140, 56
RAIL_Y = TOP + HEIGHT + 18  # the line that the input travels along
_NAME_PADDING, _NUMBER_PADDING = 26, 12
_WIDEST_NUMBERED = 200
_MOST_FOR_NAMES = 0.85  # of the strip


@dataclass(frozen=True)
class Cell:
    layers: list[Layer]
    box: Box

    @property
    def label(self) -> str:
        first, last = self.layers[0], self.layers[-1]
        return first.label if first is last else f"{first.label}–{last.label}"

    @property
    def has_label(self) -> bool:
        return width_of(self.label, Type.SMALL) + 4 <= self.box.width


def cells_of(cast: Cast) -> list[Cell]:
    """Residents keep to cells of their own, unless they are spread so finely that the numbers would not fit."""
    by_home = _finest(cast, by_home=True)
    return by_home if _is_legible(by_home) else _finest(cast, by_home=False)


def _is_legible(cells: list[Cell]) -> bool:
    return all(cell.has_label for cell in cells if cell.layers[0].number is not None)


def _finest(cast: Cast, by_home: bool) -> list[Cell]:
    per_cell = 1
    while (cells := _cells(cast, per_cell, by_home)) is None:
        per_cell += max(1, per_cell // 8)
    return cells


def _cells(cast: Cast, per_cell: int, by_home: bool) -> list[Cell] | None:
    """The strip with up to `per_cell` like layers in a cell, or None if the labels would not fit."""

    def kind(index: int, layer: Layer) -> Hashable:
        resident = by_home and all(cast.homes.get(unit) == "gpu" for unit in layer.units)
        return index if layer.number is None else (index - layer.number, resident, layer.part)

    groups: list[list[Layer]] = []
    likeness = groupby(enumerate(cast.layers), key=lambda item: kind(*item))
    for _, alike in likeness:
        run = [layer for _, layer in alike]
        count = -(-len(run) // per_cell)
        groups += [run[len(run) * i // count : len(run) * (i + 1) // count] for i in range(count)]
    labels = [Cell(group, Box(0, 0, 0, 0)).label for group in groups]
    gap = min(10.0, 170 / len(groups))
    named = {
        i: width_of(labels[i], Type.SMALL) + _NAME_PADDING for i, group in enumerate(groups) if group[0].number is None
    }
    squeeze = min(1.0, _MOST_FOR_NAMES * (RIGHT - LEFT) / max(1.0, sum(named.values())))
    named = {i: width * squeeze for i, width in named.items()}
    numbered = [width_of(label, Type.SMALL) + _NUMBER_PADDING for i, label in enumerate(labels) if i not in named]
    spare = RIGHT - LEFT - gap * (len(groups) - 1) - sum(named.values())
    each = min(_WIDEST_NUMBERED, spare / max(1, len(numbered)))
    if each < max(numbered, default=0) and per_cell < len(cast.layers):
        return None
    cells, x = [], float(LEFT)
    for index, group in enumerate(groups):
        cells.append(Cell(group, Box(x, TOP, named.get(index, each), HEIGHT)))
        x = cells[-1].box.right + gap
    return cells
