"""Text as outlines, from the packaged fonts.

Manim's `Text` takes about 135 ms a line, too slow for counters that change each frame, and its layout depends on the
output size. HarfBuzz shapes a line in microseconds. `Text` is kept for the scripts that our fonts lack.
"""

import functools
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import fontpkg_source_code_pro
import fontpkg_source_sans_3
import numpy as np
import uharfbuzz
from manim import Text
from numpy.typing import NDArray

Points = NDArray[np.float64]
CAP_HEIGHT = 0.66  # of the font size, in both fonts
_NOTHING: Points = np.zeros((0, 2))


@dataclass(frozen=True)
class Outline:
    """Cubic Bézier curves, four points each, for a font size of 1. The baseline is y = 0, and y points up."""

    points: Points
    width: float


def width_of(text: str, size: float, bold: bool = False, mono: bool = False) -> float:
    return outline(text, bold, mono).width * size


def first_fitting(options: Iterable[str], room: float, size: float, bold: bool = False) -> str | None:
    return next((text for text in options if width_of(text, size, bold) <= room), None)


def shortened(text: str, room: float, size: float, bold: bool = False) -> str:
    options = (text[:length].rstrip() + "…" for length in range(len(text) - 1, 0, -1))
    return first_fitting([text], room, size, bold) or first_fitting(options, room, size, bold) or ""


def wrap(text: str, room: float, size: float, bold: bool = False) -> list[str]:
    """Lines that join to `text` exactly. They break after spaces, and inside a word only if it is too long."""
    lines = [""]
    for word in _words(text):
        too_long = width_of(word.rstrip(), size, bold) > room
        for piece in word if too_long else [word]:
            if lines[-1] and width_of((lines[-1] + piece).rstrip(), size, bold) > room:
                lines.append("")
            lines[-1] += piece
    return lines


def _words(text: str) -> list[str]:
    *words, last = text.split(" ")
    return [word + " " for word in words] + [last]


@functools.lru_cache(maxsize=4096)
def outline(text: str, bold: bool = False, mono: bool = False) -> Outline:
    pieces, pen = [_NOTHING], 0.0
    for run, covered in _runs(text, _font(bold, mono)):
        piece = _shaped(run, bold, mono) if covered else _borrowed(run, bold)
        pieces.append(piece.points + np.array([pen, 0]))
        pen += piece.width
    return Outline(np.concatenate(pieces), pen)


def _runs(text: str, font: Any) -> Iterator[tuple[str, bool]]:
    for covered, characters in groupby(text, key=lambda character: bool(font.get_nominal_glyph(ord(character)))):
        run = "".join(characters)
        # Ideographs do not join, so each can be cached alone.
        alone = not covered and all(unicodedata.east_asian_width(character) in "WF" for character in run)
        yield from ((piece, covered) for piece in (run if alone else [run]))


@functools.cache
def _font(bold: bool, mono: bool) -> Any:
    path = (
        fontpkg_source_code_pro.ROOT / "files/SourceCodePro[wght].ttf"
        if mono
        else fontpkg_source_sans_3.ROOT / "files/SourceSans3[wght].ttf"
    )
    font = uharfbuzz.Font(uharfbuzz.Face(path.read_bytes()))
    font.set_variations({"wght": 620 if bold else 420})
    return font


def _shaped(text: str, bold: bool, mono: bool) -> Outline:
    font, buffer = _font(bold, mono), uharfbuzz.Buffer()
    buffer.add_str(text)
    buffer.guess_segment_properties()
    uharfbuzz.shape(font, buffer)
    glyphs, pen = [_NOTHING], 0
    for glyph, position in zip(buffer.glyph_infos, buffer.glyph_positions, strict=True):
        glyphs.append(_glyph(glyph.codepoint, bold, mono) + np.array([pen + position.x_offset, position.y_offset]))
        pen += position.x_advance
    return Outline(np.concatenate(glyphs) / font.face.upem, pen / font.face.upem)


@functools.cache
def _glyph(glyph: int, bold: bool, mono: bool) -> Points:
    pen = _CubicPen()
    _font(bold, mono).draw_glyph_with_pen(glyph, pen)
    return np.array(pen.points, dtype=np.float64).reshape(-1, 2)


class _CubicPen:
    """The pen protocol of fontTools, which HarfBuzz draws with. HarfBuzz closes each contour itself."""

    def __init__(self) -> None:
        self.points: list[Points] = []
        self._at = np.zeros(2)

    def moveTo(self, point: Any) -> None:
        self._at = np.array(point)

    def lineTo(self, point: Any) -> None:
        self.qCurveTo((self._at + point) / 2, point)

    def qCurveTo(self, control: Any, point: Any) -> None:
        pull = 2 * np.array(control)
        self.curveTo((self._at + pull) / 3, (point + pull) / 3, point)

    def curveTo(self, first: Any, second: Any, point: Any) -> None:
        self.points += [self._at, np.array(first), np.array(second), np.array(point)]
        self._at = np.array(point)

    def closePath(self) -> None:
        pass


@functools.lru_cache(maxsize=1024)
def _borrowed(text: str, bold: bool) -> Outline:
    """From a system font, through Pango. Two capitals around the text give its scale, baseline and width."""
    glyphs = Text(f"H{text}H", weight="SEMIBOLD" if bold else "NORMAL", font_size=24).family_members_with_points()
    first, *inner, last = sorted(glyphs, key=lambda glyph: glyph.get_center()[0])
    if not inner:  # Colour emoji are bitmaps, and leave no outline.
        return _shaped("□", bold, False)
    scale = CAP_HEIGHT / first.height
    side_bearing = 0.12 * first.height
    origin = np.array([first.get_right()[0] + side_bearing, first.get_bottom()[1]])
    points = np.concatenate([glyph.points[:, :2] for glyph in inner])
    return Outline((points - origin) * scale, max(0.0, last.get_left()[0] - side_bearing - origin[0]) * scale)
