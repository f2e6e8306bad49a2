"""Composes the paging lesson's picture for any moment of any beat, from the replay."""

from collections.abc import Iterator

from scenes.storyboards.beats import Beat
from scenes.storyboards.paging import Cast, Scene, Shot, paging_storyboard
from scenes.widgets import theme
from scenes.widgets.curves import bend, part_of
from scenes.widgets.key import Meaning, headline, key, row_title
from scenes.widgets.paging.batch import rows_reached, words
from scenes.widgets.paging.gpu import PANEL, Gpu
from scenes.widgets.paging.grids import Grids
from scenes.widgets.paging.heat import Heat
from scenes.widgets.shapes import Box, Label, Line, Picture, dimmed, ease, faded, ring
from scenes.widgets.theme import LEFT, RIGHT, Color, Type
from scenes.widgets.timeline import speed
from simulator.trace.events import Matrix
from simulator.trace.pages import Pages
from simulator.trace.quantities import counted, format_bytes, format_fine_share
from simulator.trace.replay import Replay
from simulator.trace.trace import Run

NEEDED, OUT_OF_DATE, WRITTEN = theme.RESIDENT, theme.PINK, theme.COMPUTING


class PagingStage:
    def __init__(self, run: Run) -> None:
        self.cast = cast = Cast(run)
        self.storyboard = paging_storyboard(cast)
        self.grids = Grids([matrix for matrix in (cast.table, cast.state) if matrix])
        self.gpu, self._heat = Gpu(cast, self.grids), Heat(cast)
        self._replay = Replay(run)

    def draw(self, beat: Beat[Shot], elapsed: float) -> Picture:
        shot, progress, cast = beat.shot, beat.progress(elapsed), self.cast
        scene = shot.scene
        # A move is drawn from the state before it, and ends in the state after it.
        pages = self._replay.at(shot.time(progress if scene is Scene.HEAT else float(progress >= 1))).pages
        if scene >= Scene.TRAFFIC:
            return self._verdict(scene, pages, progress)
        if scene >= Scene.HEAT:
            return self._heat.draw(pages, scene) | speed(shot.slowdown, shot.lapse)
        matrices = self.grids.matrices[: 1 if scene is Scene.TABLE else 2]
        note = f"{cast.home} · each cell is {counted(self.grids.rows_per_cell, 'row')}"
        if scene >= Scene.LIT and self.grids.rows_per_cell > 1:
            shared = self.grids.rows_per_mark
            note += f" · a stripe is {'one row' if shared == 1 else f'any of {shared:,}'}"
        picture = self.grids.note(note, matrices[-1]) | key(list(self._meanings(scene)))
        for matrix in matrices:
            aside = matrix is cast.state and Scene.WORDS <= scene < Scene.STATE_IN
            picture |= self.grids.ground(matrix, theme.DIMMED if aside else theme.STORED)
            picture |= self.grids.marked(matrix, self._colors(matrix, scene, pages, progress))
            if stale := len(pages.changed[matrix.name]):
                y = self.grids.frames[matrix.name].y + 90
                picture["stale", matrix.name] = Label(f"{stale:,} out of date", theme.MARGIN, y, color=OUT_OF_DATE)
            if scene < Scene.GPU:
                picture |= self._one_row(matrix, progress if matrix is matrices[-1] else 1.0)
        if scene >= Scene.GPU:
            picture |= self.gpu.draw(scene, pages, progress)
        if scene >= Scene.WORDS:
            picture |= words(cast, self.grids, scene, progress)
        return picture

    def _meanings(self, scene: Scene) -> Iterator[Meaning]:
        yield Meaning(self.cast.home, theme.STORED)
        if scene >= Scene.LIT:
            yield Meaning("needed now", theme.RESIDENT)
        if scene >= Scene.ROWS_IN:
            yield Meaning("being copied", theme.TRANSIT)
        if scene >= Scene.UPDATE and self.cast.update:
            yield Meaning("changed", theme.COMPUTING)
            yield Meaning("out of date", OUT_OF_DATE)

    def _colors(self, matrix: Matrix, scene: Scene, pages: Pages, progress: float) -> dict[int, Color]:
        cast = self.cast
        if scene < Scene.LIT or (matrix is cast.state and scene < Scene.STATE_IN):
            return {}
        rows = rows_reached(cast, progress) if scene is Scene.LIT else cast.counts
        colors = {row: NEEDED for row in rows if matrix is cast.table}
        if cast.update and matrix.name in cast.update.matrices and scene >= Scene.STATE_IN:
            color = OUT_OF_DATE if pages.changed[matrix.name] else WRITTEN if scene > Scene.UPDATE else NEEDED
            colors |= dict.fromkeys(cast.update.rows, color)
        return colors

    def _one_row(self, matrix: Matrix, arrival: float) -> Picture:
        """One row, magnified, as long as its bytes."""
        cast, row = self.cast, self.cast.rows[0]
        cell, widest = self.grids.mark(matrix, row), max(each.row_bytes for each in self.grids.matrices)
        bar = Box(
            PANEL.x,
            self.grids.frames[matrix.name].centre[1] - 12,
            PANEL.width * matrix.row_bytes / widest,
            48,
            theme.STORED,
            radius=4,
        )
        text = f"its state: {format_bytes(matrix.row_bytes)}"
        if matrix is cast.table:
            numbers = f"{counted(dim, 'number')}, " if (dim := cast.run.setting("dim", int)) else ""
            whose = f"the row of “{cast.label(row)}”" if matrix.labels else f"row {row:,}"
            text = f"{whose}: {numbers}{format_bytes(matrix.row_bytes)}"
        way = bend((cell.right, cell.centre[1]), (bar.x - 6, bar.centre[1]))
        magnified: Picture = {
            ("one row", matrix.name): bar,
            ("one row", matrix.name, "label"): Label(text, bar.x, bar.y - 26, Type.LABEL),
        }
        link: Picture = {
            ("one row", matrix.name, "cell"): ring(cell, theme.TEXT, 2),
            ("one row", matrix.name, "link"): Line(part_of(way, ease(arrival * 1.5)), theme.TEXT, z=2),
        }
        return faded(link, ease(arrival * 4)) | faded(magnified, ease(arrival * 3 - 2))

    def _verdict(self, scene: Scene, pages: Pages, arrival: float) -> Picture:
        steps = max(1, pages.steps)
        figures = [
            ("share", format_fine_share(pages.share_touched), "of the rows in an average step", theme.RESIDENT),
            ("per step", format_bytes(pages.bytes_in / steps), "copied to the GPU per step", theme.TRANSIT),
            ("back", format_bytes(pages.bytes_out / steps), "written back per step", theme.TRANSIT),
        ]
        if scene is Scene.TRAFFIC:
            return headline(figures[1:], 470, arrival)
        picture = headline(figures, 262)
        picture |= dimmed({name: shape for name, shape in picture.items() if name[1] != "share"})
        for name, title, size, color, y in (
            ("whole", "Table + state" if self.cast.state else "Table", pages.total, theme.STORED, 520),
            ("peak", "On the GPU", pages.peak, theme.RESIDENT, 660),
        ):
            picture |= row_title(name, title, "at most " * (name == "peak") + format_bytes(size), y + 45)
            picture["verdict", name] = Box(
                LEFT, y, (RIGHT - LEFT) * size / pages.total * ease(arrival), 90, color, radius=4
            )
        return picture
