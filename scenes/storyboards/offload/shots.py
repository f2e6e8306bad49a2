"""What one beat of the offload lesson shows: which parts, and which stretch of the trace."""

from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any

from scenes.storyboards.beats import Beat
from scenes.storyboards.clock import Stretch, slowdown_to_fill

MOST_SUMS = 40  # in a chart that adds up times; any more would be too narrow to read


def steps_per_sum(steps: int) -> int:
    return -(-steps // MOST_SUMS)


class Part(Flag):
    NOTHING = 0
    MODEL_BAR = auto()
    GPU_BAR = auto()
    SKELETON = auto()
    STRIP = auto()
    CROSSES = auto()
    LINKS = auto()
    DISK = auto()
    CPU = auto()
    GPU = auto()
    TEXT = auto()
    TIMELINE = auto()
    COUNTERS = auto()
    FIGURES = auto()
    TIME_SPLIT = auto()


@dataclass(frozen=True)
class Shot(Stretch):
    parts: Part
    dimmed: Part = Part.NOTHING
    spotlight: frozenset[str] = frozenset()  # the units that the caption speaks of
    spotlit_slot: str | None = None  # the tier whose slot it speaks of
    brackets_encoder: bool = False
    without_first: bool = False  # the split of the time leaves a slow first pass out
    axis: tuple[int, int] = (0, 1)  # the stretch of the trace that the timeline covers
    lingering: float = 0.25  # seconds over which an evicted copy fades


@dataclass
class Script:
    """Adds beats one after another, so that the trace's clock never jumps by accident."""

    now: int
    pace: float = 1.0  # scales the time given to each stretch of the trace
    has_time_for_asides: bool = True
    parts: Part = Part.NOTHING
    axis: tuple[int, int] = (0, 1)
    _beats: list[Beat[Shot]] = field(default_factory=list)

    def hold(self, caption: str, motion: float = 0.0, **shot: Any) -> None:
        still = Shot(self.parts, start=self.now, end=self.now, axis=self.axis, **shot)
        self._beats.append(Beat(caption, still, motion, read_first=False))

    def aside(self, caption: str, **shot: Any) -> None:
        """An explanation that the lesson can do without, if it would otherwise have to hurry."""
        if self.has_time_for_asides:
            self.hold(caption, **shot)

    def play(self, caption: str, until: int, slowdown: float, **shot: Any) -> None:
        until = max(until, self.now)
        played = Shot(self.parts, start=self.now, end=until, slowdown=slowdown, axis=self.axis, **shot)
        self._beats.append(Beat(caption, played, played.seconds))
        self.now = until

    def slowdown_for(self, until: int, seconds: float) -> float:
        return slowdown_to_fill(self.pace * seconds, until - self.now)

    def cut(self) -> list[Beat[Shot]]:
        beats, self._beats = self._beats, []
        return beats
