"""What every storyboard is made of, and the pace that all lessons share."""

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

Shot = TypeVar("Shot")

TRANSITION = 0.5  # seconds in which one beat's picture turns into the next
SETTLE = 0.4  # seconds of stillness after a motion
CHARACTERS_PER_SECOND = 15
LONGEST_LESSON = 150.0
MOST_FLASHES_PER_SECOND = 3
_LONGEST_HEAD_START = 1.5
_BEATS_PER_SECOND = 5  # so that a beat is a whole number of frames at 15, 30 and 60 fps

# By a run's status: what every frame calls it, and how a caption says that it stopped early.
RECORDINGS = {
    "ok": "recorded run",
    "unfinished": "unfinished run",
    "interrupted": "interrupted run",
    "error": "failed run",
}
ENDINGS = {
    "unfinished": "The recording breaks off",
    "interrupted": "The run was interrupted",
    "error": "The run failed",
}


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

    @property
    def beats(self) -> list[Beat[Shot]]:
        return [beat for chapter in self.chapters for beat in chapter.beats]

    @property
    def seconds(self) -> float:
        return sum(beat.seconds for beat in self.beats)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def round_factor(factor: float, up: bool = False) -> float:
    """Two digits, so that the label on screen is the exact factor. Below 1, it is the inverse that is round."""
    if factor < 1:
        return 1 / round_factor(1 / factor, not up)
    step = 10.0 ** (math.floor(math.log10(factor)) - 1)
    return (math.ceil if up else math.floor)(factor / step) * step
