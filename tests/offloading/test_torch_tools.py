"""An offloaded model under the other things that people do with a module."""

import contextvars
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map
from transformers import GPT2Config, GPT2LMHeadModel

import tracereel
from simulator.trace.reader import without_collection
from tests.models import ids
from tests.offloading.nets import KINDS, WIDTH, ReadsItsChildren, ReturnsItsWeights, X, linear, offloaded, plain, tight
from tracereel import TracereelError

pytestmark = pytest.mark.filterwarnings("ignore:.*(working memory|nested tensors|is deprecated)")


@pytest.mark.parametrize("kind", KINDS)
def test_freezing_and_thawing_reach_the_streamed_weights(kind):
    net = offloaded(kind)
    for trainable in (True, False, True):
        output = net.requires_grad_(trainable)(X)
        assert output.requires_grad == trainable
        assert torch.equal(output, plain(kind).requires_grad_(trainable)(X))


def test_a_head_can_be_trained_on_a_frozen_model():
    gradients = []
    for net in (offloaded(), plain()):
        head = plain()[0]
        head(net.requires_grad_(False)(X)).sum().backward()
        gradients.append(head.weight.grad)
    assert torch.equal(*gradients)


def compile_the_layers(net):
    for layer in net:
        layer.compile(backend="aot_eager")
    return net


def compile_a_caller(net):
    return torch.compile(lambda x: net(x) @ net[3].a.weight, backend="aot_eager")


@pytest.mark.parametrize("compiled", [torch.compile, compile_the_layers, compile_a_caller])
@torch.no_grad()
def test_under_torch_compile_it_runs_as_it_does_without(compiled):
    with torch.compiler.set_stance("force_eager"):
        expected = compiled(plain(ReadsItsChildren))(X)
    run = compiled(offloaded(ReadsItsChildren, gpu="50%"))
    assert all(torch.equal(run(X), expected) for _ in range(3))


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.generate(ids(), max_new_tokens=3, do_sample=False),
        lambda model: torch.cat([tensor.flatten() for tensor in model.state_dict().values()]),
        lambda model: torch.tensor(len(model.load_state_dict({}, strict=False).missing_keys)),
    ],
    ids=["generate", "state_dict", "load_state_dict"],
)
def test_compiled_code_may_call_its_other_methods(use):
    model = tracereel.load("toy", gpu="50%", device="cpu")
    assert torch.equal(torch.compile(use, backend="eager")(model), use(model))


@torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True)
def test_the_wrappers_do_not_use_up_the_recompile_limit():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(linear(), nn.LayerNorm(WIDTH), nn.PReLU(), nn.BatchNorm1d(WIDTH), linear()).eval()

    torch.compiler.reset()
    net = build()
    net.forward = torch.compile(net.forward, backend="eager")
    assert torch.equal(tight(net)(X), build()(X))


def test_generate_may_be_compiled_before_offloading():
    """It passes on the positions of a padded batch only if it finds them in forward's signature."""

    def logits(prepare):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=32, eos_token_id=0)).eval()
        model.generate = torch.compile(model.generate, backend="eager")
        prompt = torch.tensor([[0, 0, 5], [3, 4, 5]])
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        return prepare(model).generate(prompt, attention_mask=prompt.sign(), **options).logits

    torch.testing.assert_close(logits(tight), logits(lambda model: model), rtol=0, atol=0)


@pytest.mark.parametrize(
    "use",
    [
        lambda inner, x: inner.to(x.device)(x),
        lambda inner, x: x @ inner.state_dict()["weight"],
        lambda inner, x: x @ inner.weight.detach(),
        lambda inner, x: x @ inner.weight.data,
    ],
    ids=["to", "state", "detach", "data"],
)
@torch.no_grad()
@torch._dynamo.config.patch(recompile_limit=2)
def test_like_layers_that_compile_themselves_share_one_whole_graph(use):
    class Compiled(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = linear()

        @torch.compile(backend="eager", fullgraph=True)
        def forward(self, x):
            return use(self.inner, x)

    torch.compiler.reset()
    try:
        expected = plain(Compiled)(X)
    except torch._dynamo.exc.Unsupported:
        pytest.skip("this torch breaks the graph in a plain model too")
    torch.compiler.reset()
    assert torch.equal(offloaded(Compiled, gpu="60%")(X), expected)


@pytest.mark.parametrize(
    "capture",
    [lambda net: torch.compile(net, fullgraph=True)(X), lambda net: torch.export.export(net, (X,), strict=True)],
    ids=["fullgraph", "strict export"],
)
def test_torchs_error_for_a_single_graph_gives_the_cause(capture):
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="a graph needs all its weights at once"):
        capture(offloaded())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_layer_may_compile_its_own_forward(mode):
    class Compiled(nn.Linear):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def forward(self, x):
            return (x @ self.weight).tanh()

    torch.compiler.reset()
    net, twin = offloaded(lambda: Compiled(WIDTH, WIDTH)), plain(lambda: Compiled(WIDTH, WIDTH))
    # Dynamo's garbage holds the unused bias, and whether its own collection frees that depends on earlier tests.
    with (
        mode(),
        warnings.catch_warnings(),
        without_collection(),
        torch._dynamo.config.patch(run_gc_after_compile=False),
    ):
        warnings.filterwarnings("error", "Something kept")
        torch.testing.assert_close([net(X), net(X)], [twin(X)] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("gpu", ["60%", "100%"])
def test_saved_parameters_load_with_torch_alone(tmp_path, gpu):
    torch.save(list(offloaded(gpu=gpu).parameters()), tmp_path / "saved.pt")
    loaded = torch.load(tmp_path / "saved.pt", weights_only=True)
    torch.testing.assert_close(loaded, list(plain().parameters()), rtol=0, atol=0)


@torch.no_grad()
def test_a_weight_detached_by_compiled_code_keeps_its_name():
    detach = torch.compile(lambda layer: layer.weight.detach(), backend="eager", fullgraph=True)

    class Writes(nn.Linear):
        def forward(self, x):
            detached = detach(self)
            if self is net[3]:
                detached.apply_(abs)
            return x @ detached

    torch.compiler.reset()
    net = offloaded(lambda: Writes(WIDTH, WIDTH))
    with pytest.raises(TracereelError, match=r"^3\.weight is offloaded"):
        net(X)


def test_calls_leave_torchs_settings_and_the_threads_context_as_they_were():
    (net := offloaded())(X)
    before = len(contextvars.copy_context())
    net(X)
    assert (len(contextvars.copy_context()), torch._functorch.config.check_custom_op_aliasing) == (before, True)


def test_a_modules_parameters_are_still_a_tree():
    shapes = [tree_map(torch.Tensor.size, net[3]._parameters) for net in (offloaded(), plain())]
    assert shapes[0] == shapes[1]


def trace(net, inputs):
    return torch.jit.trace(net, inputs)


def script(net, _):
    return torch.jit.script(net)


def script_a_layer(net, _):
    return torch.jit.script(net[3])


def trace_with_fx(net, inputs):
    return make_fx(net)(*inputs)


TORCHSCRIPT = [trace, script, script_a_layer] if hasattr(torch.jit, "script") else []  # Newer torch has dropped it.


@pytest.mark.parametrize("capture", [torch.export.export, trace_with_fx, *TORCHSCRIPT])
def test_tracing_and_exporting_are_refused_and_harm_nothing(capture):
    net = offloaded()
    with pytest.raises(TracereelError, match="traced or exported"):
        capture(net, (X,))
    assert torch.equal(net(X), plain()(X))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
def test_derivatives_by_torch_func_are_refused_and_harm_nothing(transform, grad_mode):
    net = offloaded()
    with pytest.raises(TracereelError, match=r"inside torch\.func"):
        transform(grad_mode()(lambda x: net(x).sum()))(X)
    assert torch.equal(net(X), plain()(X))


def test_jvp_is_exact_where_nothing_streams():
    tangents = [torch.func.jvp(net, (X,), (X,))[1] for net in (offloaded(gpu="100%"), plain())]
    assert torch.equal(*tangents)


def test_dual_tensors_give_exact_derivatives():
    with forward_ad.dual_level():
        tangents = [forward_ad.unpack_dual(net(forward_ad.make_dual(X, X))).tangent for net in (offloaded(), plain())]
    assert torch.equal(*tangents)


@pytest.mark.parametrize("kind", [linear, ReturnsItsWeights])
def test_vmap_is_exact(kind):
    batch = torch.stack([X, -X])
    assert torch.equal(torch.vmap(offloaded(kind))(batch), torch.vmap(plain(kind))(batch))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(
    "measure", [torch.linalg.svdvals, torch.linalg.eigvals, torch.linalg.eigvalsh, torch.linalg.cond]
)
def test_the_spectrum_of_a_streamed_weight_is_exact(measure, mode):
    net, twin = offloaded(), plain()
    with mode():
        assert torch.equal(measure(net[2].weight), measure(twin[2].weight))


def test_one_number_of_a_streamed_weight_can_be_formatted():
    net = offloaded()
    assert f"{net[2].bias[0]:.4f}" == f"{plain()[2].bias[0]:.4f}"
    assert f"{net[2].bias}" == repr(net[2].bias)
