"""Which lesson shows which kind of run."""

from importlib import import_module
from typing import Any

from simulator.errors import InputError, RunError
from simulator.trace.audit import audit, violations
from simulator.trace.quantities import counted
from simulator.trace.trace import Run, Trace

# A run's kind, to the module under `scenes` (also the video's name) and the scene in it.
LESSONS = {"offload": ("offload", "Offload"), "dataloader": ("dataloader", "Dataloader")}


def scene_of(run: Run) -> Any:
    """The scene class. Importing it takes Manim."""
    module, name = LESSONS[run.kind]
    return getattr(import_module(f"scenes.{module}"), name)


def checked_run(trace: Trace, run_id: int | None = None) -> Run:
    """The run to render, if it has a lesson and passes the audit."""
    run = trace.run(run_id)
    if run.kind not in LESSONS:
        raise InputError(f"There is no lesson for a run of kind {run.kind!r}, only for {', '.join(LESSONS)}.")
    if broken := violations(audit(run)):
        raise RunError(
            f"{trace.name} fails the audit with {counted(len(broken), 'violation')}, so it was not rendered. "
            f"The first is at {broken[0]}. `tracereel inspect` lists them."
        )
    return run
