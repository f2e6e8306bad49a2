"""An offloaded model among threads and forks."""

import multiprocessing
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.offloading.nets import X, offloaded, plain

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
