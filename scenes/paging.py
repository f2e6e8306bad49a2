"""The paging lesson: `manim render scenes/paging.py`, on the sample or on the trace in TRACEREEL_TRACE."""

from scenes.lesson import Lesson
from scenes.widgets.paging.stage import PagingStage


class Paging(Lesson):
    name = "paging"
    samples = ("paging.jsonl",)
    stage_type = PagingStage
