"""A camera that repaints only what changed since the last frame. Its pictures equal the stock camera's."""

import math
from collections.abc import Iterable
from typing import Any, Self

import cairo
import numpy as np
from manim import Camera, Mobject

from scenes.widgets.canvas import Drawn
from scenes.widgets.typesetting import Points

_Bounds = tuple[int, int, int, int]
_SAME_POINT = 1e-6


class RepaintingCamera(Camera):
    """Relies on `Drawn` objects never changing. With any other object in the scene, it repaints everything."""

    def __init__(self, **kwargs: Any) -> None:
        self._shown: dict[Drawn, tuple[_Bounds, cairo.Path]] | None = None
        super().__init__(**kwargs)

    def reset(self) -> Self:
        return super().reset() if self._shown is None else self

    def capture_mobjects(self, mobjects: Iterable[Mobject], **kwargs: Any) -> None:
        family = self.get_mobjects_to_display(mobjects, **kwargs)
        drawn = [mobject for mobject in family if isinstance(mobject, Drawn)]
        if len(drawn) < len(family):
            self._shown = None
            self.reset()
            super().capture_mobjects(family, include_submobjects=False)
            return
        context = self.get_cairo_context(self.pixel_array)
        before = self._shown or {}
        self._shown = shown = {mobject: before.get(mobject) or self._trace(mobject, context) for mobject in drawn}
        changed = [(shown.get(mobject) or before[mobject])[0] for mobject in shown.keys() ^ before.keys()]
        if not changed:
            return
        assert self.background is not None
        context.save()
        matrix = context.get_matrix()
        context.identity_matrix()
        context.new_path()
        for left, top, right, bottom in changed:
            self.pixel_array[top:bottom, left:right] = self.background[top:bottom, left:right]
            context.rectangle(left, top, right - left, bottom - top)
        context.clip()
        context.set_matrix(matrix)
        for mobject in _touching(shown, changed):
            context.new_path()
            context.append_path(shown[mobject][1])
            if mobject.fill_rgbas[0, 3]:
                self.apply_fill(context, mobject)
            self.apply_stroke(context, mobject)
        context.restore()

    def _trace(self, mobject: Drawn, context: "cairo.Context[Any]") -> tuple[_Bounds, cairo.Path]:
        _set_path(context, mobject.points[:, :2])
        # Mitred corners reach further than half the line's width.
        reach = 2 * mobject.stroke_width * self.cairo_line_width_multiple
        low, high = mobject.points.min(axis=0) - reach, mobject.points.max(axis=0) + reach
        left, top = context.user_to_device(low[0], high[1])
        right, bottom = context.user_to_device(high[0], low[1])
        bounds = (max(0, int(left) - 1), max(0, int(top) - 1), max(0, int(right) + 2), max(0, int(bottom) + 2))
        return bounds, context.copy_path()


def _set_path(context: "cairo.Context[Any]", points: Points) -> None:
    """The same path as the stock camera's, without its NumPy calls for each shape."""
    context.new_path()
    start = end = (math.inf, math.inf)
    for x, y, *curve in points.reshape(-1, 8).tolist():
        if math.dist(end, (x, y)) > _SAME_POINT:
            if math.dist(start, end) <= _SAME_POINT:
                context.close_path()
            context.move_to(*(start := (x, y)))
        context.curve_to(*curve)
        end = curve[4], curve[5]
    if math.dist(start, end) <= _SAME_POINT:
        context.close_path()


def _touching(shown: dict[Drawn, tuple[_Bounds, cairo.Path]], changed: list[_Bounds]) -> list[Drawn]:
    if not shown:
        return []
    a, b = np.array([bounds for bounds, _ in shown.values()])[:, None], np.array(changed)[None]
    overlaps = np.asarray(((a[..., :2] < b[..., 2:]) & (b[..., :2] < a[..., 2:])).all(axis=-1).any(axis=-1))
    return [mobject for mobject, touches in zip(shown, overlaps, strict=True) if touches]
