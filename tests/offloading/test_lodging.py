"""Layers that hold on to a streamed weight in ways that no Python reference shows."""

import ctypes
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import tracereel
from simulator.offloading.planner import POLICIES
from tests.offloading.nets import WIDTH, X, linear, misaligned, plain, tight
from tests.offloading.views import VIEWS, as_kernels_see_it, givers


def stack(kind):
    torch.manual_seed(0)
    return nn.Sequential(*(kind(WIDTH, WIDTH, bias=False) for _ in range(11)))


def streamed(kind, **options):
    return tracereel.offload(stack(kind), gpu="40%", device="cpu", **options)


class KeepsItsPointer(nn.Linear):
    """As a custom kernel might, it asks for the address only when the weight is another object."""

    seen = None

    def forward(self, x):
        if self.seen is None or self.seen() is not self.weight:
            self.seen, self.pointer = weakref.ref(self.weight), self.weight.data_ptr()
        memory = (ctypes.c_float * WIDTH**2).from_address(self.pointer)
        return x @ torch.frombuffer(memory, dtype=torch.float32).view(WIDTH, WIDTH)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_weight_at_another_address_is_another_object(policy, prefetch):
    net, twin = streamed(KeepsItsPointer, policy=policy, prefetch=prefetch), stack(KeepsItsPointer)
    for _ in range(8):
        assert torch.equal(net(X), twin(X))
    assert all(torch.equal(layer(X), other(X)) for layer, other in zip(net, twin, strict=True))


class TurnsGradOn(nn.Linear):
    def forward(self, x):
        with torch.enable_grad():
            return x @ self.weight


class TakesItsOwnGradient(nn.Linear):
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad((x @ self.weight).sin().sum(), x)[0]


def gradient(net):
    x = X.clone().requires_grad_()
    with torch.no_grad():
        output = net(x)
    return torch.autograd.grad(output.sum(), x)[0]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("trainable", [True, False])
def test_a_weight_that_is_saved_for_backward_despite_no_grad_stays_right(policy, trainable):
    net = streamed(TurnsGradOn, policy=policy).requires_grad_(trainable)
    earlier = net(X)
    with pytest.warns(UserWarning, match=r"kept \d+\.weight"):
        assert torch.equal(gradient(net), gradient(stack(TurnsGradOn)))
    assert torch.equal(earlier, stack(TurnsGradOn)(X))


def test_a_gradient_that_a_layer_takes_for_itself_keeps_nothing():
    with warnings.catch_warnings(action="error"), torch.no_grad():
        assert torch.equal(streamed(TakesItsOwnGradient)(X), stack(TakesItsOwnGradient)(X))


def test_the_graph_of_an_earlier_call_keeps_nothing():
    earlier = (net := streamed(nn.Linear))(X)
    with warnings.catch_warnings(action="error"), torch.no_grad():
        assert torch.equal(net(X), earlier)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("make", [linear, misaligned])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_that_a_layer_returns_keeps_its_strides_and_alignment(view, make, mode):
    twin = givers(make)
    net = tight(givers(make))
    with mode():
        ours, theirs = ([layer(VIEWS[view]) for layer in each] for each in (net, twin))
    assert list(map(as_kernels_see_it, ours)) == list(map(as_kernels_see_it, theirs))


class AddsToItsTable(nn.Module):
    def __init__(self, take):
        super().__init__()
        self.tables, self.take = givers(linear).requires_grad_(False), take

    def forward(self, x):
        return self.take(self.tables[3](VIEWS["transposed"])).add_(x.sum())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_write_to_a_view_that_a_layer_returned_is_refused(mode):
    net, careful = tight(AddsToItsTable(lambda view: view[1:])), tight(AddsToItsTable(torch.clone))
    with mode():
        assert torch.equal(careful(X), AddsToItsTable(torch.clone)(X))
        with pytest.raises(tracereel.TracereelError, match=r"tables\.3\.weight .* returned was changed in place"):
            net(X)
        assert torch.equal(net.tables[3](VIEWS["whole"]), givers(linear)[3].weight)


@torch.inference_mode()
def test_a_write_to_a_view_that_an_operation_returned_is_refused():
    net = tight(plain())
    net[3].weight[:5].type_as(X).add_(1)
    with pytest.raises(tracereel.TracereelError, match=r"3\.weight .* returned was changed in place"):
        net(X)
    assert torch.equal(net(X), plain()(X))


def test_an_outputs_graph_does_not_keep_the_model():
    net = tight(plain())
    output, model = net(X), weakref.ref(net)
    del net
    gc.collect()
    assert (model(), output.requires_grad) == (None, True)


@torch.no_grad()
def test_a_layer_may_return_a_view_under_vmap():
    def scaled(net):
        return torch.vmap(lambda row: net[3](VIEWS["rows"]) * row)(X)

    assert torch.equal(scaled(tight(givers(linear))), scaled(givers(linear)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_view_that_a_layer_returns_keeps_its_tangent(mode):
    tangent = torch.randn(WIDTH, WIDTH)
    with mode(), forward_ad.dual_level():
        view = tight(givers(linear))[3](lambda weight: forward_ad.make_dual(weight, tangent)[:, 1:5])
        assert torch.equal(forward_ad.unpack_dual(view).tangent, tangent[:, 1:5])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_a_layer_may_return_a_nested_view():
    view = tight(givers(linear))[3](lambda weight: torch.nested.as_nested_tensor(weight.view(2, -1, WIDTH)))
    assert torch.equal(torch.cat(view.unbind()), givers(linear)[3].weight)


@torch.no_grad()
def test_a_weight_that_a_layer_keeps_has_its_alignment():
    net, kept = tight(givers(misaligned)), []
    with pytest.warns(UserWarning, match="Something kept"):
        net[3](kept.append)
    net[2](torch.sum)
    assert as_kernels_see_it(kept[0]) == as_kernels_see_it(givers(misaligned)[3].weight)


@torch.no_grad()
def test_the_copies_for_one_operation_keep_their_alignment():
    net, twin = tight(givers(misaligned)), givers(misaligned)
    assert as_kernels_see_it(net[3].weight[:, 1:].as_plain())[::2] == as_kernels_see_it(twin[3].weight[:, 1:])[::2]
    with pytest.warns(UserWarning, match="working memory"):
        assert alignments(net[2].weight, net[3].weight).tolist() == [twin[i].weight.data_ptr() % 64 for i in (2, 3)]


@torch.library.custom_op("tracereel_tests::alignments", mutates_args=())
def alignments(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.tensor([a.data_ptr() % 64, b.data_ptr() % 64])
