"""Two pipeline runs on one clock. Every number and claim is computed from their traces."""

from dataclasses import replace

from scenes.storyboards.beats import Beat, Chapter, Storyboard
from scenes.storyboards.pipeline import Shot, charted, play
from scenes.storyboards.words import VERDICT, model_name
from simulator.trace.comparison.pipelines import chart_verdict
from simulator.trace.schedule import Chart


def pipelines_storyboard(charts: list[Chart], names: list[str]) -> Storyboard[Shot]:
    length = max(chart.length for chart in charts)
    rules = {
        "gpipe": "runs all micro-batches forward, and then all backward",
        "1f1b": "runs a micro-batch backward as soon as it can",
    }
    trains = any(chart.trains for chart in charts)
    opening = [
        Beat(
            f"{model_name(charts[0].run)} is split into stages, one for each device, and run in two ways. Which "
            "needs less memory, and why?",
            Shot("dealt", arriving=True),
            2.4,
        ),
        Beat(
            "Each batch is cut into micro-batches. A chart will show when each runs forward (F)"
            f"{' and backward (B)' * trains}.",
            Shot("flow"),
        ),
        Beat(
            "Each forward pass leaves activations in its stage, until the backward pass has used them."
            if trains
            else "Activations pile up in a stage only if a backward pass will need them.",
            Shot("flow", piles=True),
        ),
    ]
    plays = [
        play(
            chart,
            f"“{name}” {rules.get(chart.cut.schedule, 'runs each micro-batch forward only')}. Watch its activations.",
            0,
            length,
            11.0,
            piles=True,
            spotlight=(index,),
        )
        for index, (chart, name) in enumerate(zip(charts, names, strict=True))
    ]
    time, *memory = chart_verdict(charts, names)
    end = Shot("flow", start=length, end=length, piles=True)
    closing = [
        Beat(time, replace(end, scene="bubble")),
        *(Beat(line, replace(end, scene="fullest")) for line in memory),
    ]
    chapters = [
        Chapter("question", "Which way needs less memory?", opening),
        Chapter("flow", "One step of each", plays),
        Chapter("verdict", VERDICT, closing),
    ]
    return charted(charts, chapters, [])
