"""A few of the batch's words: each pointing at its row, and repeats merging."""

import math
from dataclasses import replace

from scenes.storyboards.paging import Cast, Scene
from scenes.widgets import theme
from scenes.widgets.curves import part_of, swoop
from scenes.widgets.key import row_title
from scenes.widgets.paging.grids import Grids
from scenes.widgets.shapes import Box, Label, Line, Picture, ease, faded, lerp, turn
from scenes.widgets.theme import LEFT, Type
from scenes.widgets.typesetting import shortened, width_of
from simulator.trace.quantities import counted

_TOP, _HEIGHT, _GAP = 134, 54, 12


def rows_reached(cast: Cast, progress: float) -> list[int]:
    """Those whose link has arrived."""
    return [row for index, row in enumerate(cast.words) if turn(progress, index, len(cast.words)) >= 1]


def words(cast: Cast, grids: Grids, scene: Scene, progress: float) -> Picture:
    picture = row_title("batch", "Batch", counted(cast.counts.total(), cast.noun), _TOP + _HEIGHT / 2)
    merged = ease(progress) if scene is Scene.MERGED else float(scene > Scene.MERGED)
    before, after = _boxes(cast, cast.words), dict(zip(cast.rows, _boxes(cast, cast.rows), strict=True))
    for index, (row, start) in enumerate(zip(cast.words, before, strict=True)):
        repeat = cast.words.index(row) < index
        box = replace(
            start, x=lerp(start.x, after[row].x, merged), y=start.y + 40 * repeat * math.sin(math.pi * merged)
        )
        name = ("flying" if 0 < merged < 1 else "word", index)
        text = shortened(cast.label(row), box.width - 12, Type.LABEL, bold=True)
        chip: Picture = {
            name: box,
            (*name, "label"): Label(text, *box.centre, Type.LABEL, theme.BACKGROUND, 0.5, bold=True, z=box.z + 1),
        }
        reach = ease(turn(progress, index, len(cast.words))) if scene is Scene.LIT else float(scene is Scene.MERGED)
        if reach:
            way = swoop((box.centre[0], box.bottom + 2), grids.mark(cast.table, row).centre)
            chip["link", index] = Line(part_of(way, reach), theme.TEXT, 2, z=2)
        picture |= faded(chip, 1 - ease(merged * 5 - 4) if repeat else 1)
    if len(cast.counts) > len(cast.rows) or (cast.counts.total() > len(cast.words) and not merged):
        right = lerp(before[-1].right, after[cast.rows[-1]].right, merged)
        picture["word", "more"] = Label("…", right + 16, _TOP + _HEIGHT / 2 - 6, Type.HEADING, theme.MUTED)
    return picture


def _boxes(cast: Cast, rows: list[int]) -> list[Box]:
    boxes, x = [], float(LEFT)
    for row in rows:
        width = min(174, max(76, width_of(cast.label(row), Type.LABEL, bold=True) + 36))
        boxes.append(Box(x, _TOP, width, _HEIGHT, theme.TEXT, radius=10, z=6))
        x += width + _GAP
    return boxes
