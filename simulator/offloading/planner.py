"""The static policy: which units live in which tier, and how large the slots are. Pure functions over sizes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from simulator.errors import InputError
from simulator.trace.quantities import format_at_least, format_bytes


@dataclass(frozen=True)
class Demand:
    """What a model asks of memory."""

    sizes: Mapping[str, int]  # bytes of each unit, in model order
    groups: Sequence[Sequence[str]]  # the units that each layer needs at once
    pinned: Collection[str] = ()  # units in use while other layers run, so never in the slot

    @property
    def total(self) -> int:
        return sum(self.sizes.values())

    def bytes_of(self, units: Collection[str]) -> int:
        return sum(self.sizes[unit] for unit in units)


@dataclass(frozen=True)
class Plan:
    gpu_budget: int
    cpu_budget: int
    on_gpu: Sequence[str]
    on_cpu: Sequence[str]
    gpu_slot: int
    cpu_slot: int


def smallest_gpu_budget(demand: Demand) -> int:
    return min(demand.bytes_of(kept) + slot for kept, slot in _choices(demand))


def default_budgets(demand: Demand) -> tuple[int, int]:
    """About half and a quarter of the model, so that it spills to both lower tiers."""
    return max(_rounded(demand.total // 2), smallest_gpu_budget(demand)), _rounded(demand.total // 4)


def plan_static(demand: Demand, gpu: int, cpu: int) -> Plan:
    if gpu < (smallest := smallest_gpu_budget(demand)):
        raise InputError(
            f"A GPU budget of {format_bytes(gpu)} is too small: a layer's weights must be on the GPU all at once. "
            f"The smallest that works is {format_at_least(smallest)} ({smallest} bytes)."
        )
    on_gpu, gpu_slot = _fill(demand, gpu)
    # A unit larger than the whole CPU budget can be neither kept nor staged: it goes straight from its file.
    rest = {unit: size for unit, size in demand.sizes.items() if unit not in on_gpu and size <= cpu}
    uses = [[unit] for group in demand.groups for unit in group if unit in rest]
    on_cpu, cpu_slot = _fill(Demand(rest, uses), cpu)
    return Plan(gpu, cpu, on_gpu, on_cpu, gpu_slot, cpu_slot)


def _fill(demand: Demand, budget: int) -> tuple[list[str], int]:
    """The units to keep in a tier, and the slot for the others, that leave the least to copy in each pass."""
    uses = Counter(unit for group in demand.groups for unit in group)
    # A shared unit would be copied once for each layer that uses it, so it has first claim.
    by_claim = sorted(demand.sizes, key=lambda unit: -uses[unit])
    options = []
    for kept, slot in _choices(demand):
        room = budget - slot - demand.bytes_of(kept)
        if room < 0:
            continue
        for unit in by_claim:
            if unit not in kept and demand.sizes[unit] <= room:
                kept.add(unit)
                room -= demand.sizes[unit]
        options.append(kept)
    best = max(options, key=lambda kept: sum(demand.sizes[unit] * uses[unit] for unit in kept))
    return [unit for unit in by_claim if unit in best], _slot_for(demand, best)


def _choices(demand: Demand) -> list[tuple[set[str], int]]:
    """For each slot size worth trying, the units that it forces the tier to keep."""
    needs = {demand.bytes_of(set(group).difference(demand.pinned)) for group in demand.groups}
    choices = []
    for limit in sorted({0, *needs, *demand.sizes.values()}):
        kept = set(demand.pinned)
        for group in demand.groups:
            passing = sorted((unit for unit in group if unit not in kept), key=demand.sizes.__getitem__)
            while demand.bytes_of(passing) > limit:
                kept.add(passing.pop())
        choices.append((kept, _slot_for(demand, kept)))
    return choices


def _slot_for(demand: Demand, kept: set[str]) -> int:
    return max((demand.bytes_of(set(group) - kept) for group in demand.groups), default=0)


def _rounded(size: int) -> int:
    return round(size, 2 - len(str(size)))
