"""A checkpoint goes into a module as `load_state_dict` would put it there, or is refused."""

import warnings

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import tracereel
from tests.offloading.loading_code import GoesByItsVersion, HasExtraState, StoresItTransposed, TagsItsWeight
from tests.offloading.nets import WIDTH, Tied, X, linear, on_meta, plain, saved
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
    [(kind, kind) for kind in (StoresItTransposed, GoesByItsVersion, HasExtraState, TagsItsWeight)]
    + [(normed_the_old_way, normed)],
)
def test_a_modules_own_loading_code_is_followed(tmp_path, recwarn, saver, loader, device):
    torch.save(stack(saver).state_dict(), path := tmp_path / "net.bin")
    (twin := stack(loader)).load_state_dict(torch.load(path))
    with torch.device(device):
        net = stack(loader)
    assert torch.equal(tracereel.offload(net, "50%", 0, checkpoint=path, device="cpu")(X), twin(X))
    assert not [each for each in recwarn if "no place" in str(each.message)]


WORKING = [
    ("post", lambda module, _: setattr(module.bias, "data", module.weight.detach().norm(dim=1))),
    ("post", lambda module, _: setattr(module, "bias", nn.Parameter(torch.tensor(module.weight[0].tolist())))),
    ("post", lambda module, _: setattr(module, "bias", None)),
]
COMPUTING = [
    ("pre", lambda _, state, *rest: state.update({"1.bias": state["1.bias"] * 2})),
    ("pre", lambda _, state, *rest: state["1.bias"].mul_(2)),
]


def hooked(net, when, hook):
    getattr(net[1], f"register_load_state_dict_{when}_hook")(hook)
    return net


@pytest.mark.parametrize(("when", "hook"), WORKING + COMPUTING)
def test_code_that_needs_values_is_exact_in_memory_and_refused_on_the_meta_device(tmp_path, when, hook):
    torch.save(stack(linear).state_dict(), path := tmp_path / "net.bin")
    (twin := hooked(stack(linear), when, hook)).load_state_dict(torch.load(path))
    with torch.device("meta"):
        skeleton = hooked(stack(linear), when, hook)
    reason = "works on the weights" if when == "post" else "computes new weights"
    with pytest.raises(TracereelError, match=f"loading code of 1 {reason}"):
        tracereel.offload(skeleton, checkpoint=path, device="cpu")
    net = tracereel.offload(hooked(stack(linear), when, hook), "50%", 0, checkpoint=path, device="cpu")
    assert torch.equal(net(X), twin(X))


@pytest.mark.parametrize("build", [plain, on_meta])
@pytest.mark.parametrize(
    ("hook", "words"),
    [
        (lambda _, state, *rest: state["nothing"], "KeyError: 'nothing'"),
        (lambda _, state, *rest: state.pop("1.bias"), "1.bias is missing|lacks 1.bias"),
        (lambda _, state, *rest: state.update({"1.bias": state["1.bias"][:2]}), "size mismatch for 1.bias"),
    ],
)
def test_a_load_that_fails_says_why(tmp_path, build, hook, words):
    with pytest.raises(TracereelError, match=words):
        tracereel.offload(hooked(build(), "pre", hook), checkpoint=saved(plain(), tmp_path), device="cpu")


class KeepsItsReport(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict(state, strict)


def test_an_override_that_returns_nothing_hides_no_missing_tensor(tmp_path):
    with pytest.raises(TracereelError, match=r"lacks 2\.weight and 2\.bias"):
        tracereel.offload(KeepsItsReport(*plain()[:3]), checkpoint=saved(plain()[:2], tmp_path), device="cpu")


def test_tied_weights_may_be_stored_once_beside_loading_code(tmp_path):
    save_model(twin := KeepsItsReport(Tied()), tmp_path / "model.safetensors")
    assert torch.equal(tracereel.offload(KeepsItsReport(Tied()), checkpoint=tmp_path, device="cpu")(X), twin(X))


def test_a_real_buffer_of_a_meta_module_is_read_as_loaded(tmp_path):
    (twin := plain())[1].register_buffer("scale", torch.tensor(3.0))
    net = hooked(on_meta(), "post", lambda module, _: setattr(module, "seen", module.scale.item()))
    net[1].register_buffer("scale", torch.tensor(1.0))
    assert tracereel.offload(net, checkpoint=saved(twin, tmp_path), device="cpu")[1].seen == 3


def test_extra_state_is_required_beside_loading_code(tmp_path):
    with pytest.raises(TracereelError, match=r"lacks 0\._extra_state"):
        tracereel.offload(stack(HasExtraState), checkpoint=saved(stack(linear), tmp_path), device="cpu")


@pytest.mark.parametrize("kind", [linear, StoresItTransposed])
def test_stored_tensors_that_have_no_place_are_named(tmp_path, kind):
    last = len(plain(kind)) - 1
    with pytest.warns(UserWarning, match=f"no place for {last}.bias and {last}.weight of the checkpoint"):
        tracereel.offload(on_meta(kind)[:last], checkpoint=saved(plain(kind), tmp_path), device="cpu")
