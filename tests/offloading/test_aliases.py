"""A tensor that shared a weight's memory before offloading never gives other values than it would in a plain model."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tracereel
from simulator.trace.audit import audit
from tests.offloading.nets import WIDTH, X, linear, on_meta, plain, saved, tight
from tracereel import TracereelError


def in_an_unsaved_buffer(module, tensor):
    module.register_buffer("alias", tensor.detach(), persistent=False)
    return functools.partial(getattr, module, "alias")


def on_a_weight(module, tensor):
    module.inner.bias.alias = tensor
    return lambda: module.inner.bias.alias


# Each puts a tensor somewhere, and returns a function that fetches it.
HOLDERS = {
    "a closure": lambda module, tensor: lambda: tensor,
    "a default": lambda module, tensor: lambda tensor=tensor: tensor,
    "a tuple": lambda module, tensor: functools.partial((tensor,).__getitem__, 0),
    "a helper": lambda module, tensor: functools.partial(getattr, SimpleNamespace(tensor=tensor), "tensor"),
    "a long list": lambda module, tensor: functools.partial([*range(20_000), tensor].__getitem__, -1),
    "an unsaved buffer": in_an_unsaved_buffer,
    "an attribute of a weight": on_a_weight,
}
VIEWS = {"itself": lambda weight: weight, "transposed": torch.t, "its data": lambda weight: weight.data.t()}


class Aliased(nn.Module):
    def __init__(self, hold=HOLDERS["a closure"], view=torch.t):
        super().__init__()
        self.inner = linear()
        self.fetch = hold(self, view(self.inner.weight))

    def forward(self, x):
        return self.inner(x) @ self.fetch()


class Flat(nn.Module):
    """Its parameters are slices of a tensor that it uses too."""

    def __init__(self):
        super().__init__()
        self.flat = torch.randn(2, WIDTH)
        self.scale, self.shift = map(nn.Parameter, self.flat)

    def forward(self, x):
        return x * self.scale + self.shift + self.flat.sum(0)


class Counts(nn.Module):
    def __init__(self, through_the_view=True):
        super().__init__()
        self.register_buffer("counts", torch.zeros(WIDTH))
        self.first, self.through_the_view = self.counts[:1], through_the_view

    def forward(self, x):
        (self.first if self.through_the_view else self.counts).add_(1)
        return x + self.counts + self.first


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_an_alias_gets_the_checkpoints_values(tmp_path, holder, view):
    kind = functools.partial(Aliased, HOLDERS[holder], VIEWS[view])
    with tracereel.record(tmp_path / "run.jsonl"):
        net = tight(plain(kind, seed=1), gpu="60%", checkpoint=saved(plain(kind), tmp_path))
        assert torch.equal(net(X), plain(kind)(X))
    assert audit(tracereel.read(tmp_path / "run.jsonl").run()) == []


@pytest.mark.parametrize("gpu", ["60%", "100%"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [Aliased, Flat])
def test_aliases_are_refilled_wherever_they_lie_and_however_they_were_made(tmp_path, kind, mode, gpu):
    with mode():
        net = tight(plain(kind, seed=1), gpu=gpu, checkpoint=saved(plain(kind), tmp_path))
        assert torch.equal(net(X), plain(kind)(X))


@pytest.mark.parametrize("kind", [linear, Aliased, Flat])
def test_a_checkpoint_is_never_written_into_the_old_memory(tmp_path, kind):
    before = (net := plain(kind, seed=1)).state_dict()
    tight(net, gpu="60%", checkpoint=saved(plain(kind), tmp_path))
    torch.testing.assert_close(before, plain(kind, seed=1).state_dict(), rtol=0, atol=0)


def test_a_refused_offload_leaves_the_aliases_as_they_were(tmp_path):
    net = plain(Aliased, seed=1)
    with pytest.raises(TracereelError, match="budget"):
        tight(net, gpu=1, checkpoint=saved(plain(Aliased), tmp_path))
    assert torch.equal(net(X), plain(Aliased, seed=1)(X))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("through_the_view", [True, False])
def test_a_weight_that_stays_on_the_gpu_shares_writes_with_its_view(through_the_view, device):
    kind = functools.partial(Counts, through_the_view)
    net, twin = tight(plain(kind), gpu="100%", device=device), plain(kind)
    torch.testing.assert_close([net(X).cpu(), net(X).cpu()], [twin(X), twin(X)], rtol=0, atol=0)


def test_a_models_optimizer_gets_no_copy_of_the_checkpoint(tmp_path):
    net = plain(seed=1)
    net.optimizer = torch.optim.SGD(old := list(net.parameters()))
    tight(net, checkpoint=saved(plain(), tmp_path))
    torch.testing.assert_close(old, list(plain(seed=1).parameters()), rtol=0, atol=0)


def test_tensors_without_memory_are_passed_over():
    net, left_over = plain(), []
    torch.vmap(lambda row: left_over.append(row) or row)(X)
    net.others = SimpleNamespace(left_over=left_over, sparse=X.to_sparse())
    assert torch.equal(tight(net)(X), plain()(X))


def test_a_conjugate_view_stays_one():
    net = plain()
    net.register_buffer("waves", torch.randn(4, dtype=torch.cfloat))
    net.views = net.waves.conj(), net.waves.conj().imag
    tight(net, gpu="100%").waves.mul_(2)
    torch.testing.assert_close(net.views, (net.waves.conj(), -net.waves.imag), rtol=0, atol=0)


def test_a_write_through_a_view_of_a_streamed_weight_is_refused_every_time():
    net = tight(plain(Counts))
    for _ in range(2):
        with pytest.raises(TracereelError, match=r"0\.counts and another tensor .* Raise the GPU budget"):
            net(X)


@pytest.mark.parametrize("written", range(3))
def test_a_write_through_any_one_of_several_views_is_refused(written):
    net = plain()
    net.rows = [*net[3].weight.data[:2], net[3].weight.data[2]]
    tight(net).rows[written].zero_()
    with pytest.raises(TracereelError, match=r"3\.weight and another tensor"):
        net(X)


@torch.no_grad()
def test_a_write_that_a_tensor_spanning_several_weights_cannot_follow_is_refused():
    net = tight(plain(Flat), gpu="100%")
    assert torch.equal(net(X), plain(Flat)(X))
    net[2].shift.zero_()
    with pytest.raises(TracereelError, match=r"2\.shift and another tensor"):
        net(X)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(linear, "0.weight"), (linear, "3.weight"), (Aliased, "0.inner.weight")],
    ids=["on the GPU", "streamed", "on the GPU, with a view"],
)
@pytest.mark.parametrize("take", [nn.Module.state_dict, lambda net: dict(net.named_parameters())])
@torch.no_grad()
def test_a_write_to_a_tensor_from_before_offloading_is_refused(take, kind, name):
    before = take(net := plain(kind))
    assert torch.equal(tight(net, gpu="60%")(X), plain(kind)(X))
    before[name][0].zero_()
    del before
    with pytest.raises(TracereelError, match=f"{name} was written to through a tensor from before"):
        net(X)
    assert torch.equal(net(X), plain(kind)(X))


def test_scratch_space_beside_a_weight_may_be_written_to():
    net = plain()
    net.memory = torch.zeros(2, WIDTH)
    net[3].bias = nn.Parameter(net.memory[0])
    expected = net(X)
    tight(net).memory[1].fill_(1)
    assert torch.equal(net(X), expected)


@torch.no_grad()
def test_the_model_that_the_weights_were_cast_from_may_go_on_training():
    master, net = plain(), plain()
    net.load_state_dict(master.state_dict(), assign=True)
    old = list(net.double().parameters())
    tight(net)
    master[3].weight.zero_()
    assert old[6].any()
    assert torch.equal(net(X.double()), plain().double()(X.double()))


def test_spectral_norm_may_hold_a_view_of_a_meta_weight(tmp_path):
    def normed():
        return nn.utils.spectral_norm(linear())

    skeleton = on_meta(normed)
    tracereel.offload(skeleton, "60%", checkpoint=saved(plain(normed), tmp_path), device="cpu")
    assert torch.equal(skeleton(X), plain(normed)(X))


@pytest.mark.parametrize("holder", ["a closure", "a helper"])
def test_a_hidden_view_of_a_meta_weight_is_refused(tmp_path, holder):
    with torch.device("meta"):
        skeleton = Aliased(HOLDERS[holder])
    with pytest.raises(TracereelError, match=r"a view of inner\.weight on the meta device"):
        tracereel.offload(skeleton, checkpoint=saved(Aliased(), tmp_path), device="cpu")
