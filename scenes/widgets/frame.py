"""What surrounds every lesson: title, conditions, chapter marks, caption and footnote."""

from typing import Any

from scenes.storyboards.beats import Storyboard
from scenes.widgets import theme
from scenes.widgets.shapes import Box, Label, Picture
from scenes.widgets.theme import MARGIN, RIGHT, WIDTH, Type
from scenes.widgets.typesetting import shortened, width_of, wrap

_CAPTION_Y, _CAPTION_LEADING, _CAPTION_ROOM = 976, 45, 1680
_SUBJECT_ROOM = 260
_MARK, _MARK_GAP = 38, 6


def frame(storyboard: Storyboard[Any], chapter: int, caption: str) -> Picture:
    title = storyboard.chapters[chapter].title
    longest_title = max(width_of(other.title, Type.TITLE, bold=True) for other in storyboard.chapters)
    above, below = _conditions(storyboard, RIGHT - MARGIN - longest_title - 60)
    picture: Picture = {
        ("title",): Label(title, MARGIN, 72, Type.TITLE, bold=True),
        ("conditions",): Label(above, RIGHT, 60, Type.SMALL + 2, theme.MUTED, align=1),
        ("footnote",): Label(storyboard.footnote, MARGIN, 1054, Type.SMALL, theme.FAINT),
    }
    if below:
        picture["conditions", "more"] = Label(below, RIGHT, 1054, Type.SMALL + 2, theme.MUTED, align=1)
    count = len(storyboard.chapters)
    for index in range(count):
        color = (
            theme.TEXT
            if index == chapter
            else theme.FAINT
            if index < chapter
            else theme.mix(theme.OUTLINE, theme.PANEL, 0.4)
        )
        x = RIGHT - (count - index) * (_MARK + _MARK_GAP) + _MARK_GAP
        picture["chapter", index] = Box(x, 88, _MARK, 6, color, radius=3)
    lines = caption_lines(caption)
    for index, line in enumerate(lines):
        y = _CAPTION_Y + (index - (len(lines) - 1) / 2) * _CAPTION_LEADING
        picture["caption", index] = Label(line, WIDTH / 2, y, Type.CAPTION, align=0.5)
    return picture


def _conditions(storyboard: Storyboard[Any], room: float) -> tuple[str, str]:
    """The subject may be cut. Conditions never are: those that do not fit go to the foot of the frame."""
    size, conditions = Type.SMALL + 2, storyboard.conditions
    least = min(_SUBJECT_ROOM, width_of(storyboard.subject, size))
    for count in range(len(conditions), -1, -1):
        joined = "".join(f" · {condition}" for condition in conditions[:count])
        if width_of(joined, size) + least <= room:
            break
    return shortened(storyboard.subject, room - width_of(joined, size), size) + joined, " · ".join(conditions[count:])


def caption_lines(caption: str) -> list[str]:
    width = width_of(caption, Type.CAPTION)
    if width <= _CAPTION_ROOM:
        return [caption]
    first, stop, second = caption.rpartition(". ")
    if stop and all(width_of(part, Type.CAPTION) <= _CAPTION_ROOM for part in (first, second)):
        return [f"{first}.", second]
    return [line.strip() for line in wrap(caption, min(_CAPTION_ROOM, width * 0.62), Type.CAPTION)]
