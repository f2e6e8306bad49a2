"""How the trace's time maps onto the video's."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

MOST_FLASHES_PER_SECOND = 3


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """The part of the trace that a shot plays."""

    start: int = 0
    end: int = 0
    slowdown: float | None = None  # video time over trace time; None while paused
    lapse: bool = False  # too fast to show each event without flashing

    @property
    def seconds(self) -> float:
        return (self.end - self.start) * (self.slowdown or 0) / 1e9

    def time(self, progress: float) -> int:
        return self.start + round((self.end - self.start) * progress)


def round_factor(factor: float, up: bool = False) -> float:
    """Two digits, so that the label on screen is the exact factor. Below 1, it is the inverse that is round."""
    if factor < 1:
        return 1 / round_factor(1 / factor, not up)
    step = 10.0 ** (math.floor(math.log10(factor)) - 1)
    return (math.ceil if up else math.floor)(factor / step) * step


def slowdown_to_fill(seconds: float, nanoseconds: float) -> float:
    return round_factor(seconds * 1e9 / max(1, nanoseconds))


def calm_slowdown(places: Iterable[Sequence[int]]) -> float:
    """The least at which no place flashes too often, given the times at which each lights up. 0 if any will do."""
    gaps = [b - a for times in places for a, b in zip(times, times[MOST_FLASHES_PER_SECOND:], strict=False)]
    return round_factor(1e9 / max(1, min(gaps)), up=True) if gaps else 0
