"""The pipeline lesson: `manim render scenes/pipeline.py`, on the sample or on the trace in TRACEREEL_TRACE."""

from scenes.lesson import Lesson
from scenes.widgets.pipeline.stage import PipelineStage


class Pipeline(Lesson):
    name = "pipeline"
    samples = ("pipeline.jsonl",)
    stage_type = PipelineStage
