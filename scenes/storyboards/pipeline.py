"""The pipeline lesson's storyboards, for one run and for two. Every number and claim is computed from the trace."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

from scenes.storyboards.beats import (
    ENDINGS,
    MOST_FLASHES_PER_SECOND,
    RECORDINGS,
    Beat,
    Chapter,
    Storyboard,
    round_factor,
)
from simulator.trace.comparison.pipelines import chart_verdict
from simulator.trace.events import Tie
from simulator.trace.quantities import counted, format_bytes, format_share, listed, printable
from simulator.trace.schedule import REBUILT, Chart
from simulator.trace.summary import run_conditions

MOST_STAGES = 8
_LONGEST_PLAY = 14.0


@dataclass(frozen=True)
class Shot:
    scene: Literal["model", "dealt", "batch", "cut", "flow", "verdict"]
    start: int = 0  # on the chart's clock
    end: int = 0
    slowdown: float | None = None
    lapse: bool = False
    idle: bool = False  # hatch the time in which a stage did nothing
    piles: bool = False  # show the activations
    focus: int | None = None  # the stage, or of two runs the run, that the caption speaks of
    arriving: bool = False

    def time(self, progress: float) -> int:
        return self.start + round((self.end - self.start) * progress)


def shown_stages(chart: Chart) -> list[int]:
    return sorted({*list(chart.stages)[: MOST_STAGES - 1], len(chart.stages) - 1})


def pipeline_storyboard(chart: Chart) -> Storyboard[Shot]:
    chapters = [
        Chapter("stages", "One model, several devices", _stages(chart)),
        Chapter("micro-batches", "Cutting the batch", _cutting(chart)),
        Chapter("flow", "Through the pipeline", _flow(chart)),
        Chapter("bubble", "The idle bubble", _bubble(chart)),
        Chapter("activations", "Activations pile up", _activations(chart)),
        Chapter("verdict", "The verdict", _verdict(chart)),
    ]
    return _storyboard([chart], [chapter for chapter in chapters if chapter.beats], [chart.name], "flow")


def _storyboard(
    charts: list[Chart], chapters: list[Chapter[Shot]], conditions: list[str], featured: str
) -> Storyboard[Shot]:
    runs = [chart.run for chart in charts]
    conditions += ["random weights"] * any(run.settings.get("random_weights") for run in runs)
    conditions += dict.fromkeys(each for run in runs for each in (RECORDINGS[run.status], *run_conditions(run)))
    footnote = "Stages and micro-batches count from 0."
    if charts[0].rebuilt:
        footnote = f"Not wall-clock time: {REBUILT} and the executed order."
    return Storyboard(_model(charts[0]), conditions, footnote, chapters, featured)


def _model(chart: Chart) -> str:
    return printable((chart.run.setting("model", str) or "The model").rpartition("/")[2], 28)


def _play(charts: list[Chart], caption: str, start: int, end: int, seconds: float, **shot: Any) -> Beat[Shot]:
    """Slowly enough that no stage flashes, or else as a time-lapse."""
    starts = [
        [w.t for w in chart.works if w.rank == stage and start <= w.t <= end]
        for chart in charts
        for stage in chart.stages
    ]
    gaps = [b - a for each in starts for a, b in zip(each, each[MOST_FLASHES_PER_SECOND:], strict=False)]
    slowdown = round_factor(seconds * 1e9 / max(1, end - start))
    calm = max(slowdown, round_factor(1e9 / max(1, min(gaps)), up=True)) if gaps else slowdown
    lapse = calm * (end - start) / 1e9 > _LONGEST_PLAY
    slowdown = slowdown if lapse else calm
    return Beat(caption, Shot("flow", start, end, slowdown, lapse, **shot), (end - start) * slowdown / 1e9)


def _stages(chart: Chart) -> list[Beat[Shot]]:
    count, stages = len(chart.stages), chart.stages.values()
    layers = sum(len(stage.layers) for stage in stages)
    beats = [
        Beat(
            f"{_model(chart)} has {counted(layers, 'layer')}. How can {counted(count, 'device')} share the work "
            "of running it?",
            Shot("model", arriving=True),
            1.2,
            False,
        ),
        Beat(
            "Each device takes some layers in a row: a stage. The largest holds "
            f"{format_bytes(max(stage.bytes for stage in stages))} of weights.",
            Shot("dealt", arriving=True),
            2.4,
        ),
    ]
    if ties := sorted({tie.rank for tie in chart.run.select(Tie)}):
        beats.append(
            Beat(f"Stages {listed(list(map(str, ties)))} share weights, so each holds a copy of those.", Shot("dealt"))
        )
    if chart.run.settings.get("backend") == "gloo":
        beats.append(Beat("In this run, each stage is a process on the CPU.", Shot("dealt")))
    if count > MOST_STAGES:
        beats.append(
            Beat(f"Only {MOST_STAGES} of the {count} stages are drawn: the first ones, and the last.", Shot("dealt"))
        )
    return beats


def _cutting(chart: Chart) -> list[Beat[Shot]]:
    sizes = chart.cut.sizes
    whole = f"A batch of {counted(sum(sizes), 'row')} must pass through the stages in order."
    if len(sizes) == 1:
        return [Beat(f"{whole} Here it goes whole.", Shot("batch"))]
    each = counted(sizes[0], "row") if len(set(sizes)) == 1 else f"{min(sizes)} or {max(sizes)} rows"
    return [
        Beat(f"{whole} In one piece, it would keep only one busy at a time.", Shot("batch")),
        Beat(f"So it is cut into {len(sizes)} micro-batches, of {each} each.", Shot("cut")),
    ]


def _flow(chart: Chart) -> list[Beat[Shot]]:
    works, last, several = chart.works, len(chart.stages) - 1, len(chart.cut.sizes) > 1
    beats: list[Beat[Shot]] = []
    rebuilt = " It is rebuilt from CPU times, as if each stage had a core to itself." * chart.rebuilt
    beats.append(Beat(f"A chart will show what each stage does, and when.{rebuilt}", Shot("flow")))
    backward = next((work for work in works if work.phase == "backward"), None)
    through = next((work.end for work in works if work.rank == last), chart.length)
    filling = (
        "As it moves on, the next one follows, so stages work at the same time."
        if several
        else "It moves on from stage to stage."
    )
    stretches = [
        ("The first micro-batch runs forward through stage 0.", works[0].end, 2.5),
        (filling, through, 5.0),
    ]
    if backward is not None and chart.cut.schedule == "gpipe":
        stretches += [
            ("GPipe first runs every micro-batch forward.", backward.t, 5.0),
            (
                "Then each runs backward, from the last stage to the first, to work out the gradients.",
                chart.length,
                9.0,
            ),
        ]
    elif backward is not None:
        back = next((work.end for work in works if work.phase == "backward" and work.rank == 0), chart.length)
        stretches += [
            (
                "At the end it turns round at once, and runs backward for the gradients. New ones wait "
                "until it is back.",
                back,
                6.0,
            ),
            (
                "From then on, each stage takes turns while it can: one forward, one backward. That is 1F1B.",
                chart.length,
                9.0,
            ),
        ]
    else:
        stretches.append(
            ("The rest follow, until the last one comes out. In inference, nothing runs backward.", chart.length, 6.0)
        )
    now = 0
    for caption, until, seconds in stretches:
        if until > now:
            beats.append(_play([chart], caption, now, until, seconds))
            now = until
    if not chart.whole:
        beats.append(
            Beat(
                f"{ENDINGS.get(chart.run.status, 'The recording ends')} here, inside the step.", Shot("flow", now, now)
            )
        )
    return beats


def _bubble(chart: Chart) -> list[Beat[Shot]]:
    stages, count = len(chart.stages), len(chart.cut.sizes)
    if not chart.whole or stages == 1:
        return []
    shot = Shot("flow", chart.length, chart.length, idle=True)
    formula = f"({stages} − 1) / ({count} + {stages} − 1) = {format_share(chart.textbook_bubble)}"
    beats = [
        Beat(
            f"Where it is hatched, a stage has nothing to do. That is the bubble: {format_share(chart.bubble)} of all "
            "the stages’ time.",
            shot,
        ),
        Beat(
            f"For P equal stages and M micro-batches, the textbook gives (P − 1) / (M + P − 1). Here: {formula}.", shot
        ),
    ]
    busiest, idlest = (choose(chart.stages, key=chart.busy) for choose in (max, min))
    ratio = chart.busy(busiest) / max(1, chart.busy(idlest))
    if chart.bubble > chart.textbook_bubble + 0.04 and ratio > 1.15:
        caption = (
            f"These stages are not equal: stage {busiest} works {ratio:.1f}× as long as stage {idlest}, and the others "
            "wait for it."
        )
        beats.append(Beat(caption, replace(shot, focus=busiest)))
    return beats


def _activations(chart: Chart) -> list[Beat[Shot]]:
    if not chart.peak or not chart.whole:
        return []
    fullest = max(chart.stages, key=chart.final.peak_bytes.__getitem__)
    own = [work for work in chart.works if work.rank == fullest]
    held = list(accumulate(1 if work.phase == "forward" else -1 for work in own))
    top = own[held.index(max(held))].end
    caption = (
        f"At its fullest, stage {fullest} holds {counted(chart.final.peak_count[fullest], 'micro-batch')}: "
        f"{format_bytes(chart.peak)}."
    )
    return [
        _play(
            [chart],
            "The same step again. Each forward pass leaves activations, which its backward pass will need.",
            0,
            top,
            5.0,
            piles=True,
        ),
        Beat(caption, Shot("flow", top, top, piles=True, focus=fullest)),
        _play([chart], "Each backward pass frees its own, until none are left.", top, chart.length, 5.0, piles=True),
    ]


def _verdict(chart: Chart) -> list[Beat[Shot]]:
    if not chart.whole:
        return []
    shot, stages = Shot("verdict", chart.length, chart.length), len(chart.stages)
    caption = (
        f"That is a pipeline: each of {counted(stages, 'device')} holds only its own layers, and works "
        f"{format_share(1 - chart.bubble)} of the time on average."
    )
    beats = [Beat(caption, replace(shot, arriving=True), 1.2, False)]
    if stages > 1:
        memory = {
            "gpipe": " GPipe keeps the activations of them all.",
            "1f1b": f" With 1F1B, no stage ever holds more than {stages} of them.",
        }
        beats.append(Beat(f"More micro-batches shrink the bubble.{memory.get(chart.cut.schedule, '')}", shot))
    return beats


def pipelines_storyboard(charts: list[Chart], names: list[str]) -> Storyboard[Shot]:
    length = max(chart.length for chart in charts)
    rules = {
        "gpipe": "runs all micro-batches forward, and then all backward",
        "1f1b": "runs a micro-batch backward as soon as it can",
    }
    opening = [
        Beat(
            f"{_model(charts[0])} is split into stages, and run in two ways. Which needs less memory, and why?",
            Shot("flow"),
        )
    ]
    opening.append(
        Beat(
            "Each forward pass leaves activations in its stage, until the backward pass has used them.",
            Shot("flow", piles=True),
        )
    )
    plays = [
        _play(
            [chart],
            f"“{name}” {rules.get(chart.cut.schedule, 'runs each micro-batch forward only')}. Watch its activations.",
            0,
            length,
            11.0,
            piles=True,
            focus=index,
        )
        for index, (chart, name) in enumerate(zip(charts, names, strict=True))
    ]
    time, *memory = chart_verdict(charts, names)
    end = Shot("flow", length, length, piles=True)
    closing = [Beat(time, replace(end, idle=True)), *(Beat(line, end) for line in memory)]
    chapters = [
        Chapter("question", "One model, two schedules", opening),
        Chapter("flow", "One step of each", plays),
        Chapter("verdict", "The verdict", closing),
    ]
    return _storyboard(charts, chapters, [], "flow")
