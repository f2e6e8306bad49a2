"""What the captions say of models whose parts differ greatly in size, and of budgets with no room to spare."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import tracereel
from scenes.offload import Offload
from scenes.storyboards.offload.cast import Cast
from scenes.widgets.compare.offloads import OffloadsStage
from simulator.trace.comparison.offloads import Comparison
from tests.lessons.screen import layout_faults, moments
from tests.lessons.test_offload_storyboard import captions_of

WIDTH = 32
BLOCK = 4 * WIDTH * WIDTH  # bytes


class Block(nn.Module):
    def __init__(self, times=1):
        super().__init__()
        self.inner = nn.Sequential(OrderedDict((f"part{n}", nn.Linear(WIDTH, WIDTH, bias=False)) for n in range(times)))

    def forward(self, x):
        return self.inner(x)


class Stem(nn.Module):
    """It has a weight of its own, and runs another layer meanwhile, as a vision model's embeddings do."""

    def __init__(self):
        super().__init__()
        self.positions, self.patches = nn.Parameter(torch.ones(WIDTH, WIDTH)), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.patches(x) @ self.positions


class Vision(nn.Module):
    def __init__(self, times=1):
        super().__init__()
        self.stem, self.blocks = Stem(), nn.ModuleList(Block(times) for _ in range(6))

    def forward(self, x):
        x = self.stem(x)
        for each in self.blocks:
            x = each(x)
        return x


class Text(nn.Module):
    """The head has the table, and a bias."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(256, WIDTH), nn.LayerNorm(WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(WIDTH, 256)
        self.head.weight = self.table.weight

    def forward(self, x):
        x = self.norm(self.table(x[0].long()))
        for each in self.blocks:
            x = each(x)
        return self.head(x)


@pytest.fixture
def recorded(tmp_path):
    def record(net, **options):
        with tracereel.record(tmp_path / "run.jsonl"), torch.no_grad():
            net = tracereel.offload(net.eval(), device="cpu", **options)
            for _ in range(3):
                net(torch.ones(1, WIDTH))
        return tracereel.read(tmp_path / "run.jsonl")

    return record


def test_a_layer_beside_the_cache_is_named_and_not_credited_to_it(recorded, manim_config):
    trace = recorded(Vision(), gpu=4 * BLOCK, policy="lru")
    captions = captions_of(trace)
    assert "“stem” gets a home on the GPU" in captions
    assert "layer in the cache is dropped before its next turn" in captions
    assert [fault for _, _, screen in moments(Offload(trace.run())) for fault in layout_faults(screen)] == []


def test_a_layer_is_not_given_a_home_by_its_bias(recorded):
    trace = recorded(Text(), gpu=8 * BLOCK + 3072)
    assert Cast(trace.run()).tiers["gpu"].units == ["norm", "head"]
    assert "“norm” fits on the GPU" in captions_of(trace)


def test_prefetch_with_one_slot_is_told_as_copies_on_demand(recorded):
    one, two = (recorded(Text(), gpu=(8 + slots) * BLOCK, prefetch=1) for slots in (1, 2))
    assert ["for copying ahead" in captions_of(trace) for trace in (one, two)] == [False, True]
    assert "Then the copy is simply dropped" in captions_of(one)
    first, second = (beat.caption for beat in OffloadsStage(one.run(), two.run()).storyboard.beats[2:4])
    assert "little room to copy ahead" in first
    assert "ahead of time" in second


def test_one_large_slot_that_takes_most_layers_ahead_is_said_to(recorded):
    net = nn.Sequential(Block(3), *(Block() for _ in range(8)))
    run = recorded(net, gpu=3 * BLOCK, prefetch=1).run()
    assert "into its slot ahead of time" in OffloadsStage(run, run).storyboard.beats[2].caption


def test_large_copies_before_the_example_are_not_called_small(recorded):
    captions = captions_of(recorded(nn.Sequential(Block(), Block(), *(Block(3) for _ in range(3))), gpu=3 * BLOCK))
    assert "The first layers need smaller copies" in captions


def test_the_example_is_not_the_last_copy_if_it_is_one_of_two(recorded):
    captions = captions_of(recorded(Text(), gpu=11 * BLOCK + 1536, policy="lru"))
    assert "The input reaches layer 3" in captions
    assert "the shared block is dropped" in captions


def test_a_layer_that_comes_in_for_single_operations_is_no_other_path(recorded):
    tight, roomy = (recorded(Vision(), gpu=blocks * BLOCK).run() for blocks in (1, 4))
    comparison = Comparison(tight, roomy)
    assert comparison.sides[0].paths != comparison.sides[1].paths
    assert (comparison.unfairness, comparison.caveat) == (None, None)


@pytest.mark.parametrize(("blocks", "alike"), [(1, False), (3, True)])
def test_a_needless_copy_is_shown_only_if_both_runs_name_the_layer_alike(recorded, blocks, alike):
    runs = [recorded(Vision(2), gpu=blocks * BLOCK, policy="lru").run(), recorded(Vision(2), gpu=8 * BLOCK).run()]
    assert any("had dropped" in beat.caption for beat in OffloadsStage(*runs).storyboard.beats) == alike
