"""Two pipeline runs on one clock. Every number and claim is computed from their traces."""

from dataclasses import replace

from scenes.storyboards.beats import Beat, Chapter, Storyboard
from scenes.storyboards.pipeline import Shot, charted, play
from scenes.storyboards.words import VERDICT, model_name
from simulator.trace.comparison.pipelines import (
    either_trains,
    memory_verdict,
    sum_verdict,
    time_verdict,
    weights_verdict,
)
from simulator.trace.schedule import Chart

_RULES = {
    "gpipe": "runs all micro-batches forward, and then all backward",
    "1f1b": "runs a micro-batch backward as soon as it can",
}


def pipelines_storyboard(charts: list[Chart], names: list[str]) -> Storyboard[Shot]:
    """Without a backward pass there are no activations to compare, so the question is then about idle time."""
    trains = either_trains(charts)
    merit = "needs less memory" if trains else "idles less"
    chapters = [
        Chapter("question", f"Which way {merit}?", _opening(charts[0], merit, trains)),
        Chapter("flow", "One step of each", _plays(charts, names, trains)),
        Chapter("verdict", VERDICT, _closing(charts, names, trains)),
    ]
    return charted(charts, chapters, [])


def _opening(chart: Chart, merit: str, trains: bool) -> list[Beat[Shot]]:
    name = model_name(chart.run)
    question = (
        f"{'A toy model' if name == 'toy' else name} is split into stages, one for each device, "
        f"and run in two ways. Which {merit}, and why?"
    )
    charting = (
        "Each batch is cut into micro-batches. A chart will show when each runs forward (F)"
        f"{' and backward (B)' * trains}."
    )
    beats = [Beat(question, Shot("dealt", arriving=True), 2.4), Beat(charting, Shot("flow"))]
    if trains:
        caption = (
            "In training, each forward pass leaves activations in its stage, until the backward pass has used them."
        )
        beats.append(Beat(caption, Shot("flow", piles=True)))
    return beats


def _plays(charts: list[Chart], names: list[str], piles: bool) -> list[Beat[Shot]]:
    length = max(chart.length for chart in charts)
    rules = [_RULES.get(chart.cut.schedule, "runs each micro-batch forward only") for chart in charts]
    if rules[0] == rules[1]:
        rules[1] = "follows the same rule"
    beats = []
    for side, chart in enumerate(charts):
        caption = f"“{names[side]}” {rules[side]}.{' Watch its activations.' * chart.trains}"
        beats.append(play(chart, caption, 0, length, 11.0, piles=piles, spotlight=(side,)))
    return beats


def _closing(charts: list[Chart], names: list[str], trains: bool) -> list[Beat[Shot]]:
    length = max(chart.length for chart in charts)
    end = Shot("bubble", start=length, end=length, piles=trains)
    beats = [Beat(line, end) for line in time_verdict(charts, names)]
    if trains:
        beats += [Beat(text, replace(end, scene="fullest", pile=at)) for text, at in memory_verdict(charts, names)]
        beats += [Beat(line, Shot("heaviest")) for line in weights_verdict(charts, names)]
        beats += [Beat(line, Shot("sum")) for line in sum_verdict(charts, names)]
    return beats
