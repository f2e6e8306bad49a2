"""Which lesson shows which kind of run."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from simulator.errors import InputError
from simulator.trace.audit import audit, require_sound
from simulator.trace.comparison.sides import require_same_kind
from simulator.trace.trace import Run, Trace

# A lesson is named for the kind of run that it shows. Its scene is `scenes.<name>.<Name>`.
LESSONS = ("offload", "dataloader", "pipeline", "paging")


def lesson_for(runs: Sequence[Run]) -> str:
    if len(runs) == 1:
        return runs[0].kind
    require_same_kind(runs[0], runs[1])
    return "compare"


def scene_of(*runs: Run) -> Any:
    """The scene class. Importing it takes Manim."""
    name = lesson_for(runs)
    return getattr(import_module(f"scenes.{name}"), name.capitalize())


def checked_run(trace: Trace, run_id: int | None = None) -> Run:
    """The run to render, if it has a lesson and passes the audit."""
    run = trace.run(run_id)
    if run.kind not in LESSONS:
        raise InputError(f"There is no lesson for a run of kind {run.kind!r}, only for {', '.join(LESSONS)}.")
    require_sound(trace.name, audit(run), " So it was not rendered. `tracereel inspect` lists them.")
    return run
