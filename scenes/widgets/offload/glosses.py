"""Brackets over the model's strip, which say what its stretches are for."""

from itertools import dropwhile, groupby
from typing import NamedTuple

from scenes.widgets import theme
from scenes.widgets.offload.cells import Cell
from scenes.widgets.shapes import Label, Line, Picture
from scenes.widgets.theme import Type
from scenes.widgets.typesetting import first_fitting
from simulator.trace.quantities import counted


class Gloss(NamedTuple):
    cells: list[Cell]
    text: str = ""
    align: float = 0.5


def encoder_of(cells: list[Cell]) -> list[Cell]:
    return max((list(run) for encodes, run in groupby(cells, key=_encodes) if encodes), key=len)


def halves(cells: list[Cell], first_pass_only: set[str]) -> list[Gloss]:
    """The encoder, and the decoder if that is one stretch after it. What joins them runs once, and is neither."""
    encoder = encoder_of(cells)
    after = cells[cells.index(encoder[-1]) + 1 :]
    decoder = list(dropwhile(lambda cell: first_pass_only.issuperset(cell.layers[0].units), after))
    glosses = [_fitted(encoder, "encoder", "runs once")]
    if decoder and not any(map(_encodes, after)):
        glosses.append(_fitted(decoder, "decoder", "runs for every token"))
    return glosses


def thirds(cells: list[Cell]) -> list[Gloss]:
    """For a text model with named layers at either end."""
    runs = [list(run) for _, run in groupby(cells, key=lambda cell: cell.layers[0].number is None)]
    if len(runs) != 3 or runs[0][0].layers[0].number is not None:
        return []
    stacked = counted(sum(len(cell.layers) for cell in runs[1]), "numbered layer")
    return [Gloss(runs[0], "read the text", 0), Gloss(runs[1], stacked), Gloss(runs[2], "score tokens", 1)]


def brackets(glosses: list[Gloss], y: float) -> Picture:
    picture: Picture = {}
    for index, (run, text, align) in enumerate(glosses):
        left, right = run[0].box.x, run[-1].box.right
        picture["gloss", index] = Line(((left, y + 10), (left, y), (right, y), (right, y + 10)), theme.FAINT)
        if text:
            x = left + (right - left) * align
            picture["gloss", index, "label"] = Label(text, x, y - 28, Type.LABEL, theme.MUTED, align)
    return picture


def _encodes(cell: Cell) -> bool:
    return cell.layers[0].part == "encoder"


def _fitted(run: list[Cell], name: str, does: str) -> Gloss:
    return Gloss(run, first_fitting([f"{name}: {does}", name], run[-1].box.right - run[0].box.x, Type.LABEL) or "")
