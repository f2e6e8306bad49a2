"""Composes the pipeline lesson's picture for any moment of any beat, from the replay."""

import functools
from dataclasses import replace

from scenes.storyboards.beats import Beat
from scenes.storyboards.pipeline import Shot, pipeline_storyboard, shown_stages
from scenes.widgets import theme
from scenes.widgets.key import Meaning, headline, key, row_title
from scenes.widgets.pipeline.batch import batch_queue
from scenes.widgets.pipeline.chart import ACTIVATIONS, chart_meanings, lane_of, stage_timeline
from scenes.widgets.pipeline.devices import DEVICES_HEIGHT, DEVICES_TOP_ALONE, MODEL_HEIGHT, MODEL_TOP, Devices
from scenes.widgets.shapes import Box, Label, Picture, dimmed, faded, moved, ring
from scenes.widgets.theme import MARGIN, Type
from scenes.widgets.timeline import speed
from simulator.trace.quantities import counted, format_bytes, format_share
from simulator.trace.replay import Replay
from simulator.trace.schedule import Chart
from simulator.trace.trace import Run

_DEVICES_TOP = 212
_CHART_BOTTOM = 826
_FIGURES_Y = 250
_MODEL_TO_CENTRE_STAGE = 170


class PipelineStage:
    def __init__(self, run: Run) -> None:
        self.chart = chart = Chart(run)
        self.storyboard = pipeline_storyboard(chart)
        self._replay = Replay(chart.timed)
        # The chart has the lower half of the frame, and gives some of it up while activations pile up.
        lanes = len(shown_stages(chart))
        tops = {False: _CHART_BOTTOM - min(82 * lanes, 390) + 6, True: _CHART_BOTTOM - min(46 * lanes, 264) + 6}
        self._timeline = functools.cache(
            lambda idle, piles: stage_timeline(chart, idle, chart.length, tops[piles], _CHART_BOTTOM)
        )
        self._alone = Devices(chart, DEVICES_TOP_ALONE, DEVICES_HEIGHT)
        self._above_chart = Devices(chart, _DEVICES_TOP, DEVICES_HEIGHT)
        self._with_piles = Devices(chart, _DEVICES_TOP, min(350, tops[True] - 34 - _DEVICES_TOP))
        self._first_backward = next((work.t for work in chart.works if work.phase == "backward"), chart.length)

    def draw(self, beat: Beat[Shot], elapsed: float) -> Picture:
        shot, progress = beat.shot, beat.progress(elapsed)
        arrival, now = progress if shot.arriving else 1.0, shot.time(progress)
        meanings = [] if shot.idle else [Meaning("weights", theme.RESIDENT)]
        if shot.scene == "model":
            return faded(self._model(), arrival) | key(meanings)
        picture = self._figures(shot, arrival) if shot.idle else self._devices(shot, now, progress, arrival)
        if shot.scene in ("batch", "cut", "flow"):
            meanings.append(Meaning("input", theme.TEXT))
        if shot.scene == "flow" or shot.idle:
            picture |= self._chart(shot, now)
            meanings += chart_meanings(shot, backward=shot.end > self._first_backward) if shot.end else []
        return picture | key(meanings)

    def _model(self) -> Picture:
        picture = row_title("model", "Model", "layers, in order", MODEL_TOP + MODEL_HEIGHT / 2)
        for rank in self.chart.stages:
            picture |= self._alone.layers(rank, 0.0)
        return moved(picture, 0, -_MODEL_TO_CENTRE_STAGE)

    def _devices(self, shot: Shot, now: int, progress: float, arrival: float) -> Picture:
        devices = self._alone if shot.scene != "flow" else self._with_piles if shot.piles else self._above_chart
        # The first micro-batch starts at 0, and is not shown before the clock has run.
        state, racing = self._replay.at(now if shot.end else -1).stages, shot.lapse and 0 < progress < 1
        picture = devices.title()
        for rank in self.chart.stages:
            drawn = devices.layers(rank, arrival, only_shared=shot.scene == "shared")
            if rank in devices.boxes:
                drawn |= devices.frame(rank, backward=now > self._first_backward)
                drawn |= devices.activity(rank, state, now) if shot.scene == "flow" and not racing else {}
                drawn |= devices.pile(rank, state) if shot.piles else {}
            picture |= drawn if shot.speaks_of(rank) else dimmed(drawn)
        if shot.scene not in ("dealt", "shared"):
            batch = batch_queue(self.chart.cut, state, devices.boxes[0].y, whole=shot.scene == "batch")
            picture |= dimmed(batch) if shot.spotlight else batch
        return picture

    def _chart(self, shot: Shot, now: int) -> Picture:
        timeline = self._timeline(shot.idle, shot.piles)
        picture = timeline.draw(now) | (speed(shot.slowdown, shot.lapse) if shot.scene == "flow" else {})
        if self.chart.rebuilt:
            picture["rebuilt",] = Label("rebuilt time", MARGIN, timeline.bottom + 26, color=theme.FAINT)
        for rank in shot.spotlight if shot.idle else ():
            if isinstance(lane := picture.get(("lane", lane_of(rank))), Box):
                picture["spotlight", rank] = replace(ring(lane, theme.TEXT), radius=4)
        return picture

    def _figures(self, shot: Shot, arrival: float) -> Picture:
        chart = self.chart
        bubble = ("bubble", format_share(chart.bubble), "idle in this run", theme.WAITING)
        if shot.scene == "bubble":
            return headline([bubble], _FIGURES_Y)
        if shot.scene == "textbook":
            textbook = ("textbook", format_share(chart.textbook_bubble), "with equal stages", theme.TEXT)
            picture = headline([bubble, textbook], _FIGURES_Y)
            formula = picture["figure", "textbook", "meaning"]
            assert isinstance(formula, Label)
            terms = f"P = {counted(len(chart.stages), 'stage')}, M = {counted(len(chart.cut.sizes), 'micro-batch')}"
            text = f"(P − 1) / (M + P − 1), for {terms}"
            return picture | {("terms",): replace(formula, text=text, y=formula.y + 44, size=Type.SMALL + 2)}
        largest = format_bytes(max(chart.weights.values()))
        holder = "each" if chart.weighs_evenly else "the largest"
        figures = [("weights", largest, f"of weights on {holder} stage", theme.RESIDENT), bubble]
        figures += [("peak", format_bytes(chart.peak), "of activations on the fullest stage", ACTIVATIONS)] * bool(
            chart.peak
        )
        return headline(figures, _FIGURES_Y, arrival)
