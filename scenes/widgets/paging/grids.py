"""A table and its state as grids of cells. Area is bytes, on one scale."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from scenes.widgets import theme
from scenes.widgets.key import row_title
from scenes.widgets.shapes import Box, Label, Line, Picture
from scenes.widgets.theme import LEFT, Color
from simulator.trace.events import Matrix
from simulator.trace.quantities import format_bytes

WIDTH, TOP, HEIGHT, GAP = 740, 262, 540, 26
_MOST_COLUMNS, _MOST_LINES = 26, 12
_NARROWEST_MARK = 2.5


class Grids:
    """The first matrix is the table. Together they fill the left of the frame."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self.matrices, self._rows = matrices, matrices[0].rows
        self.rows_per_cell = -(-self._rows // (_MOST_COLUMNS * _MOST_LINES))
        cells = -(-self._rows // self.rows_per_cell)
        self._columns = min(_MOST_COLUMNS, cells, math.ceil(math.sqrt(4 * cells)))
        self._lines = -(-cells // self._columns)
        marks_per_cell = int(WIDTH / self._columns / _NARROWEST_MARK)
        self.rows_per_mark = -(-self.rows_per_cell // marks_per_cell)
        self._rows_per_line = self._columns * self.rows_per_cell
        room, row_bytes = HEIGHT - GAP * (len(matrices) - 1), sum(matrix.row_bytes for matrix in matrices)
        self.area_per_byte = WIDTH * room / (self._lines * self._rows_per_line * row_bytes)
        self.frames: dict[str, Box] = {}
        top = float(TOP)
        for matrix in matrices:
            self.frames[matrix.name] = Box(LEFT, top, WIDTH, room * matrix.row_bytes / row_bytes)
            top = self.frames[matrix.name].bottom + GAP
        self._cells = {matrix.name: [self._cell(matrix, index) for index in range(cells)] for matrix in matrices}

    def cell(self, matrix: Matrix, row: int) -> Box:
        return self._cells[matrix.name][row // self.rows_per_cell]

    def mark(self, matrix: Matrix, row: int) -> Box:
        """The row's own strip of its cell. Where that would be too thin to see, neighbours share one."""
        cell, start = self.cell(matrix, row), self.first_of_mark(row) % self.rows_per_cell
        each = WIDTH / self._columns / self.rows_per_cell
        return replace(cell, x=cell.x + start * each, width=min(self.rows_per_mark * each, cell.width - start * each))

    def first_of_mark(self, row: int) -> int:
        return row - row % self.rows_per_cell % self.rows_per_mark

    def ground(self, matrix: Matrix, color: Color) -> Picture:
        """The matrix with no cell picked out. Its last line may be short."""
        frame, last = self.frames[matrix.name], self._cells[matrix.name][-1]
        title = "Table" if matrix is self.matrices[0] else "State"
        picture = row_title(matrix.name, title, format_bytes(matrix.rows * matrix.row_bytes), frame.y + 36)
        if self._lines > 1:
            picture["matrix", matrix.name] = Box(LEFT, frame.y, WIDTH, last.y - frame.y, color, radius=0, z=-1)
        picture["matrix", matrix.name, "last"] = Box(
            LEFT, last.y, last.right - LEFT, last.height, color, radius=0, z=-1
        )
        for line in range(1, self._lines):
            y = frame.y + line * last.height
            picture["grid", matrix.name, "line", line] = Line(((LEFT, y), (frame.right, y)), theme.BACKGROUND, 1.5)
        for column in range(1, self._columns):
            x = LEFT + column * WIDTH / self._columns
            picture["grid", matrix.name, "column", column] = Line(
                ((x, frame.y), (x, frame.bottom)), theme.BACKGROUND, 1.5
            )
        return picture

    def painted(self, matrix: Matrix, cells: Mapping[int, Color]) -> Picture:
        return {
            ("cell", matrix.name, index): _inset(self._cells[matrix.name][index], color, None)
            for index, color in cells.items()
        }

    def marked(self, matrix: Matrix, rows: Mapping[int, Color]) -> Picture:
        marks = {self.first_of_mark(row): color for row, color in rows.items()}
        # The outline has the hue's stronger shade, which a thin mark needs on a light ground.
        return {
            ("mark", matrix.name, row): _inset(self.mark(matrix, row), color, color) for row, color in marks.items()
        }

    def note(self, text: str, under: Matrix) -> Picture:
        return {("grid", "note"): Label(text, LEFT, self.frames[under.name].bottom + 26, color=theme.MUTED)}

    def _cell(self, matrix: Matrix, index: int) -> Box:
        frame, (line, column) = self.frames[matrix.name], divmod(index, self._columns)
        width, height = WIDTH / self._columns, frame.height / self._lines
        whole = Box(LEFT + column * width, frame.y + line * height, width, height, radius=0)
        return replace(whole, width=width * min(1, self._rows / self.rows_per_cell - index))


def _inset(box: Box, fill: Color, stroke: Color | None) -> Box:
    inset = min(0.75, box.width / 4, box.height / 4)
    return Box(box.x + inset, box.y + inset, box.width - 2 * inset, box.height - 2 * inset, fill, stroke, 1.5, 0, z=1)
