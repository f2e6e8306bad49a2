import random
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from manim import Camera

import tracereel
from scenes.lessons import scene_of
from scenes.storyboards.beats import TRANSITION
from scenes.storyboards.offload.cast import Cast
from scenes.widgets import theme
from scenes.widgets.offload.bookends import gpu_bar
from scenes.widgets.shapes import Box, Label
from scenes.widgets.typesetting import outline, width_of
from simulator.trace.events import Span
from tests.lessons.screen import Screen, layout_faults, moments
from tests.offloading.nets import X, offloaded
from tests.recordings import RECORDINGS, cases
from tests.trace import by_hand

pytestmark = pytest.mark.usefixtures("manim_config")


@pytest.fixture
def scene(recording, request):
    run = tracereel.read(recording(getattr(request, "param", "toy"))).run()
    return scene_of(run)(run)


@pytest.mark.parametrize("scene", cases(RECORDINGS), indirect=True)
def test_every_beat_is_laid_out_cleanly(scene):
    faults = {
        (beat.caption, fault)
        for beat, progress, screen in moments(scene, shares=(0.3, 0.7))
        for fault in layout_faults(screen, at_rest=progress is None)
    }
    assert not faults


@pytest.mark.parametrize("scene", cases(["toy", "shuffled", "streamed", "crowd", "1f1b", "words"]), indirect=True)
def test_the_light_theme_keeps_the_contrast(scene):
    light = type(scene)(*scene.runs, theme="light")
    assert not {fault for _, _, screen in moments(light) for fault in layout_faults(screen)}


@pytest.mark.parametrize("look", ["dark", "light"])
def test_a_note_on_its_bar_can_be_read_lit_and_dimmed(tmp_path, look):
    run = by_hand.read(tmp_path, {"step": {"t": 60, "dur": 90}}).run()
    checked = []
    for _, _, screen in moments(scene_of(run)(run, theme=look)):
        if note := screen.items.get(("split", "Between layers", "gloss")):
            assert screen.items["split", "Between layers"].encloses(note)
            checked += [layout_faults(screen)]
    assert checked
    assert not any(checked)


@pytest.mark.parametrize(
    ("label", "fault"),
    [
        (Label("second", 120, 105), "overlaps"),
        (Label("second", 1900, 500), "leaves the frame"),
        (Label("second", 500, 500, size=20), "20 px"),
        (Label("second", 500, 500, color=theme.OUTLINE), "contrast"),
    ],
)
def test_the_layout_check_finds_each_fault(scene, label, fault):
    scene.canvas.present({("a",): Label("first", 100, 100), ("b",): label})
    (found,) = layout_faults(Screen(scene))
    assert fault in found


@pytest.mark.parametrize("scene", cases(RECORDINGS), indirect=True)
def test_captions_can_be_read_and_the_lesson_is_short(scene):
    storyboard = scene.stage.storyboard
    assert storyboard.seconds <= 150
    assert all(beat.seconds - TRANSITION >= len(beat.caption) / 15 - 1e-6 for beat in storyboard.beats)


def quickest_four_flashes(scene):
    """In frames, at 30 a second. A flash is a box lighting up, as copying, computing or waiting, where it was dark."""
    lit_before, onsets = set(), defaultdict(list)
    for take in scene.takes():
        for frame in range(round(take.beat.seconds * 30)):
            lit = {
                (round(shape.x), round(shape.y), color)
                for key, shape in scene.stage.draw(take.beat, frame / 30).items()
                if isinstance(shape, Box) and key[0] != "flying"
                for color in {shape.fill, shape.stroke} & {theme.TRANSIT, theme.COMPUTING, theme.WAITING}
            }
            for place in lit - lit_before:
                onsets[place].append(round(take.start * 30) + frame)
            lit_before = lit
    return min(b - a for frames in onsets.values() for a, b in zip(frames, frames[3:], strict=False))


@pytest.mark.slow
@pytest.mark.parametrize("scene", ["gpt2", "smollm2", "deep", "deep_cached", "no_cpu", "farthest"], indirect=True)
def test_nothing_flashes_more_than_three_times_a_second(scene):
    assert quickest_four_flashes(scene) >= 30


@pytest.mark.slow
def test_a_deep_model_with_prefetch_does_not_flash():
    """Stored, because in some recordings of it no box lights up four times, which leaves nothing to measure."""
    run = tracereel.read(Path(__file__).with_name("deep-prefetched.jsonl.gz")).run()
    assert quickest_four_flashes(scene_of(run)(run)) >= 30


def with_made_up_times(run, seed):
    """The same events in the same order, as unevenly spaced as a busy machine might leave them."""
    chance = random.Random(seed)
    moments = sorted({event.t for event in run.events} | {span.end for span in run.select(Span)})
    gaps = (1 + round(100_000 * chance.lognormvariate(0, 0.5)) for _ in moments)
    moved = dict(zip(moments, accumulate(gaps), strict=True))

    def move(event):
        span = {"dur": moved[event.end] - moved[event.t]} if isinstance(event, Span) else {}
        return replace(event, t=moved[event.t], **span)

    return replace(run, events=list(map(move, run.events)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "seed"), [("smollm2", 0), ("smollm2", 1), ("smollm2", 2), ("deep", 0)])
def test_a_gap_between_the_legs_of_a_copy_or_the_layers_of_a_cell_makes_nothing_flash(recording, name, seed):
    run = with_made_up_times(tracereel.read(recording(name)).run(), seed)
    assert quickest_four_flashes(scene_of(run)(run)) >= 30


def test_repainting_gives_the_stock_cameras_pixels(scene):
    stock = Camera(background_color=scene.camera.background_color)
    for take in scene.takes():
        for elapsed in (0.2, take.beat.seconds * 0.5, take.beat.seconds * 0.52):
            take.show(elapsed)
            for camera in (stock, scene.camera):
                camera.reset()
                camera.capture_mobjects([scene.canvas])
            # Clipping changes how a few edge pixels are smoothed; a stale or missing shape differs far more.
            assert np.abs(stock.pixel_array.astype(np.int16) - scene.camera.pixel_array).max() <= 20


@pytest.mark.parametrize("text", ["你好", "😀", "مرحبا", "<b>&amp;", "e\u0301"])
def test_any_text_has_an_outline_on_its_line(text):
    drawn = outline(text)
    assert drawn.width > 0.3
    assert -0.7 < drawn.points[:, 1].min() < drawn.points[:, 1].max() < 1.4


@pytest.mark.parametrize("gpu", ["50%", "80%", "90%", "99%"])
def test_the_label_of_the_excess_spans_its_brackets_middle_and_avoids_the_limit(tmp_path, gpu):
    with tracereel.record(tmp_path / "run.jsonl"):
        offloaded(gpu=gpu)(X)
    picture = gpu_bar(Cast(tracereel.read(tmp_path / "run.jsonl").run()))
    label, limit = picture["excess", "label"], picture["room",].right
    width = width_of(label.text, label.size, bold=True)
    left = label.x - label.align * width
    line_top = min(y for _, y in picture["limit",].points)
    assert label.y + label.size < line_top or not left - 10 < limit < left + width + 10
    assert left < (limit + theme.RIGHT) / 2 < left + width <= theme.RIGHT
