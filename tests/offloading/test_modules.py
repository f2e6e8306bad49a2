"""`tracereel.offload`, on modules of any shape."""

import copy
import io
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file, save_model
from torch import nn

import tracereel
from simulator.offloading.planner import POLICIES
from simulator.trace.audit import audit
from simulator.trace.events import Compute
from simulator.trace.summary import summarise_offload
from tests.offloading.nets import (
    KINDS,
    WIDTH,
    Borrows,
    SharesStorage,
    Tied,
    X,
    linear,
    misaligned,
    on_meta,
    plain,
    smallest_budget,
    tight,
)
from tests.offloading.trees import TREES, build
from tracereel import TracereelError

pytestmark = pytest.mark.filterwarnings("ignore:.*(working memory|nested tensors)")
MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]
INPUTS = [X, X.flip(0), X[1:] * 2]


def outputs(net, mode):
    with mode():
        return [net(x).detach() for x in INPUTS]


def check(net, folder, modes, **options):
    expected = [outputs(net, mode) for mode in modes]
    with tracereel.record(folder / "run.jsonl"):
        tracereel.offload(net, device="cpu", **options)
        torch.testing.assert_close([outputs(net, mode) for mode in modes], expected, rtol=0, atol=0)
    run = tracereel.read(folder / "run.jsonl").run()
    assert audit(run) == []
    return run


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("room", ["least", "half"])
def test_each_awkward_kind_is_exact_with_no_option_set(tmp_path, recwarn, kind, room):
    torch.manual_seed(0)
    net = nn.Sequential(kind(), kind(), kind()).eval()
    run = check(net, tmp_path, MODES, **({"gpu": smallest_budget(net)} if room == "least" else {}))
    assert summarise_offload(run).totals.copied > 0
    assert not [each for each in recwarn if "Something kept" in str(each.message)]


@pytest.mark.parametrize("options", [{"gpu": "100%"}, {"gpu": "60%"}, {"gpu": "60%", "cpu": 0}], ids=str)
def test_a_misaligned_weight_keeps_its_alignment_which_chooses_kernels(tmp_path, options):
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = misaligned()

        def forward(self, x):
            return self.inner(x) + self.inner.weight.data_ptr() % 64

    check(plain(Probe), tmp_path, MODES, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["net.safetensors", "net.bin"])
def test_each_awkward_kind_is_exact_from_the_meta_device(tmp_path, kind, name):
    torch.manual_seed(0)
    net = nn.Sequential(kind(), kind()).eval()
    state = net.state_dict()
    if name.endswith(".bin"):
        torch.save(state, tmp_path / name)
    else:
        save_file(
            {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()}, tmp_path / name
        )
    with torch.device("meta"):
        skeleton = nn.Sequential(kind(), kind()).eval()
    tracereel.offload(skeleton, gpu=smallest_budget(net), checkpoint=tmp_path / name, device="cpu")
    torch.testing.assert_close(outputs(skeleton, torch.no_grad), outputs(net, torch.no_grad), rtol=0, atol=0)


def test_a_checkpoint_may_hold_tied_weights_once(tmp_path):
    save_model(net := Tied(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        skeleton = Tied()
    assert torch.equal(tracereel.offload(skeleton, checkpoint=tmp_path, device="cpu")(X), net(X))


@settings(max_examples=150)
@given(
    TREES,
    st.floats(0, 1),
    st.sampled_from([None, 0, "30%"]),
    st.sampled_from(POLICIES),
    st.integers(0, 2),
    st.sampled_from(MODES),
)
def test_random_trees_are_exact_and_pass_the_audit(tree, share, cpu, policy, prefetch, mode):
    torch.manual_seed(0)
    net = build(tree).eval()
    gpu = smallest_budget(net) + int(share**2 * sum(4 * p.numel() for p in net.parameters()))
    with tempfile.TemporaryDirectory() as folder:
        run = check(net, Path(folder), [mode], gpu=gpu, cpu=cpu, policy=policy, prefetch=prefetch)
    assert run.tiers["gpu"].capacity == gpu


def test_a_block_is_split_only_when_it_is_too_large(tmp_path):
    for gpu, ran in (("40%", "1"), ("20%", "1.a")):
        run = check(
            nn.Sequential(SharesStorage(), SharesStorage(), SharesStorage(), linear()), tmp_path, MODES[:1], gpu=gpu
        )
        assert ran in {compute.module for compute in run.select(Compute)}


def test_shared_storage_is_counted_once(tmp_path):
    run = check(SharesStorage(), tmp_path, MODES[:1], gpu="100%")
    assert 2 * 4 * WIDTH**2 < summarise_offload(run).model_bytes < 2.2 * 4 * WIDTH**2


def test_an_operation_that_cannot_fit_says_that_it_used_working_memory():
    with pytest.warns(UserWarning, match="a.weight is needed beside|a.bias is needed beside"):
        tight(Borrows())(X)


class Writes(nn.Linear):
    def __init__(self, how):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.how = how

    def forward(self, x):
        with torch.no_grad():
            self.how(self, x)
        return super().forward(x)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("how", "name"),
    [
        (lambda self, x: self.weight.mul_(2), "weight"),
        (lambda self, x: self.weight.data[0].zero_(), "weight"),
        (lambda self, x: setattr(self.bias, "data", x[0]), "bias"),
        (lambda self, x: setattr(self, "mean", x.mean(0)), "mean"),
        (lambda self, x: nn.functional.embedding(torch.tensor([0]), self.weight, max_norm=0.01), "weight"),
        (lambda self, x: nn.functional.batch_norm(x, self.mean, torch.ones(WIDTH), training=True), "mean"),
    ],
)
def test_a_write_in_forward_is_refused_by_name_and_leaves_the_weights_as_they_were(how, name, policy):
    net = nn.Sequential(linear(), Writes(lambda *_: None), linear())
    expected = net(X)
    net[1].how = how
    tight(net, policy=policy)
    with pytest.raises(TracereelError, match=rf"1\.{name} is offloaded, and was written"):
        net(X)
    net[1].how = lambda *_: None
    assert torch.equal(net(X), expected)


def test_a_weight_that_stays_on_the_gpu_may_be_written():
    net = nn.Sequential(nn.BatchNorm1d(WIDTH), linear())
    twin = copy.deepcopy(net)
    tracereel.offload(net, gpu="100%", device="cpu")
    net(X), twin(X)
    assert torch.equal(net.eval()(X), twin.eval()(X))


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda net: net(X).sum().backward(), "backward"),
        (lambda net: net(X.clone().requires_grad_()).sum().backward(), "backward"),
        (lambda net: (net[2].bias + 1).sum().backward(), "backward"),
        (lambda net: nn.init.zeros_(net[2].weight), "2.weight is offloaded"),
        (lambda net: net[2].weight.data.t()[0].fill_(1), "2.weight is offloaded"),
        (lambda net: net[2].weight.data.apply_(abs), "2.weight is offloaded"),
        (lambda net: net.half(), "moved or cast"),
        (lambda net: net[1].double(), "moved or cast"),
        (lambda net: net.load_state_dict(plain().state_dict()), "new weights"),
        (copy.deepcopy, "copied or pickled"),
        (copy.copy, "copied or pickled"),
        (lambda net: copy.copy(net[1]), "copied or pickled"),
        (tracereel.offload, "offloaded already"),
        (lambda net: tracereel.offload(nn.Sequential(linear(), net[3])), "cannot share"),
    ],
)
def test_misuse_is_refused_and_harms_nothing(misuse, words):
    net = tight(plain())
    with pytest.raises(TracereelError, match=words):
        misuse(net)
    assert torch.equal(net.to("cpu").float()(X), plain()(X))


def test_weights_load_on_use_outside_any_forward():
    net, twin, file = tight(plain()), plain(), io.BytesIO()
    assert net[1].weight.tolist() == twin[1].weight.tolist()
    assert (net[1].bias.detach().numpy() == twin[1].bias.detach().numpy()).all()
    assert torch.equal(net[0].weight, tight(plain())[0].weight)
    torch.save([net.state_dict(), net[2].state_dict()], file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file), [twin.state_dict(), twin[2].state_dict()], rtol=0, atol=0)


@pytest.mark.parametrize("keep", [lambda weight: weight, lambda weight: weight[3:]])
def test_a_weight_that_a_layer_keeps_stays_right(keep):
    net, kept = nn.Sequential(Writes(lambda self, x: kept.append(keep(self.weight))), linear()), []
    expected = keep(net[0].weight).clone()
    if expected.shape != net[0].weight.shape and not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        with pytest.raises(tracereel.TracereelError, match=r"A view of 0\.weight was kept"):
            tight(net)(X)
        return
    with pytest.warns(UserWarning, match=r"kept 0\.weight"):
        tight(net)(X)
    assert torch.equal(kept[0], expected)


def test_two_models_run_inside_one_another_without_sharing_anything():
    torch.manual_seed(1)
    inner = nn.Sequential(linear(), linear())
    seen, expected = [], (inner(X), plain()(X))
    outer = plain()
    outer[1].forward = lambda x, forward=outer[1].forward: (seen.append(inner(X)), forward(x))[1]
    tight(inner), tight(outer)
    torch.testing.assert_close((outer(X), seen[0])[::-1], expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"policy": "lru", "prefetch": 1, "cpu": "50%"}, {"policy": "farthest"}])
def test_an_interrupt_at_any_call_leaves_the_model_exact(options):
    net, expected, calls = tracereel.offload(plain(), gpu="50%", device="cpu", **options), plain()(X), 0

    def interrupt(frame, event, argument):
        nonlocal calls
        if "simulator" in frame.f_code.co_filename and frame.f_code.co_name not in ("session", "page", "<genexpr>"):
            calls -= 1
            if calls == 0:
                raise KeyboardInterrupt

    for moment in range(1, 10_000):
        calls = moment
        sys.settrace(interrupt)
        try:
            net(X)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert torch.equal(net(X), expected), moment
        if calls > 0:
            break
    assert moment > 50


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"0.weight": torch.zeros(2, 2)}, r"in 8 tensors.*0\.weight has shape.*3\.bias is missing"),
        ({"0.weight": torch.zeros(WIDTH, WIDTH, dtype=torch.int8)}, "quantised"),
        (nn.Linear(1, 1), "could run code"),
        ([torch.zeros(1)], "not a state dict"),
        (None, "meta device. Give a checkpoint"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_up_front(tmp_path, content, words):
    torch.save(content, tmp_path / "net.bin")
    net = on_meta()
    with pytest.raises(TracereelError, match=words):
        tracereel.offload(net, checkpoint=None if content is None else tmp_path / "net.bin")


def test_a_refused_budget_leaves_the_model_as_it_was():
    net = plain()
    with pytest.raises(TracereelError, match="too small"):
        tracereel.offload(net, gpu=100)
    net(X).sum().backward()
    assert net[3].weight.grad is not None


class Closure(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.inner, self.other, self.scale = linear(), linear(), scale
        self.project = lambda x, weight=self.inner.weight: nn.functional.linear(x, weight)

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]

    def forward(self, x):
        return self.other(self.project(x)) * self.scale


@pytest.mark.parametrize("gpu", ["60%", "100%"])
def test_a_weight_in_a_closure_and_extra_state_come_from_the_checkpoint(tmp_path, gpu):
    torch.save((net := Closure(3.0)).state_dict(), tmp_path / "net.bin")
    with torch.device("meta"):
        skeleton = Closure()
    assert torch.equal(tracereel.offload(skeleton, gpu, checkpoint=tmp_path / "net.bin", device="cpu")(X), net(X))


def test_an_undeclared_write_to_a_buffer_is_noticed_in_eval_mode_too():
    net = nn.Sequential(linear(), Writes(lambda self, x: self.mean[:].numpy().fill(1))).eval()
    with pytest.raises(TracereelError, match=r"1\.mean is offloaded"):
        tight(net)(X)


@torch.no_grad()
def test_a_forward_that_is_decorated_with_autocast_keeps_no_cast_copies():
    class Mixed(nn.Sequential):
        forward = torch.autocast("cpu")(nn.Sequential.forward)

    with warnings.catch_warnings(action="error"):
        assert torch.equal(tight(Mixed(*plain()))(X), Mixed(*plain())(X))


def test_autocast_is_exact_and_keeps_no_cast_copies():
    net, caching = plain(), []
    net[1].register_forward_hook(lambda *_: caching.append(torch.is_autocast_cache_enabled()))
    with torch.autocast("cpu"):
        assert torch.equal(tight(net)(X), plain()(X))
        assert (caching, torch.is_autocast_cache_enabled()) == ([False], True)
