"""A small GIF of part of a lesson, for pages that play no video."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import av
from PIL import Image

LARGEST = 5_000_000
_WIDTH = 854
_PALETTE_FRAMES = 6
_COLOURS, _EXACT_COLOURS = 128, 48


class Excerpt:
    """Takes frames as they were drawn: the video's own have encoder noise, which a GIF cannot compress."""

    def __init__(self) -> None:
        self._frames: list[tuple[Image.Image, float]] = []

    def add(self, frame: av.VideoFrame, seconds: float) -> None:
        width = min(_WIDTH, frame.width)
        small = frame.reformat(width, frame.height * width // frame.width, "rgb24", interpolation="AREA")
        self._frames.append((small.to_image(), seconds))

    def write(self, path: Path, end: float) -> None:
        frames = self._frames
        while True:
            palette = _palette([image for image, _ in frames[:: -(-len(frames) // _PALETTE_FRAMES)]])
            first, *others = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image, _ in frames)
            # A GIF counts in hundredths of a second. Rounding the moments, not the gaps, keeps it from drifting.
            moments = [round(seconds * 100) * 10 for seconds in (*(seconds for _, seconds in frames), end)]
            gaps = [later - earlier for earlier, later in pairwise(moments)]
            first.save(path, "GIF", save_all=True, append_images=others, duration=gaps, loop=0, optimize=False)
            if path.stat().st_size < LARGEST:
                return
            frames = [
                (image.resize((image.width * 3 // 4, image.height * 3 // 4)), seconds) for image, seconds in frames
            ]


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
