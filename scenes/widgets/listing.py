"""A panel of code, with the words that the caption speaks of picked out."""

import re
from collections.abc import Sequence

from scenes.widgets import theme
from scenes.widgets.shapes import Box, Label, Picture
from scenes.widgets.theme import RIGHT, Type
from scenes.widgets.typesetting import width_of

_INSET, _LEADING = 24, 36


def code_panel(lines: Sequence[str], left: float, top: float, bottom: float, focus: str | None) -> Picture:
    """`focus` is the start of an argument or a statement. The rest of it is picked out too. "" lights all."""
    leading = min(_LEADING, (bottom - top - _INSET) / len(lines))
    panel = Box(left, top, RIGHT - left, leading * len(lines) + _INSET, theme.PANEL, theme.OUTLINE, 1.5, 10, z=-1)
    picture: Picture = {("code",): panel}
    column = width_of("0", Type.SMALL, mono=True)
    for index, line in enumerate(lines):
        y = top + _INSET / 2 + leading * (index + 0.5)
        found = re.search(re.escape(focus) + (".*" if focus.startswith("for") else "[^,)]*"), line) if focus else None
        if found:
            x, width = left + _INSET + found.start() * column, len(found[0]) * column
            picture["code", "focus", index] = Box(x - 2, y - 15, width + 4, 32, theme.STORED, radius=4)
        picture["code", index] = Label(
            line, left + _INSET, y, color=theme.TEXT if found or focus == "" else theme.MUTED, mono=True
        )
    return picture
