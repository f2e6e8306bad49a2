"""The table and its state as grids of cells, and the GPU's share beside them. Area is bytes, on one scale."""

import math
from collections.abc import Mapping

from scenes.storyboards.paging import Cast
from scenes.widgets import theme
from scenes.widgets.key import row_title
from scenes.widgets.shapes import Box, Label, Line, Picture
from scenes.widgets.theme import LEFT, Color
from simulator.trace.events import Matrix
from simulator.trace.quantities import counted, format_bytes

WIDTH, TOP, HEIGHT, GAP = 740, 262, 540, 26
_MOST_COLUMNS, _MOST_LINES = 37, 9
_TRUE_SIZE_ROOM = 72


class Grids:
    def __init__(self, cast: Cast) -> None:
        self._cast = cast
        self.matrices = [matrix for matrix in (cast.table, cast.state) if matrix]
        self.area_per_byte = WIDTH * (HEIGHT - GAP * (len(self.matrices) - 1)) / cast.final.total
        self.rows_per_cell = -(-cast.table.rows // (_MOST_COLUMNS * _MOST_LINES))
        self.cells = -(-cast.table.rows // self.rows_per_cell)
        self._columns = min(_MOST_COLUMNS, math.ceil(math.sqrt(4 * self.cells)))
        self._lines = -(-self.cells // self._columns)
        self.frames: dict[str, Box] = {}
        top = float(TOP)
        for matrix in self.matrices:
            self.frames[matrix.name] = Box(
                LEFT, top, WIDTH, matrix.rows * matrix.row_bytes * self.area_per_byte / WIDTH
            )
            top = self.frames[matrix.name].bottom + GAP

    def cell(self, matrix: Matrix, row: int) -> Box:
        """The last line may have fewer cells, which are then wider, so that the grid fills its true area."""
        frame, (line, column) = self.frames[matrix.name], divmod(row // self.rows_per_cell, self._columns)
        width, height = WIDTH / min(self._columns, self.cells - line * self._columns), frame.height / self._lines
        return Box(frame.x + column * width, frame.y + line * height, width, height, radius=0)

    def draw(self, matrix: Matrix, colors: Mapping[int, Color], ground: Color) -> Picture:
        """`colors` is by cell."""
        frame, is_table = self.frames[matrix.name], matrix is self._cast.table
        picture = row_title(
            matrix.name, "Table" if is_table else "State", format_bytes(matrix.rows * matrix.row_bytes), frame.y + 36
        )
        picture["matrix", matrix.name] = Box(frame.x, frame.y, frame.width, frame.height, ground, radius=0, z=-1)
        for index, color in colors.items():
            box = self.cell(matrix, index * self.rows_per_cell)
            picture["cell", matrix.name, index] = Box(box.x, box.y, box.width, box.height, color, radius=0)
        for line in range(self._lines):
            y, count = (
                frame.y + line * frame.height / self._lines,
                min(self._columns, self.cells - line * self._columns),
            )
            if line:
                picture["grid", matrix.name, line] = Line(((frame.x, y), (frame.right, y)), theme.BACKGROUND, 1.5, z=1)
            for column in range(1, count) if line in (0, self._lines - 1) else ():
                x, full = frame.x + column * WIDTH / count, frame.height * max(1, self._lines - 1) / self._lines
                end = frame.bottom if line == self._lines - 1 else frame.y + full
                picture["grid", matrix.name, line, column] = Line(((x, y), (x, end)), theme.BACKGROUND, 1.5, z=1)
        if is_table:
            note = (
                f"{self._cast.home} · each cell is {counted(self.rows_per_cell, 'row')}"
                + ", and lights for any of them" * (self.rows_per_cell > 1)
            )
            picture["grid", "note"] = Label(note, LEFT, TOP + HEIGHT + 26, color=theme.MUTED)
        return picture

    def true_size(self, nbytes: int, left: float, top: float, room: float) -> Box:
        """As square as the room allows."""
        area = nbytes * self.area_per_byte
        height = max(
            min(_TRUE_SIZE_ROOM, math.sqrt(self._cast.final.peak * self.area_per_byte)),
            self._cast.final.peak * self.area_per_byte / room,
            1e-9,
        )
        return Box(left, top, area / height, height, radius=0)
