"""The one replay: the state of a run at any time. The audit, the summary and the lessons all use it."""

import heapq
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from simulator.trace.events import Compute, Event, Prompt, Slot, Span, Step, Transfer, Unit, Wait
from simulator.trace.ledger import Epochs, LoaderEvent
from simulator.trace.pages import Pages, PagingEvent
from simulator.trace.stages import Stages
from simulator.trace.trace import Run

Route = tuple[str, str]


@dataclass(slots=True)
class Holding:
    """One tier's copy of a unit."""

    bytes: int
    transfer: Transfer | None  # None if it was there from the start
    usable: bool
    offset: int | None = None

    @property
    def passing(self) -> bool:
        return self.transfer is not None and self.transfer.reason in ("demand", "prefetch")


@dataclass(slots=True)
class Totals:
    """Sums over forward passes: placing weights at load time is left out. Times are nanoseconds."""

    copied: int = 0  # bytes into the tier that computes
    copied_back: int = 0  # bytes out of it
    computing: int = 0
    waiting: int = 0
    stepping: int = 0
    routes: Counter[Route] = field(default_factory=Counter)  # time spent copying
    mapped: int = 0  # bytes made usable in the tier that computes by a file mapping

    @property
    def loaded(self) -> int:
        return self.copied + self.mapped

    @property
    def between_layers(self) -> int:
        return max(0, self.stepping - self.computing - self.waiting)

    @property
    def copying(self) -> int:
        """Every leg counts: a layer that comes from disk through CPU RAM would wait for both."""
        return self.routes.total()

    @property
    def hidden_copying(self) -> int:
        return max(0, self.copying - self.waiting)

    def copying_into(self, tier: str) -> int:
        return sum(time for (_, target), time in self.routes.items() if target == tier)

    def __add__(self, other: "Totals") -> "Totals":
        return self._combine(other, 1)

    def __sub__(self, other: "Totals") -> "Totals":
        return self._combine(other, -1)

    def _combine(self, other: "Totals", sign: int) -> "Totals":
        return Totals(
            self.copied + sign * other.copied,
            self.copied_back + sign * other.copied_back,
            self.computing + sign * other.computing,
            self.waiting + sign * other.waiting,
            self.stepping + sign * other.stepping,
            self.routes + other.routes if sign > 0 else self.routes - other.routes,
            self.mapped + sign * other.mapped,
        )

    @property
    def waiting_share(self) -> float:
        return self.waiting / self.stepping if self.stepping else 0.0


@dataclass
class State:
    t: int = -1
    held: defaultdict[str, dict[str, Holding]] = field(default_factory=lambda: defaultdict(dict))
    used: Counter[str] = field(default_factory=Counter)
    peak: Counter[str] = field(default_factory=Counter)
    slots: list[Slot] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    computes: list[Compute] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    steps_done: int = 0
    prompt: str = ""
    tokens: list[str] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    epochs: Epochs = field(default_factory=Epochs)
    stages: Stages = field(default_factory=Stages)
    pages: Pages = field(default_factory=Pages)
    # `totals` over the complete steps alone. Bytes count from the first step on: a copy may land between two.
    in_steps: Totals = field(default_factory=Totals)

    def residents(self, tier: str) -> list[str]:
        """The units that live in the tier: not those that pass through it, nor those in its cache."""
        edge = min((slot.offset for slot in self.slots if slot.tier == tier and slot.offset is not None), default=None)
        return [
            unit
            for unit, held in self.held[tier].items()
            if not held.passing and (edge is None or held.offset is None or held.offset < edge)
        ]

    def usable(self, unit: str, tier: str) -> bool:
        holding = self.held[tier].get(unit)
        return holding is not None and holding.usable


class Replay:
    """A cursor over a run. Spans are half-open: one that ends at `t` is over before anything that starts at `t`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._rewind()

    def at(self, t: int) -> State:
        """The state once everything up to and including `t` has happened. The next call changes it in place."""
        if t < self.state.t:
            self._rewind()
        events = self.run.events
        while self._next < len(events) and events[self._next].t <= t:
            self._advance(events[self._next].t)
            self._apply_next()
        self._advance(t)
        return self.state

    def at_end(self) -> State:
        return self.at(self.run.last_moment)

    def between(self, start: int, end: int) -> Totals:
        before = Totals() + self.at(start).totals
        return self.at(end).totals - before

    def walk(self) -> Iterator[tuple[Event, State]]:
        """Each event, with the state just before it takes effect."""
        self._rewind()
        for event in self.run.events:
            self._advance(event.t)
            yield event, self.state
            self._apply_next()
        _final_states[self.run] = self.at_end()
        self._rewind()

    def _rewind(self) -> None:
        self.state = State()
        self._next = 0
        self._at_step = Totals()
        self._at_first_step: Totals | None = None
        self._open: list[tuple[int, int, Span]] = []

    def _advance(self, t: int) -> None:
        spans = self._open
        while spans and spans[0][0] <= t:
            end, _, span = heapq.heappop(spans)
            self._pass_time(end)
            self._finish(span)
        self._pass_time(t)

    def _pass_time(self, t: int) -> None:
        state = self.state
        if not (elapsed := t - state.t):
            return
        state.t, totals = t, state.totals
        if state.steps:
            totals.stepping += elapsed
        # A parent's span stays open while its child waits; that time is waiting, and only once.
        if state.waits:
            totals.waiting += elapsed
        elif state.computes:
            totals.computing += elapsed
        if state.transfers:
            for route in {(each.src, each.dst) for each in state.transfers if each.reason != "place"}:
                totals.routes[route] += elapsed

    def _apply_next(self) -> None:
        # Matching on the type's name is several times as quick as on its class.
        state = self.state
        event: Any = self.run.events[self._next]
        self._next += 1
        match event.type:
            case "compute":
                state.computes.append(event)
            case "copy" | "map":
                state.transfers.append(event)
                self._hold(event.unit, event.dst, Holding(event.bytes, event, False, event.offset))
            case "evict":
                return self._drop(event.unit, event.tier)
            case "wait":
                state.waits.append(event)
            case "step":
                if not state.steps:
                    self._at_step = Totals() + state.totals
                    self._at_first_step = self._at_first_step or self._at_step
                state.steps.append(event)
            case "work":
                state.stages.running[event.rank] = event
            case "page_in" | "update" | "page_out":
                pass
            case _:
                return self._declare(event)
        return heapq.heappush(self._open, (event.t + event.dur, self._next, event))

    def _declare(self, event: Event) -> None:
        state = self.state
        if isinstance(event, LoaderEvent):
            state.epochs.enter(event)
        elif isinstance(event, PagingEvent):
            state.pages.enter(event)
        elif isinstance(event, Unit):
            for tier in filter(None, [event.home, *event.also_in]):
                on_gpu = tier in self.run.tiers and self.run.tiers[tier].kind == "gpu"
                self._hold(event.name, tier, Holding(event.bytes, None, True, event.offset if on_gpu else None))
        elif isinstance(event, Slot):
            state.slots.append(event)
        elif isinstance(event, Prompt):
            state.prompt, state.tokens = event.text, []

    def _finish(self, span: Any) -> None:
        state = self.state
        match span.type:
            case "compute":
                state.computes.remove(span)
            case "wait":
                state.waits.remove(span)
            case "copy" | "map":
                state.transfers.remove(span)
                holding = state.held[span.dst].get(span.unit)
                if holding is not None and holding.transfer is span:
                    holding.usable = True
                if span.reason != "place":
                    self._count(span)
            case "step":
                state.steps.remove(span)
                state.steps_done += 1
                if not state.steps and self._at_first_step:
                    moved = state.totals - self._at_first_step
                    summed = state.in_steps + (state.totals - self._at_step)
                    state.in_steps = replace(
                        summed, copied=moved.copied, copied_back=moved.copied_back, mapped=moved.mapped
                    )
                if span.token is not None:
                    state.tokens.append(span.token)
            case "work":
                state.stages.finish(span)
            case _:
                state.pages.enter(span)

    def _count(self, transfer: Transfer) -> None:
        totals, computing = self.state.totals, self.run.compute_tiers
        if transfer.type == "map":
            totals.mapped += transfer.bytes * (transfer.dst in computing)
        elif transfer.dst in computing:
            totals.copied += transfer.bytes
        elif transfer.src in computing:
            totals.copied_back += transfer.bytes

    def _hold(self, unit: str, tier: str, holding: Holding) -> None:
        self._drop(unit, tier)
        self.state.held[tier][unit] = holding
        self.state.used[tier] += holding.bytes
        self.state.peak[tier] = max(self.state.peak[tier], self.state.used[tier])

    def _drop(self, unit: str, tier: str) -> None:
        if holding := self.state.held[tier].pop(unit, None):
            self.state.used[tier] -= holding.bytes


_final_states: weakref.WeakKeyDictionary[Run, State] = weakref.WeakKeyDictionary()


def final_state(run: Run) -> State:
    """Shared, so not to be changed. After an audit it costs nothing, since that has replayed the run already."""
    if run not in _final_states:
        _final_states[run] = Replay(run).at_end()
    return _final_states[run]
