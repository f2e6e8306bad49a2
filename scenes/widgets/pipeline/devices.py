"""The stages as boxes in a row: each one's layers, what it is working on, and the activations that it holds."""

from dataclasses import replace
from itertools import accumulate

from scenes.storyboards.pipeline import shown_stages
from scenes.widgets import theme
from scenes.widgets.key import row_title
from scenes.widgets.pipeline.chart import ACTIVATIONS, PHASES, lane_of
from scenes.widgets.shapes import Box, Label, Line, Picture, dimmed, ease, lerp, staggered
from scenes.widgets.theme import LEFT, RIGHT, Type
from scenes.widgets.typesetting import first_fitting, shortened, width_of
from simulator.trace.quantities import counted, format_bytes, printable
from simulator.trace.schedule import Chart
from simulator.trace.stages import Stages

MODEL_TOP, MODEL_HEIGHT = 600, 130
DEVICES_TOP_ALONE, DEVICES_HEIGHT = 370, 178
_GAP = 34
_STRIP_TOP, _STRIP_HEIGHT = 54, 44
_PEAK_TOP, _PEAK_HEIGHT = 102, 34
_TRACK_TOP, _CHIP_WIDTH, _CHIP_HEIGHT = 116, 64, 44


class Devices:
    def __init__(self, chart: Chart, top: float, height: float) -> None:
        self._chart, self._top, shown = chart, top, shown_stages(chart)
        width = (RIGHT - LEFT - _GAP * (len(shown) - 1)) / len(shown)
        self.boxes = {
            stage: Box(LEFT + index * (width + _GAP), top, width, height) for index, stage in enumerate(shown)
        }
        self.room = width - 20
        self.weight_scale = self.room / max(1, *(sum(stage.sizes) for stage in chart.stages.values()))
        self._model_scale = (RIGHT - LEFT) / max(1, sum(sum(stage.sizes) for stage in chart.stages.values()))

    def layers(self, rank: int, dealt: float, only_shared: bool = False) -> Picture:
        """Each as wide as its bytes, on its way from the whole model to its stage."""
        stages, scale = self._chart.stages, self._model_scale
        stage, share = stages[rank], staggered(dealt, rank, len(stages))
        start = LEFT + scale * sum(sum(stages[before].sizes) for before in range(rank))
        home = self.boxes[rank].x + 10 if rank in self.boxes else RIGHT
        y, height = lerp(MODEL_TOP, self._top + _STRIP_TOP, share), lerp(MODEL_HEIGHT, _STRIP_HEIGHT, share)
        picture: Picture = {}
        for at, (name, size, before) in enumerate(
            zip(stage.layers, stage.sizes, accumulate(stage.sizes, initial=0), strict=False)
        ):
            x = lerp(start + before * scale, home + before * self.weight_scale, share)
            width = size * lerp(scale, self.weight_scale * (rank in self.boxes), share)
            if width > 0:
                edge = theme.PANEL if width > 7 else None
                box = Box(min(x, RIGHT), y, width, height, theme.RESIDENT, edge, 3, z=2)
                layer: Picture = {("layer", rank, at): box}
                if text := first_fitting([printable(name, 20)], width - 8, Type.SMALL, bold=True):
                    label = Label(text, *box.centre, color=theme.INK, align=0.5, bold=True)
                    layer["flying" if 0 < share < 1 else "layer", rank, at, "label"] = label
                picture |= dimmed(layer) if only_shared and name not in stage.shared else layer
        return picture

    def frame(self, rank: int, backward: bool) -> Picture:
        box, stage = self.boxes[rank], self._chart.stages[rank]
        picture: Picture = {
            ("stage", rank): replace(box, fill=theme.PANEL, stroke=theme.OUTLINE, radius=12, z=-1),
            ("stage", rank, "name"): Label(lane_of(rank), box.x + 12, box.y + 28, Type.LABEL, bold=True),
        }
        room, size = box.width - 36 - width_of(lane_of(rank), Type.LABEL, bold=True), format_bytes(stage.bytes)
        if text := first_fitting([f"{counted(len(stage.layers), 'layer')}, {size}", size], room, Type.SMALL):
            picture["stage", rank, "size"] = Label(text, box.right - 12, box.y + 29, color=theme.MUTED, align=1)
        if rank + 1 in self.boxes:
            y, left, right = box.y + _TRACK_TOP + _CHIP_HEIGHT / 2, box.right + 5, box.right + _GAP - 5
            on, back = y - 11 * backward, y + 11
            picture["stage", rank, "on"] = Line(((left, on), (right, on)), PHASES["forward"], arrow=True)
            if backward:
                picture["stage", rank, "back"] = Line(((right, back), (left, back)), PHASES["backward"], arrow=True)
        return picture

    def title(self) -> Picture:
        return row_title("stages", "Stages", "one per device", self._top + 60)

    def activity(self, rank: int, state: Stages, now: int) -> Picture:
        """The micro-batch that the stage is working on crosses it, in the direction of its pass."""
        box, y = self.boxes[rank], self._top + _TRACK_TOP
        if (work := state.running.get(rank)) is None:
            return {("idle", rank): Label("idle", box.centre[0], y + _CHIP_HEIGHT / 2, color=theme.FAINT, align=0.5)}
        share = ease((now - work.t) / max(1, work.dur))
        x = box.x + 10 + (box.width - 20 - _CHIP_WIDTH) * (share if work.phase == "forward" else 1 - share)
        chip = Box(x, y, _CHIP_WIDTH, _CHIP_HEIGHT, PHASES[work.phase], z=2)
        text = shortened(f"{work.phase[0].upper()}{work.microbatch}", _CHIP_WIDTH - 4, Type.LABEL, bold=True)
        return {
            ("chip", rank): chip,
            ("chip", rank, "label"): Label(text, *chip.centre, Type.LABEL, theme.INK, 0.5, bold=True),
        }

    def footprint(self, rank: int) -> Picture:
        """The activations at their peak, under the weights and on their scale, and the sum of the two."""
        box, peak = self.boxes[rank], self._chart.final.peak_bytes[rank]
        total = format_bytes(self._chart.footprints[rank])
        text = first_fitting([f"{total} in all"], self.room, Type.SMALL, bold=True) or total
        picture: Picture = {("sum", rank): Label(text, box.right - 12, box.bottom - 21, align=1, bold=True)}
        if peak:
            width = peak * self.weight_scale
            bar = picture["peak", rank] = Box(
                box.x + 10, self._top + _PEAK_TOP, width, _PEAK_HEIGHT, ACTIVATIONS, radius=3, z=2
            )
            if size := first_fitting([format_bytes(peak)], width - 8, Type.SMALL, bold=True):
                picture["peak", rank, "size"] = Label(size, *bar.centre, color=theme.INK, align=0.5, bold=True)
        return picture

    def pile(self, rank: int, state: Stages) -> Picture:
        box = self.boxes[rank]
        floor, held = box.bottom - 44, format_bytes(state.held_bytes(rank))
        scale = (floor - box.y - _TRACK_TOP - _CHIP_HEIGHT - 12) / max(1, self._chart.peak)
        picture: Picture = {
            ("held", rank): Label(held, box.centre[0], box.bottom - 22, Type.SMALL + 2, ACTIVATIONS, 0.5, bold=True)
        }
        for (_, microbatch), size in state.held[rank].items():
            floor -= size * scale
            edge = theme.PANEL if size * scale > 5 else None
            block = picture["pile", rank, microbatch] = Box(
                box.x + 24, floor, box.width - 48, size * scale, ACTIVATIONS, edge, radius=3
            )
            text = first_fitting([f"from F{microbatch}", str(microbatch)], block.width - 8, Type.SMALL, bold=True)
            if text and block.height >= 26:
                picture["pile", rank, microbatch, "label"] = Label(
                    text, *block.centre, color=theme.INK, align=0.5, bold=True
                )
        return picture
