"""What recording costs a pipeline step: the cost of each event and each saved tensor, times their number.

python -m benchmarks.pipeline
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import tracereel
from benchmarks.offload import seconds_per_event
from benchmarks.timing import race
from simulator.models.skeleton import Skeleton
from simulator.pipelining.language_models import as_layers
from simulator.pipelining.stage import counting_activations
from simulator.trace.events import Work

STAGES, MICROBATCHES = 2, 8


def seconds_per_saved_tensor() -> float:
    x, count = torch.ones(1, requires_grad=True), 2000

    def plain() -> None:
        for _ in range(count):
            x.sin().backward()

    def counted() -> None:
        with counting_activations({}):
            plain()

    runners: dict[str, Callable[[], object]] = {"plain": plain, "counted": counted}
    without, with_counting = race(runners, 9).values()
    return (with_counting - without) / count


def saved_tensors() -> int:
    """For one micro-batch, in the whole model."""
    skeleton, seen = Skeleton.of("toy"), list[None]()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: seen.append(None), lambda _: _):
        as_layers(skeleton)(torch.zeros(2, 32, dtype=torch.long, device="meta"))
    return len(seen)


def main(folder: Path) -> None:
    options = [
        "--stages",
        str(STAGES),
        "--microbatches",
        str(MICROBATCHES),
        "--device",
        "cpu",
        "-o",
        str(folder / "run.jsonl"),
    ]
    subprocess.run([sys.executable, "-m", "tracereel", "pipeline", "toy", *options], check=True, capture_output=True)
    run = tracereel.read(folder / "run.jsonl").run()
    works = [work for work in run.select(Work) if work.step == 1]
    step, events = (
        (max(work.end for work in works) - works[0].t) / 1e9,
        sum(getattr(e, "step", None) == 1 for e in run.events),
    )
    noting, counting = (
        events * seconds_per_event(folder / "events.jsonl"),
        saved_tensors() * seconds_per_saved_tensor(),
    )
    print(f"toy, 1f1b: a step takes {step * 1e3:.0f} ms. Summed over all stages (target: under 3%):")
    print(f"its {events} events cost {noting / step:.2%}, and counting its activations {counting / step:.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
