"""A checkpoint goes into a module as `load_state_dict` would put it there, or is refused."""

import warnings

import pytest
import torch
from torch import nn
from transformers import BertConfig, BertModel, MambaConfig, MambaModel

import tracereel
from tests.offloading.loading_code import (
    GoesByItsVersion,
    HasExtraState,
    KeepsAStoredTensor,
    ShiftsByItsExtraState,
    StoresItTransposed,
    TagsItsWeight,
)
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
    ("pre", lambda _, state, *rest: state["1.bias"].data.mul_(2)),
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
        (lambda _, state, *rest: state.pop("1.bias"), "1.bias is missing|did not fill 1.bias"),
        (lambda _, state, *rest: state.update({"1.bias": state["1.bias"][:2]}), "size mismatch for 1.bias"),
    ],
)
def test_a_load_that_fails_says_why(tmp_path, build, hook, words):
    with pytest.raises(TracereelError, match=words):
        tracereel.offload(hooked(build(), "pre", hook), checkpoint=saved(plain(), tmp_path), device="cpu")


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


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", [KeepsAStoredTensor, ShiftsByItsExtraState])
def test_a_tensor_that_the_model_keeps_does_not_follow_the_file(tmp_path, kind, device):
    torch.save((twin := stack(kind)).state_dict(), path := tmp_path / "net.bin")
    with torch.device(device):
        net = stack(kind)
    tracereel.offload(net, "50%", "100%", checkpoint=path, device="cpu")
    torch.save(stack(kind).state_dict(), path)
    assert torch.equal(net(X), twin(X))


@pytest.mark.parametrize("build", [plain, on_meta])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_quantised_checkpoint_is_refused_beside_loading_code(tmp_path, build, dtype):
    state = plain(StoresItTransposed).state_dict()
    torch.save(state | {"2.weight": state["2.weight"].to(dtype)}, path := tmp_path / "net.bin")
    with pytest.raises(TracereelError, match=r"2\.weight is stored as .*quantised"):
        tracereel.offload(build(StoresItTransposed), checkpoint=path, device="cpu")


def test_a_real_buffer_that_is_resized_in_a_meta_module_is_not_called_missing(tmp_path):
    (twin := plain())[1].register_buffer("table", torch.ones(7))
    net = hooked(on_meta(), "pre", lambda module, *_: module.table.resize_(7))
    net[1].register_buffer("table", torch.ones(4))
    with pytest.raises(TracereelError, match="works on the weights"):
        tracereel.offload(net, checkpoint=saved(twin, tmp_path), device="cpu")


def test_a_lazy_module_is_refused_before_it_is_loaded(tmp_path):
    with pytest.raises(TracereelError, match=r"0\.weight belongs to a lazy module"):
        tracereel.pipeline(stack(lambda: nn.LazyLinear(WIDTH)), checkpoint=saved(plain(), tmp_path))


def test_only_a_users_loading_code_in_a_transformers_model_is_warned_of(tmp_path, recwarn):
    sizes = {"vocab_size": 8, "hidden_size": WIDTH, "num_hidden_layers": 1}
    mamba = MambaModel(MambaConfig(**sizes))
    assert mamba._load_state_dict_pre_hooks
    tracereel.offload(mamba, checkpoint=saved(mamba, tmp_path), device="cpu")
    assert not [each for each in recwarn if "loading code" in str(each.message)]
    bert = BertModel(BertConfig(**sizes, num_attention_heads=1, intermediate_size=8))
    torch.save(bert.state_dict(), path := tmp_path / "bert.bin")
    bert.pooler.dense = StoresItTransposed()
    with pytest.warns(UserWarning, match=r"loading code of pooler\.dense is not run"):
        tracereel.offload(bert, checkpoint=path, device="cpu")
