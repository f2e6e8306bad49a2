import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tracereel
from simulator.offloading.cache import Cache, Order
from simulator.offloading.planner import POLICIES
from simulator.trace.events import Compute
from tests.models import ids
from tests.offloading.copies import streamed


def misses(policy, sequence, room):
    """In the second pass, when the order has been seen."""
    order = Order([])
    cache = Cache(policy, dict.fromkeys(sequence, 1), room, order)
    for _ in range(2):
        held, count = list(cache.offsets), 0
        for unit in sequence:
            order.see((unit,))
            count += len(cache.admit([unit], ()).offsets)
            cache.touch([unit])
        order.end_pass()
    return held, count


def fewest_misses(held, sequence, room):
    if not sequence:
        return 0
    if sequence[0] in held:
        return fewest_misses(held, sequence[1:], room)
    options = [held] if len(held) < room else [held - {victim} for victim in held]
    return 1 + min(fewest_misses(kept | {sequence[0]}, sequence[1:], room) for kept in options)


@given(st.lists(st.sampled_from("abcde"), min_size=1, max_size=9), st.integers(1, 3))
def test_lru_is_the_textbooks_and_farthest_cannot_be_beaten(sequence, room):
    held, count = misses("lru", sequence, room)
    for unit in sequence:
        count -= unit not in held
        held = [*(other for other in held if other != unit), unit][-room:]
    assert count == 0
    held, count = misses("farthest", sequence, room)
    assert count == fewest_misses(set(held), sequence, room)


def test_a_pass_that_streams_nothing_leaves_the_prediction():
    order = Order([("a",), ("b",)])
    order.end_pass()
    assert order.rest_of_pass() == [("a",), ("b",)]


@pytest.mark.parametrize("policy", POLICIES)
def test_prefetched_copies_overlap_compute_and_never_beat_the_paced_link(tmp_path, policy):
    with tracereel.record(tmp_path / "run.jsonl"), torch.no_grad():
        tracereel.load("toy", policy=policy, link="500MB/s")(ids(150))
    copies, computes = streamed(tmp_path / "run.jsonl"), tracereel.read(tmp_path / "run.jsonl").run().select(Compute)
    assert all(copy.dur >= copy.bytes * 2 for copy in copies)
    assert any(copy.reason == "prefetch" and copy.t < c.end and c.t < copy.end for copy in copies for c in computes)
