"""The model as a row of layers, with the input travelling along it."""

from bisect import bisect_left, bisect_right
from collections.abc import Container
from dataclasses import replace
from itertools import pairwise

from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.naming import Layer
from scenes.widgets import theme
from scenes.widgets.key import row_title
from scenes.widgets.offload.cells import HEIGHT, RAIL_Y, TOP, Cell, cells_of
from scenes.widgets.offload.glosses import Gloss, brackets, encoder_of, halves, thirds
from scenes.widgets.offload.lapse import Lapse
from scenes.widgets.shapes import Box, Hatch, Label, Line, Picture, dimmed, faded, staggered
from scenes.widgets.theme import Type
from scenes.widgets.typesetting import width_of
from simulator.trace.events import Evict, Wait
from simulator.trace.replay import State

_CENTRE_STAGE_TOP, _CENTRE_STAGE_HEIGHT = 400, 170
_NARROWEST_DASHED = 50  # dashes any closer to a label look like part of it


class Strip:
    def __init__(self, cast: Cast) -> None:
        self._cast = cast
        self._starts = [compute.t for compute in cast.computes]
        self._interruptions = [event.t for event in cast.run.events if isinstance(event, Wait | Evict)]
        self.cells = cells = cells_of(cast)
        numbered = [cell for cell in cells if cell.layers[0].number is not None]
        roomy = all(width_of(cell.label, Type.LABEL, bold=True) + 22 <= cell.box.width for cell in numbered)
        self._number_size = Type.LABEL if roomy else Type.SMALL
        self._stretches = {
            layer.name: (cell.box.x + cell.box.width * index / len(cell.layers), cell.box.width / len(cell.layers))
            for cell in cells
            for index, layer in enumerate(cell.layers)
        }

    def draw(self, state: State, spotlight: frozenset[str], lapse: Lapse | None) -> Picture:
        kept = lapse.kept("gpu", state.t) if lapse else frozenset()
        picture = row_title("model", "Model", "layers, in order", TOP + HEIGHT / 2)
        for index, cell in enumerate(self.cells):
            drawn = self._cell(index, cell, cell.box, state, lapse is not None, kept)
            spoken_of = {layer.name for layer in cell.layers if not spotlight or spotlight.intersection(layer.units)}
            picture |= drawn if spoken_of else dimmed(drawn)
            picture |= dimmed({k: v for k, v in drawn.items() if k[0] == "loaded" and k[1] not in spoken_of})
        return picture

    def draw_alone(self, state: State, progress: float) -> Picture:
        """In the middle of the frame, its layers appearing one by one."""
        top, bottom = _CENTRE_STAGE_TOP, _CENTRE_STAGE_TOP + _CENTRE_STAGE_HEIGHT
        picture = row_title("model", "Model", "layers, in order", (top + bottom) / 2)
        for index, cell in enumerate(self.cells):
            box = replace(cell.box, y=top, height=_CENTRE_STAGE_HEIGHT)
            picture |= faded(
                self._cell(index, cell, box, state, racing=True), staggered(progress, index, len(self.cells))
            )
        start, end, y = self.cells[0].box.x, self.cells[-1].box.right, bottom + 50
        result = "the next token" if self._cast.summary.tokens else "a result"
        words = (f"{self._cast.input} goes in", f"{result} comes out") if self._cast.input else ("input", "output")
        left, right = (width_of(text, Type.LABEL) + 24 for text in words)
        way: Picture = {
            ("way", "in"): Label(words[0], start, y, Type.LABEL, theme.MUTED),
            ("way",): Line(((start + left, y), (max(start + left + 40, end - right), y)), theme.FAINT, arrow=True),
            ("way", "out"): Label(words[1], max(end, start + left + right + 40), y, Type.LABEL, theme.MUTED, align=1),
        }
        glosses = thirds(self.cells) if self._cast.reads_text else []
        if self._cast.encoder:
            glosses = halves(self.cells, self._cast.first_pass_only)
        return picture | faded(way | brackets(glosses, top - 22), staggered(progress, 1, 2))

    def encoder_bracket(self) -> Picture:
        """The caption names it, since the chapter's title leaves no room for words."""
        return brackets([Gloss(encoder_of(self.cells))], TOP - 16)

    def input_marker(self, state: State) -> Picture:
        """A dot under the layer that the input has reached. It moves only while a layer computes."""
        start, end, computes = self.cells[0].box.x, self.cells[-1].box.right, self._cast.computes
        upcoming = bisect_right(self._starts, state.t)
        if state.computes:
            compute = state.computes[-1]
            x, width = self._stretches[compute.module]
            x += width * (state.t - compute.t) / max(1, compute.dur)
        elif state.steps and upcoming < len(computes) and computes[upcoming].t < state.steps[0].end:
            x = self._stretches[computes[upcoming].module][0]
        else:
            x = end
        return {
            ("rail",): Line(((start, RAIL_Y), (end, RAIL_Y)), theme.OUTLINE, 2, z=-1),
            ("input",): Box(x - 10, RAIL_Y - 10, 20, 20, theme.TEXT, theme.BACKGROUND, 3, radius=10, z=3),
        }

    def _cell(self, index: int, cell: Cell, box: Box, state: State, racing: bool, kept: Container[str] = ()) -> Picture:
        gpu = self._cast.tiers["gpu"].name
        running = [] if racing else [layer for layer in cell.layers for c in state.computes if c.module == layer.name]
        stalled = [] if racing else [layer for layer in cell.layers if self._is_stalled(layer, state)]
        if not (racing or running or stalled):
            running = self._handing_over(cell, state.t)
        shown = running or stalled or cell.layers
        loaded = [
            all(
                state.usable(unit, gpu) and (not racing or unit in kept or self._cast.homes.get(unit) == "gpu")
                for unit in layer.units
            )
            for layer in cell.layers
        ]
        picture: Picture = {}
        if running:
            box, color = replace(box, fill=theme.COMPUTING, stroke=theme.TEXT, stroke_width=2.5), theme.INK
        elif stalled:
            box, color = (
                replace(box, fill=theme.mix(theme.PANEL, theme.WAITING, 0.2), stroke=theme.WAITING, stroke_width=3.5),
                theme.TEXT,
            )
        elif all(loaded):
            box, color = replace(box, fill=theme.RESIDENT), theme.INK
        else:
            picture = _loaded_marks(cell, box, loaded)
            box, color = (
                replace(box, stroke=theme.FAINT, stroke_width=1.5, dashed=box.width > _NARROWEST_DASHED),
                theme.MUTED,
            )
        text = cell.label if shown is cell.layers else shown[0].label
        picture["cell", tuple(layer.name for layer in cell.layers)] = box
        if stalled and not running:  # Only along the foot, since lines would cross the label.
            picture["cell", index, "hatch"] = Hatch(box.x + 2, box.bottom - 14, box.width - 4, 12, theme.WAITING)
        size = Type.SMALL if cell.layers[0].number is None else self._number_size
        if cell.has_label:
            picture["cell", index, "label"] = Label(text, *box.centre, size, color, 0.5, bold=color == theme.INK)
        return picture

    def _handing_over(self, cell: Cell, t: int) -> list[Layer]:
        """The layer that just ran, if the cell's next follows back to back. Going dark between them, it would flash."""
        upcoming = bisect_right(self._starts, t)
        if not 0 < upcoming < len(self._starts):
            return []
        before, after = self._cast.computes[upcoming - 1 : upcoming + 1]
        if bisect_left(self._interruptions, before.end) != bisect_right(self._interruptions, after.t):
            return []
        return [a for a, b in pairwise(cell.layers) if (a.name, b.name) == (before.module, after.module)]

    def _is_stalled(self, layer: Layer, state: State) -> bool:
        """A wait names a unit; of the layers that share it, the stalled one is the next to run."""
        if not state.waits or not any(wait.unit in layer.units for wait in state.waits):
            return False
        upcoming = bisect_right(self._starts, state.t)
        return upcoming == len(self._starts) or self._cast.computes[upcoming].module == layer.name


def _loaded_marks(cell: Cell, box: Box, loaded: list[bool]) -> Picture:
    """Which of a cell's layers are on the GPU, while others are not."""
    each = (box.width - 10) / len(cell.layers)
    return {
        ("loaded", layer.name): Box(box.x + 5 + place * each, box.bottom - 12, each, 7, theme.RESIDENT, radius=0)
        for place, layer in enumerate(cell.layers)
        if loaded[place]
    }
