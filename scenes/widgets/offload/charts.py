"""The timelines of an offload run: one pass span by span, or many passes summed."""

from collections.abc import Iterator
from itertools import pairwise, zip_longest

from scenes.storyboards.offload.cast import Cast
from scenes.widgets import theme
from scenes.widgets.timeline import Bar, Timeline
from simulator.trace.events import Wait
from simulator.trace.replay import Replay, Route

COMPUTE_LANE = "Compute"
_TOP, _BOTTOM = 694, 826
_MOST_BARS = 500
_MOST_SUMS = 40
_SHORT_NAMES = {"gpu": "GPU", "cpu": "CPU", "disk": "Disk"}


def route_name(cast: Cast, route: Route) -> str:
    return " → ".join(_SHORT_NAMES[cast.run.tiers[tier].kind] for tier in route)


def offload_timeline(cast: Cast, start: int, end: int) -> tuple[Timeline, str | None]:
    """The timeline, and a note to show with it if its bars are sums."""
    routes = dict.fromkeys(route_name(cast, (t.src, t.dst)) for t in cast.streams)
    lanes = [*sorted(routes, key=lambda name: (not name.startswith("Disk"), name)), COMPUTE_LANE]
    steps = [step for step in cast.steps if start <= step.t < end]
    note = None
    if len(steps) > 1:
        each = -(-len(steps) // _MOST_SUMS)
        bars = list(_sums(cast, [*(step.t for step in steps[::each]), end]))
        noun = cast.summary.step_noun
        note = f"totals per {noun}" if each == 1 else f"sums of {each}"
    elif len(bars := list(_spans(cast, start, end))) > _MOST_BARS:
        bars = list(_sums(cast, [start + (end - start) * i // _MOST_SUMS for i in range(_MOST_SUMS + 1)]))
        note = "sums of layers"
    return Timeline(lanes, bars, start, end, _TOP, _BOTTOM), note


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


def _sums(cast: Cast, edges: list[int]) -> Iterator[Bar]:
    """Between each two edges: all the waiting as one bar, with the copies above it, then all the computing."""
    replay = Replay(cast.run)
    for start, end in pairwise(edges):
        totals, t = replay.between(start, end), start
        for route, time in sorted(totals.routes.items(), key=lambda item: cast.kind(item[0][0]) != "disk"):
            yield Bar(route_name(cast, route), t, t + time, theme.TRANSIT)
            t += time * (sum(totals.routes.values()) <= end - start)
        if totals.waiting:
            yield Bar(COMPUTE_LANE, start, start + totals.waiting, theme.WAITING, hatched=True)
        yield Bar(COMPUTE_LANE, start + totals.waiting, start + totals.waiting + totals.computing, theme.COMPUTING)
