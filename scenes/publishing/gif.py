"""A small GIF of part of a lesson, for pages that play no video."""

from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

LARGEST = 5_000_000
_WIDTH = 854
_PALETTE_FRAMES = 6
_COLOURS, _EXACT_COLOURS = 128, 48


class Excerpt:
    """Takes frames as they were drawn: the video's own have encoder noise, which a GIF cannot compress."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._latest = np.zeros((0, 0, 3), np.uint8)
        # Only the rows of pixels that changed are kept: whole frames would take most of a render's memory.
        self._changes: list[tuple[NDArray[np.bool_], NDArray[np.uint8]]] = []
        self._moments: list[float] = []

    def add(self, frame: av.VideoFrame, seconds: float) -> None:
        width = min(_WIDTH, frame.width)
        small = self._reformatter.reformat(
            frame, width, frame.height * width // frame.width, "rgb24", interpolation="AREA"
        )
        pixels: Any = small.to_ndarray()
        changed = (pixels != self._latest).any(axis=(1, 2)) if self._changes else np.ones(len(pixels), bool)
        self._latest = pixels
        self._changes.append((changed, pixels[changed]))
        self._moments.append(seconds)

    def write(self, path: Path, end: float) -> None:
        # A GIF counts in hundredths of a second. Rounding the moments, not the gaps, keeps it from drifting.
        gaps = [b - a for a, b in pairwise(round(seconds * 100) * 10 for seconds in (*self._moments, end))]
        stride = -(-len(gaps) // _PALETTE_FRAMES)
        palette = _palette([Image.fromarray(pixels) for pixels in islice(self._frames(), 0, None, stride)])
        height, width, _ = self._latest.shape
        while True:
            images = (Image.fromarray(pixels) for pixels in self._frames())
            sized = (image if image.width == width else image.resize((width, height)) for image in images)
            frames = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in sized)
            next(frames).save(path, "GIF", save_all=True, append_images=frames, duration=gaps, loop=0, optimize=False)
            if path.stat().st_size < LARGEST:
                return
            width, height = width * 3 // 4, height * 3 // 4

    def _frames(self) -> Iterator[NDArray[np.uint8]]:
        """One array, changed in place."""
        pixels = np.zeros(self._latest.shape, np.uint8)
        for changed, rows in self._changes:
            pixels[changed] = rows
            yield pixels


def _palette(images: list[Image.Image]) -> Image.Image:
    """One for all frames, so that what stands still is stored once."""
    strip = Image.new("RGB", (images[0].width, images[0].height * len(images)))
    for index, image in enumerate(images):
        strip.paste(image, (0, index * image.height))
    # The commonest colours are kept exactly, or the backgrounds would take on a tint.
    counted: Any = sorted(strip.getcolors(strip.width * strip.height) or [], reverse=True)
    exact = [channel for _, color in counted[:_EXACT_COLOURS] for channel in color]
    spread = strip.reduce(2).quantize(_COLOURS, Image.Quantize.MAXCOVERAGE).getpalette() or []
    palette = Image.new("P", (1, 1))
    palette.putpalette(exact + spread)
    return palette
