"""What a time-lapse can show of the passing layers without flashing: which stay put, and where others take turns."""

import functools
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from scenes.storyboards.offload.cast import Cast
from scenes.widgets.offload.floor import Floor
from scenes.widgets.shapes import Box
from scenes.widgets.theme import LEFT
from simulator.trace.events import Compute, Evict, Transfer

_BRIEFEST_STAY = 1 / 8  # of a time-lapse; layers that came and went any faster would flash


class Lapse:
    def __init__(self, cast: Cast, floor: Floor, start: int, end: int) -> None:
        self._cast, self._floor = cast, floor
        self.transfers = [t for t in (*cast.placements, *cast.streams) if start <= t.t < end]
        self.busy, self._uncovered = functools.cache(self._busy), functools.cache(self._uncovered_by)
        self._kept = list(_long_stays(cast, start, end)) if cast.caches else []

    def kept(self, t: int) -> frozenset[str]:
        """The units in the cache at `t` that stay long enough to be shown."""
        return frozenset(copy.unit for copy, dropped in self._kept if copy.end <= t < dropped)

    def _busy(self, kind: str) -> list[Box]:
        """The stretches of a row that copies land in."""
        return joined([self._landing(kind, copy) for copy in self._into(kind)], 1)

    def turns(self, kind: str, t: int | None = None) -> list[tuple[Box, list[str]]]:
        """The busy stretches that no kept layer covers at `t`, or ever, each with the units that land in it."""
        stays = [index for index, (copy, dropped) in enumerate(self._kept) if t is None or copy.end <= t < dropped]
        return self._uncovered(kind, tuple(stays) if kind == "gpu" else ())

    def _uncovered_by(self, kind: str, stays: tuple[int, ...]) -> list[tuple[Box, list[str]]]:
        boxes, copies = self.busy(kind), [self._kept[index][0] for index in stays]
        for kept in (self._landing(kind, copy) for copy in copies if copy.offset is not None):
            sides = [side for b in boxes for side in ((b.x, min(b.right, kept.x)), (max(b.x, kept.right), b.right))]
            boxes = [replace(kept, x=left, width=right - left) for left, right in sides if right - left > 1]
        landings = dict.fromkeys((copy.unit, self._landing(kind, copy)) for copy in self._into(kind))
        return [
            (box, [unit for unit, at in landings if min(at.right, box.right) - max(at.x, box.x) > 0.5]) for box in boxes
        ]

    def _into(self, kind: str) -> list[Transfer]:
        return [t for t in self.transfers if t.reason != "place" and self._cast.kind(t.dst) == kind]

    def _landing(self, kind: str, copy: Transfer) -> Box:
        slot = self._floor.slot(kind, max(self._cast.tiers[kind].slot_bytes, self._cast.size(copy.unit)))
        if not self._cast.caches or kind != "gpu" or copy.offset is None:
            return slot
        return replace(slot, x=LEFT + copy.offset * self._floor.scale, width=copy.bytes * self._floor.scale)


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
    last = max((t for t in starts if t < end), default=start)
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
