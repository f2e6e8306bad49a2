"""A trace in memory: its runs, and their events in time order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

from simulator.errors import InputError
from simulator.trace.events import EVENT_TYPES, Clock, Compute, End, Event, Module, RunStart, Span, Tier, Unit
from simulator.trace.quantities import ranks_named

E = TypeVar("E", bound=Event)
T = TypeVar("T")
Status = Literal["ok", "error", "interrupted", "unfinished"]


@dataclass(eq=False, repr=False)
class Run:
    """One model's or loader's share of a trace."""

    id: int
    kind: str
    engine: str
    settings: dict[str, Any]
    status: Status
    events: list[Event]
    clock_error: int = 0  # by how much two ranks' times may disagree

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.kind}, {len(self.events)} events>"

    def select(self, event_type: type[E]) -> list[E]:
        wanted = {kind for kind in EVENT_TYPES.values() if issubclass(kind, event_type)}
        return [event for event in self.events if type(event) in wanted]  # type: ignore[misc]

    def setting(self, name: str, kind: type[T]) -> T | None:
        """Settings are free-form, so one of another type counts as absent."""
        value = self.settings.get(name)
        return value if type(value) is kind else None

    @cached_property
    def last_moment(self) -> int:
        return max(event.end if isinstance(event, Span) else event.t for event in self.events)

    @cached_property
    def rank_count(self) -> int:
        return max(1, self.setting("ranks", int) or 1 + max(event.rank for event in self.events))

    @cached_property
    def tiers(self) -> dict[str, Tier]:
        return {tier.name: tier for tier in self.select(Tier)}

    @cached_property
    def units(self) -> dict[str, Unit]:
        return {unit.name: unit for unit in self.select(Unit)}

    @cached_property
    def modules(self) -> dict[str, Module]:
        return {module.name: module for module in self.select(Module)}

    @cached_property
    def compute_tiers(self) -> set[str]:
        """Where layers ran; if none did, where they would have."""
        ran_in = {compute.tier for compute in self.select(Compute)}
        return ran_in or {tier.name for tier in self.tiers.values() if tier.kind == "gpu"}


@dataclass(eq=False, repr=False)
class Trace:
    name: str
    header: dict[str, Any]
    events: list[Event]
    status: Status

    def __repr__(self) -> str:
        return f"<Trace {self.name}: {self.status}, {len(self.events)} events>"

    @cached_property
    def runs(self) -> list[Run]:
        events: dict[int, list[Event]] = {}
        for event in self.events:
            if not isinstance(event, Clock):
                events.setdefault(event.run, []).append(event)
        error = 2 * max((event.uncertainty for event in self.events if isinstance(event, Clock)), default=0)
        starts = {event.run: event for event in self.events if isinstance(event, RunStart)}
        return [
            Run(id, start.kind, start.engine, start.settings, self.status, events[id], error)
            for id, start in sorted(starts.items())
        ]

    @property
    def warnings(self) -> list[str]:
        ends = [event for event in self.events if isinstance(event, End)]
        warnings = []
        if self.status == "unfinished":
            lost = sorted({event.rank for event in self.events}.difference(end.rank for end in ends))
            whose = f" for {ranks_named(lost)}" if ends and lost else ""
            warnings.append(
                f"{self.name} has no end{whose}: its run was killed or is still going. It is read up to its last sync."
            )
        if first := next((end for end in ends if end.status == "error"), None):
            where = f", first on rank {first.rank}" * any(event.rank for event in self.events)
            warnings.append(f"The run in {self.name} stopped on an error ({first.error or 'of unknown kind'}{where}).")
        elif self.status == "interrupted":
            warnings.append(f"The run in {self.name} was interrupted.")
        return warnings

    def run(self, id: int | None = None) -> Run:
        """The run with that id, or else the only one."""
        if not self.runs:
            raise InputError(f"{self.name} holds no run. Load or call a model inside the `tracereel.record` block.")
        chosen = [run for run in self.runs if id in (None, run.id)]
        if len(chosen) != 1:
            choices = ", ".join(f"{run.id} ({run.settings.get('model', run.kind)})" for run in self.runs)
            problem = "holds several runs" if chosen else f"has no run {id}"
            raise InputError(f"{self.name} {problem}. Choose with --run: {choices}.")
        return chosen[0]
