"""What the paging lesson shows, against the raw events."""

import dataclasses

import pytest

import tracereel
from scenes.paging import Paging
from scenes.storyboards.paging import Scene
from scenes.widgets import theme
from simulator.trace.events import Matrix, PageIn, PageOut, Release, Update
from simulator.trace.quantities import format_bytes
from simulator.trace.replay import Replay
from tests.lessons.screen import moments
from tests.recordings import TABLES

pytestmark = pytest.mark.usefixtures("manim_config")


def area(seen):
    return seen.width * (seen.bottom - seen.top)


def check(scene, run):
    scales = []
    for beat, _, screen in moments(scene):
        t, now = beat.shot.end, beat.shot.scene
        dropped = max((release.t for release in run.select(Release) if release.t <= t), default=-1)
        copied, back = ([span for span in run.select(kind) if span.end <= t] for kind in (PageIn, PageOut))
        held = [copy for copy in copied if copy.t > dropped]
        scales += [
            sum(map(area, screen.named("matrix", m.name))) / (m.rows * m.row_bytes)
            for m in run.select(Matrix)
            if screen.named("matrix", m.name) and now < Scene.HEAT
        ]
        if Scene.GPU <= now <= Scene.DROP:
            assert screen.text("gpu", "held") == f"holds {format_bytes(sum(copy.bytes for copy in held))}"
            shown = {seen.key[1:] for seen in screen.named("held") if isinstance(seen.key[-1], int)}
            magnified = scene.stage.gpu.magnified
            assert shown == {(copy.matrix, row) for copy in held for row in copy.rows if row in magnified}
            scales += [area(screen.items["true size",]) / sum(copy.bytes for copy in held)] if held else []
        stale = {seen.key[1:] for seen in screen.named("mark") if seen.is_filled(theme.PINK)}
        unwritten = [u for u in run.select(Update) if u.end <= t and not any(copy.t >= u.end for copy in back)]
        grids = scene.stage.grids
        assert stale == {(name, grids.first_of_mark(row)) for u in unwritten for name in u.matrices for row in u.rows}
        if now is Scene.ROWS_IN:
            rows = {row for copy in held for row in copy.rows}
            marks = [seen.key[2] for seen in screen.named("mark", "rows")]
            assert all(any(0 <= row - mark < grids.rows_per_mark for mark in marks) for row in rows)
            assert all(any(0 <= row - mark < grids.rows_per_mark for row in rows) for mark in marks)
        if now is Scene.REACH:
            travelled = {row for copy in copied for row in copy.rows}
            assert screen.text("reach", "never") == f"{scene.stage.cast.table.rows - len(travelled):,} never did"
        if now in (Scene.HEAT, Scene.HOTTEST):
            assert screen.text("figure", "in") == format_bytes(sum(copy.bytes for copy in copied))
            assert screen.text("figure", "out") == format_bytes(sum(copy.bytes for copy in back))
            for seen in (seen for seen in screen.named("hot") if seen.key[-1] == "count"):
                assert seen.text == str(sum(seen.key[1] in copy.rows for copy in copied if copy.matrix == "rows"))
    assert screen.text("figure", "back") == format_bytes(sum(copy.bytes for copy in back) / len(run.select(Release)))
    assert max(scales) == pytest.approx(min(scales))


@pytest.mark.parametrize("name", TABLES)
def test_every_beat_shows_what_the_trace_says(recording, name):
    scene = Paging(run := tracereel.read(recording(name)).run())
    check(scene, run)
    assert any("travel back" in beat.caption for beat in scene.stage.storyboard.beats) == bool(run.select(PageOut))


def test_a_scene_that_keeps_dropped_rows_is_caught(recording):
    scene = Paging(run := tracereel.read(recording("words")).run())
    scene.stage._replay = Replay(dataclasses.replace(run, events=[e for e in run.events if not isinstance(e, Release)]))
    with pytest.raises(AssertionError):
        check(scene, run)
