"""The offload lesson: `manim render scenes/offload.py`, on the sample or on the trace in TRACEREEL_TRACE."""

from scenes.lesson import Lesson
from scenes.widgets.offload.stage import OffloadStage


class Offload(Lesson):
    name = "offload"
    samples = ("offload.jsonl",)
    stage_type = OffloadStage
