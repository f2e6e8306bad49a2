"""The model's row is titled "layers, in order", so the input must not have to go back along it."""

import random

import pytest
import torch

import tracereel
from scenes.storyboards.offload.cast import Cast
from tests.offloading.nets import WIDTH
from tests.recordings import routed


def cast_of(path):
    return Cast(tracereel.read(path).run())


def row_of(cast):
    return [layer.name for layer in cast.layers]


@pytest.mark.parametrize(
    ("routes", "row"),
    [
        ([[0, 4, 5], [1, 2, 3, 6, 7]], "01234567"),
        ([[6, 7], [0, 1], [2, 3, 4, 5]], "01234567"),
        ([[7, 6, 5, 4, 3, 2, 1, 0]], "76543210"),
        ([[1, 2, 3, 4, 5, 6], [7, 1, 6, 0]], "71234560"),
        ([[0, 1, 4, 2, 6, 7]], "01452367"),
    ],
)
def test_the_row_follows_the_passes_and_else_the_declared_order(tmp_path, routes, row):
    routed(tmp_path / "run.jsonl", routes)
    assert row_of(cast_of(tmp_path / "run.jsonl")) == list(row)


@pytest.mark.parametrize("seed", range(8))
def test_routes_that_keep_the_declared_order_leave_it_as_it_is(tmp_path, seed):
    chance = random.Random(seed)
    routed(tmp_path / "run.jsonl", [sorted(chance.sample(range(8), chance.randint(1, 4))) for _ in range(3)])
    assert row_of(cast_of(tmp_path / "run.jsonl")) == list("01234567")


class Mixture(torch.nn.Module):
    """Its norm is declared last and runs first, as in Switch Transformers."""

    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = torch.nn.LayerNorm(WIDTH)

    def forward(self, x, expert):
        return self.experts[expert](self.norm(x))


@pytest.mark.parametrize("choices", [[1], [2, 0], [1, 2, 0]])
def test_experts_stay_together_whichever_of_them_run(tmp_path, choices):
    net = torch.nn.ModuleList([Mixture(), Mixture()])
    net.forward = lambda x, expert: net[1](net[0](x, expert), expert)
    with tracereel.record(tmp_path / "run.jsonl"), torch.no_grad():
        tracereel.offload(net, gpu="25%")
        for expert in choices:
            net(torch.ones(WIDTH), expert)
    parts = ["norm", "experts.0", "experts.1", "experts.2"]
    assert row_of(cast_of(tmp_path / "run.jsonl")) == [f"{block}.{part}" for block in range(2) for part in parts]
