"""The audit's rules for tiers, and the weights that move between them."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from simulator.trace.events import Compute, Event, Evict, File, Module, Slot, Tier, Transfer, Unit, Wait
from simulator.trace.replay import State
from simulator.trace.trace import Run

Problem = tuple[str, str]


def name_problems(run: Run, event: Event, declared: set[tuple[str, str]]) -> Iterator[Problem]:
    units: Iterable[str] = ()
    tiers: Iterable[str] = ()
    match event:
        case Compute():
            units, tiers = event.units, [event.tier]
            yield from _undeclared("module", [event.module], run.modules)
        case Transfer():
            units, tiers = [event.unit], [event.src, event.dst]
        case Evict():
            units, tiers = [event.unit], [event.tier]
        case Wait():
            units = [event.unit]
        case Module():
            units = event.units
        case File():
            units, tiers = event.units, [event.tier]
        case Slot():
            tiers = [event.tier]
        case Unit():
            tiers = filter(None, [event.home, *event.also_in])
    yield from _undeclared("unit", units, run.units)
    yield from _undeclared("tier", tiers, run.tiers)
    if name := getattr(event, "name", None):
        if (event.type, name) in declared:
            yield "declared-twice", f"the {event.type} {name} is declared twice"
        declared.add((event.type, name))


def _undeclared(kind: str, names: Iterable[str], known: Container[str]) -> Iterator[Problem]:
    return (("undeclared", f"the {kind} {name} is never declared") for name in names if name not in known)


def physics_problems(run: Run, event: Any, state: State) -> Iterator[Problem]:
    match event.type:
        case "unit":
            for tier in filter(None, [event.home, *event.also_in]):
                yield from _overrun(run, state, event.name, tier)
        case "copy" | "map":
            if not state.usable(event.unit, event.src):
                yield "source", f"{event.unit} is copied from {event.src}, which does not hold it"
            if event.bytes != (size := run.units[event.unit].bytes):
                yield "size", f"{event.unit} has {size} bytes, but {event.bytes} are copied"
            if event.unit not in state.held[event.dst]:
                yield from _overrun(run, state, event.unit, event.dst)
                yield from _collision(event, state)
            elif event.reason != "writeback":
                yield "already-held", f"{event.unit} is copied to {event.dst}, which already holds it"
        case "compute":
            its_own = [] if event.phase == "use" else run.modules[event.module].units
            for unit in dict.fromkeys([*event.units, *its_own]):
                if not state.usable(unit, event.tier):
                    yield "residency", f"{event.module} runs in {event.tier} without {unit}"
        case "slot":
            yield from _slot_overrun(run.tiers[event.tier], event, state)
        case "evict":
            if event.unit not in state.held[event.tier]:
                yield "not-held", f"{event.unit} is evicted from {event.tier}, which does not hold it"
            elif use := _use_of(event.unit, event.tier, state):
                yield "in-use", f"{event.unit} is evicted from {event.tier} while {use}"


def _overrun(run: Run, state: State, unit: str, tier_name: str) -> Iterator[Problem]:
    tier = run.tiers[tier_name]
    needed = state.used[tier_name] + run.units[unit].bytes
    if tier.capacity is not None and needed > tier.capacity:
        rule = "capacity" if tier.enforced else "over-budget"
        yield rule, f"with {unit}, {tier_name} holds {needed:,} bytes, over its capacity of {tier.capacity:,}"


def _collision(copy: Transfer, state: State) -> Iterator[Problem]:
    for unit, held in state.held[copy.dst].items() if copy.offset is not None else ():
        if held.offset is not None and copy.offset is not None and -copy.bytes < copy.offset - held.offset < held.bytes:
            yield "overlap", f"{copy.unit} is copied over {unit}, which {copy.dst} still holds"


def _slot_overrun(tier: Tier, slot: Slot, state: State) -> Iterator[Problem]:
    taken = sum(each.bytes for each in (slot, *state.slots) if each.tier == tier.name)
    # Where the slot has an address, all before it is taken, and what lies in it is not counted twice.
    staying = (holding.bytes for holding in state.held[tier.name].values() if not holding.passing)
    taken += sum(staying) if slot.offset is None else slot.offset
    if tier.enforced and tier.capacity is not None and taken > tier.capacity:
        yield "capacity", f"with its slot, {tier.name} takes {taken:,} bytes, over its capacity of {tier.capacity:,}"


def _use_of(unit: str, tier: str, state: State) -> str | None:
    for compute in state.computes:
        if compute.tier == tier and unit in compute.units:
            return f"{compute.module} is using it"
    for transfer in state.transfers:
        if transfer.unit == unit and tier in (transfer.src, transfer.dst):
            return "it is being copied"
    return None
