"""The names that a comparison gives two pipelines, and its reasons for less memory and more idle time."""

import json

import pytest

from scenes.compare import Compare
from scenes.storyboards.compare.pipelines import pipelines_storyboard
from scenes.widgets.pipeline.chart import ACTIVATIONS
from simulator.trace.comparison.pipelines import chart_names, compared_charts, memory_verdict, time_verdict
from tests.lessons.pipelines_by_hand import EVEN, piped, timed, weighing
from tests.lessons.screen import layout_faults, moments
from tracereel.cli.reports.comparison import report_comparison

GPIPE = "gpipe", "F0 F1 B0 B1"
ALTERNATING = "1f1b", "F0 B0 F1 B1"
FORWARD = "forward", "F0 F1", [4, 4], 0
PEAKS_LAST = "gpipe", "F0 F1 B0 B1 | F0 F1 B0 B1", [4, 4]
PEAKS_FIRST = "1f1b", "F0 F1 B0 B1 | F0 B0 F1 B1", [4, 4]


@pytest.mark.parametrize(
    ("first", "second", "last_word"),
    [
        ((*GPIPE, [4, 4]), (*ALTERNATING, [4, 4]), "So it holds 1 at once, where “A” holds 2."),
        ((*GPIPE, [4, 4]), (*GPIPE, [4, 4], 50), "keeps less for each micro-batch: 200 B against 400 B."),
        ((*GPIPE, [4, 4]), (*GPIPE, [2, 2]), "fewer samples at once: 4 against 8."),
        ((*GPIPE, [4, 4]), (*GPIPE, [2, 1]), "fewer samples at once: 4 against 8, padding included."),
        ((*GPIPE, [4, 4]), ("1f1b", "F0 B0", [2]), "fewer samples at once: 2 against 8."),
        ((*GPIPE, [4, 4]), (*ALTERNATING, [8, 8], 50), "keeps less for each sample: 50 B against 100 B."),
        (PEAKS_LAST, PEAKS_FIRST, "in stage 1. There the other run holds fewer samples at once: 4 against 8."),
        ((*GPIPE, [4, 4]), FORWARD, "It runs no backward pass, so it keeps nothing for one."),
        (FORWARD, FORWARD, "Neither way clearly idles less here."),
    ],
)
def test_the_last_word_names_the_larger_cause(tmp_path, first, second, last_word):
    charts = compared_charts(piped(tmp_path, *first), piped(tmp_path, *second))
    captions = [beat.caption for beat in pipelines_storyboard(charts, ["A", "B"]).beats]
    assert captions[-1].endswith(last_word)
    assert any("backward (B)" in caption for caption in captions) == (first != FORWARD)
    assert any("activations" in caption for caption in captions) == (first != FORWARD)
    assert sum("Watch its activations" in caption for caption in captions) == 2 - [first, second].count(FORWARD)


def test_the_lit_piles_are_those_that_the_caption_compares(tmp_path, manim_config):
    scene = Compare(piped(tmp_path, *PEAKS_LAST), piped(tmp_path, *PEAKS_FIRST))
    lit = [
        {(side, pile.key[2]) for side in (0, 1) for pile in screen.named(side, "pile") if pile.is_filled(ACTIVATIONS)}
        for _, _, screen in moments(scene)
    ]
    assert lit[-2:] == [{(0, 1), (1, 0)}, {(0, 1), (1, 1)}]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"microbatches": 2}, "With equal stages, that alone is 33%, against 11%."),
        ({"split": [2] * 4}, "that alone is 27%, against 11%."),
        ({"split": [2, 6]}, "waiting for stage 1, which works 1.5× as long as the average stage."),
        ({"split": [7, 1], "microbatches": 4}, "waiting for stage 0, which works 1.8× as long as the average stage."),
        ({"costs": [2, 6]}, "1.5× as long as the average stage. That may not repeat."),
        ({"delay": 20}, "mostly through uneven passes or delays between them. That may not repeat."),
        ({"microbatches": 7}, "Neither way clearly idles less here."),
    ],
)
@pytest.mark.parametrize("swapped", [False, True])
def test_more_idle_time_is_put_down_to_its_largest_cause(tmp_path, other, reason, swapped):
    charts = compared_charts(timed(tmp_path, **EVEN), timed(tmp_path, **EVEN | other))
    order = slice(None, None, -1 if swapped else 1)
    said = time_verdict(charts[order], ["A", "B"][order])[1]
    assert said.startswith(("“B” idles more", "Neither"))
    assert said.endswith(reason)


@pytest.mark.parametrize(
    ("other", "last_word"),
    [
        ({"microbatches": 2}, "Less idling need not be faster: added up, the passes of “A” took 4.0× as long."),
        ({"microbatches": 9, "costs": [8, 8]}, "Added up, the passes of “B” took 2.2× as long as the other run’s."),
        ({"microbatches": 2, "costs": [32, 32]}, "Added up, the passes of “B” took 2.0× as long as the other run’s."),
    ],
)
def test_a_run_that_idles_less_is_not_left_looking_faster(tmp_path, other, last_word):
    charts = compared_charts(timed(tmp_path, **EVEN), timed(tmp_path, **EVEN | other))
    assert time_verdict(charts, ["A", "B"])[-1] == last_word


def test_a_layer_is_as_wide_in_both_placements(tmp_path, manim_config):
    _, _, screen = next(moments(Compare(timed(tmp_path, [4, 4], 2), timed(tmp_path, [2, 6], 2))))
    widths = [box.width for side in (0, 1) for box in screen.named(side, "layer") if not box.text]
    assert widths == pytest.approx([widths[0]] * 16)


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ([4, 4], [2, 6], ["4+4 layers", "2+6 layers"]),
        ([4, 4], [2, 3, 3], ["2 stages", "3 stages"]),
        ([4, 4], [4, 4], ["first run", "second run"]),
        ([1] * 19 + [2], [1] * 18 + [2, 1], ["first run", "second run"]),
    ],
)
def test_runs_are_named_by_their_split_if_that_tells_them_apart(tmp_path, first, second, names):
    assert chart_names(compared_charts(timed(tmp_path, first, 2), timed(tmp_path, second, 2))) == names


def test_a_stage_with_fewer_layers_is_said_to_have_them(tmp_path):
    charts = compared_charts(timed(tmp_path, [4, 4], 2, "gpipe"), timed(tmp_path, [2, 6], 2, "gpipe"))
    assert "fewer layers, 4 against 6, and keeps less" in memory_verdict(charts, ["A", "B"])[-1].text


@pytest.mark.parametrize(("split", "differ"), [([2, 6], True), ([4, 4], False)])
def test_weights_join_the_verdict_if_the_heaviest_stages_differ(tmp_path, split, differ):
    charts = compared_charts(timed(tmp_path, [4, 4], 2, "gpipe"), timed(tmp_path, split, 2, "gpipe"))
    captions = [beat.caption for beat in pipelines_storyboard(charts, ["A", "B"]).beats]
    assert captions[-2].endswith("4 B for “A” and 6 B for “B”.") == differ
    assert ("added up" in captions[-1]) == differ


def test_samples_held_in_different_stages_come_with_their_stages(tmp_path):
    lean, full = piped(tmp_path, "1f1b", "F0 B0 F1 B1 | F0 B0 F1 B1", [1, 1]), piped(tmp_path, *PEAKS_FIRST)
    reason = memory_verdict(compared_charts(lean, full), ["A", "B"])[-1]
    assert reason.text == "It peaks in stage 1, holding 1 sample at once. “B” peaks in stage 0, holding 8."


@pytest.mark.parametrize(
    ("per_layer", "other", "answer", "lit"),
    [
        (10, [2, 6], "“4+4 layers” needs less: at most 440 B per device, against 660 B.", {(0, 0), (0, 1), (1, 1)}),
        (10, [7, 1], "“4+4 layers” needs less: at most 440 B per device, against 770 B.", {(0, 0), (0, 1), (1, 0)}),
        (
            200,
            [1, 4, 3],
            "both need about as much: at most 1.2 kB per device, against 1.2 kB.",
            {(0, 0), (0, 1), (1, 1)},
        ),
    ],
)
def test_two_placements_end_on_the_stages_that_need_most(tmp_path, manim_config, per_layer, other, answer, lit):
    scene = Compare(*(weighing(timed(tmp_path, split, 1, "gpipe"), per_layer) for split in ([4, 4], other)))
    *_, (beat, _, screen) = moments(scene)
    assert beat.caption.startswith(f"With weights and activations added up, {answer}")
    assert layout_faults(screen) == []
    bars = {(side, bar.key[2]): bar for side in (0, 1) for bar in screen.named(side, "peak") if not bar.text}
    assert {place for place, bar in bars.items() if bar.is_filled(ACTIVATIONS)} == lit
    for (side, rank), bar in bars.items():
        weights = sum(layer.width for layer in screen.named(side, "layer", rank) if not layer.text)
        assert bar.width / weights == pytest.approx(100 / per_layer, rel=0.01)
        assert screen.items[side, "stage", rank].encloses(bar)


def test_the_sum_can_overturn_a_lead_in_activations(tmp_path):
    even = weighing(timed(tmp_path, [4, 4], 2, "gpipe"), 1000)
    uneven = weighing(timed(tmp_path, [2, 6], 1, "gpipe"), 1000)
    captions = " ".join(beat.caption for beat in pipelines_storyboard(compared_charts(even, uneven), ["A", "B"]).beats)
    assert "“B” needs less memory for activations" in captions
    assert (
        "But with weights and activations added up, “A” needs less: at most 4.8 kB per device, against 6.6 kB."
        in captions
    )


@pytest.mark.parametrize(("schedule", "last_word"), [("gpipe", "With weights and"), ("forward", "Weights need")])
def test_the_terminal_adds_up_weights_and_activations_for_runs_that_train(tmp_path, capsys, schedule, last_word):
    report_comparison(timed(tmp_path, [4, 4], 2, schedule), timed(tmp_path, [2, 6], 2, schedule), as_json=True)
    assert json.loads(capsys.readouterr().out)["verdict"][-1].startswith(last_word)


@pytest.mark.parametrize("schedules", [("forward", "forward"), ("gpipe", "gpipe"), ("forward", "gpipe")])
def test_long_names_leave_the_layout_whole(tmp_path, manim_config, schedules):
    first = timed(tmp_path, [2] * 8, 16, schedules[0], costs=[20] * 8)
    for _, _, screen in moments(Compare(first, timed(tmp_path, [1] * 7 + [9], 16, schedules[1]))):
        assert layout_faults(screen) == []
