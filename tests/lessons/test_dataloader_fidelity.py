"""What the Manim objects show, against the replay of the trace."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

import tracereel
from scenes.dataloader import Dataloader
from scenes.storyboards.dataloader.cast import Cast, Deal
from scenes.storyboards.dataloader.listing import listing
from scenes.storyboards.dataloader.shots import Action, Part
from simulator.ranks.launcher import launch
from simulator.trace.events import Batch
from simulator.trace.replay import Replay
from tests.lessons.screen import moments
from tests.recordings import LOADERS, cases
from tests.sharding.parts import loader_of, run_listing

pytestmark = pytest.mark.usefixtures("manim_config")


def numbers_in(screen, frame):
    """The cards inside a frame, from left to right, read from their labels' places alone."""
    inside = [seen for seen in screen.texts if frame.contains(*seen.centre) and seen.text != "?"]
    return sorted(inside, key=lambda seen: seen.left)


def matches(shown, samples):
    """Whether the texts are those samples, with `…` standing for one or more."""
    pattern = "".join(r"(\d+,)+" if text == "…" else f"{text}," for text in shown)
    return re.fullmatch(pattern, "".join(f"{sample}," for sample in samples)) is not None


def faults(run):
    scene, epochs = Dataloader(run), Replay(run).at_end().epochs.all
    for beat, _, screen in moments(scene):
        shot, epoch = beat.shot, epochs[beat.shot.deal]
        all_steps = sorted({step for _, step in epoch.batches})
        steps = all_steps[: shot.dealt]
        frames = {
            int(name.text.split()[1]): screen.items[name.key[:2]]
            for name in screen.named("rank")
            if name.key[-1] == "name"
        }
        for rank, frame in frames.items():
            shown = [seen.text for seen in numbers_in(screen, frame)]
            wanted = [s for step in steps if (rank, step) in epoch.batches for s in epoch.batches[rank, step].samples]
            if shot.action is Action.BROADCAST:
                wanted = epoch.broadcasts[rank, all_steps[0]].samples
            elif shot.action is Action.READ:
                wanted = [s for read in epoch.reads.get(rank, ()) if read.step == all_steps[0] for s in read.samples]
            if not matches(shown, wanted):
                yield f"{beat.caption}: rank {rank} shows {shown}"
        for seen in screen.named("batch"):
            _, rank, step, position = seen.key
            if position in epoch.batches[rank, step].padded and ("hatch", *seen.key) not in screen.items:
                yield f"{beat.caption}: padding is not marked"
        got = Counter(s for (_, step), batch in epoch.batches.items() if step in steps for s in batch.samples)
        figures = {"steps": len(steps), "delivered": got.total(), "repeats": got.total() - len(got)}
        if Part.COUNTERS not in shot.parts:
            figures = {}
        if Part.LEDGER in shot.parts:
            ledger = epoch.ledger(run)
            figures = {
                "total delivered": ledger.delivered,
                "total repeats": ledger.repeated,
                "total dropped": ledger.dropped,
            }
            yield from (
                f"sample {s.key[1]} is tallied {s.text}"
                for s in screen.named("times")
                if s.key[1] != "heading" and s.text.lstrip("×") != str(got[s.key[1]])
            )
        for name, value in figures.items():
            if screen.text("figure", name) != (None if value is None else f"{value:,}"):
                yield f"{beat.caption}: {name} shows {screen.text('figure', name)}, not {value}"
        for seen in screen.named("gradient"):
            if seen.key[-1] in ("before", "after"):
                recorded = getattr(epoch.all_reduces[seen.key[1], all_steps[0]], seen.key[-1])
                if float(seen.text.replace("−", "-")) != pytest.approx(recorded, rel=0.05, abs=5e-4):
                    yield f"{beat.caption}: a gradient shows {seen.text}, not {recorded}"
    if shot.dealt != len(all_steps):
        yield "the lesson ends before the epoch does"


@pytest.mark.parametrize("name", cases(LOADERS))
def test_the_screen_equals_the_replay_after_every_beat(recording, name):
    assert list(faults(tracereel.read(recording(name)).run())) == []


def test_the_check_fails_when_a_scene_hides_padding_or_swaps_ranks(recording, monkeypatch):
    run, cards = tracereel.read(recording("shuffled")).run(), Deal.cards
    monkeypatch.setattr(Deal, "cards", lambda *args: [replace(card, repeat=False) for card in cards(*args)])
    assert any("padding is not marked" in fault for fault in faults(run))
    monkeypatch.setattr(Deal, "cards", lambda *args: [replace(card, rank=3 - card.rank) for card in cards(*args)])
    assert any("rank 0 shows" in fault for fault in faults(run))


@pytest.mark.parametrize("name", cases(name for name in LOADERS if name not in ("crowd", "one_rank_of_eight")))
def test_the_code_on_screen_reproduces_the_run(recording, name):
    run = tracereel.read(recording(name)).run()
    screen = next(screen for _, _, screen in moments(Dataloader(run)) if screen.named("code"))
    code = "\n".join(seen.text for seen in screen.named("code") if seen.text)
    recorded = [[batch.samples for batch in run.select(Batch) if batch.rank == rank] for rank in range(run.rank_count)]
    assert launch(partial(run_listing, code), run.rank_count) == recorded


def test_a_peek_gives_way_to_the_first_whole_epoch(tmp_path):
    loader = tracereel.shard(loader_of(8, 1, shuffle=True))
    with tracereel.record(tmp_path / "run.jsonl"):
        next(iter(loader)), list(loader)
    cast = Cast(tracereel.read(tmp_path / "run.jsonl").run())
    assert (cast.first.epoch.number, cast.first.whole, cast.shuffled, listing(cast)) == (1, True, True, [])


def test_no_code_is_shown_that_could_not_reproduce_the_run(recording):
    assert listing(Cast(tracereel.read(recording("one_rank_of_eight")).run())) == []


@pytest.mark.parametrize(
    ("name", "said", "unsaid"),
    [
        (
            "shuffled",
            ["4 × 3 = 12", "rank 3 would come up short", "shuffles anew", "seen twice, as padding"],
            ["dispatch"],
        ),
        ("unsharded", ["very same batch", "same gradient", "trained on 4 times"], ["padding", "global batch"]),
        ("dispatched", ["rank 0 alone reads", "broadcasts", "own slice", "did all the reading"], ["shuffle"]),
        ("streamed", ["4 ÷ 2 = 2", "every rank reads all", "3 samples reached no rank"], ["padding"]),
        ("strided", ["like cards", "same order again"], ["anew"]),
        ("uneven", ["Ranks 1 and 2 have no batch", "exactly once"], ["dealt again"]),
        ("one_rank_of_eight", ["Only rank 2", "Only part of the epoch"], ["lost", "global batch"]),
    ],
)
def test_the_captions_say_what_happened_and_skip_what_did_not(recording, name, said, unsaid):
    captions = " ".join(
        beat.caption for beat in Dataloader(tracereel.read(recording(name)).run()).stage.storyboard.beats
    )
    assert [words for words in said if words not in captions] == []
    assert [words for words in unsaid if words in captions] == []
