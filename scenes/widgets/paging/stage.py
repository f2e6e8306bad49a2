"""Composes the paging lesson's picture for any moment of any beat, from the replay."""

import math
from collections import Counter
from dataclasses import replace

from scenes.storyboards.beats import Beat
from scenes.storyboards.paging import Cast, Scene, Shot, paging_storyboard
from scenes.widgets import theme
from scenes.widgets.key import Meaning, figure, headline, key, row_title
from scenes.widgets.paging.grids import HEIGHT, TOP, Grids
from scenes.widgets.shapes import Box, Label, Line, Picture, ease, faded, swoop
from scenes.widgets.theme import LEFT, RIGHT, Color, Type
from scenes.widgets.timeline import speed
from scenes.widgets.typesetting import shortened, width_of
from simulator.trace.events import Matrix
from simulator.trace.pages import Pages
from simulator.trace.quantities import counted, format_bytes, format_fine_share
from simulator.trace.replay import Replay
from simulator.trace.trace import Run

_WORDS_TOP, _WORD_HEIGHT, _WORD_GAP = 134, 54, 12
_PANEL = Box(1130, TOP, RIGHT - 1130, HEIGHT, theme.PANEL, theme.OUTLINE, radius=12, z=-1)
_INSET, _NAME_ROOM, _LIST_TOP, _PITCH = 24, 170, TOP + 196, 38
_BARS_LEFT = _PANEL.x + _INSET + _NAME_ROOM
_BARS_ROOM = _PANEL.right - _INSET - _BARS_LEFT
_HEAT_LEVELS = 24


class PagingStage:
    def __init__(self, run: Run) -> None:
        self.cast = cast = Cast(run)
        self.storyboard = paging_storyboard(cast)
        self.grids = Grids(cast)
        self._replay = Replay(run)
        self._hottest_cell = max(self._by_cell(cast.final.touches).values(), default=1)
        self._hottest = [row for row, _ in cast.final.touches.most_common(8)]
        # The rows in the panel are magnified; they would hide a true-size picture that is too tall.
        self._magnifies = self.grids.true_size(0, 0, 0, _PANEL.width - 2 * _INSET).height <= 80

    def draw(self, beat: Beat[Shot], elapsed: float) -> Picture:
        shot, progress, cast = beat.shot, beat.progress(elapsed), self.cast
        scene = shot.scene
        # A move is drawn from the state before it, and ends in the state after it.
        pages = self._replay.at(shot.time(progress if scene is Scene.HEAT else float(progress >= 1))).pages
        if scene is Scene.VERDICT:
            return self._verdict(pages)
        picture: Picture = {}
        for matrix in self.grids.matrices[: 1 if scene is Scene.TABLE else 2]:
            picture |= self.grids.draw(
                matrix, self._colors(matrix, scene, pages), theme.PANEL if scene is Scene.HEAT else theme.STORED
            )
        if scene is Scene.HEAT:
            meanings = [Meaning("never copied", theme.FAINT, "empty"), Meaning("copied most often", theme.TRANSIT)]
            return picture | self._ranking(pages) | speed(shot.slowdown, shot.slowdown is not None) | key(meanings)
        if scene >= Scene.GPU:
            picture |= self._gpu(scene, pages, progress)
        if scene >= Scene.WORDS:
            picture |= self._words(scene, progress)
        meanings = [Meaning(cast.home, theme.STORED)]
        meanings += [Meaning("needed now", theme.RESIDENT)] * (scene >= Scene.LIT) + [
            Meaning("being copied", theme.TRANSIT)
        ] * (scene >= Scene.ROWS_IN)
        meanings += [Meaning("changed", theme.COMPUTING)] * (scene >= Scene.UPDATE and cast.update is not None)
        return picture | key(meanings)

    def _by_cell(self, counts: Counter[int]) -> Counter[int]:
        cells: Counter[int] = Counter()
        for row, count in counts.items():
            cells[row // self.grids.rows_per_cell] += count
        return cells

    def _colors(self, matrix: Matrix, scene: Scene, pages: Pages) -> dict[int, Color]:
        cast, per_cell = self.cast, self.grids.rows_per_cell
        if scene is Scene.HEAT:
            heat = {
                cell: math.ceil(_HEAT_LEVELS * (count / self._hottest_cell) ** 0.9)
                for cell, count in self._by_cell(pages.touches).items()
            }
            return {cell: theme.mix(theme.PANEL, theme.TRANSIT, level / _HEAT_LEVELS) for cell, level in heat.items()}
        if scene < Scene.LIT or (matrix is cast.state and scene < Scene.STATE_IN):
            return {}
        rows = cast.rows if scene is Scene.LIT else cast.counts
        colors = {row // per_cell: theme.RESIDENT for row in rows if matrix is cast.table}
        if cast.update and matrix.name in cast.update.matrices:
            written = scene >= Scene.WRITE_BACK and not pages.changed[matrix.name]
            colors |= {
                row // per_cell: theme.COMPUTING if written else theme.RESIDENT
                for row in cast.update.rows
                if written or matrix is cast.state
            }
        return colors

    def _words(self, scene: Scene, progress: float) -> Picture:
        cast, picture = (
            self.cast,
            row_title(
                "batch", "Batch", counted(self.cast.counts.total(), self.cast.noun), _WORDS_TOP + _WORD_HEIGHT / 2
            ),
        )
        merged = ease(progress) if scene is Scene.MERGED else float(scene > Scene.MERGED)
        before, after = self._word_boxes(cast.words), dict(zip(cast.rows, self._word_boxes(cast.rows), strict=True))
        for index, (row, start) in enumerate(zip(cast.words, before, strict=True)):
            repeat = cast.words.index(row) < index
            box = replace(
                start,
                x=start.x + (after[row].x - start.x) * merged,
                y=start.y + 40 * repeat * math.sin(math.pi * merged),
            )
            name = ("flying" if 0 < merged < 1 else "word", index)
            text = shortened(cast.label(row), box.width - 12, Type.LABEL, bold=True)
            chip: Picture = {
                name: box,
                (*name, "label"): Label(text, *box.centre, Type.LABEL, theme.BACKGROUND, 0.5, bold=True, z=box.z + 1),
            }
            if scene in (Scene.LIT, Scene.MERGED):
                cell = self.grids.cell(cast.table, row)
                link = Line(swoop((box.centre[0], box.bottom + 2), cell.centre), theme.TEXT, 2, z=2)
                chip |= faded({("link", index): link}, ease(progress) if scene is Scene.LIT else 1)
            picture |= faded(chip, 1 - ease(merged * 5 - 4) if repeat else 1)
        if len(cast.counts) > len(cast.rows) or (cast.counts.total() > len(cast.words) and not merged):
            right = before[-1].right + (after[cast.rows[-1]].right - before[-1].right) * merged
            picture["word", "more"] = Label(
                "…", right + 16, _WORDS_TOP + _WORD_HEIGHT / 2 - 6, Type.HEADING, theme.MUTED
            )
        return picture

    def _word_boxes(self, rows: list[int]) -> list[Box]:
        boxes, x = [], float(LEFT)
        for row in rows:
            width = min(174, max(76, width_of(self.cast.label(row), Type.LABEL, bold=True) + 36))
            boxes.append(Box(x, _WORDS_TOP, width, _WORD_HEIGHT, theme.TEXT, radius=10, z=6))
            x += width + _WORD_GAP
        return boxes

    def _gpu(self, scene: Scene, pages: Pages, progress: float) -> Picture:
        cast, left = self.cast, _PANEL.x + _INSET
        picture: Picture = {
            ("gpu",): _PANEL,
            ("gpu", "name"): Label("GPU", left, TOP + 36, Type.HEADING, bold=True),
            ("gpu", "held"): Label(
                f"holds {format_bytes(pages.held)}", _PANEL.right - _INSET, TOP + 38, Type.LABEL, align=1
            ),
        }
        if scene < Scene.ROWS_IN:
            return picture | {("gpu", "unknown"): Label("?", *_PANEL.centre, Type.HERO, theme.FAINT, 0.5, bold=True)}
        leaving = 1 - ease(progress) if scene is Scene.DROP else 1.0
        shown: Picture = {}
        if pages.held:
            true = self.grids.true_size(pages.held, left, TOP + 70, _PANEL.width - 2 * _INSET)
            shown["true size",] = replace(
                true,
                fill=theme.COMPUTING
                if cast.update and pages.bytes_out + len(pages.changed[cast.table.name]) and scene >= Scene.UPDATE
                else theme.RESIDENT,
            )
            if self._magnifies and true.right < _PANEL.right - 330:
                shown["true size", "label"] = Label(
                    "← on the table’s scale", true.right + 14, true.y + max(12, true.height / 2), color=theme.MUTED
                )
        if self._magnifies:
            more = f": {len(cast.rows)} of the {len(cast.counts):,} rows" * (len(cast.counts) > len(cast.rows))
            shown["magnified",] = Label(f"Magnified{more}", left, _LIST_TOP - 22, color=theme.MUTED)
            for index, row in enumerate(cast.rows):
                shown |= self._row(index, row, scene, pages, progress)
        return picture | faded(shown, leaving)

    def _row(self, index: int, row: int, scene: Scene, pages: Pages, progress: float) -> Picture:
        cast, y, x = self.cast, _LIST_TOP + 6 + index * _PITCH, _BARS_LEFT
        picture: Picture = {
            ("slot", row): Label(
                shortened(cast.label(row), _NAME_ROOM - 12, Type.SMALL + 2), _PANEL.x + _INSET, y + 15, Type.SMALL + 2
            )
        }
        share = ease((progress - 0.3 * index / max(1, len(cast.rows) - 1)) / 0.7)
        for matrix, arrives in zip(self.grids.matrices, (Scene.ROWS_IN, Scene.STATE_IN), strict=False):
            box = Box(x, y, (_BARS_ROOM - 8) * matrix.row_bytes * matrix.rows / cast.final.total, 30, radius=4)
            x, home = box.right + 8, self.grids.cell(matrix, row)
            updated = cast.update is not None and matrix.name in cast.update.matrices and row in cast.update.rows
            if row in pages.resident[matrix.name]:
                changed = updated * (ease(progress) if scene is Scene.UPDATE else float(scene > Scene.UPDATE))
                picture["row", matrix.name, row] = replace(
                    box, fill=theme.mix(theme.RESIDENT, theme.COMPUTING, changed)
                )
                if index == 0 and box.width > 70:
                    picture["row", matrix.name, "label"] = Label(
                        "row" if matrix is cast.table else "state", *box.centre, color=theme.INK, align=0.5, bold=True
                    )
            comes = scene is arrives and (matrix is cast.table or updated)
            if progress > 0 and progress < 1 and (comes or (scene is Scene.WRITE_BACK and updated)):
                picture["flying", matrix.name, row] = replace(
                    _between(home, box, share if comes else 1 - share), fill=theme.TRANSIT, z=8
                )
        return picture

    def _ranking(self, pages: Pages) -> Picture:
        cast, left = self.cast, _PANEL.x + _INSET
        picture: Picture = {
            ("ranking",): _PANEL,
            ("ranking", "name"): Label("Steps that needed the row", left, TOP + 36, Type.HEADING, bold=True),
        }
        for index, row in enumerate(self._hottest):
            y, count = TOP + 84 + index * 55, pages.touches[row]
            bar = picture["hot", row] = Box(
                _BARS_LEFT, y, (_BARS_ROOM - 100) * count / cast.final.steps, 38, theme.TRANSIT, radius=4
            )
            picture["hot", row, "name"] = Label(
                shortened(cast.label(row), _NAME_ROOM - 12, Type.LABEL), left, bar.centre[1], Type.LABEL
            )
            picture["hot", row, "count"] = Label(f"{count:,}", bar.right + 12, bar.centre[1], color=theme.MUTED)
        picture |= figure("steps", f"{pages.steps:,}", "steps", LEFT, 156)
        picture |= figure("in", format_bytes(pages.bytes_in), "copied to the GPU", LEFT + 260, 156)
        return picture | figure("out", format_bytes(pages.bytes_out), "written back", LEFT + 560, 156)

    def _verdict(self, pages: Pages) -> Picture:
        steps = max(1, pages.steps)
        rows = (
            ("share", format_fine_share(pages.share_touched), "of the rows in an average step", theme.RESIDENT),
            ("per step", format_bytes(pages.bytes_in / steps), "copied to the GPU per step", theme.TRANSIT),
            ("back", format_bytes(pages.bytes_out / steps), "written back per step", theme.TRANSIT),
        )
        picture = headline(rows, 290)
        for name, title, size, color, y in (
            ("whole", "In all", pages.total, theme.STORED, 540),
            ("peak", "On the GPU", pages.peak, theme.RESIDENT, 680),
        ):
            picture |= row_title(name, title, format_bytes(size), y + 45)
            picture["verdict", name] = Box(LEFT, y, (RIGHT - LEFT) * size / pages.total, 90, color, radius=4)
        return picture


def _between(start: Box, end: Box, share: float) -> Box:
    x, y, width, height = (
        getattr(start, name) + (getattr(end, name) - getattr(start, name)) * share
        for name in ("x", "y", "width", "height")
    )
    return Box(x, y, width, height, radius=4)
