"""Composes the pipeline lesson's picture for any moment of any beat, from the replay."""

import functools
from dataclasses import replace
from itertools import accumulate

from scenes.storyboards.beats import Beat
from scenes.storyboards.pipeline import Shot, pipeline_storyboard, shown_stages
from scenes.widgets import theme
from scenes.widgets.key import Meaning, headline, key, row_title
from scenes.widgets.pipeline.chart import ACTIVATIONS, PHASES, chart_meanings, lane_of, stage_timeline
from scenes.widgets.shapes import Box, Label, Line, Picture, dimmed, ease, faded, staggered
from scenes.widgets.theme import LEFT, MARGIN, RIGHT, Type
from scenes.widgets.timeline import speed
from scenes.widgets.typesetting import first_fitting, shortened, width_of
from simulator.trace.quantities import counted, format_bytes, format_share, printable
from simulator.trace.replay import Replay
from simulator.trace.schedule import Chart
from simulator.trace.stages import Stages
from simulator.trace.trace import Run

_BATCH_TOP, _BATCH_HEIGHT = 132, 46
_BOX_TOP, _BOX_GAP = 212, 34
_STRIP_HEIGHT, _CHIP_WIDTH, _CHIP_HEIGHT = 44, 64, 44
_MODEL_TOP, _MODEL_HEIGHT = 430, 150
_CHART_BOTTOM = 826


class PipelineStage:
    def __init__(self, run: Run) -> None:
        self.chart = chart = Chart(run)
        self.storyboard = pipeline_storyboard(chart)
        self._replay = Replay(chart.timed)
        shown = shown_stages(chart)
        chart_top = _CHART_BOTTOM - min(46 * len(shown), 264) + 6
        self._timeline = functools.cache(
            lambda idle: stage_timeline(chart, idle, chart.length, chart_top, _CHART_BOTTOM)
        )
        width = (RIGHT - LEFT - _BOX_GAP * (len(shown) - 1)) / len(shown)
        height = min(350, chart_top - 34 - _BOX_TOP)
        self._boxes = {
            stage: Box(LEFT + index * (width + _BOX_GAP), _BOX_TOP, width, height) for index, stage in enumerate(shown)
        }
        self._weight_scale = (width - 20) / max(1, *(sum(stage.sizes) for stage in chart.stages.values()))

    def draw(self, beat: Beat[Shot], elapsed: float) -> Picture:
        shot, progress = beat.shot, beat.progress(elapsed)
        arrival = progress if shot.arriving else 1.0
        weights = [Meaning("weights", theme.RESIDENT)]
        if shot.scene == "model":
            return faded(self._model_title() | self._layers(0.0), arrival) | key(weights)
        if shot.scene == "verdict":
            return (
                self._figures(arrival)
                | self._timeline(True).draw(self.chart.length)
                | key([*chart_meanings([self.chart], replace(shot, idle=True))])
            )
        now = shot.time(progress)
        state, racing = self._replay.at(now).stages, shot.lapse and 0 < progress < 1
        picture = self._layers(arrival)
        for stage in self._boxes:
            drawn = self._frame(stage)
            if shot.scene == "flow":
                drawn |= self._activity(stage, state, now, racing) if not shot.idle else {}
                drawn |= self._pile(stage, state) if shot.piles else {}
            picture |= drawn if shot.focus in (None, stage) else dimmed(drawn)
        if shot.scene != "dealt":
            picture |= self._batch(shot, state)
            weights.append(Meaning("input", theme.TEXT))
        if shot.scene != "flow":
            return picture | key(weights)
        timeline = self._timeline(shot.idle)
        picture |= timeline.draw(now) | speed(shot.slowdown, shot.lapse)
        if self.chart.rebuilt:
            picture["rebuilt",] = Label("rebuilt time", MARGIN, timeline.bottom + 26, color=theme.FAINT)
        if shot.idle and shot.focus in self._boxes:
            lane = picture["lane", lane_of(shot.focus)]
            assert isinstance(lane, Box)
            picture["spotlight",] = replace(lane, fill=None, stroke=theme.TEXT, stroke_width=3, z=4)
        return picture | key([*weights, *chart_meanings([self.chart], shot)])

    def _model_title(self) -> Picture:
        return row_title("model", "Model", "layers, in order", _MODEL_TOP + _MODEL_HEIGHT / 2)

    def _layers(self, dealt: float) -> Picture:
        """Each layer as wide as its bytes, on its way from the whole model to its stage."""
        stages = self.chart.stages
        scale = (RIGHT - LEFT) / max(1, sum(size for stage in stages.values() for size in stage.sizes))
        picture: Picture = {}
        start = float(LEFT)
        for index, (rank, stage) in enumerate(stages.items()):
            share = staggered(dealt, index, len(stages))
            home = self._boxes.get(rank, replace(self._boxes[len(stages) - 1], x=RIGHT))
            for at, (name, size, before) in enumerate(
                zip(stage.layers, stage.sizes, accumulate(stage.sizes, initial=0), strict=False)
            ):
                x = _mix(start + before * scale, home.x + 10 + before * self._weight_scale, share)
                width = size * _mix(scale, self._weight_scale * (rank in self._boxes), share)
                y, height = _mix(_MODEL_TOP, _BOX_TOP + 54, share), _mix(_MODEL_HEIGHT, _STRIP_HEIGHT, share)
                if width > 0 and (rank in self._boxes or share < 1):
                    box = picture["layer", rank, at] = Box(
                        min(x, RIGHT), y, width, height, theme.RESIDENT, theme.PANEL if width > 7 else None, 3, z=2
                    )
                    if text := first_fitting([printable(name, 20)], width - 8, Type.SMALL, bold=True):
                        picture["flying" if 0 < share < 1 else "layer", rank, at, "label"] = Label(
                            text, *box.centre, color=theme.INK, align=0.5, bold=True
                        )
            start += sum(stage.sizes) * scale
        return picture

    def _frame(self, rank: int) -> Picture:
        box, stage = self._boxes[rank], self.chart.stages[rank]
        picture: Picture = {
            ("stage", rank): replace(box, fill=theme.PANEL, stroke=theme.OUTLINE, radius=12, z=-1),
            ("stage", rank, "name"): Label(lane_of(rank), box.x + 12, box.y + 28, Type.LABEL, bold=True),
        }
        room = box.width - 36 - width_of(lane_of(rank), Type.LABEL, bold=True)
        size = format_bytes(stage.bytes)
        if text := first_fitting([f"{counted(len(stage.layers), 'layer')}, {size}", size], room, Type.SMALL):
            picture["stage", rank, "size"] = Label(text, box.right - 12, box.y + 29, color=theme.MUTED, align=1)
        if rank + 1 in self._boxes:
            y = self._track(box) + _CHIP_HEIGHT / 2
            picture["stage", rank, "on"] = Line(
                ((box.right + 5, y), (box.right + _BOX_GAP - 5, y)), theme.FAINT, arrow=True
            )
        if rank == 0:
            picture |= row_title("stages", "Stages", "one per device", _BOX_TOP + 60)
        return picture

    def _track(self, box: Box) -> float:
        return box.y + 116

    def _activity(self, rank: int, state: Stages, now: int, racing: bool) -> Picture:
        """The micro-batch that the stage is working on crosses it, in the direction of its pass."""
        box = self._boxes[rank]
        y = self._track(box)
        if racing:
            return {}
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

    def _pile(self, rank: int, state: Stages) -> Picture:
        box = self._boxes[rank]
        floor = box.bottom - 44
        scale = (floor - self._track(box) - _CHIP_HEIGHT - 12) / max(1, self.chart.peak)
        picture: Picture = {
            ("held", rank): Label(
                format_bytes(state.held_bytes(rank)),
                box.centre[0],
                box.bottom - 22,
                Type.SMALL + 2,
                ACTIVATIONS,
                0.5,
                bold=True,
            )
        }
        for (_, microbatch), size in state.held[rank].items():
            floor -= size * scale
            edge = theme.PANEL if size * scale > 5 else None
            block = picture["pile", rank, microbatch] = Box(
                box.x + 24, floor, box.width - 48, size * scale, ACTIVATIONS, edge, radius=3
            )
            if block.height >= 26:
                picture["pile", rank, microbatch, "label"] = Label(
                    str(microbatch), *block.centre, color=theme.INK, align=0.5, bold=True
                )
        return picture

    def _batch(self, shot: Shot, state: Stages) -> Picture:
        """A micro-batch is hollow once it has set out."""
        sizes, step = self.chart.cut.sizes, self.chart.cut.step
        picture = row_title("batch", "Batch", counted(sum(sizes), "row"), _BATCH_TOP + _BATCH_HEIGHT / 2)
        gap = 0 if shot.scene == "batch" else min(12, 200 / len(sizes))
        scale, x = min(150, (RIGHT - LEFT - gap * (len(sizes) - 1)) / max(1, sum(sizes))), float(LEFT)
        first = state.running.get(0)
        for index, size in enumerate(sizes):
            gone = shot.scene == "flow" and (
                (0, step, index, "forward") in state.done
                or (first is not None and first.microbatch == index and shot.end > 0)
            )
            box = Box(
                x,
                _BATCH_TOP,
                size * scale + (not gap),
                _BATCH_HEIGHT,
                None if gone else theme.TEXT,
                theme.OUTLINE if gone else None,
                radius=6 * bool(gap),
            )
            picture["microbatch", index], x = box, x + size * scale + gap
            if gap and width_of(str(len(sizes)), Type.SMALL, bold=True) + 6 <= box.width:
                picture["microbatch", index, "label"] = Label(
                    str(index), *box.centre, color=theme.FAINT if gone else theme.BACKGROUND, align=0.5, bold=True
                )
        return picture

    def _figures(self, arrival: float) -> Picture:
        chart = self.chart
        rows = [
            (
                "weights",
                format_bytes(max(stage.bytes for stage in chart.stages.values())),
                "of weights on the largest stage",
                theme.RESIDENT,
            ),
            (
                "bubble",
                format_share(chart.bubble),
                f"idle; the textbook says {format_share(chart.textbook_bubble)}",
                theme.WAITING,
            ),
            ("peak", format_bytes(chart.peak), "of activations on the fullest stage", ACTIVATIONS),
        ]
        return headline(rows, 320, arrival)


def _mix(a: float, b: float, share: float) -> float:
    return a + (b - a) * share
