"""The paths that links and moving things follow, as lists of points."""

import math
from collections.abc import Sequence
from itertools import pairwise

from scenes.widgets.shapes import Point, towards


def _bezier(controls: Sequence[Point], samples: int) -> list[Point]:
    curve = []
    for sample in range(samples + 1):
        points = list(controls)
        while len(points) > 1:
            points = [towards(a, b, sample / samples) for a, b in pairwise(points)]
        curve.append(points[0])
    return curve


def swoop(start: Point, end: Point) -> tuple[Point, ...]:
    """A curve that leaves and arrives vertically."""
    middle = (start[1] + end[1]) / 2
    return tuple(_bezier([start, (start[0], middle), (end[0], middle), end], 32))


def bend(start: Point, end: Point) -> tuple[Point, ...]:
    """A curve that leaves and arrives horizontally."""
    return tuple((x, y) for y, x in swoop(start[::-1], end[::-1]))


def part_of(points: Sequence[Point], share: float) -> tuple[Point, ...]:
    """The start of a finely sampled curve."""
    return tuple(points[: max(2, math.ceil(len(points) * share))])


def corridor(start: Point, y: float, end: Point) -> tuple[Point, ...]:
    """From `start` to the height `y`, along it, and on to `end`, with rounded corners."""
    reach = min(28.0, abs(end[0] - start[0]) / 2)
    side = math.copysign(reach, end[0] - start[0])
    before, after = (math.copysign(min(reach, abs(p[1] - y)), p[1] - y) for p in (start, end))
    first = _bezier([(start[0], y + before), (start[0], y), (start[0] + side, y)], 6)
    second = _bezier([(end[0] - side, y), (end[0], y), (end[0], y + after)], 6)
    return (start, *first, *second, end)


def along(points: Sequence[Point], share: float) -> Point:
    lengths = [math.dist(a, b) for a, b in pairwise(points)]
    remaining = sum(lengths) * share
    for (a, b), length in zip(pairwise(points), lengths, strict=True):
        if remaining < length:
            return towards(a, b, remaining / length)
        remaining -= length
    return points[-1]
