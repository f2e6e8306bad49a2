"""What a kernel computes from a meta tensor that no checkpoint fills can be garbage, so it is refused by name."""

import copy
import functools
import weakref
from collections import deque
from types import SimpleNamespace

import accelerate
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracereel
from tests.offloading.nets import WIDTH, X, linear, on_meta, plain, saved
from tracereel import TracereelError


def in_an_unregistered_layer(tensor):
    layers = [linear()]
    layers[0].weight = nn.Parameter(tensor)
    return lambda: layers[0].weight


# Each hides a tensor, and returns a function that fetches it.
HIDERS = {
    "a closure": lambda tensor: lambda: tensor,
    "a helper": lambda tensor: functools.partial(getattr, SimpleNamespace(tensor=tensor), "tensor"),
    "a long list": lambda tensor: functools.partial([*range(20_000), tensor].__getitem__, -1),
    "an unregistered layer": in_an_unregistered_layer,
}
USES = {
    "linear": F.linear,
    "a view": lambda x, table: x @ table.t(),
    "a result": lambda x, table: x @ torch.cat([table, table]).chunk(2)[0].exp(),
    "a copy": lambda x, table: x @ copy.copy(table),
    "a keyword": lambda x, table: F.linear(x, weight=table),
    "a sum": torch.add,
    "in place": lambda x, table: x.add_(table[0]),
    "an assignment": lambda x, table: x.__setitem__(0, table[0]) or x,
}
HARMLESS_USES = {
    "none": lambda x, table: x,
    "its shape": lambda x, table: x.view_as(table[: len(x)]) * table.shape[0],
    "its dtype": lambda x, table: x.to(torch.result_type(x, table)),
    "as a cache": lambda x, table: x @ (table if table.device == x.device else torch.eye(WIDTH, dtype=table.dtype)),
    "as a pattern": lambda x, table: x @ torch.ones_like(table, device=x.device),
}


class Hides(nn.Module):
    def __init__(self, hide=HIDERS["a closure"], use=F.linear):
        super().__init__()
        self.inner, self.fetch, self.use = linear(), hide(torch.eye(WIDTH)), use

    def forward(self, x):
        return self.use(self.inner(x), self.fetch())


def filled(skeleton, twin, folder):
    return tracereel.offload(skeleton, "60%", checkpoint=saved(twin, folder), device="cpu")


def from_meta(kind, folder):
    return filled(on_meta(kind), plain(kind), folder)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("hider", HIDERS)
def test_using_a_hidden_meta_tensor_is_refused_by_name(tmp_path, hider, use):
    net = from_meta(functools.partial(Hides, HIDERS[hider], USES[use]), tmp_path)
    with pytest.raises(TracereelError, match=r"uses a tensor in 0\.fetch, .* on the meta device"):
        net(X)


@pytest.mark.parametrize("use", HARMLESS_USES)
def test_a_model_that_never_reads_its_values_is_exact(tmp_path, use):
    kind = functools.partial(Hides, use=HARMLESS_USES[use])
    assert torch.equal(from_meta(kind, tmp_path)(X), plain(kind)(X))


@pytest.mark.parametrize("hold", [lambda mask: mask, lambda mask: [*range(20_000), {"mask": (mask,)}]])
def test_one_in_plain_sight_is_refused_before_the_first_forward(tmp_path, hold):
    net = on_meta(linear)
    net[1].mask = hold(torch.ones(3, device="meta"))
    with pytest.raises(TracereelError, match="1 holds mask on the meta device"):
        filled(net, plain(), tmp_path)


def test_state_that_only_training_uses_is_let_be(tmp_path):
    net = on_meta(linear)
    net.history, net[0].weight.main_grad = deque([X.to("meta")]), X.to("meta")
    assert torch.equal(filled(net, plain(), tmp_path)(X), plain()(X))


def test_a_model_in_memory_leaves_a_meta_model_that_it_refers_to_alone():
    net = plain()
    net.peers = [on_meta(linear)]
    tracereel.offload(net, device="cpu")
    assert {type(weight) for weight in net.peers[0].parameters()} == {nn.Parameter}


def by_assigning(other, folder):
    other.load_state_dict(plain().state_dict(), assign=True)
    return other


def by_copying(other, folder):
    other.to_empty(device="cpu").load_state_dict(plain().state_dict())
    return other


def by_offloading(other, folder):
    return filled(other, plain(), folder)


def by_offloading_a_copy(other, folder):
    return by_offloading(copy.deepcopy(other).double().float(), folder)


def by_offloading_a_saved_one(other, folder):
    torch.save(other.state_dict(), folder / "shapes.bin")
    (fresh := plain()).load_state_dict(torch.load(folder / "shapes.bin"), assign=True)
    return by_offloading(fresh, folder)


def by_accelerate(other, folder):
    accelerate.load_checkpoint_in_model(other, str(saved(plain(), folder)), device_map={"": "cpu"})
    return other


@pytest.mark.parametrize(
    "load", [by_assigning, by_copying, by_offloading, by_offloading_a_copy, by_offloading_a_saved_one, by_accelerate]
)
def test_another_meta_model_that_it_refers_to_can_still_be_loaded(tmp_path, load):
    net, other = on_meta(linear), on_meta(linear)
    net.peers = [other]
    filled(net, plain(), tmp_path)
    assert (other(X.to("meta")) / torch.tensor(8.0)).shape == X.shape
    with torch.no_grad():
        other[0].weight.copy_(torch.eye(WIDTH))
    other = load(other, tmp_path)
    assert all(isinstance(weight, nn.Parameter) and weight.requires_grad for weight in other.parameters())
    assert torch.equal(other(X), plain()(X))


class HoldsItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = linear()
        self.pair = (self.inner.weight, self.inner.bias)

    def forward(self, x):
        return F.linear(self.inner(x), self.pair[0])


def normed_lstm():
    lstm = nn.utils.weight_norm(nn.LSTM(WIDTH, WIDTH), "weight_hh_l0")
    lstm.register_forward_hook(lambda module, args, output: output[0])
    return lstm


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("kind", [HoldsItsWeight, normed_lstm])
def test_a_second_reference_to_a_meta_weight_is_exact(tmp_path, kind):
    assert torch.equal(from_meta(kind, tmp_path)(X), plain(kind)(X))


def test_a_second_reference_that_torch_cannot_redirect_is_refused(tmp_path):
    net = on_meta(HoldsItsWeight)
    net.watched = weakref.ref(net[2].inner.weight)
    with pytest.raises(TracereelError, match=r"an earlier reference to 2\.inner\.weight"):
        filled(net, plain(HoldsItsWeight), tmp_path)(X)


class ReadsANormedWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.utils.spectral_norm(linear())

    def forward(self, x):
        return F.linear(x, self.inner.weight)


def test_a_normed_weight_that_was_never_computed_is_refused(tmp_path):
    with pytest.raises(TracereelError, match=r"uses 0\.inner\.weight,"):
        from_meta(ReadsANormedWeight, tmp_path)(X)
