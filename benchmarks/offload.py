"""Time per token, beside the model in memory and Accelerate's `device_map="auto"`, taking turns in one run.

python -m benchmarks.offload [cpu] [policies] [paced] [cuda]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import tracereel
from benchmarks.seeded_llama import save_seeded_llama
from benchmarks.timing import race
from simulator.devices.cuda import CudaGpu
from simulator.devices.emulated import EmulatedGpu
from simulator.devices.journal import Journal
from simulator.models.transformers_adapter import quiet_transformers
from simulator.offloading.planner import POLICIES
from simulator.trace import events
from simulator.trace.replay import Replay
from simulator.trace.trace import Run

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
TOKENS = 16


def in_memory(name: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # out of the memory-mapped checkpoint
    return model


def offloaded(name: str, link: str | None = None, policy: str = "static") -> Any:
    return tracereel.load(name, gpu="256MB", cpu=0, dtype="float32", device="cpu", link=link, policy=policy)


def generating(model: Any, trace: Path | None = None, batch: int = 1, device: str = "cpu") -> Callable[[], object]:
    ids = torch.arange(100, 108, device=device).repeat(batch, 1)

    def generate() -> object:
        options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()

    def recorded() -> object:
        assert trace is not None
        with tracereel.record(trace):
            return generate()

    return generate if trace is None else recorded


def warm_up(runners: dict[str, Callable[[], object]]) -> None:
    """One untimed call of each, which fills the page cache."""
    assert len({str(run()) for run in runners.values()}) == 1, "all must generate the same tokens"


def per_token(runners: dict[str, Callable[[], object]], rounds: int) -> list[float]:
    """Milliseconds."""
    warm_up(runners)
    return [seconds / TOKENS * 1e3 for seconds in race(runners, rounds).values()]


def seconds_per_event(trace: Path) -> float:
    """All that recording adds for one of the largest events: two clock readings, a note, its JSON and the write."""
    device, count = EmulatedGpu(), 110
    journal = Journal(device, lambda: [events.RunStart(t=0, kind="offload", engine="benchmark")], lambda: None)
    fields = {
        "unit": "transformer.h.10",
        "src": "disk",
        "dst": "gpu",
        "bytes": 28351488,
        "reason": "demand",
        "offset": 10**8,
    }
    times = []
    with tracereel.record(trace):
        for _ in range(50):
            start = time.perf_counter()
            with journal.page():
                for _ in range(count):
                    journal.note(events.Copy, device.mark(), device.mark(), **fields)
            times.append((time.perf_counter() - start) / count)
    return statistics.median(times)


def on_cpu(scratch: Path) -> None:
    print("float32, gpu=256MB, cpu=0, recording on; ms per token")
    print("Targets: at least 1.5 times as fast as Accelerate, at most 1.6 times the time in memory, recording under 2%")
    print(f"{'model':24}in memory  Accelerate  tracereel  speed-up  over memory  recording  of it, copies")
    trace, each_event = scratch / "run.jsonl", seconds_per_event(scratch / "events.jsonl")
    for name in MODELS:
        whole, ours = in_memory(name), offloaded(name)
        theirs = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            device_map="auto",
            max_memory={"cpu": "256MB"},
            offload_folder=scratch / "offload",
        )
        runners = {"memory": generating(whole), "theirs": generating(theirs), "ours": generating(ours, trace)}
        memory, accelerate, own = per_token(runners, rounds=7)
        run = tracereel.read(trace).run()
        count = sum(event.t >= run.select(events.Step)[0].t for event in run.events) / TOKENS
        print(
            f"{name.partition('/')[2]:24}{memory:9.1f}{accelerate:12.1f}{own:11.1f}{accelerate / own:10.2f}"
            f"{own / memory:13.2f}{each_event * count * 1e3 / own:11.1%}{overlap(run)[1]:15.1f}"
        )


def overlap(run: Run) -> tuple[float, float, float]:
    """Milliseconds per token: in all, copying to the GPU, and computing (with all the work between layers)."""
    steps = run.select(events.Step)
    totals = Replay(run).between(steps[0].t, steps[-1].end)
    whole, copying = steps[-1].end - steps[0].t, totals.copying_into("gpu")
    return whole / len(steps) / 1e6, copying / len(steps) / 1e6, (whole - totals.waiting) / len(steps) / 1e6


def policies(scratch: Path) -> None:
    print("float32, gpu=256MB, cpu=0, recording on; per token, in ms and MB. The last three are of the last round")
    print(f"{'model':24}  policy    token  over static  copied  copying  other waiting")
    for name in MODELS:
        traces = {policy: scratch / f"{policy}.jsonl" for policy in POLICIES}
        runners = {policy: generating(offloaded(name, policy=policy), trace) for policy, trace in traces.items()}
        times = dict(zip(runners, per_token(runners, rounds=7), strict=True))
        for policy, trace in traces.items():
            run = tracereel.read(trace).run()
            whole, copying, computing = overlap(run)
            print(
                f"{name.partition('/')[2]:24}{policy:>8}{times[policy]:9.1f}{times[policy] / times['static']:13.2f}"
                f"{Replay(run).at_end().totals.copied / TOKENS / 1e6:8.0f}{copying:9.1f}"
                f"{whole - computing - copying:15.1f}"
            )


def paced(scratch: Path) -> None:
    print("float32, gpu=256MB, cpu=0, paced link, default prefetch; ms per token, the median of 3 runs")
    print("Target: at most 1.15 times the larger of copying and computing")
    print(f"{'model':24}   link  batch    token  copying  computing  ratio")
    trace = scratch / "run.jsonl"
    for name in MODELS:
        for link, batch in (("1GB/s", 1), ("2GB/s", 1), ("2GB/s", 64)):
            generate = generating(offloaded(name, link), trace, batch)
            runs = []
            for _ in range(3):
                generate()
                runs.append(overlap(tracereel.read(trace).run()))
            whole, copying, computing = sorted(runs)[1]
            ratio = whole / max(copying, computing)
            print(
                f"{name.partition('/')[2]:24}{link:>7}{batch:7}{whole:9.1f}{copying:9.1f}{computing:11.1f}{ratio:7.2f}"
            )


def pinned_bandwidth() -> float:
    device = CudaGpu(0)
    device.timing = True
    copies = [(device.allocate(2**28), device.allocate_host(2**28))]
    marks = [device.send(copies, None) for _ in range(9)]
    return statistics.median(2**28 / (device.time_of(end) - device.time_of(start)) for start, end in marks)


def on_cuda(scratch: Path) -> None:
    whole = save_seeded_llama(folder := scratch / "llama")
    trace, ours = scratch / "run.jsonl", tracereel.load(folder, gpu="2GB", cpu="100%", device="cuda:0")
    runners = {"memory": generating(whole, device="cuda"), "ours": generating(ours, trace, device="cuda")}
    try:
        theirs = AutoModelForCausalLM.from_pretrained(folder, device_map="auto", max_memory={0: "2GB", "cpu": "64GB"})
        runners["theirs"] = generating(theirs, device="cuda")
    except (ImportError, ValueError) as error:
        print(f"Accelerate is left out: {error}")
    memory, own, *accelerate = per_token(runners, rounds=3)
    run = tracereel.read(trace).run()
    steps = run.select(events.Step)
    achieved, possible = Replay(run).at_end().totals.copied / (steps[-1].end - steps[0].t), pinned_bandwidth()
    print(
        f"{torch.cuda.get_device_name(0)}, bfloat16, gpu=2GB: {memory:.1f} ms per token in memory, {own:.1f} offloaded"
    )
    print(f"{achieved:.1f} GB/s, {achieved / possible:.0%} of a pinned copy's {possible:.1f} GB/s (target: 85%)")
    for each in accelerate:
        print(f"Accelerate: {each:.1f} ms per token, a speed-up of {each / own:.2f} (target: 2)")


if __name__ == "__main__":
    parts = {"cpu": on_cpu, "policies": policies, "paced": paced, "cuda": on_cuda}
    for part in sys.argv[1:] or ["cpu", "policies", "paced", *["cuda"] * torch.cuda.is_available()]:
        with tempfile.TemporaryDirectory() as temporary, quiet_transformers():
            parts[part](Path(temporary))
        print()
