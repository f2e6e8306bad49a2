import json

import pytest

import tracereel
from scenes.compare import Compare
from scenes.widgets import theme
from simulator.trace.comparison.offloads import Comparison
from simulator.trace.events import Transfer, Wait
from simulator.trace.quantities import format_bytes, format_time
from simulator.trace.replay import Replay
from tests.commands import assert_bad_input
from tests.lessons.screen import layout_faults, moments
from tests.lessons.test_offload_fidelity import clipped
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
