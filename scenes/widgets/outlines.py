"""Each shape's path, as the cubic Bézier curves that Manim draws: four points a curve, in frame pixels."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from scenes.widgets.shapes import Box, Hatch, Label, Line, Point, Shape
from scenes.widgets.typesetting import CAP_HEIGHT, Points, outline

_THIRDS = np.array([0, 1 / 3, 2 / 3, 1])[None, :, None]
_ARC_HANDLE = 1 - 0.5523  # distance of a quarter circle's handles from the corner, in radii
_DASH, _DASH_PERIOD = 9.0, 16.0
_HATCH_PERIOD = 11.0
_ARROW = 11.0


def path_of(shape: Shape) -> Points:
    match shape:
        case Label():
            text = outline(shape.text, shape.bold, shape.mono)
            origin = [shape.x - text.width * shape.size * shape.align, shape.y + CAP_HEIGHT * shape.size / 2]
            return np.asarray(text.points * np.array([shape.size, -shape.size]) + np.array(origin))
        case Box():
            curves = _rounded_rectangle(shape)
            return _dashes(np.vstack([curves[::4], curves[:1]]), 0) if shape.dashed else curves
        case Hatch():
            return _hatching(shape)
        case Line():
            points = np.array(shape.points, dtype=np.float64)
            line = (
                _segments(points[:-1], points[1:]) if shape.dash_offset is None else _dashes(points, shape.dash_offset)
            )
            return np.vstack([line, _arrow_head(shape.points)]) if shape.arrow else line


def _segments(starts: Points, ends: Points) -> Points:
    return np.asarray(starts[:, None] + (ends - starts)[:, None] * _THIRDS).reshape(-1, 2)


def _rounded_rectangle(box: Box) -> Points:
    radius = max(0.0, min(box.radius, box.width / 2, box.height / 2))
    corners, inwards = _unit_rectangle()
    return np.asarray(corners * np.array([box.width, box.height]) + inwards * radius + np.array([box.x, box.y]))


@functools.cache
def _unit_rectangle() -> tuple[Points, Points]:
    """Four sides and four arcs: each point's place on a square of side 1, and how far a radius of 1 moves it."""
    corners = np.repeat(np.array([(1.0, 0), (1, 1), (0, 1), (0, 0)])[:, None], 4, axis=1)
    arriving = np.array([(1.0, 0), (0, 1), (-1, 0), (0, -1)])
    leaving = np.roll(arriving, -1, axis=0)
    inwards = np.stack([-arriving, -arriving * _ARC_HANDLE, leaving * _ARC_HANDLE, leaving], axis=1)

    def with_sides(arcs: Points) -> Points:
        sides = _segments(np.roll(arcs[:, 3], 1, axis=0), arcs[:, 0]).reshape(4, 4, 2)
        return np.concatenate([sides, arcs], axis=1).reshape(-1, 2)

    return with_sides(corners), with_sides(inwards)


def _dashes(points: Points, offset: float) -> Points:
    """Counted from the far end, so that lines which merge on their way to one place dash in step."""
    distance = np.concatenate([[0], np.cumsum(np.hypot(*np.diff(points, axis=0).T))])
    starts = np.arange((distance[-1] + offset) % _DASH_PERIOD - _DASH_PERIOD, distance[-1], _DASH_PERIOD)
    starts = starts[starts + _DASH > 0]
    # Three pieces a dash, so that it bends round a corner.
    stops = starts[:, None] + _DASH * _THIRDS[..., 0]
    located = np.stack([np.interp(stops, distance, points[:, axis]) for axis in (0, 1)], axis=-1)
    return _segments(located[:, :-1].reshape(-1, 2), located[:, 1:].reshape(-1, 2))


def _hatching(hatch: Hatch) -> Points:
    """Lines x + y = c on one grid for the whole frame, so that they stand still while the rectangle grows."""
    right, bottom = hatch.x + hatch.width, hatch.y + hatch.height
    c = np.arange(math.ceil((hatch.x + hatch.y) / _HATCH_PERIOD) * _HATCH_PERIOD, right + bottom, _HATCH_PERIOD)
    low, high = np.maximum(hatch.x, c - bottom), np.minimum(right, c - hatch.y)
    return _segments(np.stack([low, c - low], axis=1), np.stack([high, c - high], axis=1))


def _arrow_head(points: Sequence[Point]) -> Points:
    tip = points[-1]
    tail = next((point for point in reversed(points) if point != tip), tip)
    angle = math.atan2(tail[1] - tip[1], tail[0] - tip[0])
    left, right = (np.array(tip) + _ARROW * np.array([math.cos(a), math.sin(a)]) for a in (angle - 0.6, angle + 0.6))
    return _segments(np.array([left, tip]), np.array([tip, right]))
