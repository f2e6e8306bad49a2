"""One sample as a numbered card, at rest or in flight."""

from dataclasses import replace
from typing import Literal

from scenes.widgets import theme
from scenes.widgets.shapes import Box, Hatch, Key, Label, Picture
from scenes.widgets.theme import Color, Type

Style = Literal["solid", "repeat", "dropped", "hole"]


def card(name: Key, sample: int, box: Box, color: Color = theme.STORED, style: Style = "solid", z: int = 1) -> Picture:
    text = str(sample)
    size = Type.LABEL if len(text) <= 2 and 48 <= box.width <= 62 else Type.SMALL
    label = Label(text, *box.centre, size, theme.TEXT if color == theme.STORED else theme.INK, 0.5, bold=True, z=z + 2)
    if style == "solid":
        return {name: replace(box, fill=color, z=z), ("label", *name): label}
    inner = Box(box.x + 1, box.y + 1, box.width - 2, box.height - 2, theme.BACKGROUND, z=z)
    if style == "hole":
        return {name: replace(inner, stroke=theme.TEXT, dashed=True, fill=None)}
    if style == "dropped":
        stroke = Label(text, *box.centre, size, theme.MUTED, 0.5, z=z + 2)
        return {name: replace(inner, stroke=theme.FAINT, dashed=True, fill=None), ("label", *name): stroke}
    color = theme.MUTED if color == theme.STORED else color
    return {
        name: replace(inner, stroke=color, stroke_width=2.5),
        ("hatch", *name): Hatch(box.x + 3, box.bottom - 14, box.width - 6, 12, color, z=z + 1),
        ("label", *name): replace(label, y=label.y - 5, color=theme.TEXT),
    }


def ellipsis(name: Key, x: float, y: float) -> Picture:
    return {("ellipsis", *name): Label("…", x, y - 6, Type.SMALL, theme.MUTED, 0.5)}
