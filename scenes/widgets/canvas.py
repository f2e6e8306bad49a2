"""Keeps one Manim object for each shape of the current picture."""

import numpy as np
from manim import VGroup, VMobject, config

from scenes.widgets import theme
from scenes.widgets.outlines import path_of
from scenes.widgets.shapes import Box, Hatch, Key, Label, Picture, Shape

_MANIM_STROKES_PER_UNIT = 100
_BLANK = VMobject()


class Drawn(VMobject):
    """One shape on screen. It is never changed: a changed shape gets a new one."""

    def __init__(self, shape: Shape, look: str) -> None:
        # Manim's own set-up would cost several times as much as all the rest, and comes out the same each time.
        vars(self).update(vars(_BLANK), submobjects=[], updaters=[])
        self.shape = shape
        if isinstance(shape, Box):
            fill, stroke, stroke_width = shape.fill, shape.stroke, shape.stroke_width
        elif isinstance(shape, Label):
            fill, stroke, stroke_width = shape.color, None, 0.0
        else:
            fill, stroke, stroke_width = None, shape.color, 2.0 if isinstance(shape, Hatch) else shape.stroke_width
        path = path_of(shape)
        # The 16:9 picture is centred in whatever frame Manim was given.
        unit = min(
            config.frame_width / theme.WIDTH,
            config.frame_width * config.pixel_height / config.pixel_width / theme.HEIGHT,
        )
        self.points = np.zeros((len(path), 3))
        self.points[:, :2] = (path - np.array([theme.WIDTH / 2, theme.HEIGHT / 2])) * np.array([unit, -unit])
        fill_rgb = theme.rgb(fill or theme.BACKGROUND, look, "text" if isinstance(shape, Label) else "fill")
        self.fill_rgbas = np.array([[*fill_rgb, shape.opacity if fill else 0]])
        self.stroke_rgbas = np.array(
            [[*theme.rgb(stroke or theme.BACKGROUND, look, "line"), shape.opacity if stroke else 0]]
        )
        self.stroke_width = stroke_width * unit * _MANIM_STROKES_PER_UNIT if stroke else 0
        self.background_stroke_width = 0


class Canvas(VGroup):
    def __init__(self, look: str) -> None:
        super().__init__()
        self.look = look
        self._picture: Picture | None = None
        self.drawn: dict[Key, Drawn] = {}

    def present(self, picture: Picture) -> None:
        if picture is self._picture:
            return
        before, self._picture = self.drawn, picture
        self.drawn = {
            key: before[key] if key in before and before[key].shape == shape else Drawn(shape, self.look)
            for key, shape in sorted(picture.items(), key=lambda item: item[1].z)
        }
        self.submobjects = list(self.drawn.values())
