"""What surrounds every lesson: title, conditions, chapter marks, caption and footnote."""

from typing import Any

from scenes.storyboards.beats import Storyboard
from scenes.widgets import theme
from scenes.widgets.shapes import Box, Label, Picture
from scenes.widgets.theme import MARGIN, RIGHT, WIDTH, Type
from scenes.widgets.typesetting import shortened, width_of, wrap

_CAPTION_Y, _CAPTION_LEADING, _CAPTION_ROOM = 982, 45, 1680
_MARK, _MARK_GAP = 38, 6


def frame(storyboard: Storyboard[Any], chapter: int, caption: str) -> Picture:
    title = storyboard.chapters[chapter].title
    conditions = "".join(f" · {condition}" for condition in storyboard.conditions)
    longest_title = max(width_of(other.title, Type.TITLE, bold=True) for other in storyboard.chapters)
    room = RIGHT - MARGIN - longest_title - 60 - width_of(conditions, Type.SMALL + 2)
    provenance = shortened(storyboard.subject, room, Type.SMALL + 2) + conditions
    picture: Picture = {
        ("title",): Label(title, MARGIN, 72, Type.TITLE, bold=True),
        ("conditions",): Label(provenance, RIGHT, 60, Type.SMALL + 2, theme.MUTED, align=1),
        ("footnote",): Label(storyboard.footnote, MARGIN, 1054, Type.SMALL, theme.FAINT),
    }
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


def caption_lines(caption: str) -> list[str]:
    width = width_of(caption, Type.CAPTION)
    if width <= _CAPTION_ROOM:
        return [caption]
    first, stop, second = caption.rpartition(". ")
    if stop and all(width_of(part, Type.CAPTION) <= _CAPTION_ROOM for part in (first, second)):
        return [f"{first}.", second]
    return [line.strip() for line in wrap(caption, min(_CAPTION_ROOM, width * 0.62), Type.CAPTION)]
