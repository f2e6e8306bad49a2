"""A pass as the turns of its streamed layers."""

from dataclasses import dataclass

from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.naming import Layer
from simulator.trace.events import Compute, Evict, Step, Transfer


@dataclass(frozen=True)
class Visit:
    """One streamed layer's turn: its copies, its compute, and the eviction after it."""

    layer: Layer
    transfers: list[Transfer]
    compute: Compute
    end: int

    @property
    def start(self) -> int:
        return self.transfers[0].t

    @property
    def largest(self) -> int:
        return max(transfer.bytes for transfer in self.transfers)


def visits_in(cast: Cast, step: Step) -> list[Visit]:
    layers = {layer.name: layer for layer in cast.layers}
    visits: list[Visit] = []
    arrived: list[Transfer] = []
    evictions = [event for event in cast.run.select(Evict) if step.t <= event.t <= step.end]
    for event in cast.run.events:
        if event.t > step.end:
            break
        if event.t >= step.t and isinstance(event, Transfer):
            arrived.append(event)
        elif isinstance(event, Compute) and (own := [t for t in arrived if t.unit in event.units]):
            arrived = [transfer for transfer in arrived if transfer not in own]
            drops = (
                next((e.t for e in evictions if (e.unit, e.tier) == (t.unit, event.tier) and e.t >= event.end), 0)
                for t in own
            )
            # In a cache, a copy outstays its turn. So does one that was loaded for a single operation.
            stays = cast.caches or event.phase == "use"
            visits.append(Visit(layers[event.module], own, event, event.end + 1 if stays else max(event.end, *drops)))
    return visits


def onsets_in(visits: list[Visit]) -> list[list[int]]:
    """The times at which a place lights up: for the computes, and for each address that copies land at."""
    landings: dict[tuple[str, int | None], list[int]] = {}
    for transfer in sorted((transfer for visit in visits for transfer in visit.transfers), key=lambda t: t.t):
        landings.setdefault((transfer.dst, transfer.offset), []).append(transfer.t)
    return [[visit.compute.t for visit in visits], *landings.values()]


def route_of(cast: Cast, visit: Visit) -> list[str]:
    """The kinds of tier that the visit's largest unit comes from, in order."""
    unit = max(visit.transfers, key=lambda transfer: transfer.bytes).unit
    return [cast.kind(transfer.src) for transfer in visit.transfers if transfer.unit == unit]
