"""The captions claim only what happened."""

import pytest

import tracereel
from scenes.publishing.programme import Programme, webvtt
from scenes.storyboards.offload import offload_storyboard
from scenes.storyboards.offload.cast import Cast
from tests.trace import by_hand

CHAPTERS = ["problem", "skeleton", "checkpoint", "plan", "token", "time-lapse", "verdict"]


def storyboard_of(trace):
    return offload_storyboard(Cast(trace.run()))


def captions_of(trace):
    return " ".join(beat.caption for beat in storyboard_of(trace).beats)


@pytest.mark.parametrize(
    ("name", "said", "unsaid"),
    [
        (
            "gpt2",
            ["498 MB", "only 256 MB", "one file", "Layers 0 and 1", "layers 2–4", "layers 5–11", "same 284 MB"],
            ["first token only"],
        ),
        pytest.param("deep", ["5 files, called shards"], ["share"], marks=pytest.mark.slow),
        ("fits", ["whole model fits", "Nothing was streamed"], ["slot", "dropped", "has to wait", "CPU"]),
        ("no_cpu", ["no CPU budget", "from disk into the slot"], ["CPU RAM"]),
        ("nothing_resident", ["All the layers will take turns", "another dtype"], ["run right away"]),
        ("loaded_earlier", ["loaded before the recording"], ["token", "skeleton"]),
        (
            "lru",
            ["cache", "unused for the longest", "dropped before its next turn"],
            ["slot is kept", "simply dropped"],
        ),
        ("farthest", ["farthest off", "keeps some layers"], ["unused for"]),
        ("prefetched", ["already being copied", "Prefetch hid"], ["It has to wait"]),
        ("on_demand", ["It has to wait"], ["Prefetch", "cache"]),
        ("awkward_module", ["originals of the weights lie in CPU RAM"], ["disk", "skeleton"]),
        ("t5", ["To write the first token", "Layers 0–5 were needed for the first token only"], ["Every token"]),
        pytest.param("vit", ["Layers 0–3 and some small ones fit"], ["8 layers"], marks=pytest.mark.slow),
        pytest.param("resnet", ["“head”, layers 0 and 1 fit"], [], marks=pytest.mark.slow),
        ("killed", ["breaks off"], []),
        ("failed", ["failed before a whole pass"], ["price"]),
    ],
)
def test_captions_follow_the_run(recording, name, said, unsaid):
    captions = captions_of(tracereel.read(recording(name)))
    assert [words for words in said if words not in captions] == []
    assert [words for words in unsaid if words in captions] == []


def test_chapters_that_did_not_happen_are_skipped(recording):
    for name, expected in (("toy", CHAPTERS), ("failed", [*CHAPTERS[:4], "verdict"])):
        assert [chapter.name for chapter in storyboard_of(tracereel.read(recording(name))).chapters] == expected


def test_the_verdict_turns_with_the_timings(tmp_path):
    assert "computing, not copying" in captions_of(by_hand.read(tmp_path, {"run a": {"dur": 45}}))
    slow_disk = {"run a": {"dur": 1}, "stage": {"t": 101, "dur": 19}, "wait": {"t": 101, "dur": 29}}
    assert "was copying, above all from disk" in captions_of(by_hand.read(tmp_path, slow_disk))


def test_users_text_stays_text_in_the_captions_file(tmp_path):
    changes = {"run": {"settings": {"model": "<b> & -->\n\nx"}}}
    captions = webvtt(Programme.of(storyboard_of(by_hand.read(tmp_path, changes)), None).captions)
    assert "run &lt;b&gt; &amp; --&gt;¶¶x on a GPU" in captions
