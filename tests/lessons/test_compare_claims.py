"""What a comparison says of runs that differ in other ways than the gallery's two."""

import pytest

import tracereel
from scenes.compare import Compare
from scenes.widgets.compare.offloads import OffloadsStage
from simulator.trace.comparison.offloads import Comparison
from simulator.trace.events import Step
from tests.lessons.screen import layout_faults, moments
from tests.models import generate
from tests.recordings import ROOT, routed
from tests.trace import by_hand

ALL = list(range(8))
HALVED = {"gpu": "15MB", "dtype": "bfloat16"}


def said(*runs):
    return " ".join(beat.caption for beat in OffloadsStage(*runs).storyboard.beats)


@pytest.fixture
def net(tmp_path):
    def run(routes=(ALL, ALL), **options):
        routed(tmp_path / "run.jsonl", routes, **options)
        return tracereel.read(tmp_path / "run.jsonl").run()

    return run


@pytest.fixture
def toy(tmp_path):
    def run(**options):
        with tracereel.record(tmp_path / "run.jsonl"):
            generate(tracereel.load("toy", **options), 2)
        return tracereel.read(tmp_path / "run.jsonl").run()

    return run


@pytest.mark.parametrize(("gpu", "route", "too_big"), [("70%", ALL, True), ("1GB", ALL, False), ("50%", [0], True)])
def test_the_model_is_too_big_only_if_it_fits_in_neither_run(net, gpu, route, too_big):
    assert ("more than fit" in said(net([route]), net([route], gpu=gpu))) == too_big


@pytest.mark.parametrize(("gpu", "kept"), [("50%", "all the weights that it uses on"), ("1GB", "all the weights on")])
def test_a_run_that_copies_nothing_need_not_hold_every_weight(net, gpu, kept):
    assert f"keeps {kept} the GPU" in said(net([[0]], gpu=gpu), net([ALL]))


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({}, {}, "“second run” does the same."),
        ({}, {"gpu": "20MB"}, "does the same, but keeps 13.9 MB on the GPU, against 7.6 MB."),
        ({"policy": "lru"}, {"policy": "lru", "gpu": "20MB"}, "but has a cache of 20 MB, against 13 MB."),
        ({"cpu": "1GB"}, {"cpu": 0}, "but keeps nothing in CPU RAM, against 19 MB."),
        ({"prefetch": 1}, {"prefetch": 2}, "but copies up to 2 layers ahead, not 1."),
        ({"prefetch": 0}, {"prefetch": 0, "link": "8GB/s"}, "but its copies are held to 8 GB/s."),
        ({"policy": "lru"}, {"policy": "lru", "prefetch": 1}, "“prefetch” copies layers in ahead of time, and makes"),
    ],
)
def test_the_second_run_is_brought_in_by_what_sets_it_apart(toy, first, second, words):
    assert words in said(toy(**first), toy(**second))


def test_runs_in_two_dtypes_are_named_for_them_and_each_has_its_size(toy, manim_config):
    scene = Compare(toy(dtype="bfloat16"), toy())
    assert [side.name.partition(",")[0] for side in scene.stage.comparison.sides] == ["bfloat16", "float32"]
    assert "13.3 MB of weights in bfloat16, and 27 MB in float32" in scene.stage.storyboard.beats[0].caption
    assert [fault for _, _, screen in moments(scene) for fault in layout_faults(screen)] == []


@pytest.mark.parametrize(("route", "more"), [(ALL, True), ([0], False)])
def test_slots_mean_more_to_copy_only_if_more_was_copied(net, route, more):
    words = said(net(), net([route] * 2, prefetch=1))
    assert "Slots take room" in words
    assert ("more to copy" in words) == more


@pytest.mark.parametrize(("gpu", "waits"), [("50%", True), ("1GB", False)])
def test_hatching_is_explained_only_where_there_is_some(net, gpu, waits):
    words = said(net(gpu="1GB"), net(gpu=gpu))
    assert ("hatched" in words, "neither waited" in words) == (waits, not waits)


def test_where_the_input_picks_the_layers_both_show_the_same_pass(tmp_path):
    def run(extras):
        by_hand.timed_passes(tmp_path, extras, (0,) * len(extras))
        lines = (tmp_path / "run.jsonl").read_text().splitlines(keepends=True)
        del lines[max(index for index, line in enumerate(lines) if '"module": "B"' in line)]
        return tracereel.read(by_hand.write(tmp_path, "".join(lines))).run()

    runs = run((0, 10, 20, 30)), run((0, 200, 300, 100))
    (beat,) = (beat for beat in OffloadsStage(*runs).storyboard.beats if beat.caption.startswith("Here is"))
    assert "token number 2 from each" in beat.caption
    assert beat.shot.windows == tuple((step.t, step.end) for step in (each.select(Step)[1] for each in runs))


def test_a_single_pass_is_set_beside_a_first_pass_and_decides_nothing(tmp_path):
    runs = [by_hand.timed_passes(tmp_path, extra, (0,) * len(extra)).run() for extra in ((300,), (300, 0))]
    beats = OffloadsStage(*runs).storyboard.beats
    (example,) = (beat for beat in beats if "the first token from each" in beat.caption)
    assert [end - start for start, end in example.shot.windows] == [350, 350]
    assert "no fair race: one run has only its first token" in beats[-1].caption
    assert beats[-1].shot.focus is None


@pytest.mark.parametrize(("routes", "differ"), [([ALL, [0]], True), ([ALL, ALL[::-1]], True), ([ALL] * 3, False)])
def test_runs_of_different_layers_are_no_fair_race(net, routes, differ):
    comparison = Comparison(net(), net(routes, policy="lru", prefetch=1))
    assert bool(comparison.unfairness) == ("go through different layers" in " ".join(comparison.remarks)) == differ


def test_engines_that_cut_the_model_differently_still_race_fairly(recording):
    assert Comparison(*(tracereel.read(recording(name)).run() for name in ("accelerate", "toy"))).unfairness is None


@pytest.mark.parametrize(
    ("extra", "count"),
    [((30, 0, 0, 0, 200), "only 1 of 4 later tokens"), ((30, 0, 30, 30, 200), None), ((30, 0, 200), None)],
)
def test_a_lead_that_rests_on_a_few_passes_is_given_with_their_count(tmp_path, extra, count):
    runs = [by_hand.timed_passes(tmp_path, each, (0,) * len(each)).run() for each in ((10,) * len(extra), extra)]
    comparison = Comparison(*runs)
    for words in (comparison.answer, " ".join(comparison.remarks)):
        assert count in words if count else "may end differently" not in words


@pytest.mark.parametrize(
    ("size", "why"),
    [
        (100, "it loads the weights faster: 5 GB/s against 2.5 GB/s"),
        (120, "it loads the weights faster: 5 GB/s against 3 GB/s"),
        (150, "it brings in fewer bytes: 100 B against 150 B"),
        (200, "it brings in fewer bytes: 100 B against 200 B"),
    ],
)
def test_less_waiting_is_put_down_to_what_saved_most(tmp_path, size, why):
    larger = {name: {"bytes": size} for name in ("b", "stage", "fetch")} | {"a": {"bytes": 200 - size}}
    longer = {"wait": {"dur": 40}, "run b": {"t": 150}, "drop": {"t": 160}, "step": {"dur": 70}}
    assert why in Comparison(by_hand.read(tmp_path, larger | longer).run(), by_hand.read(tmp_path).run()).cause


def test_on_one_link_fewer_bytes_are_not_taken_for_faster_loading(tmp_path):
    """Both hide 5 ns of copying, and move 5 bytes in a nanosecond."""

    def run(size):
        leg = size // 10
        changes = {
            "a": {"bytes": 200 - size},
            "b": {"bytes": size},
            "stage": {"t": 105, "dur": leg, "bytes": size},
            "fetch": {"t": 105 + leg, "dur": leg, "bytes": size},
            "wait": {"dur": 2 * leg - 5},
            "run b": {"t": 105 + 2 * leg},
            "step": {"dur": 25 + 2 * leg},
        }
        return by_hand.read(tmp_path, changes).run()

    assert "because it brings in fewer bytes" in Comparison(run(120), run(100)).cause


@pytest.mark.parametrize(
    ("other", "outcome"), [({"gpu": "20MB"}, "7 MB too much"), ({"gpu": "80GB"}, "it fits"), (HALVED, "it fits")]
)
def test_runs_that_start_unlike_each_show_their_weights_and_room_on_one_scale(toy, manim_config, other, outcome):
    runs = toy(gpu="15MB"), toy(**other)
    screen = next(screen for _, progress, screen in moments(Compare(*runs)) if progress is None)
    assert layout_faults(screen) == []
    assert [screen.text(side, "outcome") for side in (0, 1)] == ["12 MB too much", outcome]
    scale = screen.items[0, "room"].width / 15e6
    for side, run in enumerate(runs):
        size = sum(unit.bytes for unit in run.units.values())
        assert screen.items[side, "weights"].width == pytest.approx(size * scale, rel=1e-4)
        is_whole = screen.items[side, "room"].width == pytest.approx(run.tiers["gpu"].capacity * scale, rel=1e-4)
        assert is_whole == (screen.text(side, "room", "more") is None)


@pytest.mark.parametrize(
    ("emulated", "prefetch", "remarks"),
    [
        (False, 1, []),
        (True, 0, ["The layers compute on the CPU here. On a real GPU, this may turn out differently."]),
        (True, 1, ["Emulated copies share the CPU and its memory. On a real GPU, “prefetch” may do better."]),
    ],
)
def test_a_lead_in_emulated_computing_is_not_passed_off_as_a_gpus(tmp_path, emulated, prefetch, remarks):
    gpu = {"gpu": {"emulated": emulated}}
    slow = {"run": {"settings": {"prefetch": prefetch}}, "run b": {"dur": 30}, "step": {"dur": 70}}
    comparison = Comparison(*(by_hand.read(tmp_path, changes).run() for changes in (gpu, gpu | slow)))
    assert comparison.remarks == remarks
    assert comparison.answer.endswith("on this CPU.") == emulated


def test_a_winner_that_waits_longer_is_said_to(tmp_path):
    slow = by_hand.read(tmp_path, {"wait": {"dur": 10}, "run b": {"dur": 40}, "step": {"dur": 70}}).run()
    assert Comparison(slow, by_hand.read(tmp_path).run()).remarks == ["But it waits 10 ns longer for weights."]


def test_a_lesson_that_runs_long_gives_up_its_sights_and_keeps_its_verdict(monkeypatch):
    runs = [tracereel.read(ROOT / "assets" / f"{name}.jsonl").run() for name in ("on-demand", "prefetch")]
    whole = OffloadsStage(*runs).storyboard
    monkeypatch.setattr("scenes.storyboards.compare.offloads.LONGEST_LESSON", whole.seconds - 1)
    kept = OffloadsStage(*runs).storyboard.beats
    assert [beat.caption.partition(":")[0] for beat in whole.beats if beat not in kept] == ["Look here"]


def test_different_layers_are_pointed_out_once_and_before_any_time(net):
    board = OffloadsStage(net([[0, 1]] * 2), net()).storyboard
    (warning,) = (beat for beat in board.beats if "go through different layers: 2 against 8 per pass" in beat.caption)
    assert warning in board.chapters[0].beats


@pytest.mark.parametrize(("length", "also"), [(72, ""), (85, " It also spends 15 ns less between layers.")])
def test_a_second_saving_is_named_if_it_is_large(tmp_path, length, also):
    slow = by_hand.read(tmp_path, {"run b": {"dur": 30}, "step": {"dur": length}}).run()
    assert Comparison(slow, by_hand.read(tmp_path).run()).cause == f"It spends 20 ns less on computing.{also}"


@pytest.mark.parametrize(("extra", "against"), [((0, 0, 0, 300), True), ((0, 60, 60, 60), False)])
def test_an_example_that_goes_against_the_average_is_said_to(tmp_path, extra, against):
    runs = [by_hand.timed_passes(tmp_path, each, (0,) * 4).run() for each in ((20,) * 4, extra)]
    assert ("does not decide it: on average, “first run”" in said(*runs)) == against


@pytest.mark.parametrize(("extra", "gaps"), [(0, True), (2000, False)])
def test_gaps_between_passes_are_mentioned_where_they_show_on_the_clock(tmp_path, extra, gaps):
    run = by_hand.timed_passes(tmp_path, (extra, extra)).run()
    assert ("count the gaps" in said(run, run)) == gaps
