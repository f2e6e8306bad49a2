"""Colours by meaning, and the grid that every lesson shares. Lengths are pixels of a 1920×1080 frame, y downwards."""

from enum import IntEnum
from functools import lru_cache
from itertools import zip_longest
from typing import Literal

from simulator.errors import InputError

# How much of each named colour is in it. Only drawing turns that into RGB, so widgets know nothing of themes.
Color = tuple[float, ...]
Rgb = tuple[float, float, float]
Use = Literal["fill", "line", "text"]


WIDTH, HEIGHT = 1920, 1080
MARGIN = 80
LEFT, RIGHT = 290, WIDTH - MARGIN  # the span of bars and charts; row titles stand to the left of it
KEY_Y = 898


class Type(IntEnum):
    """Font sizes."""

    SMALL = 24
    LABEL = 28
    HEADING = 32
    CAPTION = 38
    TITLE = 48
    FIGURE = 56
    HERO = 96


# Okabe-Ito hues, adjusted to keep 4.5:1. On white, a hue that suits a fill is too pale for a line or for text.
_PALETTE: list[list[bytes]] = []


def _named(dark: str, light_fill: str, light_line: str = "", light_text: str = "") -> Color:
    line = light_line or light_fill
    _PALETTE.append([bytes.fromhex(code) for code in (dark, light_fill, line, light_text or line)])
    return (0.0,) * (len(_PALETTE) - 1) + (1.0,)


BACKGROUND = _named("0E1117", "FCFCFD")
PANEL = _named("171C24", "F0F2F6")
DIMMED = _named("2B313B", "E4E6EA")
OUTLINE = _named("4A5462", "AEB7C3")
TEXT = _named("F2F4F7", "141A22")
MUTED = _named("A4AEBB", "454F5C")
FAINT = _named("7C8794", "616C7A")  # the dimmest text that keeps 4.5:1 on the background
INK = _named("0B0E13", "0B0E13")  # text on a hue

RESIDENT = _named("56B4E9", "6CBDEC", "1F8FD0", "0067A3")
STORED = _named("36597A", "B0C4DC", "7F9BB8")
TRANSIT = _named("E69F00", "F2B233", "CF8600", "8F5C00")
COMPUTING = _named("2BBF93", "45C9A1", "009E73", "007454")
WAITING = _named("F0743A", "F0743A", "D55E00", "B04400")
PINK = _named("D58BB4", "E0A1C4", "C2689A", "A03D75")
YELLOW = _named("F0E442", "E6D42E", "9C9100", "6E6600")
RANKS = (RESIDENT, TRANSIT, COMPUTING, PINK, YELLOW, WAITING)


def mix(a: Color, b: Color, share: float) -> Color:
    return a if a == b else tuple(x + (y - x) * share for x, y in zip_longest(a, b, fillvalue=0.0))


def checked_theme(theme: str) -> str:
    if theme not in ("dark", "light"):
        raise InputError(f"Unknown theme {theme!r}. Use dark or light.")
    return theme


@lru_cache(maxsize=4096)
def rgb(color: Color, theme: str, use: Use = "fill") -> Rgb:
    column = 0 if theme == "dark" else 1 + ("fill", "line", "text").index(use)
    parts = [(weight, row[column]) for weight, row in zip(color, _PALETTE, strict=False)]
    red, green, blue = (sum(weight * code[channel] for weight, code in parts) / 255 for channel in range(3))
    return red, green, blue
