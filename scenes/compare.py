"""Two runs side by side: `manim render scenes/compare.py`, on the samples or on TRACEREEL_TRACE=A.jsonl:B.jsonl."""

from scenes.lesson import Lesson, Stage
from scenes.widgets.compare.offloads import OffloadsStage
from scenes.widgets.compare.pipelines import PipelinesStage
from simulator.trace.trace import Run


def _stage(first: Run, second: Run) -> Stage:
    return (PipelinesStage if first.kind == "pipeline" else OffloadsStage)(first, second)


class Compare(Lesson):
    name = "compare"
    samples = ("on-demand.jsonl", "prefetch.jsonl")
    stage_type = _stage
