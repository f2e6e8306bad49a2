import pytest

from simulator.trace.replay import Replay
from simulator.trace.summary import summarise_offload
from tests.trace import by_hand


@pytest.mark.parametrize(
    ("t", "on_gpu", "usable", "on_cpu", "copied", "waiting"),
    [
        (9, [], [], [], 0, 0),
        (10, ["a"], [], [], 0, 0),
        (20, ["a"], ["a"], [], 0, 0),
        (115, ["a"], ["a"], ["b"], 0, 5),
        (129, ["a", "b"], ["a"], ["b"], 0, 19),
        (130, ["a", "b"], ["a", "b"], [], 100, 20),
        (140, ["a"], ["a"], [], 100, 20),
    ],
)
def test_state_at_any_time_going_forwards_or_back(tmp_path, t, on_gpu, usable, on_cpu, copied, waiting):
    replay = Replay(by_hand.read(tmp_path).run())
    for _ in ("forwards", "back"):
        state = replay.at(t)
        assert (list(state.held["gpu"]), list(state.held["cpu"])) == (on_gpu, on_cpu)
        assert [unit for unit in "ab" if state.usable(unit, "gpu")] == usable
        assert list(state.held["disk"]) == ["a", "b"]
        assert (state.totals.copied, state.totals.waiting) == (copied, waiting)
        replay.at(1000)


def test_summary(tmp_path):
    summary = summarise_offload(by_hand.read(tmp_path).run())
    assert [(tier.name, tier.units, tier.peak_bytes) for tier in summary.tiers] == [
        ("gpu", ["a"], 200),
        ("cpu", [], 100),
        ("disk", ["b"], 200),
    ]
    totals = summary.totals
    assert (totals.copied, totals.copied_back, totals.computing, totals.waiting_share) == (100, 0, 20, 0.4)
    assert totals.routes == {("disk", "cpu"): 10, ("cpu", "gpu"): 10}
    assert summary.tokens == ["é"]


def test_a_wait_inside_a_parents_span_counts_once(tmp_path):
    totals = summarise_offload(by_hand.read(tmp_path, {"run a": {"dur": 45}}).run()).totals
    assert (totals.computing, totals.waiting) == (25, 20)


def test_a_mapping_copies_no_bytes(tmp_path):
    assert summarise_offload(by_hand.read(tmp_path, {"fetch": {"type": "map"}}).run()).totals.copied == 0


def test_a_pass_that_never_finished_is_left_out_of_the_figures(tmp_path):
    summary = summarise_offload(by_hand.read(tmp_path, {"step": None}).run())
    assert (summary.steps, summary.totals.copied) == (0, 0)
