"""What every storyboard is made of, and the pace that all lessons share."""

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

Shot = TypeVar("Shot")

TRANSITION = 0.5  # seconds in which one beat's picture turns into the next
SETTLE = 0.4  # seconds of stillness after a motion
CHARACTERS_PER_SECOND = 15
LONGEST_LESSON = 150.0
_LONGEST_HEAD_START = 1.5
_BEATS_PER_SECOND = 5  # so that a beat is a whole number of frames at 15, 30 and 60 fps


@dataclass(frozen=True)
class Beat(Generic[Shot]):
    """One caption, and what the stage shows under it."""

    caption: str
    shot: Shot
    motion: float = 0.0  # seconds for which something moves
    read_first: bool = True  # False where the motion only brings in what the caption speaks of

    @property
    def seconds(self) -> float:
        needed = TRANSITION + max(len(self.caption) / CHARACTERS_PER_SECOND, self.motion + SETTLE)
        return math.ceil(needed * _BEATS_PER_SECOND - 1e-9) / _BEATS_PER_SECOND

    @property
    def motion_start(self) -> float:
        """The caption gets a head start where there is time, so that the eye is free when things move."""
        if not self.read_first:
            return TRANSITION / 2
        spare = self.seconds - TRANSITION - self.motion - SETTLE
        return TRANSITION + min(_LONGEST_HEAD_START, max(0.0, spare) * 0.6)

    def progress(self, elapsed: float) -> float:
        if not self.motion:
            return 1.0
        return min(1.0, max(0.0, (elapsed - self.motion_start) / self.motion))


@dataclass(frozen=True)
class Chapter(Generic[Shot]):
    name: str
    title: str
    beats: list[Beat[Shot]]


@dataclass(frozen=True)
class Storyboard(Generic[Shot]):
    subject: str  # users' text, which may be cut to fit
    conditions: list[str]  # on every frame and never cut, such as "GPU emulated in RAM"
    footnote: str
    chapters: list[Chapter[Shot]]
    featured: str  # the chapter that the GIF and the poster are taken from

    def __post_init__(self) -> None:
        """A chapter on what did not happen has no beats, and is skipped."""
        self.chapters[:] = [chapter for chapter in self.chapters if chapter.beats]

    @property
    def beats(self) -> list[Beat[Shot]]:
        return [beat for chapter in self.chapters for beat in chapter.beats]

    @property
    def seconds(self) -> float:
        return sum(beat.seconds for beat in self.beats)
