"""A checkpoint goes into a module as `load_state_dict` would put it there, or is refused."""

import warnings

import pytest
import torch
from torch import nn

import tracereel
from tests.offloading.loading_code import GoesByItsVersion, HasExtraState, StoresItTransposed
from tests.offloading.nets import WIDTH, X, linear, on_meta, plain, saved
from tracereel import TracereelError


def normed():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(linear()), nn.BatchNorm1d(WIDTH))


def normed_the_old_way():
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(nn.utils.weight_norm(linear()), nn.BatchNorm1d(WIDTH))


def stack(kind):
    return nn.Sequential(*(kind() for _ in range(4))).eval()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("saver", "loader"),
    [(kind, kind) for kind in (StoresItTransposed, GoesByItsVersion, HasExtraState)] + [(normed_the_old_way, normed)],
)
def test_a_modules_own_loading_code_is_followed(tmp_path, recwarn, saver, loader, device):
    torch.save(stack(saver).state_dict(), path := tmp_path / "net.bin")
    (twin := stack(loader)).load_state_dict(torch.load(path))
    with torch.device(device):
        net = stack(loader)
    assert torch.equal(tracereel.offload(net, "50%", 0, checkpoint=path, device="cpu")(X), twin(X))
    assert not [each for each in recwarn if "no place" in str(each.message)]


@pytest.mark.parametrize(
    ("when", "hook", "words"),
    [
        ("post", lambda module, _: vars(module).update(size=module.weight.norm()), "in 1, which works on the weights"),
        ("post", lambda module, _: module.bias.data.zero_(), "works on the weights"),
        ("post", lambda module, _: module.bias.tolist(), "works on the weights"),
        ("post", lambda module, _: setattr(module, "bias", None), "works on the weights"),
        ("pre", lambda _, state, *rest: state.update({"1.bias": state["1.bias"] * 2}), "computes new weights"),
        ("pre", lambda _, state, *rest: state["1.bias"].mul_(2), "computes new weights"),
        ("pre", lambda _, state, *rest: state["nothing"], "KeyError: 'nothing'"),
        ("pre", lambda _, state, *rest: state.pop("1.bias"), "1.bias is missing"),
        ("pre", lambda _, state, *rest: state.update({"1.bias": state["1.bias"][:2]}), "size mismatch for 1.bias"),
    ],
)
def test_loading_code_that_cannot_be_followed_is_refused_and_the_weights_stay(tmp_path, when, hook, words):
    net = plain()
    getattr(net[1], f"register_load_state_dict_{when}_hook")(hook)
    with pytest.raises(TracereelError, match=words):
        tracereel.offload(net, checkpoint=saved(stack(linear) + stack(linear), tmp_path), device="cpu")
    assert torch.equal(net(X), plain()(X))


def test_extra_state_is_required_beside_loading_code(tmp_path):
    with pytest.raises(TracereelError, match=r"lacks 0\._extra_state"):
        tracereel.offload(stack(HasExtraState), checkpoint=saved(stack(linear), tmp_path), device="cpu")


@pytest.mark.parametrize("kind", [linear, StoresItTransposed])
def test_stored_tensors_that_have_no_place_are_named(tmp_path, kind):
    last = len(plain(kind)) - 1
    with pytest.warns(UserWarning, match=f"no place for {last}.bias and {last}.weight of the checkpoint"):
        tracereel.offload(on_meta(kind)[:last], checkpoint=saved(plain(kind), tmp_path), device="cpu")
