"""The captions of runs whose input picks the layers, or whose cache does not do what its policy hopes."""

import pytest

import tracereel
from tests.lessons.test_offload_storyboard import captions_of
from tests.recordings import routed

ALL = list(range(8))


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


@pytest.mark.parametrize(("route", "start"), [(ALL, "the first layers"), (ALL[::-1], "layers 0–3")])
def test_a_cache_starts_with_the_first_layers_only_if_they_ran_first(captions, route, start):
    assert f"It starts with {start}" in captions([route], policy="lru")


@pytest.mark.parametrize(
    ("routes", "same"),
    [([ALL, ALL], True), ([ALL, [4], [4]], True), ([[0, 1], [5]], False), ([ALL, [4], [5]], False)],
)
def test_the_same_bytes_come_again_only_if_they_are_the_same_layers(captions, routes, same):
    said = captions(routes)
    assert ("brings in the same" in said, "varies" in said) == (same, not same)


@pytest.mark.parametrize(("routes", "filled"), [([ALL, ALL], True), ([[0, 4], ALL], False)])
def test_a_cheap_first_pass_is_put_down_to_the_filled_cache_only_if_that_explains_it(captions, routes, filled):
    assert ("loaded in advance" in captions(routes, policy="lru")) == filled


def test_layers_that_never_run_are_named(captions):
    some, every = captions([[0, 1, 3], [4]]), captions([ALL[:4], ALL[4:]])
    for words in ("Layers 2 and 5–7 are never needed", "All other layers that run", "or are skipped"):
        assert words in some
        assert words not in every
    assert "never needed" not in every
