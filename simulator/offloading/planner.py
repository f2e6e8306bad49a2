"""Which units live in which tier, and how much room is left for the others. Pure functions over sizes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from simulator.errors import InputError
from simulator.trace.quantities import format_at_least, format_bytes

POLICIES = ("static", "lru", "farthest")
_WORTH_THE_OVERLAP = 1.5  # times the bytes. Overlap can at best halve a pass's time.


@dataclass(frozen=True)
class Demand:
    """What a model asks of memory."""

    sizes: Mapping[str, int]  # bytes of each unit, in model order
    groups: Sequence[Sequence[str]]  # the units that each layer needs at once
    # Units of layers that run other layers. They stay on the GPU if they can, and are loaded for each use if not.
    enclosing: Collection[str] = ()
    encoding: Collection[str] = ()  # units that `generate` needs in its first pass only

    @property
    def total(self) -> int:
        return sum(self.sizes.values())

    @property
    def uses(self) -> Counter[str]:
        return Counter(unit for group in self.groups for unit in group)

    def bytes_of(self, units: Collection[str]) -> int:
        return sum(self.sizes[unit] for unit in units)

    def without_enclosing(self) -> "Demand":
        return replace(self, groups=[*self.groups, *([u] for u in self.sizes if u in self.enclosing)], enclosing=())


@dataclass(frozen=True)
class Plan:
    policy: str
    prefetch: int
    gpu_budget: int
    cpu_budget: int | None
    on_gpu: Sequence[str]  # for good
    on_cpu: Sequence[str]
    gpu_slot: int  # the room that all other units pass through; under lru and farthest, they stay until evicted
    cpu_slot: int
    preloaded: Sequence[str] = ()  # what that room holds at the start
    room_ahead: int = 0  # for how many of the largest layers the room suffices, beside the one that runs


def smallest_gpu_budget(demand: Demand) -> int:
    return _smallest(demand.without_enclosing())


def default_budgets(demand: Demand) -> tuple[int, int]:
    """About half and a quarter of the model, so that it spills to both lower tiers."""
    return max(_rounded(demand.total // 2), smallest_gpu_budget(demand)), _rounded(demand.total // 4)


def with_room_for_shared(demand: Demand, gpu: int) -> int:
    """A shared table that takes turns is copied for each use, which can be more than the whole model in each pass.

    The second slot is for prefetch. It is there without it too, so that two runs compare on one budget.
    """
    shared = {unit for unit, uses in demand.uses.items() if uses > 1}
    kept = shared.union(demand.enclosing)
    size, slot = demand.bytes_of(kept), _slot_for(demand, kept)
    if demand.bytes_of(shared) < slot or size + slot <= gpu:
        return gpu
    return next((size + slots * slot for slots in (2, 1) if size + slots * slot < demand.total), gpu)


def require_workable(demand: Demand, gpu: int) -> None:
    if gpu < (smallest := smallest_gpu_budget(demand)):
        given = f"{gpu} bytes" if format_bytes(gpu) == format_bytes(smallest) else format_bytes(gpu)
        raise InputError(
            f"A GPU budget of {given} is too small: a layer's weights must be on the GPU all at once. "
            f"The smallest that works is {format_at_least(smallest)} ({smallest} bytes)."
        )


def make_plan(demand: Demand, gpu: int, cpu: int, policy: str = "static", prefetch: int = 0) -> Plan:
    require_workable(demand, gpu)
    largest = _slot_for(demand, set(demand.enclosing))
    if (_smallest(demand) if policy == "static" else demand.bytes_of(demand.enclosing) + largest) > gpu:
        demand = demand.without_enclosing()
    preloaded: list[str] = []
    if policy == "static" or gpu >= demand.total:
        on_gpu, gpu_slot, slots = _fill_with_slots_worth_having(demand, gpu, prefetch)
        on_gpu = _spread(demand, on_gpu) if prefetch else on_gpu
    else:
        on_gpu = [unit for unit in demand.sizes if unit in demand.enclosing]
        room = gpu_slot = gpu - demand.bytes_of(on_gpu)
        for unit in (unit for unit in demand.sizes if unit not in demand.enclosing):
            if (room := room - demand.sizes[unit]) >= 0:
                preloaded.append(unit)
        # An encoder lies next to the free room, so that it leaves one gap behind and not two.
        preloaded.sort(key=lambda unit: unit in demand.encoding)
        slots = gpu_slot // _slot_for(demand, set(on_gpu))
    # A unit larger than the whole CPU budget can be neither kept nor staged: it goes straight from its file.
    rest = {unit: size for unit, size in demand.sizes.items() if unit not in on_gpu and size <= cpu}
    rest = dict(sorted(rest.items(), key=lambda item: item[0] in preloaded))
    singly = [[unit] for group in demand.groups for unit in group if unit in rest]
    on_cpu, cpu_slot = _fill(Demand(rest, singly, encoding=demand.encoding), cpu)
    return Plan(
        policy,
        prefetch,
        gpu,
        cpu,
        on_gpu,
        on_cpu,
        gpu_slot,
        cpu_slot,
        preloaded,
        min(prefetch, slots - 1) if gpu_slot else prefetch,
    )


def all_in_cpu(plan: Plan, demand: Demand, cpu: int | None) -> Plan:
    """For a model that has no checkpoint to fall back on."""
    return replace(plan, cpu_budget=cpu, on_cpu=list(demand.sizes), cpu_slot=0)


def reasons(demand: Demand, plan: Plan) -> dict[str, tuple[str, str]]:
    """Each unit's tier, and why it is there."""
    uses, kept, on_cpu, preloaded = demand.uses, set(plan.on_gpu), set(plan.on_cpu), set(plan.preloaded)
    found = {}
    for unit, size in demand.sizes.items():
        if unit not in kept:
            why = "cached at the start, until evicted" if unit in preloaded else "no room on the GPU"
            if plan.policy != "static" and unit not in preloaded:
                why = "cached on the GPU when needed"
            elif plan.policy == "static" and unit in demand.encoding:
                why += ", where an encoder has the last claim"
            how = "read through the CPU slot" if size <= plan.cpu_slot else "read straight from the file"
            found[unit] = ("cpu", why) if unit in on_cpu else ("disk", f"{why}; {how}")
        elif not plan.gpu_slot:
            found[unit] = "gpu", "the whole model fits"
        elif unit in demand.enclosing:
            found[unit] = "gpu", "in use while the layers inside it run"
        elif uses[unit] > 1:
            found[unit] = "gpu", f"shared by {uses[unit]} layers"
        else:
            found[unit] = "gpu", "larger than the slot" if size > plan.gpu_slot else "fits beside the slot"
    return found


def _fill_with_slots_worth_having(demand: Demand, gpu: int, prefetch: int) -> tuple[list[str], int, int]:
    """As `_fill`, with the count of slots: all that prefetch can use, unless they cost far more than their own size."""

    def copied(kept: list[str]) -> int:
        spared = {*kept, *demand.encoding}
        return demand.bytes_of([unit for group in demand.groups for unit in group if unit not in spared])

    kept_with_one, slot = _fill(demand, gpu)
    least = copied(kept_with_one)
    for slots in range(min(prefetch, len(demand.groups)) + 1, 1, -1):
        if _smallest(demand, slots) <= gpu:
            kept, room = _fill(demand, gpu, slots)
            if copied(kept) <= max(_WORTH_THE_OVERLAP * least, least + 2 * (slots - 1) * slot):
                return kept, room, slots
    return kept_with_one, slot, 1


def _smallest(demand: Demand, slots: int = 1) -> int:
    return min(demand.bytes_of(kept) + slot for kept, slot in _choices(demand, slots))


def _fill(demand: Demand, budget: int, slots: int = 1) -> tuple[list[str], int]:
    """The units to keep in a tier, and the slots for the others, that leave the least to copy in each pass."""
    uses = demand.uses
    # A shared unit would be copied for each layer that uses it, so it has first claim. An encoder's has the last.
    by_claim = sorted(demand.sizes, key=lambda unit: (unit in demand.encoding, -uses[unit]))
    options = []
    for kept, slot in _choices(demand, slots):
        room = budget - slot - demand.bytes_of(kept)
        if room < 0:
            continue
        for unit in by_claim:
            if unit not in kept and demand.sizes[unit] <= room:
                kept.add(unit)
                room -= demand.sizes[unit]
        options.append(kept)

    def saved(kept: Collection[str]) -> int:
        return sum(demand.sizes[unit] * max(1, uses[unit]) for unit in kept)

    best = max(options, key=lambda kept: (saved(kept.difference(demand.encoding)), saved(kept)))
    return [unit for unit in by_claim if unit in best], slots * _slot_for(demand, best)


def _spread(demand: Demand, kept: list[str]) -> list[str]:
    """Among like layers, keeps evenly spaced ones: while a stretch of kept layers runs, the link would soon idle."""
    alone = {group[0] for group in demand.groups if len(group) == 1 and group[0] not in demand.enclosing}
    uses, swaps = demand.uses, dict[str, str]()
    for _, alike in groupby(
        demand.sizes,
        key=lambda unit: (demand.sizes[unit], unit in demand.encoding) if unit in alone and uses[unit] == 1 else unit,
    ):
        run = list(alike)
        chosen = [unit for unit in run if unit in kept]
        swaps |= {
            unit: run[(index + 1) * len(run) // (len(chosen) + 1)]
            for index, unit in enumerate(chosen)
            if len(chosen) < len(run)
        }
    return [swaps.get(unit, unit) for unit in kept]


def _choices(demand: Demand, slots: int) -> list[tuple[set[str], int]]:
    """For each slot size worth trying, the units that it forces the tier to keep, and the room for all slots."""
    needs = {demand.bytes_of(set(group).difference(demand.enclosing)) for group in demand.groups}
    choices = []
    for limit in sorted({0, *needs, *demand.sizes.values()}):
        kept = set(demand.enclosing)
        for group in demand.groups:
            passing = sorted((unit for unit in group if unit not in kept), key=demand.sizes.__getitem__)
            while demand.bytes_of(passing) > limit:
                kept.add(passing.pop())
        choices.append((kept, slots * _slot_for(demand, kept)))
    return choices


def _slot_for(demand: Demand, kept: set[str]) -> int:
    return max((demand.bytes_of(set(group) - kept) for group in demand.groups), default=0)


def _rounded(size: int) -> int:
    return round(size, 2 - len(str(size)))
