import json

import pytest

import tracereel
from scenes.compare import Compare
from scenes.storyboards.compare.sights import needless_copy
from scenes.storyboards.offload.cast import Cast
from scenes.widgets import theme
from scenes.widgets.compare.offloads import OffloadsStage
from simulator.trace.comparison.offloads import Comparison
from simulator.trace.events import Evict, Transfer, Wait
from simulator.trace.quantities import format_bytes, format_time
from simulator.trace.replay import Replay
from tests.commands import assert_bad_input
from tests.lessons.screen import layout_faults, moments
from tests.lessons.test_offload_fidelity import clipped
from tests.lessons.test_offload_storyboard import captions_of
from tests.trace import by_hand

PAIRS = [
    ("on_demand", "prefetched"),
    ("lru", "farthest"),
    ("accelerate", "toy"),
    pytest.param(("fits", "killed"), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("names", PAIRS)
def test_both_runs_share_one_clock_and_one_scale_and_show_their_traces(recording, manim_config, names):
    runs = [tracereel.read(recording(name)).run() for name in names]
    scene, per_byte = Compare(*runs), []
    assert scene.stage.storyboard.seconds <= 150
    for beat, progress, screen in moments(scene, shares=(0.4,)):
        assert layout_faults(screen, at_rest=progress is None) == []
        assert "{" not in beat.caption
        shot = beat.shot
        for side, run in enumerate(runs if shot.stage == "charts" else ()):
            start, end = shot.windows[side]
            now = min(end, start + shot.time(1 if progress is None else progress))
            totals, lane = Replay(run).between(start, now), screen.items[side, "lane", "Compute"]
            assert screen.items[side, "playhead"].left == pytest.approx(
                lane.left + lane.width * (now - start) / shot.length
            )
            assert screen.text(side, "figure", "loaded") == format_bytes(totals.loaded)
            assert screen.text(side, "figure", "waiting") == format_time(clipped(run.select(Wait), start, now))
            copies = [bar for bar in screen.named(side, "bar") if bar.is_filled(theme.TRANSIT)]
            assert sum(bar.width for bar in copies) == pytest.approx(
                lane.width * clipped(run.select(Transfer), start, now) / shot.length, abs=0.01
            ), "every copy is on the chart, whatever its route"
            if progress is None or not shot.lapse:
                state, (tier,), blocks = Replay(run).at(now), run.compute_tiers, screen.named(side, "block")
                assert {unit for block in blocks for unit in block.key[-1]} == {
                    u for u in state.held[tier] if state.usable(u, tier)
                }
                per_byte += [block.width / sum(run.units[unit].bytes for unit in block.key[-1]) for block in blocks]
    assert max(per_byte) == pytest.approx(min(per_byte), rel=1e-4)


def test_the_cause_follows_the_timings(tmp_path):
    def cause(changes):
        slow = by_hand.read(tmp_path, changes | {"step": {"dur": 70}}).run()
        comparison = Comparison(slow, by_hand.read(tmp_path).run())
        assert comparison.result.startswith("“second run” is 1.40× as fast")
        return comparison.cause

    assert "20 ns less between layers" in cause({})
    assert "20 ns less on computing" in cause({"run b": {"dur": 30}})
    assert "waits less, 20 ns against 40 ns, because it loads the weights faster" in cause(
        {"wait": {"dur": 40}, "run b": {"t": 150}}
    )
    assert "about as fast" in Comparison(*[by_hand.read(tmp_path).run()] * 2).result


def test_inspect_prints_both_and_names_the_overlap(cli, recording):
    arguments = "inspect", recording("on_demand"), recording("prefetched")
    text = cli(*arguments).stdout
    assert all(words in text for words in ("on demand", "prefetch", "Time per token", "link paced to 1 GB/s"))
    assert [run["steps"] for run in json.loads(cli(*arguments, "--json").stdout)["runs"]] == [5, 5]


@pytest.mark.parametrize("command", ["inspect", "render"])
@pytest.mark.parametrize(
    ("other", "why"),
    [("shuffled", "one is dataloader"), ("awkward_module", "different models"), ("failed", "no complete pass")],
)
def test_runs_that_cannot_be_compared_say_why(cli, recording, command, other, why):
    result = cli(command, recording("toy"), recording(other))
    result.stderr = result.stderr.partition("error:")[1] + result.stderr.partition("error:")[2]
    assert_bad_input(result, "cannot be compared", why)


@pytest.mark.parametrize(("names", "averaged"), [(PAIRS[0], False), (PAIRS[1], True)])
def test_bytes_per_token_are_called_an_average_where_tokens_differ(recording, manim_config, names, averaged):
    scene = Compare(*(tracereel.read(recording(name)).run() for name in names))
    screen = next(screen for beat, _, screen in moments(scene) if beat.shot.stage == "figures")
    assert "copied per token" + ", on average" * averaged in [seen.text for seen in screen.texts]


@pytest.mark.parametrize(("names", "title"), [(PAIRS[2], "The rest"), (PAIRS[1], "Model")])
def test_weights_off_the_gpu_are_the_rest_only_if_some_live_on_it(recording, manim_config, names, title):
    scene = Compare(*(tracereel.read(recording(name)).run() for name in names))
    screen = next(screen for beat, _, screen in moments(scene) if beat.shot.stage == "tiers" and beat.shot.focus)
    assert screen.text(1, "row", "elsewhere") == title


@pytest.mark.parametrize(
    ("names", "sides"), [(("lru", "farthest"), [0]), (("farthest", "lru"), [1]), (("lru", "lru"), [])]
)
def test_a_needless_copy_is_ringed_on_the_side_that_copies_more(recording, names, sides):
    runs = [tracereel.read(recording(name)).run() for name in names]
    shots = [beat.shot for beat in OffloadsStage(*runs).storyboard.beats if "had dropped" in beat.caption]
    assert [shot.focus for shot in shots] == sides
    assert all(shot.ringed in [(copy.t, copy.end) for copy in runs[shot.focus].select(Transfer)] for shot in shots)


@pytest.mark.parametrize("name", ["farthest", "cached_ahead"])
def test_a_needless_copy_was_dropped_by_one_cache_and_kept_by_the_other(recording, name):
    dropper, keeper = (Cast(tracereel.read(recording(each)).run()) for each in ("lru", name))
    copies = {step.t: needless_copy(dropper, dropper.steps[-1], keeper, step) for step in keeper.steps[1:]}
    assert any(copies.values())
    for start, copy in filter(lambda item: item[1], copies.items()):
        dropped, also_dropped = (
            [e.t for e in cast.run.select(Evict) if (e.unit, e.tier) == (copy.unit, copy.dst)]
            for cast in (dropper, keeper)
        )
        uses = [compute.t for compute in keeper.computes if copy.unit in compute.units]
        before, turn = max(t for t in uses if t < start), min(t for t in uses if t >= start)
        assert min(dropped) <= copy.t
        assert not any(before < t < turn for t in also_dropped)


@pytest.mark.parametrize(("name", "said"), [("toy", 0), pytest.param("t5", 1, marks=pytest.mark.slow)])
def test_layers_that_a_typical_token_skips_are_accounted_for(recording, name, said):
    run = tracereel.read(recording(name)).run()
    assert sum("for the first token only" in beat.caption for beat in OffloadsStage(run, run).storyboard.beats) == said


def test_a_comparison_and_a_lesson_agree_on_how_much_copying_was_hidden(tmp_path):
    slow = by_hand.read(tmp_path).run()
    # Both legs take 10 ns, and the layer waits for the last 5 ns of the second.
    ahead = {
        "run": {"settings": {"prefetch": 1}},
        "stage": {"t": 100, "reason": "prefetch"},
        "fetch": {"t": 110, "reason": "prefetch"},
        "run a": {"dur": 15},
        "wait": {"t": 115, "dur": 5},
        "unstage": {"t": 120},
        "run b": {"t": 120},
        "drop": {"t": 130},
        "step": {"dur": 40},
    }
    fast = by_hand.read(tmp_path, ahead)
    assert "75% of its copying overlaps other work" in Comparison(slow, fast.run()).cause
    assert "Prefetch hid 75% of the copying time" in captions_of(fast)
