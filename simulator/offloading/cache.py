"""The eviction policies: who leaves the GPU's shared room, and where a newcomer goes. Pure, over names and sizes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

Group = tuple[str, ...]


class Order:
    """Predicts that the layers will run as they did in the last pass, and at first as the model declares them.

    An encoder's units, in `encoding`, are expected in the pass that opens a text, and not in the next.
    """

    def __init__(self, declared: Iterable[Group], encoding: frozenset[str] = frozenset()) -> None:
        self._expected = self._opening = [group for group in declared if group]
        self._encoding = encoding
        self._seen: list[Group] = []
        self._next = 0
        self._is_opening = self._decoding_follows = False

    def begin_text(self, decoding_follows: bool) -> None:
        """The next pass is expected to go as the one that opened the last text."""
        self._expected, self._seen, self._next = self._opening, [], 0
        self._is_opening, self._decoding_follows = True, decoding_follows

    def see(self, group: Group) -> None:
        self._seen.append(group)
        ahead = chain(range(self._next, len(self._expected)), range(self._next))
        self._next = next((index + 1 for index in ahead if self._expected[index] == group), self._next)

    def end_pass(self, complete: bool = True) -> None:
        if complete:
            self._expected = self._a_pass_later(self._seen) if self._seen else self._decoding(self._expected)
            self._opening = self._seen if self._is_opening else self._opening
        self._seen, self._next, self._is_opening, self._decoding_follows = [], 0, False, False

    def rest_of_pass(self) -> list[Group]:
        return self._expected[self._next :]

    def with_next_pass(self) -> list[Group]:
        return [*self.rest_of_pass(), *self._a_pass_later([*self._seen, *self.rest_of_pass()])]

    def _a_pass_later(self, groups: list[Group]) -> list[Group]:
        return self._decoding(groups) if self._decoding_follows else groups

    def _decoding(self, groups: list[Group]) -> list[Group]:
        return [group for group in groups if self._encoding.isdisjoint(group)]


class Admission(NamedTuple):
    evicted: list[str]
    offsets: dict[str, int]  # of the units that have to be copied in


class Cache:
    def __init__(self, policy: str, sizes: Mapping[str, int], room: int, order: Order) -> None:
        self.offsets: dict[str, int] = {}  # least recently used first
        self._policy, self._sizes, self._room, self._order = policy, sizes, room, order

    def touch(self, units: Iterable[str]) -> None:
        for unit in units:
            self.offsets[unit] = self.offsets.pop(unit)

    def admit(self, group: Sequence[str], protected: Collection[str], repack: bool = False) -> Admission | None:
        """Evicts in the policy's order until each unit finds a gap. None, with nothing changed, if that cannot be.

        With `repack`, the group's own units may be moved too, where they stand in each other's way.
        """
        held, evicted, placed = dict(self.offsets), [], {}
        if repack:
            evicted = [unit for unit in held if unit not in protected]
            held = {unit: offset for unit, offset in held.items() if unit in protected}
        victims = None
        for unit in [unit for unit in group if unit not in held]:
            while (offset := self._gap(held, self._sizes[unit])) is None:
                if victims is None:
                    victims = self._last_to_first([u for u in held if u not in protected and u not in group])
                if not victims:
                    return None
                evicted.append(victims.pop())
                del held[evicted[-1]]
            held[unit] = placed[unit] = offset
        self.offsets = held
        return Admission(evicted, placed)

    def _last_to_first(self, candidates: list[str]) -> list[str]:
        if self._policy != "farthest":
            return candidates[::-1]
        future = self._order.with_next_pass()
        next_use = {unit: index for index, group in reversed(list(enumerate(future))) for unit in group}
        return sorted(candidates, key=lambda unit: next_use.get(unit, len(future)))

    def _gap(self, held: Mapping[str, int], size: int) -> int | None:
        """The start of the smallest gap that is large enough."""
        gaps, start = [], 0
        for offset, length in (*sorted((offset, self._sizes[unit]) for unit, offset in held.items()), (self._room, 0)):
            if offset - start >= size:
                gaps.append((offset - start, start))
            start = offset + length
        return min(gaps)[1] if gaps else None
