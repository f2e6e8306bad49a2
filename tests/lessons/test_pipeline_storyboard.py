"""What the pipeline lesson says about overlap and idle time."""

from dataclasses import replace

import pytest

from scenes.storyboards.pipeline import pipeline_storyboard
from simulator.trace.events import Work
from simulator.trace.schedule import Chart
from tests.lessons.pipelines_by_hand import EVEN, timed


def last_on_the_bubble(chart):
    return [beat.caption for beat in pipeline_storyboard(chart).beats if beat.shot.scene == "textbook"][-1]


@pytest.mark.parametrize(("split", "who"), [([2, 6], "which waits"), ([2, 6, 3], "and the others wait")])
def test_those_who_wait_for_a_slow_stage_are_counted(tmp_path, split, who):
    captions = [beat.caption for beat in pipeline_storyboard(Chart(timed(tmp_path, split, 8))).beats]
    assert f"These stages are not equal: stage 1 works 3.0× as long as stage 0, {who} for it." in captions


@pytest.mark.parametrize(
    ("other", "rebuilt", "reason"),
    [
        ({}, False, "More micro-batches shrink that share."),
        ({"delay": 1}, False, "More micro-batches shrink that share."),
        ({"delay": 20}, False, "vary in length or start late. The formula leaves that out."),
        (
            {"delay": 20, "costs": [4, 5]},
            False,
            "vary in length or start late. The formula leaves that out.",
        ),
        ({"delay": 5, "costs": [2, 6]}, False, "stage 1 works 3.0× as long as stage 0, which waits for it."),
        ({"costs": [7, 8]}, False, "mostly because its stages are not equally fast."),
        ({"delay": 20}, True, "More micro-batches shrink that share."),
    ],
)
def test_idling_beyond_the_textbook_is_put_down_to_its_larger_cause(tmp_path, other, rebuilt, reason):
    assert last_on_the_bubble(Chart(timed(tmp_path, **EVEN | other), rebuilt)).endswith(reason)


def test_a_rebuilt_chart_blames_no_delay_as_it_draws_none(tmp_path):
    run = timed(tmp_path, **EVEN)
    run.events[:] = [replace(e, cpu=5 * e.cpu) if isinstance(e, Work) and e.microbatch == 3 else e for e in run.events]
    assert "mostly because passes vary in length. " in last_on_the_bubble(Chart(run, rebuilt=True))


@pytest.mark.parametrize(
    ("other", "overlap", "claim"),
    [
        ({}, 1, "work at the same time"),
        ({"split": [4, 4, 4]}, 1, "work at the same time"),
        ({"delay": 4}, 4 / 8, "work at the same time"),
        ({"delay": 26}, 2 / 30, "work at the same time, if only briefly"),
        ({"split": [1, 10], "microbatches": 2}, 1 / 10, "work at the same time, if only briefly"),
        ({"delay": 28}, 0, "could work at the same time"),
        ({"delay": 40}, 0, "could work at the same time"),
    ],
)
def test_stages_are_said_to_work_together_only_as_far_as_they_did(tmp_path, other, overlap, claim):
    chart = Chart(timed(tmp_path, **EVEN | other))
    (beat,) = (beat for beat in pipeline_storyboard(chart).beats if beat.caption.startswith("As it moves on"))
    assert chart.overlap(beat.shot.start, beat.shot.end) == pytest.approx(overlap, abs=1e-5)
    assert beat.caption == f"As it moves on, the next one follows, so stages {claim}."
