"""A model of several gigabytes, whose copies last long enough for a missing wait to show."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tracereel
from simulator.offloading.planner import POLICIES
from simulator.trace.audit import audit
from simulator.trace.events import Copy
from tests.models import decode_logits, llama_config, reference, save_model

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def big_llama(tmp_path_factory):
    """2.5 GB, and its logits on the GPU."""
    config = llama_config(24, 2048, intermediate_size=5632, num_attention_heads=16, dtype="bfloat16")
    with torch.device("cuda:0"):
        folder = save_model(tmp_path_factory.mktemp("big"), config, max_shard_size="1GB")
    logits = decode_logits(reference(folder).to("cuda:0"))
    torch.cuda.empty_cache()
    return folder, logits


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("prefetch", "cpu"), [(0, "100%"), (2, "30%"), (1, 0)])
def test_it_is_exact_within_its_budget(big_llama, tmp_path, monkeypatch, policy, prefetch, cpu):
    folder, expected = big_llama
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: pytest.fail("a device-wide synchronise"))
    with tracereel.record(tmp_path / "run.jsonl"):
        model = tracereel.load(folder, gpu="600MB", cpu=cpu, policy=policy, prefetch=prefetch, device="cuda:0")
        assert torch.equal(decode_logits(model), expected)
    assert torch.equal(decode_logits(model), expected)
    assert torch.cuda.max_memory_allocated() - before < 700e6
    run = tracereel.read(tmp_path / "run.jsonl").run()
    assert audit(run) == []
    assert not run.tiers["gpu"].emulated
    assert all(copy.dur > copy.bytes / 1000 for copy in run.select(Copy) if copy.dst == "gpu"), "under 1 TB/s"


def test_it_runs_from_worker_threads_on_their_own_streams(big_llama):
    folder, expected = big_llama

    def work(model):
        with torch.cuda.stream(torch.cuda.Stream()):
            return decode_logits(model).cpu()

    with ThreadPoolExecutor(2) as pool:
        model = pool.submit(tracereel.load, folder, gpu="600MB", cpu="50%").result()
        assert all(torch.equal(logits, expected.cpu()) for logits in pool.map(work, [model] * 4))


def test_its_memory_is_freed_with_it(big_llama):
    gc.collect()
    before = torch.cuda.memory_allocated()
    decode_logits(tracereel.load(big_llama[0], gpu="600MB", cpu="10%"))
    gc.collect()
    gc.collect()
    assert torch.cuda.memory_allocated() - before < 50e6
