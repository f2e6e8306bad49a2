"""An `offload` that stops half-way costs the user nothing."""

import itertools

import pytest
import torch

import tracereel
from simulator.devices.emulated import EmulatedGpu
from tests.offloading.nets import KINDS, X, misaligned, on_meta, plain

pytestmark = pytest.mark.filterwarnings("ignore:.*(working memory|nested tensors)")


def interrupted(net, moment, **options):
    """At an allocation or a copy to the GPU. False if there are fewer than that."""
    calls = itertools.count()

    def failing(original):
        def method(*args):
            if next(calls) == moment:
                raise KeyboardInterrupt
            return original(*args)

        return method

    with pytest.MonkeyPatch.context() as patch:
        for name in ("allocate_host", "send"):
            patch.setattr(EmulatedGpu, name, failing(getattr(EmulatedGpu, name)))
        try:
            tracereel.offload(net, "70%", device="cpu", **options)
        except KeyboardInterrupt:
            return True
    return False


def described(net):
    storages = {}
    return {
        name: (type(t), t.requires_grad, t.stride(), t.data_ptr() % 64, storages.setdefault(t.data_ptr(), name))
        for name, t in net.state_dict(keep_vars=True).items()
    }


@pytest.mark.parametrize("kind", [*KINDS, misaligned])
@pytest.mark.parametrize("options", [{}, {"cpu": "20%"}, {"policy": "lru"}], ids=str)
@torch.no_grad()
def test_the_model_is_as_it_was_and_can_be_offloaded_again(kind, options):
    net = plain(kind)
    before, expected, moment = described(net), net(X), 0
    while interrupted(net, moment, **options):
        assert described(net) == before
        assert torch.equal(net(X), expected)
        moment += 1
    assert moment > 1
    assert torch.equal(net(X), expected)


def test_an_optimizer_still_trains_the_model():
    net = plain()
    optimizer, before = torch.optim.SGD(net.parameters(), lr=1), net[0].weight.detach().clone()
    assert interrupted(net, moment=3)
    net(X).sum().backward()
    optimizer.step()
    assert not torch.equal(net[0].weight, before)


def test_gradients_are_kept():
    net = plain()
    net(X).sum().backward()
    gradients = [parameter.grad for parameter in net.parameters()]
    assert interrupted(net, moment=3)
    torch.testing.assert_close([parameter.grad for parameter in net.parameters()], gradients)


def test_a_model_on_the_meta_device_can_be_tried_again(tmp_path):
    torch.save(plain().state_dict(), tmp_path / "net.bin")
    net = on_meta()
    assert interrupted(net, moment=2, cpu="100%", checkpoint=tmp_path / "net.bin")
    assert all(parameter.is_meta for parameter in net.parameters())
    assert torch.equal(tracereel.offload(net, checkpoint=tmp_path / "net.bin", device="cpu")(X), plain()(X))
