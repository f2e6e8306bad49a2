"""Changing an offloaded model, or taking things from it, does what it does to a plain one, or is refused."""

import copy
import io
import pickle
from types import MethodType

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module
from safetensors.torch import save
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.func import functional_call
from torch.nn.utils import parametrizations, parametrize, prune

import tracereel
from simulator.offloading.planner import POLICIES
from simulator.trace.audit import audit
from tests.offloading.nets import KINDS, WIDTH, X, linear, offloaded, plain
from tracereel import TracereelError


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = linear()

    def forward(self, x):
        return x + self.inner(x)


class Doubled(Block):
    def forward(self, x):
        return x + 2 * self.inner(x)


def ones():
    return nn.Parameter(torch.ones(WIDTH, WIDTH))


EDITS = {
    "a new weight": lambda net: setattr(net[3].inner, "weight", ones()),
    "no bias": lambda net: setattr(net[3].inner, "bias", None),
    "another layer's weight": lambda net: setattr(net[3].inner, "weight", net[2].inner.weight),
    "swapped tensors": lambda net: torch.utils.swap_tensors(net[3].inner.weight, ones()),
    "pruning": lambda net: prune.l1_unstructured(net[3].inner, "weight", 0.3),
    "weight norm": lambda net: parametrizations.weight_norm(net[3].inner),
    "a parametrization": lambda net: parametrize.register_parametrization(net[3].inner, "weight", nn.Tanh()),
    "another class": lambda net: setattr(net[3], "__class__", Doubled),
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.filterwarnings("ignore:.*working memory")
@torch.no_grad()
def test_an_edit_between_calls_takes_effect(tmp_path, edit, policy):
    with tracereel.record(tmp_path / "run.jsonl"):
        net, twin = offloaded(Block, gpu="60%", policy=policy), plain(Block)
        before = net(X)
        EDITS[edit](net), EDITS[edit](twin)
        assert not torch.equal(twin(X), before)
        torch.testing.assert_close([net(X), net(X)], [twin(X)] * 2, rtol=0, atol=0)
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert audit(tracereel.read(tmp_path / "run.jsonl").run()) == []


class Adapted(Block):
    """As peft's LoRA on stacked experts, it parametrizes a weight for one call."""

    leave = False

    def forward(self, x):
        parametrize.register_parametrization(self.inner, "weight", nn.Tanh())
        output = super().forward(x)
        parametrize.remove_parametrizations(self.inner, "weight", leave_parametrized=self.leave)
        return output


@torch.no_grad()
def test_a_layer_may_parametrize_a_weight_for_one_call_but_not_for_good():
    net, twin = offloaded(Adapted, gpu="60%"), plain(Adapted)
    torch.testing.assert_close([net(X), net(X)], [twin(X)] * 2, rtol=0, atol=0)
    net[3].leave = True
    with pytest.raises(TracereelError, match=r"3\.inner\.weight is offloaded, and was written to"):
        net(X)


def test_a_functional_call_uses_its_weights_and_leaves_the_models():
    net, doubled = offloaded(Block), {name: value * 2 for name, value in plain(Block).state_dict().items()}
    assert torch.equal(functional_call(net, doubled, X), functional_call(plain(Block), doubled, X))
    assert torch.equal(net(X), plain(Block)(X))


def test_an_rnn_never_ignores_the_weights_of_a_functional_call():
    twin, zeros = nn.GRU(WIDTH, WIDTH), {"0.weight_ih_l0": torch.zeros(3 * WIDTH, WIDTH)}
    net = tracereel.offload(nn.Sequential(copy.deepcopy(twin)), "100%", device="cpu")
    assert torch.equal(functional_call(net, zeros, X)[0], functional_call(nn.Sequential(twin), zeros, X)[0])
    assert torch.equal(net(X)[0], twin(X)[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_through_the_state_dict_is_refused_at_the_next_use(mode):
    net = offloaded(Block)
    with mode():
        state = net.state_dict()
        assert torch.equal(net(X), plain(Block)(X))
        state["3.inner.weight"][0].zero_()
        del state
        with pytest.raises(TracereelError, match=r"3\.inner\.weight .* through state_dict"):
            net(X)
        assert torch.equal(net(X), plain(Block)(X))


def test_loading_through_a_parent_changes_nothing_unless_it_can_change_all():
    whole = nn.Sequential(offloaded(Block, gpu="60%"), linear())
    with pytest.raises(TracereelError, match="cannot take new weights"):
        whole.load_state_dict({name: value * 2 for name, value in whole.state_dict().items()})
    whole.load_state_dict({"1.weight": ones()}, strict=False)
    assert torch.equal(whole[0](X), plain(Block)(X))
    assert torch.equal(whole[1].weight, ones())


def test_an_adapter_that_is_added_later_can_be_loaded():
    net, twin = offloaded(Block), plain(Block)
    for each in (net, twin):
        each[3].inner = nn.Sequential(each[3].inner, nn.Linear(WIDTH, WIDTH, bias=False))
        each.load_state_dict({"3.inner.1.weight": ones(), "unknown": ones()}, strict=False)
    assert torch.equal(net(X), twin(X))


def test_a_refused_load_through_a_parent_says_that_earlier_parts_are_loaded():
    whole = nn.Sequential(linear(), offloaded(Block))
    with pytest.raises(TracereelError, match="What comes before 1 may have been loaded"):
        whole.load_state_dict({name: value * 2 for name, value in whole.state_dict().items()})


@pytest.mark.parametrize("assign", [False, True])
def test_a_new_head_can_be_loaded_beside_batch_norms(assign):
    def normed():
        return nn.Sequential(linear(), nn.BatchNorm1d(WIDTH))

    net, twin = offloaded(normed), plain(normed)
    reports = [
        each.append(nn.Linear(WIDTH, WIDTH, bias=False)).load_state_dict({"4.weight": ones()}, False, assign)
        for each in (net, twin)
    ]
    assert reports[0] == reports[1]
    assert torch.equal(net(X), twin(X))


def test_an_override_may_load_a_new_head_unless_a_stray_key_could_be_renamed():
    net = plain(Block)
    net.load_state_dict = MethodType(lambda net, weights: nn.Module.load_state_dict(net, weights, False), net)
    tracereel.offload(net, "60%", device="cpu").append(linear())
    with pytest.raises(TracereelError, match="the key epoch, which has no place"):
        net.load_state_dict({"4.weight": ones(), "epoch": 3})
    net.load_state_dict(weights={"4.weight": ones()})
    assert torch.equal(net[4].weight, ones())


def strip_prefix(module, state, *_):
    state.update({key.removeprefix("old."): state.pop(key) for key in list(state)})


def load_by_hand(net, state):
    for name, own in net.state_dict().items():
        own.data.copy_(state[name])


def load_part_by_part(net, state):
    for name, part in net.named_children():
        part.load_state_dict({key: state[f"{name}.{key}"] for key in part.state_dict()})


@pytest.mark.parametrize(
    ("add_code", "prefix"),
    [
        (lambda net: net.register_load_state_dict_pre_hook(strip_prefix), "old."),
        (lambda net: setattr(net, "load_state_dict", MethodType(load_by_hand, net)), ""),
        (lambda net: setattr(net, "load_state_dict", MethodType(load_part_by_part, net)), ""),
    ],
)
@pytest.mark.parametrize("whole", [lambda net: net, nn.Sequential], ids=["the model", "a part"])
def test_a_load_through_code_of_the_models_own_is_refused_before_anything_changes(add_code, prefix, whole):
    add_code(net := plain(Block))
    tracereel.offload(whole(net), "60%", device="cpu")
    with pytest.raises(TracereelError, match="cannot take new weights"):
        net.load_state_dict(plain(Block, seed=1).state_dict(prefix=prefix))
    assert torch.equal(net(X), plain(Block)(X))


def test_a_load_that_torch_renames_is_refused_before_anything_changes():
    def normed():
        return parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH, bias=False))

    net = offloaded(normed, gpu="60%")
    old = {f"{i}.weight_{part}": torch.ones(WIDTH, size) for i in range(4) for part, size in (("g", 1), ("v", WIDTH))}
    with pytest.raises(TracereelError, match="cannot take new weights"):
        net.load_state_dict(old)
    assert torch.equal(net(X), plain(normed)(X))


def test_a_part_can_be_saved():
    assert save(offloaded(Block)[3].state_dict()) == save(plain(Block)[3].state_dict())


def pickled(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("index", [0, 3], ids=["on the GPU", "streamed"])
def test_a_copy_of_a_part_of_a_layer_is_a_plain_module(duplicate, index):
    net = offloaded(Block, gpu="60%")
    part = duplicate(net[index].inner).double()
    assert torch.equal(part(X.double()), plain(Block)[index].inner.double()(X.double()))
    nn.init.zeros_(part.weight)
    assert torch.equal(net(X), plain(Block)(X))


@pytest.mark.parametrize("index", [0, 3], ids=["on the GPU", "streamed"])
def test_a_pickle_of_a_part_of_a_layer_names_none_of_our_code(index):
    part = (net := plain(Block))[index].inner
    part.load_state_dict = len  # One method is the instance's own, and the others are its class's.
    tracereel.offload(net, gpu="60%", device="cpu")
    assert b"simulator" not in (pickled := pickle.dumps(part))
    assert pickle.loads(pickled).load_state_dict is len


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("index", [0, 3], ids=["on the GPU", "streamed"])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_a_deep_copy_of_a_layer_is_a_plain_module(tmp_path, kind, index):
    net = offloaded(kind, gpu="60%")
    layer = copy.deepcopy(net[index])
    with tracereel.record(tmp_path / "run.jsonl"):
        assert torch.equal(layer(X), copy.deepcopy(plain(kind)[index])(X))
    assert "compute" not in (tmp_path / "run.jsonl").read_text()
    for parameter in layer.double().parameters():
        parameter.zero_()
    assert torch.equal(net(X), plain(kind)(X))


class Forwarding(Doubled):
    def __getattr__(self, name):
        return self._modules["inner"] if name == "inner" else getattr(self._modules["inner"], name)


def test_a_deep_copy_of_a_wrapper_that_forwards_attributes_is_the_wrapper():
    wrapper = Forwarding()
    wrapper.inner = offloaded()[3]
    assert torch.equal(copy.deepcopy(wrapper)(X), wrapper(X))


def test_a_deep_copy_of_a_layer_keeps_nothing_of_the_engine_and_a_pickle_is_refused():
    layer = offloaded()[3]
    assert vars(copy.deepcopy(layer)).keys() == vars(linear()).keys()
    with pytest.raises(TracereelError, match="copied or pickled"):
        pickled(layer)


def test_a_deep_copy_of_a_layer_keeps_a_forward_that_was_patched_in():
    net = plain(Block)
    net[3].forward = MethodType(Doubled.forward, net[3])
    layer = copy.deepcopy(tracereel.offload(net, "60%", device="cpu")[3])
    assert layer.forward.__self__ is layer
    assert torch.equal(layer(X), plain(Doubled)[3](X))


def double_the_saved_forward(layer):
    layer.saved_forward = layer.forward
    layer.forward = MethodType(lambda layer, x: 2 * layer.saved_forward(x), layer)


@pytest.mark.parametrize("patch", [double_the_saved_forward, lambda layer: add_hook_to_module(layer, ModelHook())])
def test_a_deep_copy_of_a_layer_that_was_patched_later_runs_its_own_weights(patch):
    def output(net):
        patch(net[3])
        nn.init.ones_((layer := copy.deepcopy(net[3])).weight)
        return layer(X)

    assert torch.equal(output(offloaded()), output(plain()))


def test_a_deep_copy_of_a_saved_forward_is_not_the_one_that_was_patched_in():
    layer = offloaded(Block, gpu="60%")[3]
    saved, layer.forward = layer.forward, MethodType(Doubled.forward, layer)
    layer, saved = copy.deepcopy((layer, saved))
    torch.testing.assert_close([layer(X), saved(X)], [plain(Doubled)[3](X), plain(Block)[3](X)], rtol=0, atol=0)


def test_a_deep_copy_keeps_loading_code_that_was_patched_into_a_child():
    net = plain(Block)
    net[3].inner._load_from_state_dict = MethodType(lambda inner, *_: nn.init.ones_(inner.weight), net[3].inner)
    layer = copy.deepcopy(tracereel.offload(net, "60%", device="cpu")[3])
    layer.load_state_dict(Block().state_dict())
    assert torch.equal(layer.inner.weight, ones())


def test_a_deep_copy_goes_by_a_layers_own_state():
    def state(layer):
        return {name: value for name, value in vars(layer).items() if not name.startswith("__")}

    net = offloaded(type("Filtered", (Block,), {"__getstate__": state}), gpu="60%")
    assert torch.equal(copy.deepcopy(net[3])(X), net[3](X))


@pytest.mark.parametrize(
    "code", [{"__getstate__": lambda layer: (1, vars(layer))}, {"__reduce__": lambda _: (Block, ())}]
)
def test_a_layer_that_is_copied_in_its_own_way_is_refused(code):
    with pytest.raises(TracereelError, match="copied or pickled"):
        copy.deepcopy(offloaded(type("Custom", (Block,), code), gpu="60%")[3])


@pytest.mark.parametrize(
    "take",
    [
        lambda weight: weight.detach().cpu().numpy(),
        lambda weight: np.asarray(weight.data),
        lambda weight: weight.numpy(force=True),
        lambda weight: np.from_dlpack(weight.detach()),
        lambda weight: copy.deepcopy(weight.detach()).numpy(),
        lambda weight: pickled(weight.detach()).numpy(),
    ],
)
def test_a_weight_that_is_taken_out_of_torch_stays_right(take):
    net, taken = offloaded(Block), []
    for block in net:
        block.inner.register_forward_hook(lambda module, *_: taken.append(take(module.weight)))
    net(X)
    expected = [take(block.inner.weight) for block in plain(Block)]
    assert np.array_equal(taken, expected)
    assert np.array_equal([take(block.inner.weight) for block in net], expected)


def test_another_memory_format_is_refused():
    net = nn.Sequential(*(nn.Conv2d(4, 4, 3) for _ in range(3))).to(memory_format=torch.channels_last)
    tracereel.offload(net, device="cpu").to(memory_format=torch.channels_last)
    with pytest.raises(TracereelError, match="memory format"):
        net.to(memory_format=torch.contiguous_format)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_another_tensor_cannot_take_a_placeholder_as_its_data(mode):
    weight, table = offloaded(Block)[3].inner.weight, nn.Embedding(WIDTH, WIDTH)
    with mode(), pytest.raises(TracereelError, match=r"3\.inner\.weight .* clone"):
        table.weight.data = weight.data
    table.weight.data = weight.data.clone()
    assert torch.equal(table(torch.arange(WIDTH)), plain(Block)[3].inner.weight)


def test_other_tensor_subclasses_still_take_data():
    offloaded(Block)
    with FakeTensorMode():
        (fake := torch.ones(2)).data = torch.ones(3)
    assert fake.shape == (3,)


@pytest.mark.parametrize("gpu", ["30%", "80%"])
def test_accelerates_offload_on_top_is_refused_and_the_model_still_runs(gpu):
    net = offloaded(gpu=gpu)
    with pytest.raises(TracereelError, match="as Accelerate does"):
        cpu_offload(net, torch.device("cpu"))
    assert torch.equal(net(X), plain()(X))
