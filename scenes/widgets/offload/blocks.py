"""A unit, or a group of them, as a labelled block, and the marks that point at a part of one."""

from collections.abc import Sequence
from dataclasses import replace

from scenes.storyboards.offload.cast import Cast
from scenes.widgets import theme
from scenes.widgets.offload.seats import LABEL_PADDING, Seat, group_labels, span
from scenes.widgets.shapes import Box, Key, Label, Picture
from scenes.widgets.theme import Color, Type
from scenes.widgets.typesetting import first_fitting, width_of


def block(cast: Cast, name: Key, seats: Sequence[Seat], fill: Color, z: int = 1) -> Picture:
    """One block, keyed by `name` and its units. Its width is exactly its bytes; the gap around it is a stroke."""
    units = tuple(seat.unit for seat in seats)
    box = span(seats)
    edge = theme.PANEL if box.width > 7 else None
    picture: Picture = {(*name, units): replace(box, fill=fill, stroke=edge, stroke_width=3, z=z)}
    options = cast.labels(units[0]) if len(units) == 1 else group_labels(cast, seats)
    # All numbers get the size that suits the longest, so that a row of them looks even.
    longest = options[0] if options and cast.number(units[0]) is None else cast.longest_number
    size = Type.LABEL if width_of(longest, Type.LABEL, bold=True) + 24 <= box.width and not seats[1:] else Type.SMALL
    if text := first_fitting(options, box.width - LABEL_PADDING, size, bold=True):
        color = theme.TEXT if fill == theme.STORED else theme.INK
        picture["label", *name, units] = Label(text, *box.centre, size, color, 0.5, bold=True, z=z + 2)
    return picture


def caps(name: Key, box: Box, color: Color) -> Picture:
    """Marks a part of a group from above and below, since a ring's sides would cross the group's label."""
    ends = {"top": box.y, "bottom": box.bottom}
    return {(*name, end): Box(box.x, y - 3, box.width, 6, color, radius=2, z=3) for end, y in ends.items()}
