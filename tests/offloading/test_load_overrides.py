"""Models that override `load_state_dict`, in the ways that people write it."""

from functools import partial

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import tracereel
from tests.offloading.nets import WIDTH, Tied, X, linear, plain
from tracereel import TracereelError

load = nn.Module.load_state_dict
on_both_devices = pytest.mark.parametrize("device", ["cpu", "meta"])


def returns_nothing(self, state, strict=False):
    load(self, state, strict)


def passes_everything_on(self, *args, **kwargs):
    return load(self, *args, **kwargs)


def is_never_strict(self, state, **kwargs):
    return load(self, state, strict=False, **kwargs)


def assigns_and_casts(self, state):
    for name, parameter in self.named_parameters():
        if name in state:
            parameter.data = state[name].to(parameter.dtype)
    self.double().float()


def asks_its_children(self, state):
    for name, child in self.named_children():
        child.load_state_dict({key[2:]: value for key, value in state.items() if key[0] == name}, strict=False)


def copies_by_hand(self, state):
    for name, parameter in self.named_parameters():
        if name in state:
            parameter.data.copy_(state[name])


def loads_in_two_parts(self, state):
    for names in ("01", "23"):
        load(self, {key: value for key, value in state.items() if key[0] in names}, strict=False)


def fills_in_its_own(self, state):
    load(self, {key: state.get(key, own) for key, own in self.state_dict().items()})


def strips_a_prefix_if_it_must(self, state, strict=True):
    try:
        load(self, state, strict)
    except RuntimeError:
        load(self, {key[len("module.") :]: value for key, value in state.items()}, strict)


LENIENT = [returns_nothing, asks_its_children, copies_by_hand, loads_in_two_parts, fills_in_its_own]


def offloaded(override, device, path, build=lambda: plain(seed=1)):
    with torch.device(device):
        net = type("Net", (nn.Sequential,), {"load_state_dict": override})(*build()).eval()
    return tracereel.offload(net, checkpoint=path, device="cpu")


def stored(state, folder, prefix=""):
    torch.save({prefix + key: value for key, value in state.items()}, path := folder / "net.bin")
    return path


@on_both_devices
@pytest.mark.parametrize("override", [*LENIENT, passes_everything_on])
def test_a_checkpoint_that_fits_is_exact(tmp_path, override, device):
    assert torch.equal(offloaded(override, device, stored(plain().state_dict(), tmp_path))(X), plain()(X))


@on_both_devices
@pytest.mark.parametrize("override", [*LENIENT, passes_everything_on])
def test_missing_tensors_are_named(tmp_path, override, device):
    with pytest.raises(TracereelError, match=r"3\.weight.*3\.bias") as refusal:
        offloaded(override, device, stored(plain()[:3].state_dict(), tmp_path))
    assert "2.weight" not in str(refusal.value)


@on_both_devices
@pytest.mark.parametrize("override", LENIENT)
def test_a_checkpoint_in_which_no_key_matches_is_refused(tmp_path, override, device):
    with pytest.raises(TracereelError, match=r"0\.weight.*3\.bias"):
        offloaded(override, device, stored(plain().state_dict(), tmp_path, "module."))


@on_both_devices
@pytest.mark.parametrize("override", [returns_nothing, passes_everything_on, is_never_strict])
def test_tied_weights_may_be_stored_once(tmp_path, override, device):
    save_model(twin := nn.Sequential(Tied()), tmp_path / "model.safetensors")
    assert torch.equal(offloaded(override, device, tmp_path, lambda: [Tied()])(X), twin(X))


@on_both_devices
@pytest.mark.parametrize(("override", "prefix"), [(strips_a_prefix_if_it_must, "module."), (asks_its_children, "")])
def test_an_old_checkpoint_needs_no_counts_of_batches(tmp_path, recwarn, override, prefix, device):
    def layers():
        return [linear(), nn.BatchNorm1d(WIDTH), linear()]

    twin = nn.Sequential(*layers()).eval()
    state = {key: value for key, value in twin.state_dict().items() if "num_batches" not in key}
    net = offloaded(override, device, stored(state, tmp_path, prefix), layers)
    assert torch.equal(net(X), twin(X))
    assert not recwarn


def test_a_cast_hides_neither_missing_nor_quantised_tensors(tmp_path):
    state = plain().state_dict()
    for seed in (0, 1):  # With the first, the model already has the stored values.
        net = offloaded(assigns_and_casts, "cpu", stored(state, tmp_path), partial(plain, seed=seed))
        assert torch.equal(net(X), plain()(X))
    with pytest.raises(TracereelError, match=r"did not fill 3\.weight and 3\.bias"):
        offloaded(assigns_and_casts, "cpu", stored(plain()[:3].state_dict(), tmp_path))
    state["2.weight"] = (state["2.weight"] * 100).to(torch.int8)
    with pytest.raises(TracereelError, match=r"2\.weight is stored as int8"):
        offloaded(assigns_and_casts, "cpu", stored(state, tmp_path))


def test_a_buffer_that_the_code_passes_over_is_warned_of(tmp_path):
    def layers():
        (net := plain(seed=1))[1].register_buffer("mask", torch.ones(2))
        return net

    with pytest.warns(UserWarning, match=r"did not fill 1\.mask of Net"):
        net = offloaded(copies_by_hand, "cpu", stored(plain().state_dict(), tmp_path), layers)
    assert torch.equal(net(X), plain()(X))
