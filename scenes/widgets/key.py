"""The key that names each colour in use, and the figures that stand beside a picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scenes.widgets import theme
from scenes.widgets.shapes import Box, Hatch, Label, Picture, faded, staggered
from scenes.widgets.theme import KEY_Y, MARGIN, Color, Type
from scenes.widgets.typesetting import width_of

_SWATCH = 22


@dataclass(frozen=True)
class Meaning:
    name: str
    color: Color
    style: Literal["solid", "hatched", "dot", "empty", "marked"] = "solid"
    also: Sequence[Color] = ()  # further hues with the same meaning


def key(meanings: Sequence[Meaning]) -> Picture:
    picture: Picture = {}
    x, top = float(MARGIN), KEY_Y - _SWATCH / 2
    for meaning in meanings:
        name = meaning.name
        if meaning.style == "hatched":
            picture["key", name, "hatch"] = Hatch(x, top, _SWATCH, _SWATCH, meaning.color)
            picture["key", name] = Box(x, top, _SWATCH, _SWATCH, stroke=meaning.color, stroke_width=1.5, radius=2)
        elif meaning.style == "empty":
            picture["key", name] = Box(x, top, _SWATCH, _SWATCH, stroke=meaning.color, stroke_width=1.5, radius=4)
        elif meaning.style == "marked":
            picture["key", name] = Box(x, top, _SWATCH, _SWATCH, stroke=theme.FAINT, stroke_width=1.5, radius=4)
            picture["key", name, "mark"] = Box(x + 4, top + _SWATCH - 10, _SWATCH - 8, 6, meaning.color, radius=0)
        else:
            picture["key", name] = Box(
                x, top, _SWATCH, _SWATCH, meaning.color, radius=11 if meaning.style == "dot" else 4
            )
        for index, color in enumerate(meaning.also):
            x += _SWATCH + 4
            picture["key", name, index] = Box(x, top, _SWATCH, _SWATCH, color, radius=4)
        picture["key", name, "label"] = Label(name, x + _SWATCH + 10, KEY_Y, color=theme.MUTED)
        x += _SWATCH + 10 + width_of(name, Type.SMALL) + 34
    return picture


def figure(
    name: str, value: str, meaning: str, x: float, y: float, color: Color = theme.TEXT, large: bool = False
) -> Picture:
    """A number with its meaning beneath; `large` ones are centred on `x`."""
    size, small, align = (Type.HERO, Type.HEADING, 0.5) if large else (Type.FIGURE, Type.SMALL + 2, 0)
    return {
        ("figure", name): Label(value, x, y, size, color, align, bold=True),
        ("figure", name, "meaning"): Label(meaning, x, y + size * 0.5 + small * 0.8, small, theme.MUTED, align),
    }


def headline(figures: Sequence[tuple[str, str, str, Color]], y: float, arrival: float = 1.0) -> Picture:
    """A verdict's large figures side by side, arriving in turn. Each is a name, a value, its meaning and a colour."""
    picture: Picture = {}
    for index, (name, value, meaning, color) in enumerate(figures):
        x = theme.WIDTH / 2 + (index - (len(figures) - 1) / 2) * 570
        picture |= faded(figure(name, value, meaning, x, y, color, large=True), staggered(arrival, index, len(figures)))
    return picture


def row_title(name: str, title: str, detail: str, y: float, color: Color = theme.TEXT) -> Picture:
    return {
        ("row", name): Label(title, MARGIN, y - 15, Type.HEADING, color, bold=True),
        ("row", name, "detail"): Label(detail, MARGIN, y + 20, color=theme.MUTED),
    }
