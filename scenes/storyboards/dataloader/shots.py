"""What one beat of the dataloader lesson shows."""

from dataclasses import dataclass, field, replace
from enum import Enum, Flag, auto
from typing import Any, Literal

from scenes.storyboards.beats import Beat


class Part(Flag):
    NOTHING = 0
    DATASET = auto()
    RANKS = auto()
    CODE = auto()
    ORDER = auto()
    COUNTERS = auto()
    GRADIENTS = auto()
    LEDGER = auto()
    FIGURES = auto()


class Action(Enum):
    NONE = auto()
    APPEAR = auto()
    ORDER = auto()  # from the dataset into the sampler's order
    DEAL = auto()  # from that order into the ranks' batches
    READ = auto()  # a whole global batch, to those ranks that read it
    BROADCAST = auto()
    SLICE = auto()
    PAD = auto()
    AVERAGE = auto()
    SHARE = auto()


@dataclass(frozen=True)
class Shot:
    # These last from one beat to the next.
    parts: Part = Part.NOTHING
    deal: int = 0  # which of the cast's epochs
    step: int = 0  # the one being spoken of
    dealt: int = 0  # how many steps the ranks have got when the beat ends
    addressed: bool = False  # whether the order shows who gets what
    tail: Literal["plain", "holes", "settled"] = "plain"  # how the end of a short epoch is drawn
    # These last for one beat.
    action: Action = Action.NONE
    dealing: int = 0  # how many of the `dealt` steps arrive during the beat
    dimmed: Part = Part.NOTHING
    bracket: Literal["batch", "global batch"] | None = None
    code: str | None = None  # the words of the listing that the caption speaks of
    one_step: bool = False  # dim the batches of all other steps


@dataclass
class Script:
    scene: Shot = field(default_factory=Shot)
    _beats: list[Beat[Shot]] = field(default_factory=list)

    def set(self, **lasting: Any) -> None:
        self.scene = replace(self.scene, **lasting)

    def bring(self, part: Part) -> None:
        self.set(parts=self.scene.parts | part)

    def say(self, caption: str, motion: float = 0.0, /, **passing: Any) -> None:
        shot = replace(self.scene, **passing)
        self._beats.append(Beat(caption, shot, motion, read_first=shot.action is not Action.APPEAR))

    def deal(self, caption: str, until: int, motion: float = 3.0, /, **passing: Any) -> None:
        """The steps up to that count go to the ranks."""
        dealing = until - self.scene.dealt
        self.set(dealt=until)
        self.say(caption, motion, **{"action": Action.DEAL, "dealing": dealing, **passing})

    def cut(self) -> list[Beat[Shot]]:
        beats, self._beats = self._beats, []
        return beats
