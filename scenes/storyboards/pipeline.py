"""The pipeline lesson's storyboard. Every number and claim is computed from the trace."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

from scenes.storyboards.beats import Beat, Chapter, Storyboard
from scenes.storyboards.clock import Stretch, calm_slowdown, slowdown_to_fill
from scenes.storyboards.words import ENDINGS, VERDICT, conditions_of, model_name
from simulator.trace.quantities import counted, format_bytes, format_share, listed, printable
from simulator.trace.schedule import CLEAR_GAP, REBUILT, Chart

MOST_STAGES = 8
_LONGEST_PLAY = 14.0
_CLEARLY_SLOWER = 1.15
_BRIEF_OVERLAP = 0.25  # of the stretch that its caption plays
_Scene = Literal["model", "dealt", "shared", "batch", "cut", "flow", "bubble", "textbook", "verdict"]
_ComparingScene = Literal["fullest", "heaviest", "sum"]


@dataclass(frozen=True)
class Shot(Stretch):
    """Its times are on the chart's clock."""

    scene: _Scene | _ComparingScene
    piles: bool = False  # show the activations
    spotlight: tuple[int, ...] = ()  # the stages, or of two runs the run, that the caption speaks of
    pile: int | None = None  # of two runs, the stage whose activations it compares, if not each one's fullest
    arriving: bool = False

    @property
    def idle(self) -> bool:
        """Whether the time in which a stage did nothing is hatched."""
        return self.scene in ("bubble", "textbook", "verdict")

    def speaks_of(self, index: int) -> bool:
        return not self.spotlight or index in self.spotlight


def shown_stages(chart: Chart) -> list[int]:
    return sorted({*list(chart.stages)[: MOST_STAGES - 1], len(chart.stages) - 1})


def pipeline_storyboard(chart: Chart) -> Storyboard[Shot]:
    chapters = [
        Chapter("stages", "How can devices share a model?", _stages(chart)),
        Chapter("micro-batches", "Cutting the batch", _cutting(chart)),
        Chapter("flow", "Through the pipeline", _flow(chart)),
        Chapter("bubble", "The idle bubble", _bubble(chart)),
        Chapter("activations", "Activations pile up", _activations(chart)),
        Chapter("verdict", VERDICT, _verdict(chart)),
    ]
    return charted([chart], chapters, [chart.name])


def charted(charts: list[Chart], chapters: list[Chapter[Shot]], conditions: list[str]) -> Storyboard[Shot]:
    runs = [chart.run for chart in charts]
    footnote = "Stages and micro-batches count from 0."
    if charts[0].rebuilt:
        footnote = f"Not wall-clock time: {REBUILT} and the executed order."
    return Storyboard(model_name(runs[0]), conditions + conditions_of(runs), footnote, chapters, featured="flow")


def play(chart: Chart, caption: str, start: int, end: int, seconds: float, **shot: Any) -> Beat[Shot]:
    """Slowly enough that no stage flashes, or else as a time-lapse."""
    starts = ([w.t for w in chart.works if w.rank == stage and start <= w.t <= end] for stage in chart.stages)
    slowdown = slowdown_to_fill(seconds, end - start)
    played = Shot("flow", start=start, end=end, slowdown=max(slowdown, calm_slowdown(starts)), **shot)
    if played.seconds > _LONGEST_PLAY:
        played = replace(played, slowdown=slowdown, lapse=True)
    return Beat(caption, played, played.seconds)


def _paused(scene: Any, t: int, **shot: Any) -> Shot:
    return Shot(scene, start=t, end=t, **shot)


def _stages(chart: Chart) -> list[Beat[Shot]]:
    count, stages = len(chart.stages), chart.stages.values()
    holder = "Every stage" if chart.weighs_evenly else "The largest"
    beats = [
        Beat(
            f"{model_name(chart.run)} is a chain of layers. How can {counted(count, 'device')} share the work of "
            f"{'training' if chart.trains else 'running'} it?",
            Shot("model", arriving=True),
            1.2,
            False,
        ),
        Beat(
            f"Each device takes a piece of the chain: a stage. {holder} holds "
            f"{format_bytes(max(chart.weights.values()))} of weights.",
            Shot("dealt", arriving=True),
            2.4,
        ),
    ]
    if shared := [f"“{printable(name, 12)}”" for stage in stages for name in stage.shared]:
        beats.append(Beat(f"{listed(shared, 4)} share weights, so each of their stages holds a copy.", Shot("shared")))
    if chart.run.settings.get("backend") == "gloo":
        beats.append(
            Beat("Processes on the CPU stand in for the devices here: real work, but not a GPU’s speed.", Shot("dealt"))
        )
    if count > MOST_STAGES:
        beats.append(
            Beat(f"Only {MOST_STAGES} of the {count} stages are drawn: the first ones, and the last.", Shot("dealt"))
        )
    return beats


def _cutting(chart: Chart) -> list[Beat[Shot]]:
    sizes = chart.cut.sizes
    whole = f"A batch of {counted(sum(sizes), 'sample')} must pass through the stages in order."
    if len(sizes) == 1:
        return [Beat(f"{whole} Here it goes whole.", Shot("batch"))]
    each = counted(sizes[0], "sample") if len(set(sizes)) == 1 else f"{min(sizes)} or {max(sizes)} samples"
    return [
        Beat(f"{whole} In one piece, it would keep only one stage busy at a time.", Shot("batch")),
        Beat(f"So it is cut into {len(sizes)} micro-batches, of {each} each.", Shot("cut")),
    ]


def _flow(chart: Chart) -> list[Beat[Shot]]:
    works, last, several = chart.works, len(chart.stages) - 1, len(chart.cut.sizes) > 1
    beats: list[Beat[Shot]] = []
    rebuilt = " It is rebuilt from CPU times, as if each stage had a core to itself." * chart.rebuilt
    beats.append(Beat(f"A chart will show what each stage does, and when.{rebuilt}", Shot("flow")))
    backward = next((work for work in works if work.phase == "backward"), None)
    through = next((work.end for work in works if work.rank == last), chart.length)
    filling = _following(chart.overlap(works[0].end, through)) if several else "It moves on from stage to stage."
    stretches = [
        ("Micro-batch 0 runs forward through stage 0. That is marked F0.", works[0].end, 2.5),
        (filling, through, 5.0),
    ]
    if backward is not None and chart.cut.schedule == "gpipe":
        stretches += [
            ("GPipe first runs every micro-batch forward.", backward.t, 5.0),
            (
                "Then each runs backward, marked B, from the last stage to the first, to work out the gradients.",
                chart.length,
                9.0,
            ),
        ]
    elif backward is not None:
        held_back = len(chart.cut.sizes) > len(chart.stages) > 1
        back = next((work.end for work in works if work.phase == "backward" and work.rank == 0), chart.length)
        stretches += [
            (
                "After the last stage, micro-batch 0 at once runs backward for its gradients: B0."
                + " Stage 0 waits for it, as starting more would take more memory." * held_back,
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
        until -= until < chart.length  # What starts at that moment belongs to the next caption.
        if until > now:
            beats.append(play(chart, caption, now, until, seconds))
            now = until
    if not chart.whole:
        beats.append(
            Beat(f"{ENDINGS.get(chart.run.status, 'The recording ends')} here, inside the step.", _paused("flow", now))
        )
    return beats


def _following(overlap: float) -> str:
    verb, briefly = "work" if overlap else "could work", ", if only briefly" * (0 < overlap < _BRIEF_OVERLAP)
    return f"As it moves on, the next one follows, so stages {verb} at the same time{briefly}."


def _bubble(chart: Chart) -> list[Beat[Shot]]:
    if not chart.whole or len(chart.stages) == 1:
        return []
    shot, idle = _paused("textbook", chart.length), len(chart.stages) - 1
    beats = [
        Beat(
            f"Where it is hatched, a stage has nothing to do. That is the bubble: {format_share(chart.bubble)} of all "
            "the stages’ time.",
            replace(shot, scene="bubble"),
        ),
        Beat(
            f"Even equal stages idle for {counted(idle, 'turn')} in {idle + len(chart.cut.sizes)}, while the pipeline "
            "fills and drains. More micro-batches shrink that share.",
            shot,
        ),
    ]
    if chart.bubble > chart.textbook_bubble + CLEAR_GAP:
        beats.append(_beyond_textbook(chart, shot))
    return beats


def _beyond_textbook(chart: Chart, shot: Shot) -> Beat[Shot]:
    """Names the larger of two causes: unequal stages, or uneven passes and delays."""
    steady, because = chart.steady_bubble, "This run idles more than that, mostly because"
    if chart.bubble - steady >= steady - chart.textbook_bubble:
        late = " or start late" * (not chart.rebuilt)
        return Beat(f"{because} passes vary in length{late}. The formula leaves that out.", shot)
    busiest, idlest = (choose(chart.stages, key=chart.busy) for choose in (max, min))
    ratio = chart.busy(busiest) / max(1, chart.busy(idlest))
    if ratio <= _CLEARLY_SLOWER:
        return Beat(f"{because} its stages are not equally fast.", shot)
    caption = (
        f"These stages are not equal: stage {busiest} works {ratio:.1f}× as long as stage {idlest}, "
        f"{'which waits' if len(chart.stages) == 2 else 'and the others wait'} for it."
    )
    return Beat(caption, replace(shot, spotlight=(busiest,)))


def _activations(chart: Chart) -> list[Beat[Shot]]:
    if not chart.peak or not chart.whole:
        return []
    fullest = chart.fullest
    own = [work for work in chart.works if work.rank == fullest]
    held = list(accumulate(1 if work.phase == "forward" else -1 for work in own))
    limit = {
        "gpipe": "GPipe keeps them all.",
        "1f1b": f"With {counted(len(chart.stages), 'stage')}, 1F1B never lets in more than {len(chart.stages)}.",
    }.get(chart.cut.schedule, "")
    top = own[held.index(max(held))].end
    caption = (
        f"At its fullest, stage {fullest} holds {counted(chart.final.peak_count[fullest], 'micro-batch')}: "
        f"{format_bytes(chart.peak)}. {limit}"
    ).rstrip()
    return [
        play(
            chart,
            "The same step again. Each forward pass leaves activations, which its backward pass will need.",
            0,
            top,
            5.0,
            piles=True,
        ),
        Beat(caption, _paused("flow", top, piles=True, spotlight=(fullest,))),
        play(chart, "Each backward pass frees its own, until none are left.", top, chart.length, 5.0, piles=True),
    ]


def _verdict(chart: Chart) -> list[Beat[Shot]]:
    if not chart.whole:
        return []
    caption = (
        f"That is a pipeline: each of {counted(len(chart.stages), 'device')} holds only its own layers, and "
        f"works {format_share(1 - chart.bubble)} of the time on average."
    )
    return [Beat(caption, _paused("verdict", chart.length, arriving=True), 1.2, False)]
