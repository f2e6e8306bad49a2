"""`tracereel.offload` on a GPU, against the same module there in whole."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tracereel
from simulator.devices.cuda import CudaGpu
from simulator.offloading.planner import POLICIES
from simulator.trace.audit import audit
from tests.offloading.nets import KINDS, WIDTH, X, on_meta, plain, smallest_budget
from tests.offloading.trees import TREES, build
from tracereel import TracereelError

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:.*(working memory|nested tensors|RNN module weights)"),
]
GPU = "cuda:0"
MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]


def outputs(net, modes=MODES):
    results = []
    for mode in modes:
        with mode():
            results += [net(x.to(GPU)).detach() for x in (X, X.flip(0), X[1:] * 2)]
    return results


def on_the_gpu(make):
    """Built there, since `to` would part the weights that share memory."""
    torch.manual_seed(0)
    with torch.device(GPU):
        return make().eval()


def tight(net, **options):
    return tracereel.offload(net, gpu=smallest_budget(net, GPU), device=GPU, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("origin", ["gpu", "cpu", "meta"])
def test_each_awkward_kind_is_exact_wherever_it_starts(tmp_path, kind, origin):
    whole = on_the_gpu(lambda: plain(kind))
    expected, options = outputs(whole), {}
    if origin == "meta":
        torch.save(whole.state_dict(), options.setdefault("checkpoint", tmp_path / "net.bin"))
        net = on_meta(kind)
    elif origin == "cpu":
        (net := plain(kind)).load_state_dict(whole.state_dict())
    else:
        net = whole
    tracereel.offload(net, gpu=smallest_budget(plain(kind), GPU), device=GPU, **options)
    torch.testing.assert_close(outputs(net), expected, rtol=0, atol=0)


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
    net = on_the_gpu(lambda: build(tree))
    gpu = smallest_budget(net, GPU) + int(share**2 * sum(4 * p.numel() for p in net.parameters()))
    expected = outputs(net, [mode])
    with tempfile.TemporaryDirectory() as folder:
        with tracereel.record(path := Path(folder) / "run.jsonl"):
            tracereel.offload(net, gpu, cpu, policy=policy, prefetch=prefetch, device=GPU)
            torch.testing.assert_close(outputs(net, [mode]), expected, rtol=0, atol=0)
        assert audit(tracereel.read(path).run()) == []


class Late(nn.Linear):
    """Reads its weights long after the host has moved on."""

    def forward(self, x):
        torch.cuda._sleep(10**7)
        return super().forward(x).tanh()


def is_exact_though_compute_lags(**options):
    net = on_the_gpu(lambda: nn.Sequential(*(Late(WIDTH, WIDTH) for _ in range(12))))
    expected = outputs(net, MODES[:1])
    tracereel.offload(net, gpu="35%", device=GPU, **options)
    return all(map(torch.equal, outputs(net, MODES[:1]), expected))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("cpu", [None, 0, "20%"])
def test_a_slot_is_not_refilled_before_its_layer_has_run(policy, prefetch, cpu):
    assert is_exact_though_compute_lags(policy=policy, prefetch=prefetch, cpu=cpu)


@pytest.mark.parametrize(
    ("method", "sabotage", "cpu"),
    [
        ("send", lambda self, copies, after, *host, send=CudaGpu.send: send(self, copies, None, *host), None),
        ("finish", lambda self, mark: None, "20%"),
    ],
    ids=["the copy waits for the slot", "the host waits for the staging slot"],
)
def test_lagging_compute_shows_a_missing_wait(monkeypatch, method, sabotage, cpu):
    monkeypatch.setattr(CudaGpu, method, sabotage)
    assert not is_exact_though_compute_lags(prefetch=1, cpu=cpu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("gpu", ["60%", "100%"])
def test_cudnns_recurrent_layers_are_exact(kind, dtype, gpu):
    class Stack(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = layer(x)[0]
            return x

    def make():
        torch.manual_seed(0)
        return Stack(kind(64, 32, 2, bidirectional=True, dtype=dtype) for _ in range(3)).eval()

    x = torch.randn(7, 3, 64, dtype=dtype, device=GPU)
    with torch.no_grad():
        assert torch.equal(tracereel.offload(make(), gpu, device=GPU)(x), make().to(GPU)(x))


def test_convolutions_keep_their_memory_format():
    def make():
        layers = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)) for _ in range(4))
        return nn.Sequential(*layers).half().to(memory_format=torch.channels_last)

    net, x = on_the_gpu(make), torch.randn(2, 8, 16, 16, device=GPU).half()
    expected = net(x)
    assert torch.equal(tight(net)(x), expected)


def test_autocast_and_inputs_from_the_cpu():
    with torch.autocast("cuda"):
        assert torch.equal(tight(plain())(X), plain().to(GPU)(X.to(GPU)))


def test_a_write_is_refused_and_the_model_stays_exact():
    net = tight(plain(lambda: nn.BatchNorm1d(WIDTH)))
    with pytest.raises(TracereelError, match=r"0\.\w+ is offloaded, and was written"):
        net.train()(X)
    assert torch.equal(net.eval()(X), plain(lambda: nn.BatchNorm1d(WIDTH)).to(GPU)(X.to(GPU)))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_cuda_graph_is_refused_and_compiling_makes_none():
    net, x = tight(plain(), policy="farthest"), X.to(GPU)
    with pytest.raises(TracereelError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        net(x)
    compiled = torch.compile(net, mode="reduce-overhead")
    torch.testing.assert_close(outputs(compiled), outputs(plain().to(GPU)), rtol=0, atol=0)


@pytest.mark.parametrize("same_place", [nn.Module.cuda, lambda net: net.to(GPU), lambda net: net.to("cuda")])
def test_it_may_be_moved_only_to_where_it_is(same_place):
    net = same_place(tight(plain()))
    with pytest.raises(TracereelError, match="moved or cast"):
        net.cpu()
    torch.testing.assert_close(net.state_dict(), plain().state_dict(), rtol=0, atol=0, check_device=False)


def test_a_model_that_was_on_the_gpu_gives_its_memory_back():
    before = torch.cuda.memory_allocated()
    net = on_the_gpu(lambda: nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8))))
    tracereel.offload(net, gpu="40MB", device=GPU)
    assert torch.cuda.memory_allocated() - before < 42e6


def test_a_budget_that_the_gpu_cannot_meet_is_refused():
    with pytest.raises(TracereelError, match="Lower the GPU budget"):
        CudaGpu(0).allocate(10**13)


def test_a_refused_pin_leaves_no_error_behind(monkeypatch):
    device, register = CudaGpu(0), torch.cuda.cudart().cudaHostRegister
    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=lambda *_: register(0, 0, 0)))
    with pytest.raises(TracereelError, match="Cannot pin"):
        device.allocate_host(4096)
    assert torch.ones(3, device=GPU).sum() == 3
