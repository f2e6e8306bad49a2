"""Reads a scene's Manim objects back, in pixels, from their points and colours."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from manim import config

from scenes.widgets import theme
from scenes.widgets.shapes import Box, Label
from scenes.widgets.typesetting import outline


@dataclass
class Seen:
    key: tuple
    left: float
    top: float
    right: float
    bottom: float
    fill: tuple
    opacity: float
    shape: object
    text: str | None

    @property
    def width(self):
        return self.right - self.left

    @property
    def centre(self):
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def contains(self, x, y):
        return self.left <= x <= self.right and self.top <= y <= self.bottom

    def encloses(self, other, slack=0.01):
        return self.contains(other.left + slack, other.top) and self.contains(other.right - slack, other.bottom)

    def overlaps(self, other):
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )

    def is_filled(self, color):
        return self.opacity == 1 and np.allclose(self.fill, theme.rgb(color, "dark"))


class Screen:
    def __init__(self, scene):
        keys = {id(mobject): key for key, mobject in scene.canvas.drawn.items()}
        scale = 1920 / config.frame_width
        self.look = scene.canvas.look
        self.items = {}
        for mobject in scene.canvas.family_members_with_points():
            x, y = 960 + mobject.points[:, 0] * scale, 540 - mobject.points[:, 1] * scale
            *fill, opacity = mobject.get_fill_rgbas()[0]
            text = mobject.shape.text if isinstance(mobject.shape, Label) else None
            key = keys[id(mobject)]
            self.items[key] = Seen(key, x.min(), y.min(), x.max(), y.max(), tuple(fill), opacity, mobject.shape, text)

    def named(self, *prefix):
        return [seen for key, seen in self.items.items() if key[: len(prefix)] == prefix]

    def text(self, *key):
        return self.items[key].text if key in self.items else None

    @property
    def texts(self):
        return [seen for seen in self.items.values() if seen.text]

    def not_behind_a_copy(self, texts):
        """A lesson can pause while a prefetch is in flight, with its block hiding the whole of a label."""
        copies = [block for block in self.named("flying") if block.is_filled(theme.TRANSIT)]
        return [
            text
            for text in texts
            if not any(copy.shape.z > text.shape.z and copy.encloses(text, slack=0) for copy in copies)
        ]

    def backdrop(self, text):
        color = theme.rgb(theme.BACKGROUND, self.look)
        for seen in self.items.values():
            if seen is text:
                break
            if isinstance(seen.shape, Box) and seen.contains(*text.centre):
                color = theme.mix(color, seen.fill, seen.opacity)
        return color


def contrast(a, b):
    def luminance(color):
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in color]
        return np.dot(linear, [0.2126, 0.7152, 0.0722]) + 0.05

    return max(luminance(a), luminance(b)) / min(luminance(a), luminance(b))


def layout_faults(screen, at_rest=True):
    """In motion, things may pass over one another and fade; the other rules hold always."""
    faults = [
        f"{seen.key} leaves the frame"
        for seen in screen.items.values()
        if seen.left < 0 or seen.top < 0 or seen.right > 1920 or seen.bottom > 1080
    ]
    for seen in screen.texts:
        size = seen.width / np.ptp(outline(seen.text, seen.shape.bold, seen.shape.mono).points[:, 0])
        if size < 23.99:
            faults.append(f"{seen.text!r} is {size:.0f} px")
        if at_rest and (ratio := contrast(seen.fill, screen.backdrop(seen))) < 4.5:
            faults.append(f"{seen.text!r} has a contrast of {ratio:.1f}")
    still = [seen for seen in screen.texts if at_rest or (seen.opacity == 1 and "flying" not in seen.key)]
    still = screen.not_behind_a_copy(still)
    faults += [f"{a.text!r} overlaps {b.text!r}" for a, b in combinations(still, 2) if a.overlaps(b)]
    if len(screen.named("caption")) > 2:
        faults.append("the caption has more than two lines")
    return faults


def moments(scene, shares=()):
    """Shows each beat at those shares of its motion, and at its end. Yields (beat, share or None, screen)."""
    for take in scene.takes():
        beat = take.beat
        for share in shares if beat.motion > 0.5 else ():
            take.show(max(0.5, beat.motion_start + share * beat.motion))
            yield beat, beat.progress(max(0.5, beat.motion_start + share * beat.motion)), Screen(scene)
        # The last frame that is really filmed, at the lowest frame rate.
        take.show(beat.seconds - 1 / 15)
        yield beat, None, Screen(scene)
