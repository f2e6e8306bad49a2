"""What the pipeline lesson shows, against the raw events."""

import dataclasses

import pytest

import tracereel
from scenes.compare import Compare
from scenes.pipeline import Pipeline
from scenes.widgets import theme
from simulator.trace.events import Stage, Work
from simulator.trace.quantities import format_bytes
from tests.lessons.screen import layout_faults, moments
from tests.recordings import PIPELINES, cases

pytestmark = pytest.mark.usefixtures("manim_config")


def run_of(path, contended):
    run = tracereel.read(path).run()
    return dataclasses.replace(run, settings=run.settings | {"contended": contended})


def kept_at(works, stage, t):
    done = [work for work in works if work.rank == stage and work.end <= t]
    freed = {work.microbatch for work in done if work.phase == "backward"}
    return {work.microbatch: work.kept for work in done if work.kept and work.microbatch not in freed}


def check(scene, run):
    chart, per_byte = scene.stage.chart, []
    recorded = [work for work in run.select(Work) if work.step == chart.cut.step]
    for beat, progress, screen in moments(scene, shares=(0.5,)):
        shot = beat.shot
        assert ("Not wall-clock time" in screen.text("footnote")) == run.settings["contended"]
        if not (shot.scene == "flow" or shot.idle):
            continue
        now = shot.time(1 if progress is None else progress)
        for stage in range(run.rank_count):
            lane = screen.items["lane", f"Stage {stage}"]
            bars = [bar for bar in screen.named("bar") if bar.text is None and lane.contains(*bar.centre)]
            bars = sorted(
                (bar for bar in bars if bar.is_filled(theme.COMPUTING) or bar.is_filled(theme.PINK)),
                key=lambda bar: bar.left,
            )
            for bar, work in zip(
                bars[: None if now == chart.length else -1],
                (w for w in recorded if w.rank == stage),
                strict=now == chart.length,
            ):
                assert bar.is_filled(theme.PINK) == (work.phase == "backward")
                assert bar.width == pytest.approx(
                    lane.width * (work.cpu if run.settings["contended"] else work.dur) / chart.length, abs=0.01
                )
            if shot.piles:
                kept = kept_at(chart.works, stage, now)
                blocks = {
                    seen.key[2]: seen.bottom - seen.top for seen in screen.named("pile", stage) if seen.text is None
                }
                assert (blocks.keys(), screen.text("held", stage)) == (kept.keys(), format_bytes(sum(kept.values()))), (
                    "the pile"
                )
                per_byte += [blocks[microbatch] / size for microbatch, size in kept.items()]
            if shot.end and not shot.lapse and not shot.idle:
                running = [
                    f"{w.phase[0].upper()}{w.microbatch}" for w in chart.works if w.rank == stage and w.t <= now < w.end
                ]
                assert screen.text("chip", stage, "label") == next(iter(running), None)
    assert max(per_byte, default=0) == pytest.approx(min(per_byte, default=0))


@pytest.mark.parametrize("name", cases(PIPELINES))
@pytest.mark.parametrize("contended", [True, False])
def test_every_beat_shows_what_the_trace_says(recording, name, contended):
    check(Pipeline(run := run_of(recording(name), contended)), run)


@pytest.mark.parametrize("name", ["one_piece", "known_case"])
def test_a_stage_is_the_largest_only_if_another_is_smaller(recording, name):
    run = tracereel.read(recording(name)).run()
    unequal = len({stage.bytes for stage in run.select(Stage)}) > 1
    assert unequal == (name == "known_case")
    said = {
        beat.shot.scene: beat.caption + (screen.text("figure", "weights", "meaning") or "")
        for beat, _, screen in moments(Pipeline(run), shares=())
        if beat.shot.arriving
    }
    assert ["largest" in said[scene] for scene in ("dealt", "verdict")] == [unequal, unequal]


def test_a_scene_that_never_frees_activations_is_caught(recording):
    scene = Pipeline(run := run_of(recording("1f1b"), True))
    timed = scene.stage._replay.run
    timed.events = [
        dataclasses.replace(work, microbatch=99) if work.phase == "backward" else work for work in timed.events
    ]
    with pytest.raises(AssertionError):
        check(scene, run)


@pytest.mark.parametrize(
    "names", [("gpipe", "1f1b"), pytest.param(("long_pipe", "known_case"), marks=pytest.mark.slow)]
)
def test_two_schedules_side_by_side(recording, cli, names):
    scene = Compare(*(tracereel.read(recording(name)).run() for name in names))
    shown = set()
    for beat, progress, screen in moments(scene, shares=(0.5,)):
        assert layout_faults(screen, at_rest=progress is None) == []
        if beat.shot.scene == "fullest":
            shown.add(tuple(screen.text(side, "peak", 0, "label") for side in (0, 1)))
    peaks = [max(sum(kept_at(chart.works, 0, w.end).values()) for w in chart.works) for chart in scene.stage.charts]
    assert shown == {tuple(map(format_bytes, peaks))}
    if names[0] == "gpipe":
        assert "holds 4 at once, where “GPipe” holds 8" in cli("inspect", *map(recording, names)).stdout
