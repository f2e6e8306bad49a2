"""Each lesson's render, beside stock Manim moving one square for as long, at 1080p30. Start-up counts on both sides.

python -m benchmarks.render [LESSON...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.traces import repeated
from scenes.publishing.video import Video, programme_of

ASSETS = Path(__file__).parent.parent / "assets"
LESSONS = {name: [f"{name}.jsonl"] for name in ("offload", "dataloader", "pipeline", "paging")} | {
    "compare": ["on-demand.jsonl", "prefetch.jsonl"]
}
SQUARE = """
from manim import *
class Moving(Scene):
    def construct(self):
        self.play(Square().shift(4 * LEFT).animate.shift(8 * RIGHT), run_time={seconds})
"""


def timed(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak resident memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def main(folder: Path, names: list[str]) -> None:
    results = {}
    for name in names:
        traces = [ASSETS / trace for trace in LESSONS[name]]
        full, peak = timed("tracereel", "render", *traces, "-o", folder)
        preview, _ = timed("tracereel", "render", *traces, "-o", folder / "preview", "--quality", "preview")
        results[name] = programme_of(Video(folder / f"{name}.mp4")).seconds, full, peak, preview
    # One baseline, as long as the longest lesson. Scaling it down shrinks its start-up too, which counts against us.
    longest = max(length for length, *_ in results.values())
    (folder / "square.py").write_text(SQUARE.format(seconds=longest))
    options = ["-r", "1920,1080", "--fps", 30, "--silent", "--disable_caching", "--media_dir", folder / "media"]
    rate = timed("manim", "render", *options, folder / "square.py")[0] / longest
    print(
        f"Baseline: {rate:.2f} s for each second. Targets: 1080p within 1 times that and 1.5 GB, a preview within 0.25"
    )
    print("lesson        length   1080p   ratio  peak MB  preview ratio")
    for name, (length, full, peak, preview) in results.items():
        baseline = rate * length
        print(f"{name:12}{length:6.0f} s{full:6.0f} s{full / baseline:8.2f}{peak:9.0f}{preview / baseline:15.2f}")
    if "offload" in results:
        sample = ASSETS / "offload.jsonl"
        repeated(sample, folder / "long.jsonl", 10 * len(sample.read_text().splitlines()))
        longer, _ = timed("tracereel", "render", folder / "long.jsonl", "-o", folder / "long")
        print(f"Offload with ten times the events: {longer / results['offload'][1] - 1:+.0%} (target: at most 20%)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), sys.argv[1:] or list(LESSONS))
