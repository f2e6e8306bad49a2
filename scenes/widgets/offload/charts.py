"""The timelines of an offload run: one pass span by span, or many passes summed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, zip_longest

from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.shots import MOST_SUMS, steps_per_sum
from scenes.widgets import theme
from scenes.widgets.shapes import Label, Picture
from scenes.widgets.timeline import Bar, Timeline
from simulator.trace.events import Wait
from simulator.trace.quantities import counted
from simulator.trace.replay import Replay, Route, Totals

COMPUTE_LANE = "Compute"
_TOP, _BOTTOM = 694, 826
_MOST_BARS = 500
_SHORT_NAMES = {"gpu": "GPU", "cpu": "CPU", "disk": "Disk"}


def route_name(cast: Cast, route: Route) -> str:
    return " → ".join(_SHORT_NAMES[cast.run.tiers[tier].kind] for tier in route)


class Chart:
    """A stretch of a run. If its bars are sums, `note` says so."""

    def __init__(self, cast: Cast, start: int, end: int) -> None:
        self._cast, self._replay = cast, Replay(cast.run)
        routes = dict.fromkeys(route_name(cast, (t.src, t.dst)) for t in cast.streams)
        lanes = [*sorted(routes, key=lambda name: (not name.startswith("Disk"), name)), COMPUTE_LANE]
        self.timeline = Timeline(lanes, (), start, end, _TOP, _BOTTOM)
        self.note: str | None = None
        steps = [step for step in cast.steps if start <= step.t < end]
        self._spans = [] if len(steps) > 1 else list(_spans(cast, start, end))
        edges = []
        if len(steps) > 1:
            each = steps_per_sum(len(steps))
            edges = [*(step.t for step in steps[::each]), end]
            noun = cast.summary.step_noun
            self.note = f"totals per {noun}" if each == 1 else f"per {counted(each, noun)}"
        elif len(self._spans) > _MOST_BARS:
            edges = [start + (end - start) * i // MOST_SUMS for i in range(MOST_SUMS + 1)]
            self.note = "sums of layers"
        self._totals_at_edges = {edge: Totals() + self._replay.at(edge).totals for edge in edges}

    def bars(self, now: int) -> list[Bar]:
        """A sum that is under way counts only what has happened by `now`."""
        if not self.note:
            return self._spans
        bars: list[Bar] = []
        for (start, before), (end, after) in pairwise(self._totals_at_edges.items()):
            if start < now:
                totals = (after if end <= now else self._replay.at(now).totals) - before
                bars += _sums(self._cast, totals, start, min(end, now))
        return bars

    def draw(self, now: int) -> Picture:
        picture = replace(self.timeline, bars=self.bars(now)).draw(now)
        if self.note:
            picture["timeline", "note"] = Label(self.note, theme.MARGIN, self.timeline.bottom + 26, color=theme.FAINT)
        return picture


def _spans(cast: Cast, start: int, end: int) -> Iterator[Bar]:
    labels = {layer.name: layer.label for layer in cast.layers}
    for compute, following in zip_longest(cast.computes, cast.computes[1:]):
        if start <= compute.t < end:
            # The spans within it are drawn over its middle.
            label = "" if following and following.t < compute.end else labels[compute.module]
            yield Bar(COMPUTE_LANE, compute.t, compute.end, theme.COMPUTING, label)
    for wait in cast.run.select(Wait):
        if start <= wait.t < end:
            yield Bar(COMPUTE_LANE, wait.t, wait.end, theme.WAITING, hatched=True)
    for copy in cast.streams:
        if copy.t < end and copy.end > start:
            label = next(iter(cast.labels(copy.unit)[-1:]), "")
            yield Bar(route_name(cast, (copy.src, copy.dst)), copy.t, copy.end, theme.TRANSIT, label)


def _sums(cast: Cast, totals: Totals, start: int, end: int) -> Iterator[Bar]:
    """All the waiting as one bar, with the copies above it, then all the computing."""
    t = start
    for route, time in sorted(totals.routes.items(), key=lambda item: cast.kind(item[0][0]) != "disk"):
        t = max(start, min(t, end - time))  # Routes that ran side by side do not fit end to end.
        yield Bar(route_name(cast, route), t, t + time, theme.TRANSIT)
        t += time
    if totals.waiting:
        yield Bar(COMPUTE_LANE, start, start + totals.waiting, theme.WAITING, hatched=True)
    yield Bar(COMPUTE_LANE, start + totals.waiting, start + totals.waiting + totals.computing, theme.COMPUTING)
