"""What the captions say of a cache. A policy only predicts, so each claim is checked against what then happened."""

from dataclasses import replace
from math import inf

from scenes.storyboards.offload.cast import Cast, units_of
from scenes.storyboards.words import sentence
from simulator.trace.events import Evict
from simulator.trace.replay import Replay

_CLEARLY_MORE = 1.2


def making_room(cast: Cast, evictions: list[Evict]) -> str:
    victims, now = {eviction.unit for eviction in evictions}, evictions[0].t
    who = cast.who(victims, every_one=True)
    if list(victims) == cast.shared:
        who = replace(who, text="the shared block", plural=False)
    they, their = who.verb("it", "they"), who.verb("its", "their")
    next_use = {unit: compute.t for compute in reversed(cast.computes) if compute.t >= now for unit in compute.units}
    spared = Replay(cast.run).at(now - 1).held[evictions[0].tier].keys() - victims
    latest = [compute for compute in cast.computes if compute.end <= now][-len(victims) :]
    if cast.policy == "lru":
        why = "unused for the longest"
    elif victims <= cast.first_pass_only - next_use.keys():
        why = "no longer needed"
    elif any(next_use.get(unit, inf) > next_use.get(victim, inf) for unit in spared for victim in victims):
        why = f"the policy guesses that {their} next turn is farthest off"
    elif victims <= units_of(latest):
        why = f"{they} just ran, so {their} next turn is farthest off"
    else:
        why = f"{their} next turn is farthest off"
    return f"To make room, {who} {who.verb('is', 'are')} dropped: {why}. Nothing travels back."


def between_passes(cast: Cast, amount: str) -> str:
    noun, alike = cast.summary.step_noun, len(set(cast.bytes_needed[1:])) == 1
    cost = f"every later {noun} copies {amount}" if alike else f"a later {noun} copies {amount} on average"
    kept = {unit for index in range(1, len(cast.steps)) for unit in _found_in_place(cast, index)}
    fixed = cast.tiers["gpu"].units  # They lie beside the cache, which has no part in keeping them.
    if any(map(cast.is_major, kept.difference(fixed))):
        return f"The cache keeps some layers for their next turn. {sentence(cost)}."
    if any(_serves_twice(cast, unit) for unit in cast.shared if cast.is_major(unit)):
        return f"Only shared {'or small ' * bool(kept)}weights last from one use to the next, so {cost}."
    which = f"{'large ' * bool(kept)}layer{' in the cache' * any(map(cast.is_major, fixed))}"
    return f"Each {which} is dropped before its next turn, so {cost}."


def had_head_start(cast: Cast) -> bool:
    """Whether what the first pass found in the cache explains why it copied much less than any other."""
    first, *later = cast.bytes_needed
    placed = _found_in_place(cast, 0).intersection(placement.unit for placement in cast.placements)
    saved = sum(map(cast.size, placed))
    return _CLEARLY_MORE * first < min(later) <= first + saved


def _serves_twice(cast: Cast, unit: str) -> bool:
    """Whether some later pass ran more of the unit's layers than it made copies of the unit."""
    return any(
        len({compute.module for compute in cast.computes_in(step) if unit in compute.units}) * cast.size(unit)
        > brought[unit]
        for step, brought in zip(cast.steps[1:], cast.brought_in[1:], strict=True)
    )


def _found_in_place(cast: Cast, index: int) -> set[str]:
    """The units that a pass used, and for which it needed no copy."""
    return units_of(cast.computes_in(cast.steps[index])) - cast.brought_in[index].keys()
