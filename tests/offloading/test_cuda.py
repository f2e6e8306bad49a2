"""The CUDA path without a GPU: its ordering against a double, and the choice of a device."""

import gc

import numpy as np
import pytest
import torch
from torch import nn

import tracereel
from simulator.devices.choice import choose_gpus
from simulator.offloading import arrangement
from simulator.offloading.planner import POLICIES
from simulator.trace.audit import audit
from tests.offloading.deferred_cuda import DeferredGpu, QueuedLayer, Runtime, Stream
from tracereel.cli.doctor import cupy_advice


def is_exact(monkeypatch, eager_link, streams=1, **options):
    runtime = Runtime(eager_link)
    monkeypatch.setattr(arrangement, "open_device", lambda *_: (DeferredGpu(runtime), ""))
    monkeypatch.setattr(QueuedLayer, "runtime", runtime, raising=False)
    torch.manual_seed(0)
    net = nn.Sequential(*(QueuedLayer(16, 16, bias=False) for _ in range(9)))
    x = np.ones((2, 16), np.float32)
    expected = net(x)
    runtime.compute.synchronize()
    tracereel.offload(net, gpu=4 * 1024, **options)
    queues, outputs = [runtime.compute, *(Stream(runtime) for _ in range(streams - 1))], []
    for index in range(3):
        with runtime.stream(queues[index % streams]):
            outputs.append(net(x))
    for queue in reversed(queues):
        queue.synchronize()
    return all(np.array_equal(output, expected) for output in outputs)


@pytest.mark.parametrize("eager_link", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("cpu", [None, 0, 2048])
def test_results_and_traces_hold_however_the_streams_interleave(
    monkeypatch, tmp_path, eager_link, policy, prefetch, cpu
):
    options = {"policy": policy, "prefetch": prefetch, "cpu": cpu}
    assert is_exact(monkeypatch, eager_link, streams=2, **options)
    monkeypatch.setattr("simulator.devices.cuda._ANCHOR_LIFE", 200_000)
    with tracereel.record(tmp_path / "run.jsonl"):
        assert is_exact(monkeypatch, eager_link, **options)
    assert audit(tracereel.read(tmp_path / "run.jsonl").run()) == []


@pytest.mark.parametrize("eager_link", [False, True])
def test_a_forward_pass_may_move_to_a_stream_of_its_own(monkeypatch, eager_link):
    def on_a_side_stream(net, x, forward=nn.Sequential.forward):
        runtime = QueuedLayer.runtime
        main, side = runtime.current_stream(0), Stream(runtime)
        side.wait_stream(main)
        with runtime.stream(side):
            output = forward(net, x)
        main.wait_stream(side)
        return output

    monkeypatch.setattr(nn.Sequential, "forward", on_a_side_stream)
    assert is_exact(monkeypatch, eager_link, prefetch=1)


@pytest.mark.parametrize(
    ("method", "sabotage", "eager_link"),
    [
        ("wait_for", lambda self, mark: None, False),
        ("send", lambda self, copies, after, *host, send=DeferredGpu.send: send(self, copies, None, *host), True),
        ("finish", lambda self, mark: None, False),
    ],
    ids=["compute waits for the copy", "the copy waits for the slot", "the host waits for the staging slot"],
)
def test_the_double_notices_each_missing_wait(monkeypatch, method, sabotage, eager_link):
    monkeypatch.setattr(DeferredGpu, method, sabotage)
    assert not is_exact(monkeypatch, eager_link, prefetch=1, cpu=2048)


def test_after_a_refused_pin_a_lower_cpu_budget_works(monkeypatch):
    runtime = Runtime(eager_link=True, pinnable=4096)
    monkeypatch.setattr(arrangement, "open_device", lambda *_: (DeferredGpu(runtime), ""))
    net = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(9)))
    expected = net(x := torch.ones(16)).detach()
    with pytest.raises(tracereel.TracereelError, match="Lower the CPU budget") as refusal:
        tracereel.offload(net, gpu=4096)
    assert (refusal.tb is not None, runtime.pinned) == (True, {})
    assert torch.equal(net(x), expected)
    tracereel.offload(net, gpu=4096, cpu=4096)
    assert runtime.pinned
    del net, refusal
    gc.collect()
    gc.collect()
    assert runtime.pinned == {}


@pytest.mark.parametrize(
    ("device", "visible", "chosen", "words"),
    [
        ("auto", 2, [0], "chosen"),
        ("auto", 0, [], "CUDA_VISIBLE_DEVICES='GPU-1f'"),
        ("cuda:1", 2, [1], "asked"),
        (-1, 1, [], "though 1 GPU is visible"),
    ],
)
def test_the_choice_of_device_is_explained(monkeypatch, device, visible, chosen, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1f")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(visible))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    choice = choose_gpus(device)
    assert (list(choice.gpus), words in choice.reason) == (chosen, True)
    with pytest.raises(tracereel.TracereelError, match=f"cuda:{visible}"):
        choose_gpus(f"cuda:{visible}")


def test_the_doctor_reports_each_part_and_the_matching_cupy(cli):
    result = cli("doctor")
    assert result.returncode == 0
    assert all(part in result.stdout for part in (torch.__version__, "CUDA", "CuPy", "Cairo", "Fonts"))
    assert "pip install cupy-cuda13x" in cupy_advice("13.0", [])
    assert "needs cupy-cuda12x alone" in cupy_advice("12.8", ["cupy-cuda12x", "cupy-cuda13x"])
    assert "suits" in cupy_advice("13.0", ["cupy-cuda13x"])
