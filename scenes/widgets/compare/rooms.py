"""The opening of two offload runs that start unlike: each one's weights above the room that it has for them."""

from scenes.storyboards.offload.cast import Cast
from scenes.widgets import theme
from scenes.widgets.key import row_title
from scenes.widgets.offload.floor import MOST_ROOM
from scenes.widgets.shapes import Box, Label, Line, Picture, ease, faded
from scenes.widgets.theme import LEFT, Type
from simulator.trace.quantities import format_bytes, format_difference

_LONGEST_BAR, _HEIGHT = 1200, 90


def weights_over_room(casts: list[Cast], side: int, top: float, arrival: float) -> Picture:
    cast, most = casts[side], MOST_ROOM * max(each.summary.model_bytes for each in casts)
    size, capacity, scale = cast.summary.model_bytes, cast.tiers["gpu"].capacity, _LONGEST_BAR / most
    weights = Box(LEFT, top + 56, size * scale * ease(arrival), _HEIGHT, theme.RESIDENT)
    drawn = most if capacity is None else min(capacity, most)
    room = Box(LEFT, weights.bottom + 30, drawn * scale, _HEIGHT, theme.PANEL, theme.MUTED, 3, radius=10)
    picture = row_title("weights", "Model", format_bytes(size), weights.centre[1]) | {("weights",): weights}
    picture |= row_title(
        "room", cast.title("gpu"), "no limit" if capacity is None else format_bytes(capacity), room.centre[1]
    )
    picture["room",] = room
    if drawn != capacity:
        picture["room", "more"] = Label("…", room.right + 10, room.centre[1] - 6, Type.HEADING, theme.MUTED)
    if capacity is None:
        return picture
    words = "it fits" if cast.fits else f"{format_difference(size, capacity)} too much"
    x = room.right + (24 if drawn == capacity else 64)
    outcome: Picture = {("outcome",): Label(words, x, room.centre[1], Type.HEADING, bold=True)}
    if not cast.fits:
        outcome["limit",] = Line(((room.right, room.y), (room.right, weights.y - 14)), theme.TEXT, 3, 0, z=4)
    return picture | faded(outcome, ease(arrival * 2 - 1))
