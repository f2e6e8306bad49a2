"""The lesson of a stored run: 80 layers with prefetch, where several layers share each box."""

import dataclasses
import re
from pathlib import Path

import pytest

import tracereel
from scenes.widgets import theme
from scenes.widgets.offload.stage import OffloadStage
from simulator.trace.events import Compute, Transfer, Wait
from tests.recordings import ROOT


@pytest.fixture(scope="module")
def run():
    return tracereel.read(Path(__file__).with_name("deep-prefetched.jsonl.gz")).run()


@pytest.fixture(scope="module")
def stage(run):
    return OffloadStage(run)


def beat_that_says(words, stage):
    (beat,) = [beat for beat in stage.storyboard.beats if words in beat.caption]
    return beat


def test_the_key_names_the_marks_wherever_they_are_drawn(stage):
    pictures = [stage.draw(beat, beat.seconds) for beat in stage.storyboard.beats]
    marked = [picture for picture in pictures if any(key[0] == "loaded" for key in picture)]
    assert marked and all(("key", "partly there") in picture for picture in marked)


def test_a_lesson_without_marks_has_none_in_its_key(recording):
    stage = OffloadStage(tracereel.read(recording("toy")).run())
    assert not any(("key", "partly there") in stage.draw(beat, 0) for beat in stage.storyboard.beats)


def test_the_marks_of_layers_on_the_gpu_are_dimmed_while_those_on_disk_are_spoken_of(stage):
    def colours(words):
        beat = beat_that_says(words, stage)
        return {shape.fill for key, shape in stage.draw(beat, beat.seconds).items() if key[0] == "loaded"}

    assert colours("spread through") == {theme.RESIDENT}
    assert colours("stay on disk") and theme.RESIDENT not in colours("stay on disk")


def test_a_count_of_layers_leaves_none_out(run, stage):
    counts = re.match(r"(\d+) numbered layers and (\d+) others", beat_that_says(" fit on the GPU", stage).caption)
    at_home = set(stage.cast.tiers["gpu"].units)
    assert int(counts[1]) + int(counts[2]) == sum(at_home.issuperset(m.units) for m in run.modules.values())


def test_the_example_of_prefetch_ran_mostly_beside_other_layers(run, stage):
    number = re.search(r"layer (\d+)", beat_that_says("already being copied", stage).caption)[1]
    copy = next(copy for copy in run.select(Transfer) if copy.unit.endswith(f".{number}") and copy.dst == "gpu")
    beside = sum(max(0, min(compute.end, copy.end) - max(compute.t, copy.t)) for compute in run.select(Compute))
    assert beside >= copy.dur / 2


def test_waits_are_said_to_add_up_only_if_there_were_some(stage):
    on_demand = OffloadStage(tracereel.read(ROOT / "assets/on-demand.jsonl").run())
    assert "the waits add up" in beat_that_says("And so on", on_demand).caption
    assert "hardly any waiting" in beat_that_says("And so on", stage).caption


def test_the_share_that_prefetch_hid_counts_both_legs_of_a_copy(run, stage):
    copying = sum(copy.dur for copy in run.select(Transfer) if copy.reason != "place")
    waiting = sum(wait.dur for wait in run.select(Wait))
    said = int(re.search(r"(\d+)%", beat_that_says("Prefetch hid", stage).caption)[1])
    assert said == pytest.approx(100 * (1 - waiting / copying), abs=1)


def test_a_slow_first_reading_is_blamed_only_if_layers_waited_for_it(run, stage):
    def is_blamed(run):
        return any("first reading" in beat.caption for beat in OffloadStage(run).storyboard.beats)

    stalled = tracereel.read(ROOT / "assets/offload.jsonl").run()
    assert is_blamed(stalled)
    assert not is_blamed(dataclasses.replace(stalled, events=[e for e in stalled.events if not isinstance(e, Wait)]))
    assert not is_blamed(run)
