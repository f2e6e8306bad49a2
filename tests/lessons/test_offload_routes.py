"""The captions of runs whose input picks the layers, or whose cache does not do what its policy hopes."""

import pytest
import torch

import tracereel
from scenes.offload import Offload
from scenes.storyboards.offload.naming import Layer
from scenes.widgets.offload.cells import Cell
from scenes.widgets.offload.crosses import crosses
from scenes.widgets.shapes import Box
from tests.lessons.screen import moments
from tests.lessons.test_offload_storyboard import captions_of
from tests.offloading.nets import WIDTH
from tests.recordings import routed

ALL = list(range(8))
SAME, VARIES, OTHER_LAYERS = "brings in the same", "varies", "Not every pass needs the same layers"


@pytest.fixture
def captions(tmp_path):
    def of(routes, **options):
        routed(tmp_path / "run.jsonl", routes, **options)
        return captions_of(tracereel.read(tmp_path / "run.jsonl"))

    return of


@pytest.mark.parametrize(
    ("policy", "gpu", "route", "keeps"),
    [
        ("farthest", "50%", ALL, True),
        ("farthest", "13%", ALL, False),
        ("lru", "50%", ALL, False),
        ("lru", "50%", ALL[:6], False),
        ("lru", "50%", [0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6, 0, 7], True),
    ],
)
def test_a_cache_is_said_to_keep_layers_only_if_it_did(captions, policy, gpu, route, keeps):
    said = captions([route] * 3, policy=policy, gpu=gpu)
    assert ("keeps some layers" in said, "dropped before its next turn" in said) == (keeps, not keeps)


@pytest.mark.parametrize(
    ("routes", "why"),
    [
        ([ALL] * 2, "layer 3 is dropped: it just ran, so its next turn is farthest off"),
        ([ALL[::-1]] * 2, "layer 3 is dropped: the policy guesses that its next turn is farthest off"),
        ([[4, 0, 1, 2, 3]] * 2, "layer 3 is dropped: its next turn is farthest off"),
        ([ALL, ALL[4:]], "layer 3 is dropped: no longer needed"),
    ],
)
def test_the_reason_for_dropping_a_layer_agrees_with_what_ran_next(captions, routes, why):
    assert why in captions(routes, policy="farthest")


@pytest.mark.parametrize(
    ("route", "start"),
    [(ALL, "the first layers"), (ALL[::-1], "layers 0–3"), ([0, 4, 5, 1, 2, 3, 6, 7], "layers 0–3")],
)
def test_a_cache_starts_with_the_first_layers_only_if_they_ran_first(captions, route, start):
    assert f"It starts with {start}" in captions([route], policy="lru")


@pytest.mark.parametrize(
    ("routes", "claim"),
    [([ALL, ALL], SAME), ([ALL, [4], [4]], SAME), ([[0, 1], [5]], VARIES), ([ALL, [4], [5]], OTHER_LAYERS)],
)
def test_the_same_bytes_come_again_only_if_they_are_the_same_layers(captions, routes, claim):
    said = captions(routes)
    assert [each for each in (SAME, VARIES, OTHER_LAYERS) if each in said] == [claim]


@pytest.mark.parametrize(("routes", "filled"), [([ALL, ALL], True), ([[0, 4], ALL], False)])
def test_a_cheap_first_pass_is_put_down_to_the_filled_cache_only_if_that_explains_it(captions, routes, filled):
    assert ("filled in advance" in captions(routes, policy="lru")) == filled


def test_layers_that_never_run_are_named(captions):
    some, every = captions([[0, 1, 3], [4]]), captions([ALL[:4], ALL[4:]])
    for words in ("layers 2 and 5–7 are never needed", "All other layers that run", "or are skipped"):
        assert words in some
        assert words not in every
    assert "never needed" not in every


@pytest.mark.parametrize(("routes", "crossed"), [([[0, 1, 3], [4]], {"2", "5", "6", "7"}), ([ALL[:4], ALL[4:]], set())])
def test_layers_that_never_run_are_crossed_from_their_caption_on(tmp_path, manim_config, routes, crossed):
    routed(tmp_path / "run.jsonl", routes)
    named = False
    for beat, _, screen in moments(Offload(tracereel.read(tmp_path / "run.jsonl").run())):
        named |= "never needed" in beat.caption
        cells = [cell for cell in screen.named("cell") if isinstance(cell.key[1], tuple)]
        above = {cell.key[1][0] for cell in cells for x in screen.named("cross") if cell.left < x.left < cell.right}
        assert above == (crossed if named and cells else set())
        assert bool(screen.text("cross", "key", "label")) == bool(above)
    assert named == bool(crossed)


@pytest.mark.parametrize(("width", "crossed"), [(200, [("0", "1"), ("3",)]), (20, [])])
def test_neighbours_share_a_cross_and_crosses_never_run_together(width, crossed):
    cell = Cell([Layer(str(n), str(n), n, [str(n)]) for n in range(4)], Box(400, 0, width, 50))
    assert list(dict.fromkeys(key[1] for key in crosses([cell], {"0", "1", "3"}) if key[1] != "key")) == crossed


@pytest.mark.parametrize(("route", "end"), [(ALL, "the last layer"), (ALL[:7], "the end of the pass")])
def test_a_pass_is_said_to_reach_the_last_layer_only_if_it_does(captions, route, end):
    assert f"And so on, to {end}." in captions([route, ALL])


@pytest.mark.parametrize(("routes", "differ"), [([ALL, [4], [5]], True), ([[0, 1], [5]], False)])
def test_later_passes_are_said_to_differ_only_if_they_differ_from_each_other(captions, routes, differ):
    assert ("Not every pass needs the same layers" in captions(routes)) == differ


@pytest.mark.parametrize(("policy", "dropped"), [("lru", True), ("static", False)])
def test_a_shared_block_that_a_cache_drops_is_followed_until_it_is_back(tmp_path, policy, dropped):
    net = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)))
    net[7].weight = net[0].weight
    with tracereel.record(tmp_path / "run.jsonl"), torch.no_grad():
        tracereel.offload(net, gpu="50%", policy=policy)
        net(net(torch.ones(WIDTH)))
    said = captions_of(tracereel.read(tmp_path / "run.jsonl"))
    assert said.startswith("We want to run a model on")
    assert ("the shared block is dropped" in said, "Once layer 7 is reached, the shared" in said) == (dropped, dropped)
    assert ("Only shared weights last" in said, "Each layer is dropped" in said) == (dropped, False)


@pytest.mark.parametrize(
    ("routes", "skips"),
    [
        ([ALL[:6], ALL], "Here layers 6 and 7 are not needed for this pass."),
        ([ALL[:6], [6]], "Here layer 7 is never needed, and layer 6 is not needed for this pass."),
        ([ALL, [6]], None),
    ],
)
def test_layers_that_the_first_pass_jumps_over_are_named(captions, routes, skips):
    said = captions(routes)
    assert skips in said if skips else "may skip" not in said


@pytest.mark.parametrize(
    ("route", "options", "wasted"),
    [
        (ALL[1:], {}, "layer 0 takes room on the GPU"),
        (ALL[:7], {}, None),
        (ALL[1:], {"gpu": "200%"}, None),
        (ALL[1:], {"policy": "lru"}, None),
        ([0, 1, 2, 4, 5, 6, 7], {"cpu": "40%"}, "layer 3 takes room in CPU RAM"),
    ],
)
def test_an_unused_layer_is_said_to_take_room_only_where_others_lacked_it(captions, route, options, wasted):
    said = captions([route], **options)
    assert wasted in said if wasted else "The plan came before" not in said


@pytest.mark.slow
@pytest.mark.parametrize(("name", "idle"), [("no_image", True), ("captioner", False), ("t5", False), ("toy", False)])
def test_an_image_tower_without_an_image_is_explained(recording, name, idle):
    assert ("an encoder for images or other media" in captions_of(tracereel.read(recording(name)))) == idle


@pytest.mark.parametrize(("cpu", "bypassed"), [("20%", True), (0, False), ("200%", False)])
def test_a_shared_block_is_said_to_bypass_the_slot_only_if_there_is_one(tmp_path, cpu, bypassed):
    net = torch.nn.Sequential(
        torch.nn.Embedding(4 * WIDTH, WIDTH),
        *(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)),
        torch.nn.Linear(WIDTH, 4 * WIDTH, bias=False),
    )
    net[-1].weight = net[0].weight
    with tracereel.record(tmp_path / "run.jsonl"), torch.no_grad():
        tracereel.offload(net, gpu="50%", cpu=cpu, policy="lru")(torch.tensor([0]))
    said = captions_of(tracereel.read(tmp_path / "run.jsonl"))
    assert ("the slot is too small" in said, "block must be copied in again" in said) == (bypassed, not bypassed)
