"""The reason that a comparison gives for one pipeline's smaller memory."""

import pytest

from scenes.storyboards.compare.pipelines import pipelines_storyboard
from simulator.trace.comparison.pipelines import compared_charts
from simulator.trace.events import Cut, Stage, Work
from tests.trace import by_hand


def piped(folder, schedule, orders, sizes, per_sample=100):
    """`orders` lists each stage's passes, as in "F0 B0 | F0 B0". A second stage keeps twice as much as the first."""
    run = by_hand.read(folder).run()
    run.events[:] = [Cut(t=0, step=0, sizes=sizes, schedule=schedule)]
    for rank, order in enumerate(orders.split("|")):
        run.events.append(Stage(t=0, rank=rank, layers=[str(rank)], sizes=[1], bytes=1, parameters=1, trainable=1))
        for t, (letter, number) in enumerate(order.split(), start=10 * rank):
            phase, kept = ("forward", (rank + 1) * per_sample * max(sizes)) if letter == "F" else ("backward", 0)
            work = Work(t=t, rank=rank, dur=1, step=0, microbatch=int(number), phase=phase, cpu=1, kept=kept)
            run.events.append(work)
    return run


GPIPE = "gpipe", "F0 F1 B0 B1"
ALTERNATING = "1f1b", "F0 B0 F1 B1"
FORWARD = "forward", "F0 F1", [4, 4], 0


@pytest.mark.parametrize(
    ("first", "second", "last_word"),
    [
        ((*GPIPE, [4, 4]), (*ALTERNATING, [4, 4]), "So it holds 1 at once, where “A” holds 2."),
        ((*GPIPE, [4, 4]), (*GPIPE, [4, 4], 50), "keeps less for each sample: 50 B against 100 B."),
        ((*GPIPE, [4, 4]), (*GPIPE, [2, 2]), "fewer samples at once: 4 against 8."),
        ((*GPIPE, [4, 4]), (*GPIPE, [2, 1]), "fewer samples at once: 4 against 8, padding included."),
        ((*GPIPE, [4, 4]), ("1f1b", "F0 B0", [2]), "fewer samples at once: 2 against 8."),
        ((*GPIPE, [4, 4]), (*ALTERNATING, [8, 8], 50), "keeps less for each sample: 50 B against 100 B."),
        (
            ("gpipe", "F0 F1 B0 B1 | F0 F1 B0 B1", [4, 4]),
            ("1f1b", "F0 F1 B0 B1 | F0 B0 F1 B1", [4, 4]),
            "“A” peaks in stage 1. There the other run holds fewer samples at once: 4 against 8.",
        ),
        ((*GPIPE, [4, 4]), FORWARD, "It runs no backward pass, so it keeps nothing for one."),
        (FORWARD, FORWARD, "Neither runs a backward pass, so neither keeps activations for one."),
    ],
)
def test_the_last_word_names_the_larger_cause(tmp_path, first, second, last_word):
    charts = compared_charts(piped(tmp_path, *first), piped(tmp_path, *second))
    captions = [beat.caption for beat in pipelines_storyboard(charts, ["A", "B"]).beats]
    assert captions[-1].endswith(last_word)
    assert any("backward (B)" in caption for caption in captions) == (first != FORWARD)
