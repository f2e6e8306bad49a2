"""The table, enlarged and coloured by how often its rows travelled, beside the rows that did so most."""

import math
from collections import Counter
from dataclasses import replace

from scenes.storyboards.paging import Cast, Scene
from scenes.widgets import theme
from scenes.widgets.curves import bend
from scenes.widgets.key import Meaning, figure, key
from scenes.widgets.paging.gpu import INSIDE, PANEL
from scenes.widgets.paging.grids import TOP, Grids
from scenes.widgets.shapes import Box, Label, Line, Picture, dimmed, ring
from scenes.widgets.theme import LEFT, Type
from scenes.widgets.typesetting import shortened
from simulator.trace.pages import Pages
from simulator.trace.quantities import counted, format_bytes

_LEVELS = 24
_NAME_ROOM, _COUNT_ROOM = 170, 100
_RANKED, _POINTED_AT = 8, 2


class Heat:
    def __init__(self, cast: Cast) -> None:
        self._cast, self._grids = cast, Grids([cast.table])
        self._hottest_cell = max(self._by_cell(cast.final.touches).values(), default=1)
        self._hottest = [row for row, _ in cast.final.touches.most_common(_RANKED)]
        self._colors = [theme.mix(theme.PANEL, theme.TRANSIT, level / _LEVELS) for level in range(_LEVELS + 1)]
        self._still = self._grids.ground(cast.table, theme.PANEL) | self._grids.note(
            f"enlarged · each cell is {counted(self._grids.rows_per_cell, 'row')}", cast.table
        )

    def draw(self, pages: Pages, scene: Scene) -> Picture:
        cells = {
            cell: self._colors[math.ceil(_LEVELS * (count / self._hottest_cell) ** 0.8)]
            for cell, count in self._by_cell(pages.touches).items()
        }
        picture = {
            **self._still,
            **self._grids.painted(self._cast.table, cells),
            **self._ranking(pages, pointing=scene is Scene.HOTTEST),
            **figure("steps", f"{pages.steps:,}", "steps", LEFT, 156),
            **figure("in", format_bytes(pages.bytes_in), "copied to the GPU", LEFT + 260, 156),
            **figure("out", format_bytes(pages.bytes_out), "written back", LEFT + 560, 156),
        }
        if scene is Scene.REACH:
            return dimmed(picture) | self._reach(pages) | key([Meaning("copied at least once", theme.TRANSIT)])
        return picture | key([Meaning("copied rarely", self._colors[2]), Meaning("copied most often", theme.TRANSIT)])

    def _reach(self, pages: Pages) -> Picture:
        """A cell lights for any of its rows, so the rows themselves are counted here."""
        rows, touched = self._cast.table.rows, len(pages.touches)
        whole = Box(PANEL.x, 136, PANEL.width, 40, theme.PANEL, theme.OUTLINE, radius=4)
        y = whole.bottom + 29
        return {
            ("reach",): whole,
            ("reach", "touched"): replace(whole, width=whole.width * touched / rows, fill=theme.TRANSIT, stroke=None),
            ("reach", "touched", "label"): Label(f"{counted(touched, 'row')} travelled", whole.x, y, Type.LABEL),
            ("reach", "never"): Label(f"{rows - touched:,} never did", whole.right, y, Type.LABEL, align=1),
        }

    def _by_cell(self, counts: Counter[int]) -> dict[int, int]:
        cells, per_cell = dict[int, int](), self._grids.rows_per_cell
        for row, count in counts.items():
            cells[row // per_cell] = cells.get(row // per_cell, 0) + count
        return cells

    def _ranking(self, pages: Pages, pointing: bool) -> Picture:
        cast, scale = self._cast, (INSIDE.width - _NAME_ROOM - _COUNT_ROOM) / self._cast.final.steps
        picture: Picture = {
            ("ranking",): PANEL,
            ("ranking", "name"): Label("Steps that needed the row", INSIDE.x, TOP + 36, Type.HEADING, bold=True),
        }
        for index, row in enumerate(self._hottest):
            count, name = pages.touches[row], shortened(cast.label(row), _NAME_ROOM - 12, Type.LABEL)
            bar = picture["hot", row] = Box(
                INSIDE.x + _NAME_ROOM, TOP + 84 + index * 55, count * scale, 38, theme.TRANSIT, radius=4
            )
            picture["hot", row, "name"] = Label(name, INSIDE.x, bar.centre[1], Type.LABEL)
            picture["hot", row, "count"] = Label(f"{count:,}", bar.right + 12, bar.centre[1], color=theme.MUTED)
            if pointing and index < _POINTED_AT:
                cell = self._grids.cell(cast.table, row)
                picture["hot", row, "cell"] = ring(cell, theme.TEXT)
                picture["hot", row, "link"] = Line(
                    bend((INSIDE.x - 10, bar.centre[1]), (cell.right, cell.centre[1])), theme.TEXT, z=2
                )
        return picture
