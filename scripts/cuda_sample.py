"""Records the sample trace of a real GPU, and checks its logits. It needs neither Manim nor a network.

python -m scripts.cuda_sample assets/cuda.jsonl
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import tracereel
from benchmarks.seeded_llama import save_seeded_llama
from simulator.models.skeleton import Skeleton
from simulator.offloading.arrangement import Options
from simulator.offloading.loading import arrange, start
from simulator.offloading.trial import Trial, require_identical


def record_sample(trace: Path, folder: Path) -> None:
    whole = save_seeded_llama(folder)
    # Not through `load`, which cannot tell that a folder's weights are random. The trace must say so.
    skeleton = Skeleton.of(folder)
    skeleton = replace(skeleton, source=replace(skeleton.source, name="seeded Llama", random_weights=True))
    options = Options.checked(gpu="3GB", cpu="4GB", device="cuda:0")
    trial, device = Trial.of(skeleton, "The weights of a large model", 12), options.device.torch_device
    expected = trial.run(whole, device, lambda: None, keep=True)
    with tracereel.record(trace):
        start(skeleton, arrange(skeleton, options))
        trial.run(skeleton.model, device, lambda: None, keep=False)
    require_identical(trial.run(skeleton.model, device, lambda: None, keep=True), expected, "logits of token")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record_sample(Path(sys.argv[1]), Path(temporary))
