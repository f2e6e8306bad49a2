"""The Manim scene that every lesson extends: it plays a storyboard, beat by beat, on one canvas."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from manim import Animation, Camera, ManimColor, Mobject, Scene, config, linear

from scenes.lessons import checked_run, lesson_for
from scenes.storyboards.beats import TRANSITION, Beat, Chapter, Storyboard
from scenes.widgets.camera import RepaintingCamera
from scenes.widgets.canvas import Canvas
from scenes.widgets.frame import frame
from scenes.widgets.shapes import Picture, blend
from scenes.widgets.theme import BACKGROUND, checked_theme, rgb
from simulator.errors import InputError
from simulator.trace.reader import read
from simulator.trace.trace import Run

_SAMPLES = Path(__file__).parent.parent / "assets"


class Stage(Protocol):
    """What is particular to one lesson."""

    @property
    def storyboard(self) -> Storyboard[Any]: ...

    def draw(self, beat: Beat[Any], elapsed: float) -> Picture:
        """The picture `elapsed` seconds into the beat. It depends on nothing drawn before."""


@dataclass(frozen=True)
class Take:
    """One beat, ready to be shown at any moment of it."""

    chapter: Chapter[Any]
    beat: Beat[Any]
    start: float
    show: Callable[[float], None]


class Lesson(Scene):
    name: ClassVar[str]
    samples: ClassVar[tuple[str, ...]]  # in assets/
    stage_type: ClassVar[Callable[..., Stage]]

    def __init__(self, *runs: Run, theme: str | None = None, **kwargs: Any) -> None:
        """Manim's command line passes no run: then it is the one in TRACEREEL_TRACE, or else the sample."""
        runs = runs or tuple(checked_run(read(path)) for path in self._traces())
        if lesson_for(runs) != self.name:
            raise InputError(f"This is the {self.name} lesson, and that trace needs another. Use `tracereel render`.")
        self.runs = runs
        self.stage = type(self).stage_type(*runs)
        self.canvas = Canvas(checked_theme(theme or os.environ.get("TRACEREEL_THEME") or "dark"))
        # The cache would hash the whole trace at each beat.
        config.disable_caching = True
        super().__init__(**{"camera_class": RepaintingCamera, **kwargs})
        if not isinstance(self.camera, Camera):
            raise InputError("The lessons need Manim's Cairo renderer. Leave out --renderer.")
        self.camera.background_color = ManimColor(rgb(BACKGROUND, self.canvas.look))

    def _traces(self) -> list[Path]:
        if named := os.environ.get("TRACEREEL_TRACE"):
            return [Path(path) for path in (named.split(os.pathsep) if self.samples[1:] else [named])]
        if not (_SAMPLES / self.samples[0]).exists():
            raise InputError("The sample traces come only with the repository. Name a trace in TRACEREEL_TRACE.")
        return [_SAMPLES / sample for sample in self.samples]

    def takes(self, only_chapter: str | None = None) -> Iterator[Take]:
        storyboard = self.stage.storyboard
        previous: Picture = {}
        start = 0.0
        for index, chapter in enumerate(storyboard.chapters):
            for beat in chapter.beats if only_chapter in (None, chapter.name) else ():
                surround = frame(storyboard, index, beat.caption)
                final = surround | self.stage.draw(beat, beat.seconds)
                # The first frame is often the thumbnail, so the video opens on its title and not on black.
                yield Take(chapter, beat, start, self._shower(beat, surround, previous or surround, final))
                previous = final
                start += beat.seconds

    def _shower(self, beat: Beat[Any], surround: Picture, before: Picture, final: Picture) -> Callable[[float], None]:
        """Most of a beat is stillness, before its motion and after it has settled, and that is drawn only once."""
        opening = functools.cache(lambda: surround | self.stage.draw(beat, 0.0))
        settled = math.inf

        def show(elapsed: float) -> None:
            nonlocal settled
            if elapsed >= settled or not beat.motion:
                picture = final
            else:
                picture = opening() if elapsed <= beat.motion_start else surround | self.stage.draw(beat, elapsed)
                settled = elapsed if beat.progress(elapsed) >= 1 and picture == final else settled
            self.canvas.present(blend(before, picture, elapsed / TRANSITION))

        return show

    def construct(self) -> None:
        self.add(self.canvas)
        for take in self.takes():
            self.play(_Playing(self.canvas, take))

    def get_moving_and_static_mobjects(self, animations: Iterable[Animation]) -> tuple[list[Mobject], list[Mobject]]:
        """Manim would fix the canvas's members when a beat starts, but they come and go within it."""
        return list(self.mobjects), []


class _Playing(Animation):
    def __init__(self, canvas: Canvas, take: Take) -> None:
        # Half a frame short, or rounding can add a frame to the beat and the captions drift.
        super().__init__(canvas, run_time=take.beat.seconds - 0.5 / config.frame_rate, rate_func=linear)
        self._take = take

    def create_starting_mobject(self) -> Mobject:
        return Mobject()

    def update_mobjects(self, dt: float) -> None:
        pass

    def interpolate_mobject(self, alpha: float) -> None:
        self._take.show(alpha * self.run_time)
