"""What the offload engine and its recording add to a token within a run, beside the model in memory.

A whole token varies by more than recording costs. So the clock stops during the blocks, the head and the copies, which
are nearly all of a token and hold none of the recording's work.

python -m benchmarks.recording
"""

import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import nn
from transformers.models.gpt2.modeling_gpt2 import GPT2Block
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from benchmarks.offload import MODELS, TOKENS, generating, in_memory, offloaded, warm_up
from simulator.devices.emulated import EmulatedGpu
from simulator.models.transformers_adapter import quiet_transformers

HEAVY_WORK = ((GPT2Block, "forward"), (LlamaDecoderLayer, "forward"), (nn.Linear, "forward"), (EmulatedGpu, "send"))
REPEATS = 5


class Stopwatch:
    """Adds up the time in the heavy work. Without prefetch, all of it is on one thread."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._running = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Load models after this, since the engine keeps the `forward` that it finds."""
        with ExitStack() as patches:
            for owner, name in HEAVY_WORK:
                patches.enter_context(patch.object(owner, name, self._timed(getattr(owner, name))))
            yield

    def time(self, run: Callable[[], object]) -> tuple[float, float]:
        """Milliseconds per token: in all, and outside the heavy work."""
        self._seconds, start = 0.0, time.perf_counter()
        run()
        whole = time.perf_counter() - start
        return whole / TOKENS * 1e3, (whole - self._seconds) / TOKENS * 1e3

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._running:
                return method(*args, **kwargs)
            self._running, start = True, time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                self._seconds += time.perf_counter() - start
                self._running = False

        return timed


def report(name: str, stopwatch: Stopwatch, trace: Path) -> None:
    ours = offloaded(name)
    runners = {
        "memory": generating(in_memory(name)),
        "unrecorded": generating(ours),
        "recorded": generating(ours, trace),
    }
    warm_up(runners)
    tokens, engine, recording = [], [], []
    # Every order in turn, so that none always follows the same neighbour.
    for order in list(itertools.permutations(runners)) * REPEATS:
        whole, outside = {}, {}
        for runner in order:
            whole[runner], outside[runner] = stopwatch.time(runners[runner])
        tokens.append(whole["recorded"])
        engine.append(outside["unrecorded"] - outside["memory"])
        recording.append(outside["recorded"] - outside["unrecorded"])
    token, (low, middle, high) = statistics.median(tokens), statistics.quantiles(recording)
    print(
        f"{name.partition('/')[2]:24}{token:6.1f}{statistics.median(engine):13.1f}{middle:16.2f}"
        f"{low:7.2f} to{high:5.2f}{middle / token:14.1%}"
    )


if __name__ == "__main__":
    print("float32, gpu=256MB, cpu=0; ms per token, the median over rounds")
    print(f"{'model':24} token  engine adds  recording adds      quartiles  of the token")
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers(), watch.attached():
        for model in MODELS:
            report(model, watch, Path(scratch) / "run.jsonl")
