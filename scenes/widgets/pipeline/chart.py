"""Stages against time."""

from collections.abc import Iterator

from scenes.storyboards.pipeline import Shot, shown_stages
from scenes.widgets import theme
from scenes.widgets.key import Meaning
from scenes.widgets.timeline import Bar, Timeline
from simulator.trace.schedule import Chart

PHASES = {"forward": theme.COMPUTING, "backward": theme.PINK}
ACTIVATIONS = theme.YELLOW
_TALLEST_LANE = 76


def lane_of(stage: int) -> str:
    return f"Stage {stage}"


def stage_timeline(
    chart: Chart, idle: bool, length: int, top: float, bottom: float, right: float = theme.RIGHT
) -> Timeline:
    stages, bars = shown_stages(chart), []
    for stage in stages:
        free = 0
        for work in (work for work in chart.works if work.rank == stage):
            if idle and work.t > free:
                bars.append(Bar(lane_of(stage), free, work.t, theme.WAITING, hatched=True))
            label = f"{work.phase[0].upper()}{work.microbatch}"
            bars.append(Bar(lane_of(stage), work.t, work.end, PHASES[work.phase], label))
            free = work.end
        if idle and free < chart.length:
            bars.append(Bar(lane_of(stage), free, chart.length, theme.WAITING, hatched=True))
    # The work keeps its place in the list, and so its key, whether or not the idle time is shown.
    return Timeline(
        list(map(lane_of, stages)),
        sorted(bars, key=lambda bar: bar.hatched),
        0,
        length,
        top,
        bottom,
        right,
        _TALLEST_LANE,
        stackable=True,
    )


def chart_meanings(shot: Shot, backward: bool) -> Iterator[Meaning]:
    yield Meaning("F: forward", PHASES["forward"])
    if backward:
        yield Meaning("B: backward", PHASES["backward"])
    if shot.idle:
        yield Meaning("idle", theme.WAITING, "hatched")
    if shot.piles:
        yield Meaning("activations", ACTIVATIONS)
