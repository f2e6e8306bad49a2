"""Layers that hold on to a streamed weight in ways that no Python reference shows."""

import ctypes
import warnings
import weakref

import pytest
import torch
from torch import nn

import tracereel
from simulator.offloading.planner import POLICIES
from tests.offloading.nets import WIDTH, X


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
