"""Two pipeline runs, one above the other, each with its stages' activations beside its chart."""

import functools

from scenes.storyboards.beats import Beat
from scenes.storyboards.compare.pipelines import pipelines_storyboard
from scenes.storyboards.pipeline import Shot, shown_stages
from scenes.widgets import theme
from scenes.widgets.key import Meaning, key
from scenes.widgets.pipeline.chart import ACTIVATIONS, chart_meanings, lane_of, stage_timeline
from scenes.widgets.pipeline.devices import DEVICES_HEIGHT, DEVICES_TOP_ALONE, Devices
from scenes.widgets.shapes import Box, Label, Picture, dimmed, within
from scenes.widgets.theme import MARGIN, RIGHT, Type
from scenes.widgets.timeline import Timeline, speed
from simulator.trace.comparison.pipelines import chart_names, compared_charts, either_trains
from simulator.trace.quantities import format_bytes
from simulator.trace.replay import Replay
from simulator.trace.stages import Stages
from simulator.trace.trace import Run

_TOPS = (146, 522)
_CHART_RIGHT, _PILES_LEFT, _PILES_ROOM = 1330, 1400, 330


class PipelinesStage:
    def __init__(self, first: Run, second: Run) -> None:
        self.charts = compared_charts(first, second)
        self._names = chart_names(self.charts)
        self.storyboard = pipelines_storyboard(self.charts, self._names)
        self._replays = [Replay(chart.timed) for chart in self.charts]
        self._length = max(chart.length for chart in self.charts)
        self._timeline = functools.cache(self._timeline_of)

    def draw(self, beat: Beat[Shot], elapsed: float) -> Picture:
        shot = beat.shot
        if shot.scene in ("dealt", "heaviest", "sum"):
            return self._stages(shot, beat.progress(elapsed))
        picture = speed(shot.slowdown, shot.lapse) | key(
            list(chart_meanings(shot, any(work.phase == "backward" for chart in self.charts for work in chart.works)))
        )
        for side, top in enumerate(_TOPS):
            # The runs play one after the other.
            now = shot.time(beat.progress(elapsed)) if shot.speaks_of(side) else self._length * (side == 0)
            now = now if shot.end else -1
            drawn = self._timeline(side, shot.idle).draw(now)
            drawn["name",] = Label(self._names[side], MARGIN, top, Type.CAPTION, bold=True)
            if shot.piles:
                drawn |= self._piles(side, self._replays[side].at(now).stages, drawn, shot)
            picture |= within(side, drawn if shot.speaks_of(side) else dimmed(drawn))
        return picture

    def _stages(self, shot: Shot, arrival: float) -> Picture:
        """One row of devices if both runs place the layers alike, and else a row for each."""
        alike = self.charts[0].placement == self.charts[1].placement
        sums = shot.scene == "sum"
        picture = key([Meaning("weights", theme.RESIDENT)] + [Meaning("activations at their peak", ACTIVATIONS)] * sums)
        tops = [DEVICES_TOP_ALONE] if alike else [top + 60 for top in _TOPS]
        rows = [Devices(self.charts[side], top, DEVICES_HEIGHT) for side, top in enumerate(tops)]
        scale = min(devices.weight_scale for devices in rows)
        if sums:
            scale = min(scale, *(row.room / max(1, chart.peak) for row, chart in zip(rows, self.charts, strict=True)))
        for side, devices in enumerate(rows):
            devices.weight_scale = scale  # A layer is as wide in one row as in the other.
            drawn = devices.title()
            sizes = self.charts[side].footprints if sums else self.charts[side].weights
            for rank in devices.boxes:
                device = devices.frame(rank, backward=False) | devices.layers(rank, arrival if alike else 1.0)
                device |= devices.footprint(rank) if sums else {}
                drawn |= device if shot.scene == "dealt" or sizes[rank] == max(sizes.values()) else dimmed(device)
            if not alike:
                drawn["name",] = Label(self._names[side], MARGIN, _TOPS[side], Type.CAPTION, bold=True)
            picture |= within(side, drawn)
        return picture

    def _timeline_of(self, side: int, idle: bool) -> Timeline:
        top = _TOPS[side] + 40
        bottom = top + min(264, 70 * len(self.charts[side].stages))
        right = _CHART_RIGHT if either_trains(self.charts) else RIGHT
        return stage_timeline(self.charts[side], idle, self._length, top, bottom, right)

    def _piles(self, side: int, state: Stages, chart: Picture, shot: Shot) -> Picture:
        at_peak, only_one = shot.start == self._length, shot.scene == "fullest"
        scale = _PILES_ROOM / max(1, *(each.peak for each in self.charts))
        picture: Picture = {
            ("piles",): Label(
                "activations at their peak" if at_peak else "activations",
                _PILES_LEFT,
                _TOPS[side] + 12,
                Type.SMALL + 2,
                theme.MUTED,
            )
        }
        picture["piles", "most"] = Label("at most", RIGHT, _TOPS[side] + 12, Type.SMALL + 2, theme.MUTED, align=1)
        lit = self.charts[side].fullest if shot.pile is None else shot.pile
        for stage in shown_stages(self.charts[side]):
            lane, x = chart["lane", lane_of(stage)], float(_PILES_LEFT)
            assert isinstance(lane, Box)
            peak = state.peak_bytes[stage]
            pile: Picture = {
                ("peak", stage): Box(x, lane.y, peak * scale, lane.height, None, ACTIVATIONS, 1.5, radius=3),
                ("peak", stage, "label"): Label(
                    format_bytes(peak), RIGHT, lane.centre[1], color=ACTIVATIONS, align=1, bold=True
                ),
            }
            for (_, microbatch), size in (state.fullest.get(stage, {}) if at_peak else state.held[stage]).items():
                edge = theme.PANEL if size * scale > 5 else None
                pile["pile", stage, microbatch] = Box(
                    x, lane.y, size * scale, lane.height, ACTIVATIONS, edge, radius=3, z=1
                )
                x += size * scale
            picture |= dimmed(pile) if only_one and stage != lit else pile
        return picture
