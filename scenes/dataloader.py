"""The dataloader lesson: `manim render scenes/dataloader.py`, on the sample or on the trace in TRACEREEL_TRACE."""

from scenes.lesson import Lesson
from scenes.widgets.dataloader.stage import DataloaderStage


class Dataloader(Lesson):
    name = "dataloader"
    samples = ("dataloader.jsonl",)
    stage_type = DataloaderStage
