"""The captions claim only what happened."""

import pytest
from transformers import AutoModelForMaskedLM, RobertaConfig

import tracereel
from scenes.publishing.programme import Programme, webvtt
from scenes.storyboards.offload import offload_storyboard
from scenes.storyboards.offload.cast import Cast
from scenes.widgets.offload.bookends import figures, time_split
from scenes.widgets.offload.cells import cells_of
from scenes.widgets.offload.glosses import halves
from simulator.trace.events import Step
from simulator.trace.quantities import format_bytes
from tests.models import save_model
from tests.recordings import ROOT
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
            ["first token only", "encoder", "twice", "no copy.", "is called"],
        ),
        pytest.param(
            "deep",
            ["5 files, called shards", "5 tokens to a bar"],
            ["share", "each token’s times"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "deep_prefetched",
            ["36 numbered layers and 3 others fit", "spread through the model"],
            [],
            marks=pytest.mark.slow,
        ),
        ("fits", ["whole model fits", "Nothing was streamed"], ["slot", "dropped", "has to wait", "CPU"]),
        ("no_cpu", ["no CPU budget", "from disk into the slot"], ["CPU RAM"]),
        ("nothing_resident", ["All the layers take turns", "another dtype"], ["run right away"]),
        ("loaded_earlier", ["loaded before the recording"], ["token", "skeleton"]),
        (
            "lru",
            ["cache", "unused for the longest", "dropped before its next turn", "filled in advance"],
            ["slot is kept", "simply dropped"],
        ),
        (
            "farthest",
            ["just ran, so its next turn", "keeps some layers", "A later token copies"],
            ["unused for", "guess"],
        ),
        ("prefetched", ["already being copied", "Prefetch hid"], ["It has to wait"]),
        ("on_demand", ["It has to wait"], ["Prefetch", "cache", "spread through", "made ahead"]),
        ("awkward_module", ["originals of the weights lie in CPU RAM"], ["disk", "skeleton"]),
        (
            "t5",
            ["To write the first token", "The decoder runs for every token, so layers 6 and 7", "encoder has read"],
            ["Every token"],
        ),
        pytest.param(
            "whisper",
            ["largest block needs a slot of 80 MB", "reaches layer 0", "share was copied twice"],
            ["8 layers", "so layers"],
            marks=pytest.mark.slow,
        ),
        pytest.param("vit", ["Layers 0–3 and some small ones fit"], ["8 layers"], marks=pytest.mark.slow),
        pytest.param(
            "resnet", ["Layers 0, 1 and “head” fit", "an image goes", "called 4 times"], [], marks=pytest.mark.slow
        ),
        ("captioner", ["an encoder reads its part of the input", "every layer."], ["is done", "never needed"]),
        ("no_image", ["the layers that it needs", "never needed"], ["every layer."]),
        ("killed", ["breaks off"], []),
        ("failed", ["failed short of a whole pass"], ["price"]),
    ],
)
def test_captions_follow_the_run(recording, name, said, unsaid):
    captions = captions_of(tracereel.read(recording(name)))
    assert [words for words in said if words not in captions] == []
    assert [words for words in unsaid if words in captions] == []


@pytest.mark.parametrize(("gpu", "has_a_home"), [(550_000, False), (600_000, True)])
def test_the_shared_block_is_not_confused_with_a_shared_bias(cli, tmp_path, gpu, has_a_home):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 128}
    config = RobertaConfig(vocab_size=4096, max_position_embeddings=64, **sizes)
    cli("offload", save_model(tmp_path / "model", config, AutoModelForMaskedLM), "--gpu", gpu, "--tokens", 1)
    trace = tracereel.read(tmp_path / "run.jsonl")
    cast = Cast(trace.run())
    assert [cast.homes[unit] == "gpu" for unit in sorted(cast.shared, key=cast.size)] == [True, has_a_home]
    assert ("The shared block is needed most often" in captions_of(trace)) == has_a_home


def test_a_trace_that_names_no_encoder_still_says_which_layers_ran_once(recording):
    run = tracereel.read(recording("t5")).run()
    for module in run.modules.values():
        module.part = None
    captions = " ".join(beat.caption for beat in offload_storyboard(Cast(run)).beats)
    assert "Layers 0–5 were needed for the first token only" in captions
    assert "coder" not in captions


def test_an_encoder_that_runs_for_a_later_token_is_not_said_to_run_once(recording):
    run = tracereel.read(recording("t5")).run()
    run.modules["decoder.block.0"].part = "encoder"
    assert Cast(run).encoder == []


def test_layers_that_stay_on_the_gpu_never_run_under_the_caption_of_a_copy(recording):
    cast = Cast(tracereel.read(recording("t5")).run())
    (shot,) = [beat.shot for beat in offload_storyboard(cast).beats if "Layer 8 lives in" in beat.caption]
    ran = {compute.module for compute in cast.computes if shot.start <= compute.t < shot.end}
    assert ran == {"decoder.block.2"}


def test_the_decoders_bracket_holds_only_layers_that_run_for_later_tokens(recording):
    cast = Cast(tracereel.read(recording("captioner")).run())
    encoder, decoder = (
        {layer.name for cell in gloss.cells for layer in cell.layers}
        for gloss in halves(cells_of(cast), cast.first_pass_only)
    )
    assert encoder == {layer.name for layer in cast.layers if "vision_tower" in layer.name}
    assert decoder <= {compute.module for compute in cast.computes if compute.t >= cast.steps[0].end}
    assert "lm_head" in decoder


def test_chapters_that_did_not_happen_are_skipped(recording):
    for name, expected in (("toy", CHAPTERS), ("failed", [*CHAPTERS[:4], "verdict"])):
        assert [chapter.name for chapter in storyboard_of(tracereel.read(recording(name))).chapters] == expected


@pytest.mark.slow
def test_a_run_with_much_to_explain_leaves_out_its_second_route_to_end_in_time(recording):
    storyboard = storyboard_of(tracereel.read(recording("t5_cut_short")))
    captions = " ".join(beat.caption for beat in storyboard.beats)
    assert storyboard.seconds <= 150
    assert "It has to wait" in captions
    assert "breaks off" in captions
    assert "Layer 8 lives on disk" not in captions


@pytest.mark.slow
def test_a_sliver_that_is_dropped_to_make_room_is_mentioned(recording):
    assert "layers 4, 5 and a small one are dropped" in captions_of(tracereel.read(recording("t5_cut_short")))


@pytest.mark.parametrize(("name", "averaged"), [("toy", False), ("prefetched", False), ("lru", True), ("t5", True)])
def test_the_verdict_calls_its_bytes_an_average_where_passes_differ(recording, name, averaged):
    meanings = [shape.text for shape in figures(Cast(tracereel.read(recording(name)).run()), 1).values()]
    assert any("on average" in text for text in meanings) == averaged


@pytest.mark.parametrize(("waited", "other"), [(20, None), (29, "9 ns")])
def test_the_parts_of_the_waiting_add_up_to_it(tmp_path, waited, other):
    changes = {"run a": {"dur": 1}, "wait": {"t": 130 - waited, "dur": waited}}
    picture = time_split(Cast(by_hand.read(tmp_path, changes).run()), 1)
    last = picture["split", "Other waiting" if other else "CPU → GPU"]
    assert last.right == pytest.approx(picture["split", "Waiting"].right)
    assert getattr(picture.get(("split", "Other waiting", "value")), "text", None) == other


@pytest.mark.parametrize(("copy", "blamed"), [(10, True), (4, False)])
def test_copying_is_blamed_only_for_waits_that_it_explains(tmp_path, copy, blamed):
    changes = {"run a": {"dur": 1}, "stage": {"dur": copy}, "fetch": {"dur": copy}}
    captions = captions_of(by_hand.read(tmp_path, changes))
    assert ("back most was copying" in captions) == blamed
    assert ("back most was waiting for weights" in captions) != blamed
    assert ("mostly for the work around the copies" in captions) != blamed


@pytest.mark.parametrize(
    ("changes", "blamed"),
    [
        ({}, "still computing"),
        ({"run a": {"dur": 1}}, "copying"),
        ({"step": {"t": 60, "dur": 90}}, "the work between layers"),
        ({"run a": {"dur": 1}, "step": {"t": 60, "dur": 90}}, "the work between layers"),
    ],
)
def test_the_verdict_blames_its_longest_bar(tmp_path, changes, blamed):
    assert f"back most was {blamed}" in captions_of(by_hand.read(tmp_path, changes))


@pytest.mark.parametrize(
    ("name", "between", "waited", "where"),
    [
        ("Between layers", 1, 20, None),
        ("Between layers", 5, 20, "after"),
        ("Between layers", 40, 20, "on"),
        ("Other waiting", 0, 22, None),
        ("Other waiting", 0, 29, "before"),
        ("Other waiting", 0, 70, "on"),
    ],
)
def test_the_vaguer_bars_are_explained_where_they_matter(tmp_path, name, between, waited, where):
    start = 120 - waited
    changes = {
        "run a": {"t": start},
        "wait": {"t": start + 10, "dur": waited},
        "step": {"t": start - between, "dur": 20 + waited + between},
    }
    picture = time_split(Cast(by_hand.read(tmp_path, changes).run()), 1)
    bar, gloss = picture["split", name], picture.get(("split", name, "gloss"))
    assert (gloss and ("before" if gloss.x < bar.x else "on" if gloss.x < bar.right else "after")) == where
    if backing := picture.get(("split", name, "gloss", "backing")):
        assert bar.x < backing.x < backing.right < bar.right
        assert bar.y < backing.y < backing.bottom < bar.bottom


@pytest.mark.parametrize(("name", "apart"), [("on_demand", False), ("prefetched", True)])
def test_copies_made_ahead_are_not_listed_as_parts_of_the_waiting(recording, name, apart):
    picture = time_split(Cast(tracereel.read(recording(name)).run()), 1)
    assert (picture["split", "CPU → GPU"].y > picture["split", "Between layers"].y) == apart
    assert (("split", "meanwhile") in picture) == apart


def test_the_first_token_sets_apart_the_copies_that_it_did_not_use():
    run = tracereel.read(ROOT / "assets" / "prefetch.jsonl").run()
    cast, end = Cast(run), run.select(Step)[0].end
    ran = {unit: compute.t for compute in cast.computes if compute.t < end for unit in compute.units}
    early = sum(t.bytes for t in cast.streams if t.dst == "gpu" and ran[t.unit] < t.end <= end)
    (caption,) = [beat.caption for beat in offload_storyboard(cast).beats if "Out comes" in beat.caption]
    assert early
    assert f"{format_bytes(early)} of them made ahead" in caption


def test_the_disk_is_not_credited_with_layers_that_the_cache_holds(recording):
    cast = Cast(tracereel.read(recording("lru")).run())
    (shot,) = [beat.shot for beat in offload_storyboard(cast).beats if "neither the cache" in beat.caption]
    assert shot.spotlight == set(cast.run.units) - {placement.unit for placement in cast.placements}


def test_the_verdict_turns_with_the_timings(tmp_path):
    assert "computing, not copying" in captions_of(by_hand.read(tmp_path, {"run a": {"dur": 45}}))
    slow_disk = {"run a": {"dur": 1}, "stage": {"t": 101, "dur": 19}, "wait": {"t": 101, "dur": 29}}
    assert "was copying, above all from disk" in captions_of(by_hand.read(tmp_path, slow_disk))


def test_users_text_stays_text_in_the_captions_file(tmp_path):
    changes = {"run": {"settings": {"model": "<b> & -->\n\nx"}}}
    captions = webvtt(Programme.of(storyboard_of(by_hand.read(tmp_path, changes)), None).captions)
    assert "run &lt;b&gt; &amp; --&gt;¶¶x on a GPU" in captions
