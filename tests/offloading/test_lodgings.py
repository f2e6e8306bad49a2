"""A unit's tensors, as the unit wanders through a cache."""

import weakref

import pytest
import torch
from torch import nn

import tracereel
from simulator.offloading import lodging, lodgings

X = torch.linspace(-1, 1, 16)
LAYER_BYTES = 4 * (16 * 16 + 16)
movable = pytest.mark.skipif(not lodging.MOVABLE, reason="this torch cannot point a tensor at other memory")


class Noting(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.visits, self.kept, self.keeps = [], [], False

    def forward(self, x):
        self.visits.append((weakref.ref(self.weight), self.weight.data_ptr()))
        if self.keeps:
            self.kept.append(self.weight)
        return super().forward(x)


def wandering(policy, **options):
    """23 layers through room for 11, so that a layer sees more addresses than are remembered for it."""
    torch.manual_seed(0)
    net = nn.Sequential(*(Noting() for _ in range(23)))
    expected = net(X).detach()
    for layer in net:
        layer.visits.clear()
    return tracereel.offload(net, gpu=11 * LAYER_BYTES, policy=policy, device="cpu", **options), expected


@movable
@pytest.mark.parametrize("policy", ["lru", "farthest"])
@pytest.mark.parametrize("options", [{}, {"cpu": 0}, {"cpu": 0, "prefetch": 2}])
def test_a_layers_tensors_move_with_it(policy, options):
    net, expected = wandering(policy, **options)
    for _ in range(24):
        assert torch.equal(net(X), expected)
    assert max(len({address for _, address in layer.visits}) for layer in net) > 8
    for layer in net:
        last = layer.visits[-1][0]()
        assert last is not None and all(weight() is last for weight, _ in layer.visits)


@pytest.mark.parametrize("policy", ["lru", "farthest"])
def test_a_torch_that_cannot_move_tensors_builds_new_ones(monkeypatch, policy):
    monkeypatch.setattr(lodgings, "MOVABLE", False)
    net, expected = wandering(policy, cpu=0)
    for _ in range(24):
        assert torch.equal(net(X), expected)
    assert net[5].visits[0][0]() is not net[5].visits[-1][0]()


@pytest.mark.parametrize("policy", ["lru", "farthest"])
def test_a_weight_that_was_kept_does_not_move_with_its_layer(policy):
    net, expected = wandering(policy, cpu=0)
    values, net[5].keeps = net[5].weight.clone(), True
    with pytest.warns(UserWarning, match=r"kept 5\.weight"):
        for _ in range(6):
            assert torch.equal(net(X), expected)
    assert len(net[5].kept) == 6 and all(torch.equal(weight, values) for weight in net[5].kept)
