"""Lanes of spans against measured time, drawn up to a playhead."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from scenes.widgets import theme
from scenes.widgets.shapes import Box, Key, Label, Line, Picture, hatched
from scenes.widgets.theme import KEY_Y, LEFT, MARGIN, RIGHT, Color, Type
from scenes.widgets.typesetting import width_of
from simulator.trace.quantities import time_unit

_LANE_GAP = 6
_TWO_LINES = 54


@dataclass(frozen=True)
class Bar:
    lane: str
    start: float
    end: float
    color: Color
    label: str = ""
    hatched: bool = False


@dataclass(frozen=True)
class Timeline:
    lanes: Sequence[str]
    bars: Sequence[Bar]
    start: int
    end: int
    top: float
    bottom: float
    right: float = RIGHT
    tallest_lane: float = 40
    stackable: bool = False  # a label's first letter may stand above the rest

    def x(self, t: float) -> float:
        return LEFT + (self.right - LEFT) * (min(max(t, self.start), self.end) - self.start) / (self.end - self.start)

    def draw(self, now: int) -> Picture:
        height = min(self.tallest_lane, (self.bottom - self.top + _LANE_GAP) / len(self.lanes) - _LANE_GAP)
        tops = {lane: self.bottom - height - i * (height + _LANE_GAP) for i, lane in enumerate(reversed(self.lanes))}
        picture, stacked = self._axis(), height >= _TWO_LINES and self._is_cramped
        for lane, y in tops.items():
            picture["lane", lane] = Box(LEFT, y, self.right - LEFT, height, theme.PANEL, radius=4, z=-1)
            picture["lane", lane, "label"] = Label(lane, MARGIN, y + height / 2, Type.SMALL + 2, theme.MUTED)
        for index, bar in enumerate(self.bars):
            if bar.start >= now:
                continue
            x, y = self.x(bar.start), tops[bar.lane]
            width = self.x(min(bar.end, now)) - x
            name = ("bar", self.end, index)
            if bar.hatched:
                picture |= hatched(name, Box(x, y, width, height, radius=0), bar.color)
                continue
            edge = theme.PANEL if self.x(bar.end) - x > 8 else None
            picture[name] = Box(x, y, width, height, bar.color, edge, stroke_width=1.5, radius=3 if edge else 0)
            picture |= _bar_label(name, bar.label, Box(x, y, width, height), stacked)
        x = self.x(now)
        picture["playhead",] = Line(((x, min(tops.values()) - 6), (x, self.bottom + 6)), theme.TEXT, z=2)
        return picture

    @functools.cached_property
    def _is_cramped(self) -> bool:
        """One narrow bar stacks every label, so that all look alike."""
        return self.stackable and not all(_fits(bar.label, self.x(bar.end) - self.x(bar.start)) for bar in self.bars)

    def _axis(self) -> Picture:
        length = self.end - self.start
        magnitude = 10 ** max(0, math.floor(math.log10(length / 8)))
        step = next(step for step in (magnitude, 2 * magnitude, 5 * magnitude, 10 * magnitude) if length / step <= 8)
        unit, size = time_unit(length)
        picture: Picture = {}
        for t in range(0, length + 1, step):
            x = self.x(self.start + t)
            picture["tick", self.end, t] = Line(((x, self.bottom + 2), (x, self.bottom + 9)), theme.OUTLINE)
            picture["tick", self.end, t, "label"] = Label(
                f"{t / size:g} {unit}", x, self.bottom + 26, color=theme.MUTED, align=0.5
            )
        return picture


def _fits(text: str, room: float) -> bool:
    return not text or width_of(text, Type.SMALL, bold=True) + 4 <= room


def _bar_label(name: Key, text: str, drawn: Box, stacked: bool) -> Picture:
    lines = [text[:1], text[1:]] if stacked else [text]
    if not text or not all(_fits(line, drawn.width) for line in lines):
        return {}
    label = Label(lines[-1], *drawn.centre, color=theme.INK, align=0.5, bold=True)
    if not stacked:
        return {(*name, "label"): label}
    above = replace(label, text=lines[0], y=label.y - 12)
    return {(*name, "label", "above"): above, (*name, "label"): replace(label, y=label.y + 12)}


def speed(slowdown: float | None, lapse: bool) -> Picture:
    if slowdown is None:
        text = "paused"
    elif slowdown == 1:
        text = "real time"
    else:
        factor = max(slowdown, 1 / slowdown)
        times = f"{factor:,.0f}×" if factor >= 10 else f"{factor:.2g}×"
        text = f"sped up {times}" if slowdown < 1 else f"slowed {times}"
    if lapse:
        text = f"time-lapse of a run {text}" if text.startswith("slowed") else f"time-lapse, {text}"
    return {("speed",): Label(text, RIGHT, KEY_Y, Type.SMALL + 2, align=1)}
