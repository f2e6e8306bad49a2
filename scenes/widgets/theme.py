"""Colours by meaning, and the grid that every lesson shares. Lengths are pixels of a 1920×1080 frame, y downwards."""

from enum import IntEnum

Color = tuple[float, float, float]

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


def rgb(code: str) -> Color:
    red, green, blue = bytes.fromhex(code.removeprefix("#"))
    return red / 255, green / 255, blue / 255


def mix(a: Color, b: Color, share: float) -> Color:
    return a[0] + (b[0] - a[0]) * share, a[1] + (b[1] - a[1]) * share, a[2] + (b[2] - a[2]) * share


BACKGROUND = rgb("#0E1117")
PANEL = rgb("#171C24")
DIMMED = rgb("#2B313B")
OUTLINE = rgb("#4A5462")
TEXT = rgb("#F2F4F7")
MUTED = rgb("#A4AEBB")
FAINT = rgb("#7C8794")  # the dimmest text that keeps 4.5:1 on the background
INK = rgb("#0B0E13")  # text on a bright fill

# Okabe-Ito hues; green and vermilion are lightened to keep 4.5:1 against the background and the ink.
RESIDENT = rgb("#56B4E9")
STORED = rgb("#36597A")
TRANSIT = rgb("#E69F00")
COMPUTING = rgb("#2BBF93")
WAITING = rgb("#F0743A")
RANKS = (RESIDENT, TRANSIT, COMPUTING, rgb("#D58BB4"), rgb("#F0E442"), WAITING)
