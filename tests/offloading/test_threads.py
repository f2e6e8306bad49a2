"""An offloaded model among threads and forks."""

import ctypes
import multiprocessing
import sys
import threading
import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.func import functional_call

from simulator.offloading import arrangement
from simulator.offloading.copying import copy_of_storage
from simulator.offloading.engine import Engine
from tests.offloading.deferred_cuda import DeferredGpu, Runtime, Stream
from tests.offloading.nets import WIDTH, X, linear, offloaded, plain, tight
from tracereel import TracereelError

AFTER_THE_MAIN_THREAD = """
import threading, torch
from tests.offloading.nets import X, offloaded, plain

net, expected = offloaded(gpu="60%", prefetch=1), plain()(X)
net(X)
threading.Thread(target=lambda: (threading.main_thread().join(), print(torch.equal(net(X), expected)))).start()
"""


def test_a_fork_copies_ahead_on_a_thread_of_its_own():
    net = offloaded(gpu="60%", prefetch=1)
    net(X)

    def in_a_fork():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork either.
        sys.exit(not torch.equal(net(X), plain()(X)))

    (process := multiprocessing.get_context("fork").Process(target=in_a_fork)).start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_a_thread_that_waits_long_for_the_model_says_why(monkeypatch):
    monkeypatch.setattr("simulator.offloading.engine._PATIENCE", 0.01)
    net, warned, calls = offloaded(), threading.Event(), []
    monkeypatch.setattr(warnings, "warn", lambda message, **_: "another thread" in message and warned.set())

    def wait_for_a_thread(*_):
        calls.append(pool.submit(net[3], X))
        assert warned.wait(60)

    net[0].register_forward_hook(wait_for_a_thread)
    with ThreadPoolExecutor(1) as pool:
        net(X)
    assert torch.equal(calls[0].result(), plain()[3](X))


def test_a_worker_goes_on_after_the_main_thread_has_ended(python):
    result = python("-c", AFTER_THE_MAIN_THREAD)
    assert result.stdout == "True\n", result.stderr


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = linear()

    def forward(self, x):
        return self.inner(x)


class FansOut(Holder):
    job = staticmethod(lambda inner, x: inner(x))

    def forward(self, x):
        pool = ThreadPoolExecutor(1)  # Left open, so that a deadlock fails the test and does not hang it.
        return torch.cat(list(pool.map(lambda rows: self.job(self.inner, rows), x.chunk(2), timeout=20)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize(
    "job",
    [
        FansOut.job,
        lambda inner, x: x @ inner.state_dict()["weight"],
        lambda inner, x: functional_call(inner, {"bias": X[0]}, x),
    ],
    ids=["a call", "state_dict", "functional_call"],
)
def test_a_layer_may_hand_its_work_to_threads(monkeypatch, mode, job):
    monkeypatch.setattr(FansOut, "job", staticmethod(job))
    with mode(), warnings.catch_warnings(action="error"):
        assert torch.equal(offloaded(FansOut, gpu="60%")(X), plain(FansOut)(X))


@torch.no_grad()
def test_a_layer_may_hand_an_rnn_to_a_thread():
    class Recurrent(FansOut):
        job = staticmethod(torch.no_grad()(lambda inner, x: inner(x)[0]))

        def __init__(self):
            super().__init__()
            self.inner = nn.GRU(WIDTH, WIDTH)

    assert torch.equal(offloaded(Recurrent, gpu="60%")(X), plain(Recurrent)(X))


def test_a_layers_thread_may_read_the_state_of_another_offloaded_model_within_it():
    net = offloaded(FansOut, gpu="60%")
    net[3].inner.other = offloaded()[2]
    net[3].job = lambda inner, x: inner.state_dict()["other.weight"]
    assert torch.equal(net(X), plain()[2].weight.repeat(2, 1))


@torch.no_grad()
def test_a_layer_may_borrow_a_weight_while_its_thread_computes():
    """The thread might be waiting for this one, as for a turn on another model, so the layer must not wait for it."""
    kernel, net, waited = SlowKernel(patience=20), offloaded(Holder, gpu="70%", policy="lru"), []

    def start_a_probe_and_borrow(inner, *_):
        probe = pool.submit(lambda: read(inner.weight.detach()))
        assert kernel.has_begun.wait(20)
        net[2].inner.weight.sum()
        waited.append(kernel.gave_up)
        kernel.may_read.set()
        probe.result()

    net[1].inner.register_forward_hook(start_a_probe_and_borrow)
    with kernel.as_an_operation() as read, ThreadPoolExecutor(1) as pool:
        net(X)
    assert waited == [False]


@torch.no_grad()
def test_a_layer_may_begin_just_as_another_thread_asks_for_its_weight(monkeypatch):
    net, results, check = offloaded(Holder, gpu="60%"), [], Engine.lends_without_a_turn
    asks, has_begun = threading.Event(), threading.Event()

    def check_once_it_has_begun(*args):
        asks.set()
        assert has_begun.wait(20)
        return check(*args)

    def start_a_probe(*_):
        results.append(pool.submit(lambda: net[3].inner.weight.clone()))
        assert asks.wait(20)

    def let_it_check(*_):
        has_begun.set()
        wait(results, timeout=20)

    monkeypatch.setattr(Engine, "lends_without_a_turn", check_once_it_has_begun)
    net[3].register_forward_pre_hook(start_a_probe)
    net[3].inner.register_forward_pre_hook(let_it_check)
    with ThreadPoolExecutor(1) as pool:
        net(X)
    assert torch.equal(results[0].result(), plain()[3].weight)


def test_a_write_by_a_layers_thread_is_refused():
    net = offloaded(FansOut, gpu="60%")
    net[3].job = lambda inner, x: inner.weight.data.zero_()
    with pytest.raises(TracereelError, match=r"3\.inner\.weight is offloaded, and was written to"):
        net(X)


class SlowKernel:
    """It is given a weight's address, and reads from it only once the next layer has begun, if that may."""

    def __init__(self, patience=0.2):
        self.has_begun, self.may_read = threading.Event(), threading.Event()
        self.patience, self.gave_up = patience, False

    def __call__(self, weight):
        memory = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
        self.has_begun.set()
        self.gave_up = not self.may_read.wait(self.patience)
        return torch.frombuffer(memory, dtype=torch.float32).clone()

    @contextmanager
    def as_an_operation(self):
        with torch.library._scoped_library("tracereel_threads", "FRAGMENT") as library:
            library.define("read(Tensor weight) -> Tensor")
            library.impl("read", self, "CPU")
            yield torch.ops.tracereel_threads.read


@pytest.mark.parametrize(
    "take",
    [lambda inner: inner.weight, lambda inner: next(inner.parameters()), lambda inner: inner._parameters.get("weight")],
)
@pytest.mark.parametrize("table", [dict, OrderedDict])  # Older pickles have the latter.
@torch.no_grad()
def test_a_weight_stays_while_another_thread_computes_with_it(take, table):
    kernel, results = SlowKernel(), []
    with kernel.as_an_operation() as read, ThreadPoolExecutor(1) as pool:
        net = plain(Holder)
        net[1].inner._parameters = table(net[1].inner._parameters)
        tight(net)

        def start_a_probe(inner, *_):
            results.append(pool.submit(lambda: read(take(inner).detach())))
            assert kernel.has_begun.wait(20)

        def let_it_read(*_):
            kernel.may_read.set()
            wait(results)

        net[1].inner.register_forward_hook(start_a_probe)
        net[2].inner.register_forward_hook(let_it_read)
        net(X)
    assert torch.equal(results[0].result(), plain()[1].weight.flatten())


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_thread_on_another_stream_waits_its_turn(monkeypatch, own_stream):
    """Nothing else would order its kernels against the copies."""
    runtime, settled, waited = Runtime(eager_link=True), threading.Event(), []
    monkeypatch.setattr(arrangement, "open_device", lambda *_: (DeferredGpu(runtime), ""))
    monkeypatch.setattr(Engine, "_explain_a_long_wait", lambda _: (waited.append(True), settled.set()))
    net = offloaded(Holder, gpu="60%")

    def probe():
        with runtime.stream(Stream(runtime) if own_stream else runtime.compute):
            net[3].inner.weight.sum()
        settled.set()

    def start_a_probe(*_):
        pool.submit(probe)
        assert settled.wait(20)

    net[3].inner.register_forward_hook(start_a_probe)
    with ThreadPoolExecutor(1) as pool:
        net(X)
    assert bool(waited) == own_stream


@torch.no_grad()
def test_a_weight_is_not_set_aside_while_another_thread_computes_with_it(monkeypatch):
    """The running layer gives up its memory for a moment when it borrows a weight for which there is no room."""
    kernel, results = SlowKernel(), []

    def let_it_read_then_copy(storage):
        kernel.may_read.set()
        wait(results)
        return copy_of_storage(storage)

    monkeypatch.setattr("simulator.offloading.engine.copy_of_storage", let_it_read_then_copy)
    with kernel.as_an_operation() as read, ThreadPoolExecutor(1) as pool:
        net = offloaded(Holder)

        def borrow(*_):
            net[2].inner.weight.sum()

        def start_a_probe(*_, **__):
            results.append(pool.submit(lambda: read(net[1].inner.weight.detach())))
            assert kernel.has_begun.wait(20)

        monkeypatch.setattr(warnings, "warn", start_a_probe)  # It is the last call before the memory is given up.
        net[1].inner.register_forward_hook(borrow)
        net(X)
    assert torch.equal(results[0].result(), plain()[1].weight.flatten())
