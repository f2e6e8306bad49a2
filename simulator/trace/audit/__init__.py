"""Checks that a run obeys the physics, so that no lesson shows something that cannot have happened."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

from simulator.errors import RunError
from simulator.trace.audit.loaders import LoaderAudit
from simulator.trace.audit.paging import paging_problems
from simulator.trace.audit.pipelines import PipelineAudit
from simulator.trace.audit.weights import Problem, name_problems, physics_problems
from simulator.trace.quantities import counted
from simulator.trace.replay import Replay
from simulator.trace.trace import Run

_MOVES: dict[str, Callable[[Any], Any]] = {
    "compute": lambda event: ("compute", event.module, event.tier, *event.units),
    "copy": attrgetter("type", "unit", "src", "dst"),
    "map": attrgetter("type", "unit", "src", "dst"),
    "evict": attrgetter("type", "unit", "tier"),
    "wait": attrgetter("type", "unit"),
}


@dataclass(frozen=True)
class Finding:
    rule: str
    line: int
    message: str
    breaks_trace: bool

    def __str__(self) -> str:
        return f"line {self.line}: {self.message}"


def audit(run: Run) -> list[Finding]:
    findings = []
    declared: set[tuple[str, str]] = set()
    loaders, pipeline = LoaderAudit(run), PipelineAudit(run)
    sound_names: set[Any] = set()
    for event, state in Replay(run).walk():
        problems: list[Problem] = []
        if event.type in _MOVES:
            # The same few names come up in every pass, and need checking only once.
            if (names := _MOVES[event.type](event)) not in sound_names:
                problems += name_problems(run, event, declared)
                sound_names.update([] if problems else [names])
            problems = problems or [*physics_problems(run, event, state)]
        else:
            problems = [*name_problems(run, event, declared)] or [*physics_problems(run, event, state)]
            problems += chain(
                loaders.problems(event, state),
                pipeline.problems(event, state.stages),
                paging_problems(event, state.pages, run.status != "ok"),
            )
        if problems:
            findings += [
                Finding(rule, event.line, message, rule not in ("over-budget", "lost-change"))
                for rule, message in problems
            ]
    return findings


def violations(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.breaks_trace]


def require_sound(name: str, findings: Iterable[Finding], consequence: str = "") -> None:
    if broken := violations(findings):
        raise RunError(
            f"{name} fails the audit with {counted(len(broken), 'violation')}, first at {broken[0]}.{consequence}"
        )
