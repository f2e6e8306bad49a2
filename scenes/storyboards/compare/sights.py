"""What is worth pointing out in one pass of an offload run."""

from scenes.storyboards.offload.cast import Cast, units_of
from simulator.trace.events import Compute, Step, Transfer
from simulator.trace.replay import Replay


def overlap(cast: Cast, step: Step) -> tuple[Transfer, Compute] | None:
    """The first large copy within the step that runs beside most of a large layer."""
    computes = cast.major_computes_in(step)
    pairs = (
        (copy, compute)
        for copy in _large_copies(cast, step)
        if copy.reason == "prefetch"
        for compute in computes
        if min(copy.end, compute.end) - max(copy.t, compute.t) > compute.dur / 2
    )
    return next(pairs, None)


def copied_ahead(cast: Cast, step: Step) -> str | None:
    held = Replay(cast.run).at(step.t).held[cast.tiers["gpu"].name]
    units = [
        unit for unit, copy in held.items() if copy.usable and copy.transfer and copy.transfer.reason == "prefetch"
    ]
    return cast.who(units).text if units and not cast.caches else None


def needless_copy(cast: Cast, step: Step, other: Cast, other_step: Step) -> Transfer | None:
    """The first large copy of something that this cache had dropped, and that the other run has kept since last use."""
    if not cast.caches or _needed(cast, step) <= _needed(other, other_step):
        return None
    units = _kept(other, other_step).intersection(_last_uses(cast, step))
    # Runs that cut the model differently give one number to different layers.
    alike = {unit for unit in units if cast.who([unit]).text == other.who([unit]).text}
    return next((copy for copy in _large_copies(cast, step) if copy.unit in alike), None)


def _needed(cast: Cast, step: Step) -> int:
    return cast.bytes_needed[cast.steps.index(step)]


def _copies_in(cast: Cast) -> list[Transfer]:
    return [copy for copy in cast.streams if cast.kind(copy.dst) == "gpu"]


def _large_copies(cast: Cast, step: Step) -> list[Transfer]:
    return [copy for copy in _copies_in(cast) if step.t <= copy.t and copy.end <= step.end and cast.is_major(copy.unit)]


def _last_uses(cast: Cast, before: Step) -> dict[str, int]:
    return {unit: compute.end for compute in cast.computes if compute.end <= before.t for unit in compute.units}


def _kept(cast: Cast, step: Step) -> set[str]:
    """The units that this step uses, with no copy since their last use before it."""
    last_use = _last_uses(cast, step)
    used = units_of(cast.computes_in(step))
    copied = {copy.unit for copy in _copies_in(cast) if last_use.get(copy.unit, 0) <= copy.t < step.end}
    return used.intersection(last_use) - copied
