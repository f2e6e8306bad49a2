"""The GPU beside the table: what it holds on the table's scale, and a few of those rows magnified."""

import math
from dataclasses import replace

from scenes.storyboards.paging import Cast, Scene
from scenes.widgets import theme
from scenes.widgets.paging.grids import HEIGHT, TOP, Grids
from scenes.widgets.shapes import Box, Key, Label, Picture, ease, faded, in_flight, turn
from scenes.widgets.theme import RIGHT, Type
from scenes.widgets.typesetting import shortened
from simulator.trace.events import Matrix
from simulator.trace.pages import Pages
from simulator.trace.quantities import format_bytes

PANEL = Box(1130, TOP, RIGHT - 1130, HEIGHT, theme.PANEL, theme.OUTLINE, radius=12, z=-1)
INSIDE = Box(PANEL.x + 24, TOP, PANEL.width - 48, HEIGHT)
_TRUE_SIZE_TOP, _TRUE_SIZE_ROOM = TOP + 68, 72
_SHELF_TOPS = (TOP + 196, TOP + 336)
_CHIP_HEIGHT, _TALLEST_CHIP, _CHIP_GAP = 40, 86, 8
_ARRIVALS = (Scene.ROWS_IN, Scene.STATE_IN)


class Gpu:
    def __init__(self, cast: Cast, grids: Grids) -> None:
        self._cast, self._grids = cast, grids
        peak = cast.final.peak * grids.area_per_byte
        self._true_height = max(min(_TRUE_SIZE_ROOM, math.sqrt(peak)), peak / INSIDE.width, 1e-9)
        # The magnified rows would hide a true-size picture that is too tall.
        self.magnified = cast.rows if self._true_height <= _TRUE_SIZE_ROOM else []
        self._columns = max(3, -(-len(cast.rows) // 2))

    def draw(self, scene: Scene, pages: Pages, progress: float) -> Picture:
        picture: Picture = {
            ("gpu",): PANEL,
            ("gpu", "name"): Label("GPU", INSIDE.x, TOP + 36, Type.HEADING, bold=True),
            ("gpu", "held"): Label(f"holds {format_bytes(pages.held)}", INSIDE.right, TOP + 38, Type.LABEL, align=1),
        }
        if scene < Scene.ROWS_IN:
            return picture | {("gpu", "unknown"): Label("?", *PANEL.centre, Type.HERO, theme.FAINT, 0.5, bold=True)}
        changed = bool(self._cast.update) * (ease(progress) if scene is Scene.UPDATE else float(scene > Scene.UPDATE))
        held = self._true_size(pages, changed)
        for index, matrix in enumerate(self._grids.matrices if self.magnified else ()):
            if pages.resident[matrix.name]:
                held |= self._shelf(index, matrix, pages, changed)
        picture |= faded(held, 1 - ease(progress) if scene is Scene.DROP else 1)
        return picture | self._flights(scene, progress) if 0 < progress < 1 else picture

    def _true_size(self, pages: Pages, changed: float) -> Picture:
        if not pages.held:
            return {}
        width = pages.held * self._grids.area_per_byte / self._true_height
        box = Box(
            INSIDE.x,
            _TRUE_SIZE_TOP,
            width,
            self._true_height,
            theme.mix(theme.RESIDENT, theme.COMPUTING, changed),
            radius=0,
        )
        picture: Picture = {("true size",): box}
        if box.right < INSIDE.right - 400:
            y = box.y + max(12, min(box.height, _TRUE_SIZE_ROOM) / 2)
            picture["true size", "label"] = Label("← all it holds, at true size", box.right + 14, y, color=theme.MUTED)
        return picture

    def _shelf(self, index: int, matrix: Matrix, pages: Pages, changed: float) -> Picture:
        cast, shown = self._cast, len(self.magnified)
        some = f"{shown} of the {len(cast.counts):,} rows" if len(cast.counts) > shown else "The rows"
        heading = "Their state" if index else f"{some}, magnified"
        picture: Picture = {
            ("shelf", matrix.name): Label(heading, INSIDE.x, _SHELF_TOPS[index] - 22, color=theme.MUTED)
        }
        for row in (row for row in self.magnified if row in pages.resident[matrix.name]):
            color = theme.mix(theme.RESIDENT, theme.COMPUTING, changed * self._is_updated(matrix, row))
            picture |= self._chip(("held", matrix.name, row), row, replace(self._seat(index, row), fill=color, z=6))
        return picture

    def _flights(self, scene: Scene, progress: float) -> Picture:
        """The farthest seat fills first, so that no chip flies over another."""
        order = sorted(self.magnified, key=lambda row: -self._seat(0, row).x)
        back = scene is Scene.WRITE_BACK
        moves = [
            (index, matrix, row)
            for index, matrix in enumerate(self._grids.matrices)
            for row in (order[::-1] if back else order)
            if (back or scene is _ARRIVALS[index]) and (scene is Scene.ROWS_IN or self._is_updated(matrix, row))
        ]
        picture: Picture = {}
        for number, (index, matrix, row) in enumerate(moves):
            if share := turn(progress, number, len(moves), 0.4 if back else 0.55):
                seat = replace(self._seat(index, row), fill=theme.TRANSIT, z=10 + 2 * number)
                box = in_flight(self._grids.mark(matrix, row), seat, 1 - share if back else share)
                name = ("flying", matrix.name, row)
                picture |= self._chip(name, row, box) if box.width > 0.9 * seat.width else {name: box}
        return picture

    def _is_updated(self, matrix: Matrix, row: int) -> bool:
        update = self._cast.update
        return update is not None and matrix.name in update.matrices and row in update.rows

    def _seat(self, index: int, row: int) -> Box:
        ratio = self._grids.matrices[index].row_bytes / self._cast.table.row_bytes
        width, height = (INSIDE.width + _CHIP_GAP) / self._columns, min(_TALLEST_CHIP, _CHIP_HEIGHT * max(1, ratio))
        line, column = divmod(self.magnified.index(row), self._columns)
        return Box(
            INSIDE.x + column * width,
            _SHELF_TOPS[index] + line * (height + _CHIP_GAP),
            width - _CHIP_GAP,
            height,
            radius=4,
        )

    def _chip(self, name: Key, row: int, box: Box) -> Picture:
        text = shortened(self._cast.label(row), self._seat(0, row).width - 12, Type.SMALL, bold=True)
        return {
            name: box,
            (*name, "label"): Label(text, *box.centre, color=theme.INK, align=0.5, bold=True, z=box.z + 1),
        }
