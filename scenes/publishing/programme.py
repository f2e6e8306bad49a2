"""What a video says and when: the source of its captions, chapter marks and transcript."""

import html
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from scenes.storyboards.beats import Storyboard
from simulator.errors import InputError

_LONGEST_EXCERPT = 30.0


@dataclass(frozen=True)
class Cue:
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Programme:
    title: str
    conditions: str
    chapters: list[Cue]
    captions: list[Cue]
    excerpt: Cue  # for the GIF
    poster_time: float

    @classmethod
    def of(cls, storyboard: Storyboard[Any], only_chapter: str | None) -> "Programme":
        chosen = [chapter for chapter in storyboard.chapters if only_chapter in (None, chapter.name)]
        featured = next((chapter for chapter in chosen if chapter.name == storyboard.featured), chosen[-1])
        moving = [beat for beat in featured.beats if beat.motion] or featured.beats
        opening, fullest = moving[0], max(moving, key=lambda beat: beat.motion)
        chapters, captions, now = [], [], 0.0
        start = poster_time = 0.0
        for chapter in chosen:
            began = now
            for beat in chapter.beats:
                start = now if beat is opening else start
                captions.append(Cue(now, now := round(now + beat.seconds, 3), beat.caption))
                poster_time = now - 0.1 if beat is fullest else poster_time
            chapters.append(Cue(began, now, chapter.title))
        ends = [cue.end for cue in captions if cue.start >= start]
        end = max(end for end in ends if end <= start + _LONGEST_EXCERPT or end == ends[0])
        conditions = " · ".join([storyboard.subject, *storyboard.conditions])
        return cls(chosen[0].title, conditions, chapters, captions, Cue(start, end, ""), poster_time)

    @property
    def seconds(self) -> float:
        return self.captions[-1].end

    def transcript(self) -> str:
        lines = [self.title, self.conditions]
        for chapter in self.chapters:
            lines += ["", f"{clock(chapter.start)} {chapter.text}"]
            lines += [cue.text for cue in self.captions if chapter.start <= cue.start < chapter.end]
        return "\n".join(lines) + "\n"


def chapter_named(storyboard: Storyboard[Any], wanted: str) -> str:
    """By its name, its title, or its number from 1."""
    for number, chapter in enumerate(storyboard.chapters, start=1):
        if str(wanted).strip().casefold() in (chapter.name, chapter.title.casefold(), str(number)):
            return chapter.name
    names = ", ".join(chapter.name for chapter in storyboard.chapters)
    raise InputError(f"This run's lesson has no chapter {wanted!r}. It has: {names}.")


def webvtt(cues: Iterable[Cue]) -> str:
    blocks = (
        f"{_timestamp(cue.start)} --> {_timestamp(cue.end)}\n{html.escape(cue.text, quote=False)}\n" for cue in cues
    )
    return "\n".join(["WEBVTT\n", *blocks])


def clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
