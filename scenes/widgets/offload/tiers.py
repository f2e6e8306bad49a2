"""One tier's row: its frame, its slot, and the blocks that the replay says it holds."""

from dataclasses import replace
from itertools import groupby

from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.shots import Shot
from scenes.widgets import theme
from scenes.widgets.key import row_title
from scenes.widgets.offload.blocks import block, caps
from scenes.widgets.offload.floor import BLOCK_HEIGHT, PADDING, PANEL_LEFT, ROW_TOPS, Floor, Shelf
from scenes.widgets.offload.lapse import Lapse
from scenes.widgets.offload.seats import Seat, group_labels, grouped_in_cache, span
from scenes.widgets.shapes import Box, Label, Line, Picture, dimmed, ring
from scenes.widgets.theme import LEFT, Type
from scenes.widgets.typesetting import first_fitting, width_of
from simulator.trace.quantities import format_bytes, printable
from simulator.trace.replay import State


def tier_row(cast: Cast, floor: Floor, kind: str, state: State, shot: Shot, lapse: Lapse | None) -> Picture:
    """While a `lapse` runs, what changes with each layer is left out, because it would flash."""
    tier = cast.tiers[kind]
    passing = floor.passing(state, kind)
    racing = lapse is not None
    if lapse:
        kept = lapse.kept(kind, state.t)
        passing = [seat for seat in passing if seat.unit in kept]
    swapping = racing and kind != "disk" and tier.peak_bytes > tier.placed_bytes
    usage = f"≤ {format_bytes(tier.peak_bytes)}" if swapping else _usage(cast, kind, state.used[tier.name])
    picture = row_title(kind, cast.title(kind), usage, ROW_TOPS[kind] + BLOCK_HEIGHT / 2)
    if tier.capacity == 0 and not tier.peak_bytes:
        picture["unused", kind] = Label("not used", LEFT, ROW_TOPS[kind] + BLOCK_HEIGHT / 2, Type.LABEL, theme.FAINT)
        return picture

    running = set() if racing else {unit for c in state.computes if c.tier == tier.name for unit in c.units}
    for index, shelf in enumerate(floor.shelves[kind]):
        picture |= _frame(floor, kind, index, shelf)
        for group in shelf.groups:
            for held, seats in groupby(group, key=lambda seat: state.usable(seat.unit, tier.name)):
                if held:
                    picture |= _block(cast, kind, index, list(seats), running, shot)
    picture |= _slot(cast, floor, kind, state, shot, passing, racing)
    arrived = [seat for seat in passing if state.usable(seat.unit, tier.name)]
    for group in grouped_in_cache(cast, arrived) if cast.caches and kind == "gpu" else ([seat] for seat in arrived):
        picture |= _block(cast, kind, 0, group, running, shot)
    return picture


def _usage(cast: Cast, kind: str, used: int) -> str:
    capacity = cast.tiers[kind].capacity
    if kind == "disk":
        return format_bytes(sum(sum(file.units.values()) for file in cast.files) or used)
    if capacity is None:
        return format_bytes(used)
    unit = format_bytes(capacity).split()[1]
    amount = format_bytes(used).removesuffix(f" {unit}") if used else "0"
    return f"{amount} / {format_bytes(capacity)}"


def _frame(floor: Floor, kind: str, index: int, shelf: Shelf) -> Picture:
    room, side = shelf.room, floor.file_padding if kind == "disk" else PADDING
    frame = Box(
        room.x - side,
        room.y - PADDING,
        room.width + 2 * side,
        room.height + 2 * PADDING,
        theme.PANEL,
        theme.OUTLINE,
        radius=10,
        z=-1,
    )
    picture: Picture = {("frame", kind, index): frame}
    if shelf.cut_short:
        picture["frame", kind, "more"] = Label("…", frame.right + 10, frame.centre[1] - 6, Type.HEADING, theme.MUTED)
    if kind == "disk" and shelf.name:
        options = [printable(shelf.name, 80), f"shard {index + 1}"]
        if text := first_fitting(options, room.width - 8, Type.SMALL):
            picture["file", index] = Label(text, frame.centre[0], frame.bottom + 20, color=theme.FAINT, align=0.5)
    return picture


def _block(cast: Cast, kind: str, shelf: int, seats: list[Seat], running: set[str], shot: Shot) -> Picture:
    active = [seat for seat in seats if seat.unit in running]
    fill = theme.STORED if kind == "disk" else theme.COMPUTING if len(active) == len(seats) else theme.RESIDENT
    picture = block(cast, ("block", kind, shelf), seats, fill)
    for seat in active:
        if len(seats) == 1:
            picture["running", seat.unit, "ring"] = replace(ring(seat.box, theme.TEXT, 2.5), z=2)
        else:
            picture["running", seat.unit] = replace(seat.box, fill=theme.COMPUTING, radius=0, z=2)
            picture |= caps(("running", seat.unit), seat.box, theme.TEXT)
    if not shot.spotlight and not shot.spotlit_slot:
        return picture
    spotlit = [seat for seat in seats if seat.unit in shot.spotlight and cast.homes.get(seat.unit) == kind]
    if len(spotlit) == len(seats):
        return picture | {("spotlight", kind, shelf, seats[0].unit): ring(span(seats), theme.TEXT, 2.5)}
    for seat in spotlit:
        picture |= caps(("spotlight", kind, shelf, seat.unit), seat.box, theme.TEXT)
    return picture if shot.spotlight.intersection(seat.unit for seat in seats) else dimmed(picture)


def _slot(cast: Cast, floor: Floor, kind: str, state: State, shot: Shot, passing: list[Seat], racing: bool) -> Picture:
    tier = cast.tiers[kind]
    size = sum(slot.bytes for slot in state.slots if slot.tier == tier.name)
    if not size:
        return {}
    box, spotlit = floor.slot(kind, size), shot.spotlit_slot == tier.name
    color = theme.TEXT if spotlit else theme.MUTED
    inset = min(2.0, box.width / 4)
    dashed = box.width > 24
    outline = Box(box.x + inset, box.y + 2, box.width - 2 * inset, box.height - 4, stroke=color, dashed=dashed)
    picture: Picture = {("slot", kind): replace(outline, stroke_width=3 if spotlit else 2)}
    if passing:  # Its own outline is hidden, and a visitor would look like a resident.
        y = box.bottom + 12
        ends = (box.x + inset, y), (box.right - inset, y)
        picture["slot", kind, "under"] = Line(ends, color, dash_offset=0 if dashed else None, z=2)
    word = "slot" if kind != "gpu" else "cache" if cast.caches else "slots" if cast.has_room_ahead else "slot"
    roomy = width_of(word, Type.SMALL) + 16 <= box.width
    if roomy and not passing and not racing:
        picture["slot", kind, "label"] = Label(word, *box.centre, color=color, align=0.5, bold=spotlit, z=0)
    elif not roomy or word == "cache":
        # Named from the side: a cache, which stays full, a narrow slot, and a visitor too narrow for its own label.
        x, y = floor.shelves[kind][0].room.right + PADDING, box.centre[1]
        picture["slot", kind, "arrow"] = Line(((x + 22, y), (box.right + 5, y)), color, arrow=True, z=2)
        picture["slot", kind, "label"] = Label(word, x + 30, y, color=color, bold=spotlit)
        names = [] if roomy else group_labels(cast, passing)
        noun = "layer" if names and names[0].isdigit() else "layers"
        options = [*(f"{noun} {name}" for name in names[:1]), *names]
        if text := first_fitting(options, PANEL_LEFT - x - 40, Type.SMALL, bold=True):
            picture["slot", kind, "visitor"] = Label(text, x + 30, y + 28, bold=True)
    return picture
