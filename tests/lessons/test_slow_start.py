"""A first pass that warms up must not pass for a typical one."""

import pytest

from scenes.compare import Compare
from scenes.offload import Offload
from scenes.storyboards.offload.cast import Cast
from scenes.widgets.compare.offloads import OffloadsStage
from scenes.widgets.offload.bookends import time_split
from scenes.widgets.theme import LEFT, RIGHT
from simulator.trace.comparison.offloads import Comparison
from tests.lessons.screen import layout_faults, moments
from tests.lessons.test_offload_storyboard import captions_of
from tests.trace.by_hand import timed_passes


@pytest.mark.parametrize(
    ("compute", "waiting", "blame"),
    [
        ((300, 0), (0, 0), "After the first token, the main cost was copying, from disk and CPU RAM alike."),
        ((10, 10), (300, 0), "After the first token, the main cost was computing, not copying."),
        ((300, 10), (0, 0), "What held this run back most was still computing, not copying."),
        ((20, 0), (0, 0), "What held this run back most was still computing, not copying."),
    ],
)
def test_a_slow_first_pass_does_not_decide_the_blame(tmp_path, compute, waiting, blame):
    assert blame in captions_of(timed_passes(tmp_path, compute, waiting))


@pytest.mark.parametrize(
    ("compute", "waiting", "heading", "times"),
    [
        ((300, 0), (0, 0), "50 ns per later token", {"Computing": 15, "Waiting": 20}),
        ((10, 10, 10), (300, 0, 0), "60 ns per later token", {"Computing": 25, "Waiting": 20}),
        ((300, 10), (0, 0), "205 ns per token", {"Computing": 170, "Waiting": 20}),
    ],
)
def test_the_longest_bar_is_the_cost_that_is_blamed(tmp_path, manim_config, compute, waiting, heading, times):
    scene = Offload(timed_passes(tmp_path, compute, waiting).run())
    price, *rest = [screen for _, _, screen in moments(scene) if screen.text("split")]
    assert "later" not in price.text("split")
    for screen in rest[-2:]:
        assert layout_faults(screen) == []
        assert heading in screen.text("split")
        widths = {name: screen.items["split", name].width for name in times}
        assert max(widths, key=widths.get) == max(times, key=times.get)
        for name, time in times.items():
            assert screen.text("split", name, "value").startswith(f"{time} ns")


@pytest.mark.parametrize(("extra", "note"), [(20, None), (300, "The first token took 350 ns, and the second 50 ns.")])
def test_the_verdict_and_inspect_set_a_slow_first_pass_apart(tmp_path, cli, extra, note):
    picture = time_split(Cast(timed_passes(tmp_path, (extra, 0)).run()), 1)
    assert getattr(picture.get(("split", "start")), "text", None) == note
    lines = [line.strip() for line in cli("inspect", tmp_path / "run.jsonl").stdout.splitlines()]
    assert [line for line in lines if line.startswith("The first")] == [note] * bool(note)


def test_a_comparison_gives_the_later_times_where_the_first_pass_picks_the_winner(tmp_path):
    cold, steady = (timed_passes(tmp_path, extra).run() for extra in ((300, 0), (40, 40)))
    comparison = Comparison(cold, steady)
    assert comparison.faster.run is steady
    assert f"90 ns for “{comparison.faster.name}” and 50 ns for “{comparison.slower.name}”" in comparison.remarks[-1]
    assert Comparison(steady, steady).remarks == []


@pytest.mark.parametrize(("later", "ending"), [(30, "”, 1.60× as long."), (0, "”.")])
def test_the_later_passes_get_a_ratio_of_their_own_if_the_lead_holds(tmp_path, later, ending):
    comparison = Comparison(timed_passes(tmp_path, (600, 0), (0, later)).run(), timed_passes(tmp_path).run())
    assert comparison.first_pass_remark.endswith(ending)


@pytest.mark.parametrize(("other", "only_at_first"), [((40, 40), True), ((0, 0), True), ((700, 200), False)])
def test_a_lead_that_the_later_passes_do_not_keep_is_put_down_to_the_first(tmp_path, other, only_at_first):
    runs = [timed_passes(tmp_path, extra).run() for extra in ((300, 0), other)]
    answer = OffloadsStage(*runs).storyboard.beats[-1]
    assert ("only because of the first token" in answer.caption) == only_at_first
    assert (answer.shot.focus is None) == only_at_first


@pytest.mark.parametrize(("other", "only_at_first"), [((40, 40), True), ((0, 0), True), ((700, 200), False)])
def test_such_a_lead_is_never_announced_without_its_cause(tmp_path, other, only_at_first):
    runs = [timed_passes(tmp_path, extra, emulated=True).run() for extra in ((300, 0), other)]
    captions = [beat.caption for beat in OffloadsStage(*runs).storyboard.beats]
    claims = [caption for caption in captions if "as fast" in caption or "is the faster" in caption]
    assert {"the first token" in claim for claim in claims} == {only_at_first}
    assert any("On a real GPU" in caption for caption in captions) != only_at_first


def test_the_last_word_takes_its_reason_from_the_later_passes(tmp_path):
    cold, warm = timed_passes(tmp_path, (600, 0), (30, 30)).run(), timed_passes(tmp_path).run()
    comparison = Comparison(cold, warm)
    assert "300 ns less on computing" in comparison.cause
    assert comparison.answer.endswith("after the first token too, by 30 ns per token: it loads the weights faster.")


@pytest.mark.parametrize("other", [(0, 0), (40, 40), (100, 200)])
def test_a_comparison_charts_the_later_passes_while_it_speaks_of_them(tmp_path, manim_config, other):
    scene = Compare(*(timed_passes(tmp_path, extra).run() for extra in ((600, 0), other)))
    verdict = [screen for beat, _, screen in moments(scene) if beat.shot.stage == "split"]
    for screen, times, meaning in (
        (verdict[0], (350, 50 + sum(other) / 2), "per token, on average"),
        *((screen, (50, 50 + other[1]), "per later token, on average") for screen in verdict[-2:]),
    ):
        assert layout_faults(screen) == []
        for side, time in enumerate(times):
            assert screen.text(side, "figure", "time") == f"{time:.0f} ns"
            assert screen.text(side, "figure", "time", "meaning") == meaning
            assert screen.items[side, "share", "between layers"].right == pytest.approx(
                LEFT + (RIGHT - LEFT) * time / 350
            )


def test_a_lead_from_a_quick_first_pass_is_put_down_to_it_too(tmp_path):
    head_start, steady = (timed_passes(tmp_path, extra, (0,) * 3).run() for extra in ((0, 60, 60), (50, 50, 50)))
    comparison = Comparison(head_start, steady)
    assert (comparison.faster.run, comparison.winner) == (head_start, None)
    assert comparison.first_pass_remark.startswith("The first token sways the averages. Later ones took 110 ns")
    assert "only because of the first token" in comparison.answer


@pytest.mark.parametrize(
    ("later", "answer"),
    [
        ((40,) * 4, "So “second run” is faster after the first token, by 40 ns per token: its layers finish sooner."),
        (
            (0, 0, 0, 160),
            "But “second run” is the faster in only 1 of 4 later tokens. So neither way is clearly faster here.",
        ),
        ((1,) * 4, "So neither way is clearly faster here."),
    ],
)
def test_the_later_passes_decide_a_tie_if_their_lead_is_steady(tmp_path, later, answer):
    runs = [timed_passes(tmp_path, (9000, *extra), (0,) * 5).run() for extra in (later, (0,) * 4)]
    assert Comparison(*runs).is_a_tie
    last = OffloadsStage(*runs).storyboard.beats[-1]
    decided = "neither" not in answer
    assert (last.caption, last.shot.focus == 1, last.shot.without_first) == (answer, decided, decided)


def test_a_later_lead_in_emulated_computing_is_not_passed_off_as_a_gpus(tmp_path):
    runs = [timed_passes(tmp_path, (9000, later), emulated=True).run() for later in (40, 0)]
    later, doubt, answer = (beat.caption for beat in OffloadsStage(*runs).storyboard.beats[-3:])
    assert (Comparison(*runs).remarks, "On a real GPU" in doubt) == ([later, doubt], True)
    assert answer.endswith("its layers finish sooner on this CPU.")
