"""What is worth pointing out in one pass of an offload run."""

from scenes.storyboards.offload.cast import Cast
from simulator.trace.events import Compute, Step, Transfer
from simulator.trace.replay import Replay


def overlap(cast: Cast, step: Step) -> tuple[Transfer, Compute] | None:
    """The first large copy within the step that runs beside most of a large layer."""
    computes = [c for c in cast.computes if step.t <= c.t < step.end and any(map(cast.is_major, c.units))]
    pairs = (
        (copy, compute)
        for copy in cast.streams
        if step.t <= copy.t and copy.end <= step.end and copy.reason == "prefetch" and cast.is_major(copy.unit)
        for compute in computes
        if cast.kind(copy.dst) == "gpu" and min(copy.end, compute.end) - max(copy.t, compute.t) > compute.dur / 2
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
    kept, used = _kept(other, other_step), {unit for c in cast.computes if c.end <= step.t for unit in c.units}
    copies = (copy for copy in _copies_in(cast) if step.t <= copy.t and copy.end <= step.end)
    return next((copy for copy in copies if copy.unit in kept & used and cast.is_major(copy.unit)), None)


def _needed(cast: Cast, step: Step) -> int:
    return cast.bytes_needed[cast.steps.index(step)]


def _copies_in(cast: Cast) -> list[Transfer]:
    return [copy for copy in cast.streams if cast.kind(copy.dst) == "gpu"]


def _kept(cast: Cast, step: Step) -> set[str]:
    """The units that this step uses, with no copy since their last use before it."""
    last_use = {unit: compute.end for compute in cast.computes if compute.end <= step.t for unit in compute.units}
    used = {unit for compute in cast.computes if step.t <= compute.t < step.end for unit in compute.units}
    copied = {copy.unit for copy in _copies_in(cast) if last_use.get(copy.unit, 0) <= copy.t < step.end}
    return used.intersection(last_use) - copied
