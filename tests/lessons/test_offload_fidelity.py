"""What the Manim objects show must equal a replay of the trace that the scene has no hand in."""

import dataclasses
import re
from collections import Counter
from itertools import pairwise, product

import pytest

import tracereel
from scenes.offload import Offload
from scenes.storyboards.offload.shots import Part
from scenes.widgets import theme
from scenes.widgets.offload import floor
from scenes.widgets.offload.lapse import Lapse
from scenes.widgets.offload.traffic import copy_in_flight
from scenes.widgets.shapes import Box
from simulator.sizes import parse_size
from simulator.trace.events import Compute, Evict, File, Step, Transfer, Wait
from simulator.trace.quantities import format_bytes, format_share
from simulator.trace.replay import Replay
from tests.lessons.screen import moments
from tests.recordings import OFFLOADS, ROOT, cases

pytestmark = pytest.mark.usefixtures("manim_config")


def numbers_in(label):
    ranges = [[int(end) for end in text.split("–")] for text in label.split(", ")]
    return [number for ends in ranges for number in range(ends[0], ends[-1] + 1)]


def names_exactly(label, units):
    numbers = sorted(int(unit.rpartition(".")[2]) for unit in units)
    if "layers" in label:
        return label in (f"{len(numbers)} layers", f"{len(numbers)} layers among {numbers[0]}–{numbers[-1]}")
    return numbers_in(label) == numbers


def check_strip(run, state, screen):
    """A cell that is neither running nor stalled shows just which of its layers have their weights."""
    (fast,) = run.compute_tiers
    marked = {seen.key[1] for seen in screen.named("loaded")}
    for cell in screen.named("cell"):
        if isinstance(names := cell.key[1], tuple) and cell.shape.stroke in (None, theme.FAINT):
            shown = set(names) if cell.shape.fill else marked.intersection(names)
            loaded = {name for name in names if all(state.usable(unit, fast) for unit in run.modules[name].units)}
            assert shown == loaded, "the layers with weights"


def check_tiers(run, state, screen, scales):
    stored = Counter()
    for file in run.select(File):
        stored.update(file.units)
    stored = stored or Counter({name: unit.bytes for name, unit in run.units.items() if unit.home == "disk"})
    frames = [seen for seen in screen.named("frame") if seen.text is None]
    rows = {"gpu": next(iter(run.compute_tiers))}  # The top row is whichever tier computes.
    shown = {rows.get(frame.key[1], frame.key[1]): set() for frame in frames}
    disk_width = 0
    for block in screen.named("block"):
        (tier,) = {frame.key[1] for frame in frames if frame.encloses(block)}
        units, tier = block.key[-1], rows.get(tier, tier)
        shown[tier].update(units)
        if tier != "disk" and (offset := state.held[tier].get(units[0]) and state.held[tier][units[0]].offset):
            scales.append((block.left - theme.LEFT) / offset)
        if tier == "disk":
            disk_width += block.width
        else:
            scales.append(block.width / sum(run.units[unit].bytes for unit in units))
        if label := screen.text("label", *block.key):
            renumbered = run.engine == "accelerate" or run.settings["model"] not in (
                "toy",
                "openai-community/gpt2",
                "llama-80-layers",
            )
            assert renumbered or not label[0].isdigit() or names_exactly(label, units), label
    for tier, units in shown.items():
        assert units == {unit for unit in state.held[tier] if state.usable(unit, tier)}, f"the units in {tier}"
        if tier != "disk" and run.tiers[tier].capacity is not None:
            row = "gpu" if tier == rows["gpu"] else tier
            assert screen.text("row", row) == {"gpu": "GPU", "cpu": "CPU RAM"}[run.tiers[tier].kind]
            used, capacity = screen.text("row", row, "detail").split(" / ")
            assert capacity == format_bytes(run.tiers[tier].capacity)
            assert parse_size(used if "B" in used else used + capacity.split()[1]).of(0) == pytest.approx(
                state.used[tier], rel=0.05
            )
            frame = screen.items["frame", row, 0]
            if ("frame", row, "more") not in screen.items:
                scales.append((frame.width - 2 * floor.PADDING) / run.tiers[tier].capacity)
    if disk_width:
        scales.append(disk_width / stored.total())
    if rows["gpu"] in shown:
        flying = {(seen.key[-1][0], seen.key[1]) for seen in screen.named("flying")}
        assert flying == {(transfer.unit, transfer.dst) for transfer in state.transfers}
        green = {unit for seen in screen.named("block") if seen.is_filled(theme.COMPUTING) for unit in seen.key[-1]}
        green |= {seen.key[1] for seen in screen.named("running")}
        assert green == {unit for compute in state.computes for unit in compute.units}


def clipped(spans, start, end):
    return sum(max(0, min(span.end, end) - max(span.t, start)) for span in spans)


def check_counters(run, t, screen):
    """Counted from the raw events, so that a fault in the replay's sums shows too."""
    steps, waits = run.select(Step), run.select(Wait)
    copies = [copy for copy in run.select(Transfer) if copy.reason != "place" and copy.dst in run.compute_tiers]
    if shown := screen.text("figure", "copied"):
        assert shown == format_bytes(sum(copy.bytes for copy in copies if copy.end <= t))
        assert screen.text("figure", "waiting") == format_share(clipped(waits, 0, t) / max(1, clipped(steps, 0, t)))
    if shown := screen.text("figure", "per step"):
        assert shown == format_bytes(sum(copy.bytes for copy in copies if copy.end <= steps[-1].end) / len(steps))
    if shown := screen.text("split", "Waiting", "value"):
        start = steps[1].t if " per later " in screen.text("split") else 0
        assert shown.endswith(" " + format_share(clipped(waits, start, steps[-1].end) / clipped(steps, start, t)))
    if screen.text("text", "heading"):
        made = "".join(seen.text for seen in screen.named("text") if seen.key[-1] == "made")
        tokens = "".join(step.token for step in steps if step.end <= t)
        assert bool(made) == bool(tokens)
        assert re.sub(r"\s", "", tokens).endswith(re.sub(r"[\s¶]", "", made))


def check_timeline(run, shot, t, screen):
    start, end = shot.axis
    lane = screen.items["lane", "Compute"]
    assert screen.items["playhead",].left == pytest.approx(lane.left + lane.width * (t - start) / (end - start))
    hatched = [screen.items[key[:-1]] for key in screen.items if key[0] == "bar" and key[-1] == "hatch"]
    bars = [seen for seen in screen.named("bar") if seen.text is None and seen.key[-1] != "hatch"]
    waits = [bar for bar in bars if bar in hatched or bar.is_filled(theme.mix(theme.PANEL, theme.WAITING, 0.2))]
    copies = [bar for bar in bars if bar.is_filled(theme.TRANSIT)]
    for drawn, spans in ((waits, run.select(Wait)), (copies, run.select(Transfer))):
        expected = lane.width * clipped(spans, start, t) / (end - start)
        assert sum(bar.width for bar in drawn) == pytest.approx(expected, abs=0.01)


def check_fidelity(scene, run):
    replay, scales, checked = Replay(run), [], Part.NOTHING
    for beat, progress, screen in moments(scene, shares=(0.25, 0.5, 0.75)):
        shot = beat.shot
        t = shot.end if progress is None else shot.time(progress)
        if progress is None or shot.slowdown:
            check_counters(run, t, screen)
        if progress is None or not shot.lapse:
            check_tiers(run, replay.at(t), screen, scales)
        racing = progress is not None and shot.lapse and Part.TEXT in shot.parts
        if Part.STRIP in shot.parts & ~shot.dimmed and not (racing or shot.spotlight or shot.spotlit_slot):
            check_strip(run, replay.at(t), screen)
        if progress is None:
            assert not screen.named("ghost") + screen.named("flow")
        if Part.TIMELINE in shot.parts:
            check_timeline(run, shot, t, screen)
        if shot.slowdown and shot.end > shot.start:
            label = screen.text("speed")
            factor = float(times[1].replace(",", "")) if (times := re.search(r"([\d,.]+)×", label)) else 1
            factor **= -1 if "sped up" in label else 1
            assert factor == pytest.approx(beat.motion * 1e9 / (shot.end - shot.start))
        if room := screen.items.get(("room",)):
            weights = sum(seen.width for seen in screen.named("weights"))
            assert room.width / weights == pytest.approx(
                run.tiers[min(run.compute_tiers)].capacity / sum(u.bytes for u in run.units.values())
            )
        conditions = " ".join(seen.text for seen in screen.named("conditions"))
        assert ("GPU emulated in RAM" in conditions) == any(tier.emulated for tier in run.tiers.values())
        assert ("link paced to" in conditions) == bool(run.settings.get("link"))
        checked |= shot.parts
    assert Part.GPU | Part.GPU_BAR in checked
    assert max(scales) == pytest.approx(min(scales), rel=1e-6), "one scale for all tiers"


@pytest.mark.parametrize("name", cases(OFFLOADS))
def test_every_beat_shows_what_the_trace_says(recording, name):
    check_fidelity(Offload(tracereel.read(recording(name)).run()), tracereel.read(recording(name)).run())


@pytest.mark.parametrize("tier", ["gpu", "cpu"])
def test_a_scene_that_skips_one_eviction_is_caught(recording, tier):
    run = tracereel.read(recording("toy")).run()
    scene = Offload(run)
    skipped = next(eviction for eviction in run.select(Evict) if eviction.tier == tier)
    scene.stage._replay = Replay(
        dataclasses.replace(run, events=[event for event in run.events if event is not skipped])
    )
    with pytest.raises(AssertionError, match=f"the units in {tier}"):
        check_fidelity(scene, run)


def test_a_canvas_that_leaves_an_evicted_block_on_screen_is_caught(recording):
    run = tracereel.read(recording("toy")).run()
    scene, left_behind = Offload(run), {}
    show = scene.canvas.present

    def show_without_removing(picture):
        if ("frame", "gpu", 0) in picture:
            left_behind.update({key: shape for key, shape in picture.items() if key[:2] == ("block", "gpu")})
            picture = picture | left_behind
        show(picture)

    scene.canvas.present = show_without_removing
    with pytest.raises(AssertionError, match="the units in gpu"):
        check_fidelity(scene, run)


@pytest.mark.slow
def test_a_cell_stays_lit_only_between_its_own_layers_that_need_no_copy(recording):
    run = tracereel.read(recording("deep")).run()
    strip, replay, seen = Offload(run).stage.strip, Replay(run), set()
    cell_of = {layer.name: cell for cell in strip.cells for layer in cell.layers}
    streamed = {copy.unit for copy in run.select(Transfer) if copy.reason != "place"}
    for before, after in pairwise(run.select(Compute)[:200]):
        cell = cell_of[before.module]
        running_on = streamed.isdisjoint(before.units + after.units) and cell is cell_of[after.module]
        for t in (before.end, after.t - 1):
            picture = strip.draw(replay.at(t), frozenset(), None)
            lit = [key[1] for key, shape in picture.items() if getattr(shape, "fill", None) == theme.COMPUTING]
            assert lit == [tuple(layer.name for layer in cell.layers)] * running_on
            number = before.module.rpartition(".")[2]
            assert not running_on or picture["cell", strip.cells.index(cell), "label"].text == number
        seen.add(running_on)
    assert seen == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deep", "deep_prefetched", "deep_cached"])
def test_a_deep_model_keeps_its_numbers_and_no_ring_crosses_them(recording, name):
    scene, rows = Offload(tracereel.read(recording(name)).run()), set()
    for beat, progress, screen in moments(scene, shares=(0.3, 0.5, 0.7)):
        rings = [seen for seen in screen.items.values() if seen.key[0] in ("running", "spotlight", "source", "flow")]
        for label, ring in product(screen.named("label", "block"), rings):
            if isinstance(ring.shape, Box) and ring.shape.fill is None and ring.overlaps(label):
                assert ring.encloses(label), f"{ring.key} crosses {label.text}"
        if progress is None and Part.COUNTERS in beat.shot.parts:
            assert all(screen.text("cell", index, "label") for index in range(len(scene.stage.strip.cells)))
            for row in ("gpu", "cpu", "disk"):
                blocks = screen.named("block", row)
                named = [block for block in blocks if screen.text("label", *block.key)]
                assert sum(block.width for block in named) > 0.7 * sum(block.width for block in blocks), row
                rows.add(row)
    assert len(rows) == 3


@pytest.mark.slow
def test_narrow_slots_name_all_their_layers(recording):
    run = tracereel.read(recording("deep_prefetched")).run()
    scene, replay, counts = Offload(run), Replay(run), set()
    for beat, _, screen in moments(scene):
        if label := screen.text("slot", "gpu", "visitor"):
            visitors = [seat.unit for seat in scene.stage.floor.passing(replay.at(beat.shot.end), "gpu")]
            assert names_exactly(re.sub("^layers? ", "", label), visitors)
            counts.add(len(visitors))
    assert max(counts) > 1


def test_a_cache_keeps_its_name_once_it_is_full(recording):
    scene = Offload(tracereel.read(recording("lru")).run())
    screens = [screen for beat, _, screen in moments(scene, shares=()) if Part.TEXT in beat.shot.parts]
    assert {screen.text("slot", "gpu", "label") for screen in screens} == {"cache"}


@pytest.mark.parametrize(
    "name", ["lru", "farthest", "cached_ahead", pytest.param("t5_cut_short", marks=pytest.mark.slow)]
)
def test_a_time_lapse_shows_the_layers_that_the_cache_keeps(recording, name):
    run = tracereel.read(recording(name)).run()
    scene, replay, kept = Offload(run), Replay(run), []
    for beat, progress, screen in moments(scene, shares=(0.25, 0.75)):
        shot = beat.shot
        if progress is None or not shot.lapse or shot.start < run.select(Step)[0].end:
            continue
        dropped = {e.unit for e in run.select(Evict) if e.tier == "gpu" and shot.start < e.t <= shot.end}
        staying = {unit for unit, copy in replay.at(shot.start).held["gpu"].items() if copy.usable} - dropped
        state, blocks = replay.at(shot.time(progress)), screen.named("block", "gpu")
        shown = {unit for block in blocks for unit in block.key[-1]}
        assert staying <= shown <= {unit for unit in state.held["gpu"] if state.usable(unit, "gpu")}
        kept.append(shown)
        assert all(block.is_filled(theme.RESIDENT) for block in blocks)
        lit = [seen for seen in screen.named("flow", "gpu") if seen.is_filled(theme.TRANSIT)]
        assert lit
        assert not any(seen.contains(*b.centre) for seen in lit for b in blocks if staying.issuperset(b.key[-1]))
        for cell in screen.named("cell"):
            if isinstance(cell.key[1], tuple) and all(shown.issuperset(run.modules[m].units) for m in cell.key[1]):
                assert cell.is_filled(theme.RESIDENT)
    assert kept
    assert any(kept) or name == "lru"


@pytest.mark.parametrize("name", ["lru", "farthest", pytest.param("deep_cached", marks=pytest.mark.slow)])
def test_a_time_lapse_aims_its_arrows_where_copies_land(recording, name):
    stage, aimed = Offload(tracereel.read(recording(name)).run()).stage, []
    for beat in stage.storyboard.beats:
        for share in (0.25, 0.5, 0.75):
            flows = {
                key[1:]: shape for key, shape in stage.draw(beat, beat.seconds * share).items() if key[0] == "flow"
            }
            lit = [box for key, box in flows.items() if key[0] == "gpu" and len(key) == 2]
            tips = [line.points[-1][0] for key, line in flows.items() if key[1] == "gpu" and len(key) == 3]
            aimed += [any(box.x < tip < box.right for box in lit) for tip in tips if lit]
    assert aimed and all(aimed)


@pytest.mark.parametrize("name", ["toy", "prefetched", pytest.param("no_image", marks=pytest.mark.slow)])
def test_a_time_lapse_lights_as_much_of_a_slot_as_was_ever_filled(recording, name):
    run = tracereel.read(recording(name)).run()
    stage = Offload(run).stage
    lapse = Lapse(stage.cast, stage.floor, 0, run.last_moment)
    for kind in ("gpu", "cpu"):
        filled = max(
            sum(held.bytes for held in state.held[kind].values() if held.passing) for _, state in Replay(run).walk()
        )
        assert sum(box.width for box in lapse.busy(kind)) / stage.floor.scale == pytest.approx(filled)


def test_a_time_lapse_never_names_a_kept_layer_as_landing_elsewhere(recording):
    stage, beside_kept = Offload(tracereel.read(recording("farthest")).run()).stage, []
    for beat, tenth in product(stage.storyboard.beats, range(10)):
        picture = stage.draw(beat, beat.seconds * tenth / 10)
        labels = [shape.text for key, shape in picture.items() if key[:2] == ("flow", "gpu") and key[-1] == "label"]
        landing = {number for label in labels if label[0].isdigit() for number in numbers_in(label)}
        blocks = [key for key, shape in picture.items() if key[:2] == ("block", "gpu") and isinstance(shape, Box)]
        kept = {stage.cast.number(unit) for key in blocks for unit in key[-1]}
        assert not landing & kept
        beside_kept.append(bool(landing and kept))
    assert any(beside_kept)


def test_a_time_lapse_names_the_staging_slot_once_if_its_layers_do_not_fit():
    run = tracereel.read(ROOT / "assets" / "offload.jsonl").run()
    run.events = [e for e in run.events if not (isinstance(e, Transfer) and e.unit.endswith((".7", ".9")))]
    stage = Offload(run).stage
    (beat,) = [beat for beat in stage.storyboard.beats if "adds up each" in beat.caption]
    picture = stage.draw(beat, beat.seconds / 2)
    assert [shape.text for key, shape in picture.items() if key[1:2] == ("cpu",) and key[-1] == "label"] == ["slot"]


def test_a_time_lapse_names_no_layer_on_a_stretch_too_narrow_for_it(recording):
    stage = Offload(tracereel.read(recording("farthest")).run()).stage
    copy = next(t for t in stage.cast.streams if t.dst == "gpu" and stage.cast.is_major(t.unit))
    lapse, place = Lapse(stage.cast, stage.floor, copy.t, copy.end), stage.floor.at("gpu", copy.offset, copy.bytes)
    assert lapse.landing_in("gpu", place, copy.t) == [copy.unit]
    assert lapse.landing_in("gpu", dataclasses.replace(place, width=place.width / 2), copy.t) == []


def test_a_layer_that_straddles_files_is_marked_in_each_when_it_is_copied(recording):
    run = tracereel.read(recording("no_cpu")).run()
    stage, files = Offload(run).stage, Counter(unit for file in run.select(File) for unit in file.units)
    copy = next(t for t in stage.cast.streams if files[t.unit] > 1)
    picture = copy_in_flight(stage.cast, stage.floor, Replay(run).at(copy.t), copy)
    marked = [box.width / stage.floor.scale for key, box in picture.items() if key[0] == "source"]
    assert marked == pytest.approx([file.units[copy.unit] for file in run.select(File) if copy.unit in file.units])


def test_a_time_lapse_within_a_pass_shows_the_cached_layers_that_outlast_it(recording):
    run = tracereel.read(recording("lru")).run()
    stage, step = Offload(run).stage, run.select(Step)[0]
    *_, arrived, last = [t for t in stage.cast.streams if t.dst == "gpu" and t.end < step.end]
    lapse = Lapse(stage.cast, stage.floor, arrived.end, last.end)
    assert lapse.kept("gpu", arrived.end) >= {arrived.unit}


@pytest.mark.slow
def test_a_time_lapse_marks_no_layer_that_is_not_copied(recording):
    stage = Offload(tracereel.read(recording("deep_prefetched")).run()).stage
    beat = next(beat for beat in stage.storyboard.beats if "brings in the same" in beat.caption)
    marks = [
        box for key, box in stage.draw(beat, beat.seconds / 2).items() if key[:4] == ("flow", "disk", "cpu", "source")
    ]
    seats = [seat for shelf in stage.floor.shelves["disk"] for group in shelf.groups for seat in group]
    marked = {seat.unit for seat in seats if any(mark.x < seat.box.centre[0] < mark.right for mark in marks)}
    assert marked == {transfer.unit for transfer in stage.cast.streams if transfer.src == "disk"}


def test_a_fade_that_is_cut_short_ends_before_the_last_frame_of_its_beat(recording):
    stage = Offload(tracereel.read(recording("toy")).run()).stage
    beat = next(beat for beat in stage.storyboard.beats if "simply dropped" in beat.caption)
    slow = dataclasses.replace(beat, shot=dataclasses.replace(beat.shot, lingering=60))
    stage._new_parts[slow] = stage._new_parts[beat]
    fading = [any(key[0] == "ghost" for key in stage.draw(slow, slow.seconds - frames / 15)) for frames in (2, 1)]
    assert fading == [True, False]
