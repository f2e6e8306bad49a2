"""The figures of an offload run, for `inspect` and for the lesson's verdict."""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass

from simulator.trace.events import Compute, Step, Transfer
from simulator.trace.quantities import format_bytes, format_time, printable
from simulator.trace.replay import Replay, Totals, final_state
from simulator.trace.trace import Run

FASTEST_FIRST = ("gpu", "cpu", "disk")
# A first pass is slow if it lifts the average this far above that of the later ones.
_SWAYED = 1.25


@dataclass(frozen=True)
class TierSummary:
    name: str
    kind: str
    capacity: int | None
    emulated: bool
    units: list[str]  # those that live here and in no faster tier
    placed_bytes: int
    slot_bytes: int
    peak_bytes: int


@dataclass(frozen=True)
class OffloadSummary:
    model_bytes: int
    tiers: list[TierSummary]  # fastest first
    steps: int
    totals: Totals  # over the complete steps
    prompt: str
    tokens: list[str]
    step_noun: str  # "token" if every pass made one
    later: Totals  # over the steps after the first
    loaded_outside: int  # bytes, before the first complete step or after the last

    def per_step(self, total: int) -> float:
        return total / self.steps if self.steps else 0.0

    @property
    def later_time(self) -> float:
        """Nanoseconds of an average pass after the first, or of the only one."""
        return self.later.stepping / (self.steps - 1) if self.steps > 1 else self.totals.stepping

    @property
    def starts_slowly(self) -> bool:
        """The first pass reads the prompt and warms up the kernels, which can swamp the averages of a short run."""
        return self.per_step(self.totals.stepping) > _SWAYED * self.later_time

    @property
    def first_against_later(self) -> str:
        first, later = format_time(self.totals.stepping - self.later.stepping), format_time(self.later_time)
        return f"The first {self.step_noun} took {first}, and {self.of_later_passes(later)}."

    def of_later_passes(self, amount: str) -> str:
        return f"the second {amount}" if self.steps == 2 else f"the later ones {amount} on average"


def summarise_offload(run: Run) -> OffloadSummary:
    state, steps = final_state(run), run.select(Step)
    homeless = dict.fromkeys(run.units)
    tiers = []
    for tier in sorted(run.tiers.values(), key=lambda tier: FASTEST_FIRST.index(tier.kind)):
        residents = set(state.residents(tier.name))
        units = [unit for unit in homeless if unit in residents]
        for unit in units:
            del homeless[unit]
        tiers.append(
            TierSummary(
                name=tier.name,
                kind=tier.kind,
                capacity=tier.capacity,
                emulated=tier.emulated,
                units=units,
                placed_bytes=sum(run.units[unit].bytes for unit in units),
                slot_bytes=sum(slot.bytes for slot in state.slots if slot.tier == tier.name),
                peak_bytes=state.peak[tier.name],
            )
        )
    model_bytes = sum(unit.bytes for unit in run.units.values())
    # A run that was stopped may not have got to naming its last token.
    named = steps if run.status == "ok" else steps[:-1]
    noun = "token" if state.tokens and all(step.token is not None for step in named) else "pass"
    later = state.in_steps - Replay(run).between(steps[0].t, steps[0].end) if len(steps) > 1 else Totals()
    totals, outside = state.in_steps, state.totals.loaded - state.in_steps.loaded
    return OffloadSummary(model_bytes, tiers, len(steps), totals, state.prompt, state.tokens, noun, later, outside)


def computes_during(step: Step, computes: list[Compute]) -> list[Compute]:
    """Those that begin within the step. `computes` must be in time order."""
    first, last = (bisect_left(computes, t, key=lambda compute: compute.t) for t in (step.t, step.end))
    return computes[first:last]


def brought_in_for_each_pass(run: Run, tier: str) -> list[Counter[str]]:
    """Each pass's bytes, by unit. Copies made ahead cross the passes' edges, so they count where they are used."""
    steps = run.select(Step)
    starts = [step.t for step in steps]
    needed, waiting = [Counter[str]() for _ in starts], dict[str, int]()
    for event in run.events:
        if isinstance(event, Transfer) and event.dst == tier and event.reason != "place":
            waiting[event.unit] = event.bytes
        elif isinstance(event, Compute):
            arrived = {unit: waiting.pop(unit) for unit in event.units if unit in waiting}
            if (index := bisect_right(starts, event.t) - 1) >= 0 and event.t < steps[index].end:
                needed[index].update(arrived)
    return needed


def prefetched_in_vain(run: Run, tier: str) -> int:
    """Bytes that were copied ahead and never used, as for a token that did not come."""
    unused, waiting = 0, dict[str, int]()
    for event in run.events:
        if isinstance(event, Transfer) and event.dst == tier:
            unused += waiting.get(event.unit, 0)
            waiting[event.unit] = event.bytes * (event.reason == "prefetch")
        elif isinstance(event, Compute):
            waiting |= dict.fromkeys(event.units, 0)
    return unused + sum(waiting.values())


def is_emulated(run: Run) -> bool:
    return any(tier.emulated for tier in run.tiers.values())


def run_conditions(run: Run) -> list[str]:
    """What a run's times must never be shown without."""
    conditions = ["GPU emulated in RAM" if is_emulated(run) else printable(run.setting("device", str) or "", 28)]
    conditions += ["no process group"] * (run.rank_count > 1 and run.settings.get("backend", "") is None)
    if run.engine == "accelerate":
        conditions.insert(0, "Accelerate")
    if link := run.setting("link", int):
        conditions.append(f"link paced to {format_bytes(link)}/s")
    return list(filter(None, conditions))
