"""What a time-lapse can show of the passing layers without flashing: which stay put, and where others take turns."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from scenes.storyboards.offload.cast import Cast
from scenes.widgets.offload.floor import Floor
from scenes.widgets.shapes import Box
from simulator.trace.events import Compute, Evict, Transfer

_BRIEFEST_STAY = 1 / 8  # of a time-lapse; layers that came and went any faster would flash


class Lapse:
    def __init__(self, cast: Cast, floor: Floor, start: int, end: int) -> None:
        self._cast, self._floor = cast, floor
        self.transfers = [t for t in (*cast.placements, *cast.streams) if start <= t.t < end]
        self._stays = list(_long_stays(cast, start, end)) if cast.caches else []
        self._landings: dict[str, dict[tuple[str, Box], None]] = {kind: {} for kind in cast.tiers}
        for copy in self.transfers:
            if copy.reason != "place":
                self._landings[cast.kind(copy.dst)][copy.unit, self._landing(copy)] = None

    def kept(self, kind: str, t: int) -> frozenset[str]:
        """The units in the cache at `t` that stay long enough to be shown."""
        return frozenset(copy.unit for copy in self._staying(kind, t))

    def busy(self, kind: str) -> list[Box]:
        """The stretches of a row that copies land in."""
        return joined([box for _, box in self._landings[kind]], 1)

    def uncovered(self, kind: str, t: int | None = None) -> list[Box]:
        """The busy stretches that no kept layer covers at `t`, or ever."""
        boxes = self.busy(kind)
        for kept in (self._landing(copy) for copy in self._staying(kind, t) if copy.offset is not None):
            sides = [side for b in boxes for side in ((b.x, min(b.right, kept.x)), (max(b.x, kept.right), b.right))]
            boxes = [replace(kept, x=left, width=right - left) for left, right in sides if right - left > 1]
        return boxes

    def inlet(self, kind: str, t: int) -> Box | None:
        """Where a stream's arrow ends: at a stretch that is lit throughout if there is one, so that it holds still."""
        stretches = self.uncovered(kind) or self.uncovered(kind, t) or self.busy(kind)
        return max(stretches, key=lambda box: box.width, default=None)

    def landing_in(self, kind: str, box: Box, t: int) -> list[str]:
        """The units that land wholly in `box`, without those that are shown elsewhere in the cache at `t`."""
        kept = self.kept(kind, t)
        inside = (unit for unit, at in self._landings[kind] if at.x > box.x - 0.5 and at.right < box.right + 0.5)
        return [unit for unit in inside if unit not in kept]

    def _staying(self, kind: str, t: int | None) -> list[Transfer]:
        if kind != "gpu":  # No other tier is a cache.
            return []
        return [copy for copy, dropped in self._stays if t is None or copy.end <= t < dropped]

    def _landing(self, copy: Transfer) -> Box:
        kind = self._cast.kind(copy.dst)
        if self._cast.caches and kind == "gpu" and copy.offset is not None:
            return self._floor.at(kind, copy.offset, copy.bytes)
        tier = self._cast.tiers[kind]
        # A slot may be sized for a layer that never comes.
        filled = min(tier.slot_bytes, tier.peak_bytes - tier.placed_bytes)
        return self._floor.slot(kind, max(filled, self._cast.size(copy.unit)))


def _long_stays(cast: Cast, start: int, end: int) -> Iterator[tuple[Transfer, int]]:
    """Copies that the cache keeps from one pass into another, each with the time at which it is dropped."""
    fast, starts = cast.tiers["gpu"].name, [step.t for step in cast.steps]
    held: dict[str, tuple[Transfer, set[int]]] = {}
    for event in takewhile(lambda event: event.t <= end, cast.run.events):
        if isinstance(event, Transfer) and event.dst == fast:
            held[event.unit] = event, set()
        elif isinstance(event, Compute):
            for unit in held.keys() & event.units:
                held[unit][1].add(bisect_right(starts, event.t))
        elif isinstance(event, Evict) and event.tier == fast and event.unit in held:
            copy, passes = held.pop(event.unit)
            if len(passes) > 1 and event.t - max(start, copy.end) >= _BRIEFEST_STAY * (end - start):
                yield copy, event.t
    # These appear once and never leave, so they cannot flash.
    last = max([start, *(t for t in starts if t < end)])
    yield from ((copy, end + 1) for copy, _ in held.values() if copy.end <= last)


def around(boxes: list[Box]) -> Box:
    left = min(box.x for box in boxes)
    return replace(boxes[0], x=left, width=max(box.right for box in boxes) - left)


def joined(boxes: list[Box], within: float) -> list[Box]:
    """The boxes, with those less than `within` pixels apart made one."""
    stretches: list[Box] = []
    for box in sorted(boxes, key=lambda box: box.x):
        if stretches and box.x - stretches[-1].right < within:
            stretches[-1] = around([stretches[-1], box])
        else:
            stretches.append(box)
    return stretches
