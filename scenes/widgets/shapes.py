"""The few shapes that pictures are made of, as plain values, and what can be done to a whole picture."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from scenes.widgets import theme
from scenes.widgets.theme import Color, mix

Point = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Box:
    x: float
    y: float
    width: float
    height: float
    fill: Color | None = None
    stroke: Color | None = None
    stroke_width: float = 2
    radius: float = 6
    dashed: bool = False
    opacity: float = 1
    z: int = 0

    @property
    def centre(self) -> Point:
        return self.x + self.width / 2, self.y + self.height / 2

    @property
    def right(self) -> float:
        return self.x + self.width

    @property
    def bottom(self) -> float:
        return self.y + self.height


@dataclass(frozen=True, slots=True)
class Hatch:
    """Diagonal lines that fill a rectangle."""

    x: float
    y: float
    width: float
    height: float
    color: Color
    opacity: float = 1
    z: int = 1


@dataclass(frozen=True, slots=True)
class Line:
    points: tuple[Point, ...]
    color: Color
    stroke_width: float = 2
    dash_offset: float | None = None  # None for a solid line
    arrow: bool = False
    opacity: float = 1
    z: int = 0


@dataclass(frozen=True, slots=True)
class Label:
    """One line of text. `y` is the middle of its capitals; `align` is 0 for left, 0.5 for centred, 1 for right."""

    text: str
    x: float
    y: float
    size: float = theme.Type.SMALL
    color: Color = theme.TEXT
    align: float = 0
    bold: bool = False
    mono: bool = False
    opacity: float = 1
    z: int = 5


Shape = Box | Hatch | Line | Label
Key = tuple[Hashable, ...]
# A key names what a shape stands for, so that the shape can be followed from frame to frame.
Picture = dict[Key, Shape]


def ease(progress: float) -> float:
    progress = min(1.0, max(0.0, progress))
    return progress * progress * (3 - 2 * progress)


def lerp(a: float, b: float, share: float) -> float:
    return a + (b - a) * share


def turn(progress: float, index: int, count: int, each: float = 0.5) -> float:
    """How far the `index`th of `count` moves has come, when they start one after another. Each takes that share."""
    if count == 1:
        return progress
    return min(1.0, max(0.0, (progress - (1 - each) * index / (count - 1)) / each + 1e-9))


def staggered(progress: float, index: int, count: int) -> float:
    """For things that appear in quick succession."""
    return ease(turn(progress, index, max(2, count), 0.3))


def in_flight(start: Box, end: Box, share: float) -> Box:
    """On a curve that leaves vertically, so that a box does not slide along its own row."""
    across, down = ease(share * 1.2 - 0.2), ease(share * 1.2)
    return replace(
        end,
        x=lerp(start.x, end.x, across),
        y=lerp(start.y, end.y, down),
        width=lerp(start.width, end.width, across),
        height=lerp(start.height, end.height, across),
    )


def hatched(name: Key, box: Box, color: Color) -> Picture:
    return {
        name: replace(box, fill=mix(theme.PANEL, color, 0.2)),
        (*name, "hatch"): Hatch(box.x, box.y + 1, box.width, box.height - 2, color),
    }


def ring(box: Box, color: Color, width: float = 3) -> Box:
    return Box(box.x, box.y, box.width, box.height, stroke=color, stroke_width=width, z=4)


def faded(picture: Picture, opacity: float) -> Picture:
    if opacity >= 1:
        return picture
    return {key: replace(shape, opacity=shape.opacity * opacity) for key, shape in picture.items() if opacity > 0}


def within(owner: Hashable, picture: Picture) -> Picture:
    """For two of the same widget in one frame."""
    return {(owner, *key): shape for key, shape in picture.items()}


def moved(picture: Picture, right: float, down: float) -> Picture:
    return {
        key: replace(shape, points=tuple((x + right, y + down) for x, y in shape.points))
        if isinstance(shape, Line)
        else replace(shape, x=shape.x + right, y=shape.y + down)
        for key, shape in picture.items()
    }


def dimmed(picture: Picture) -> Picture:
    """Pushed into the background. All turns grey: a faded hue could pass for another, and faded text is unreadable."""
    return {key: _greyed(shape) for key, shape in picture.items()}


def _greyed(shape: Shape) -> Shape:
    if isinstance(shape, Label):
        return replace(shape, color=theme.FAINT if shape.color == theme.FAINT else theme.MUTED)
    if isinstance(shape, Box):
        fill = shape.fill if shape.fill in (None, theme.PANEL) else theme.DIMMED
        return replace(shape, fill=fill, stroke=shape.stroke if shape.stroke in (None, theme.PANEL) else theme.OUTLINE)
    return replace(shape, color=theme.DIMMED)


def blend(old: Picture, new: Picture, progress: float) -> Picture:
    """`old` turning into `new`. What leaves is gone before what arrives appears, so texts never pile up."""
    if progress >= 1:
        return new
    kept = {key for key, shape in new.items() if key in old and _alike(old[key], shape)}
    if progress < 0.5:
        passing = faded({key: shape for key, shape in old.items() if key not in kept}, 1 - ease(progress * 2))
    else:
        passing = faded({key: shape for key, shape in new.items() if key not in kept}, ease(progress * 2 - 1))
    passing |= {key: _between(old[key], new[key], ease(progress)) for key in kept}
    return {key: passing[key] for key in (*new, *old) if key in passing}


def _alike(a: Shape, b: Shape) -> bool:
    if isinstance(a, Label) and isinstance(b, Label):
        return (a.text, a.bold, a.mono) == (b.text, b.bold, b.mono)
    if isinstance(a, Line) and isinstance(b, Line):
        return len(a.points) == len(b.points)
    return type(a) is type(b)


def _between(a: Shape, b: Shape, share: float) -> Shape:
    if a == b:
        return b
    changes: dict[str, Any] = {}
    for name in ("x", "y", "width", "height", "size", "radius", "stroke_width", "opacity"):
        if hasattr(b, name):
            changes[name] = lerp(getattr(a, name), getattr(b, name), share)
    for name in ("fill", "stroke", "color"):
        before, after = getattr(a, name, None), getattr(b, name, None)
        if before or after:
            changes[name] = mix(before or theme.BACKGROUND, after or theme.BACKGROUND, share)
    if isinstance(a, Line) and isinstance(b, Line):
        changes["points"] = tuple(towards(p, q, share) for p, q in zip(a.points, b.points, strict=True))
    return replace(b, **changes)


def towards(a: Point, b: Point, share: float) -> Point:
    return lerp(a[0], b[0], share), lerp(a[1], b[1], share)
