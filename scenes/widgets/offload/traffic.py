"""Bytes on the move: copies in flight, evicted copies fading where they stood, and the flow of a time-lapse."""

from dataclasses import replace

from scenes.storyboards.offload.cast import Cast
from scenes.widgets import theme
from scenes.widgets.curves import along, corridor
from scenes.widgets.offload.blocks import block, caps
from scenes.widgets.offload.floor import BLOCK_HEIGHT, PADDING, ROW_TOPS, Floor
from scenes.widgets.offload.lapse import Lapse, around, joined
from scenes.widgets.offload.seats import Seat
from scenes.widgets.shapes import Box, Key, Label, Line, Picture, Point, ease, faded, ring
from scenes.widgets.theme import Type
from scenes.widgets.typesetting import first_fitting
from simulator.trace.events import Evict, Map, Transfer
from simulator.trace.quantities import number_ranges
from simulator.trace.replay import State

_CORRIDOR = (ROW_TOPS["cpu"] - ROW_TOPS["gpu"]) / 2
_NEIGHBOURING = 24  # pixels: sources closer than this share a ring, unless a layer could lie between them
_FLOW_SPEED = 36  # pixels a second: under three dashes pass any point


def copy_in_flight(cast: Cast, floor: Floor, state: State, transfer: Transfer) -> Picture:
    """A second block leaves the source, which stays. It arrives when the trace says the copy is usable."""
    unit, progress = transfer.unit, ease((state.t - transfer.t) / transfer.dur)
    source, target = (floor.box(state, cast.kind(tier), unit) for tier in (transfer.src, transfer.dst))
    marks = _source_marks(floor, ("source", unit, transfer.src), floor.pieces(state, cast.kind(transfer.src), unit))
    if isinstance(transfer, Map):  # No bytes travel, so no block does.
        route = Line(_route(source, target, BLOCK_HEIGHT / 2), theme.TRANSIT, 2.5, dash_offset=0, arrow=True, z=2)
        return {
            **marks,
            ("route", unit, transfer.dst): route,
            ("flying", transfer.dst, (unit,)): ring(target, theme.TRANSIT),
        }
    x, y = along(_route(source, target, 0), progress)
    width = source.width + (target.width - source.width) * progress
    flying = Seat(unit, Box(x - width / 2, y - BLOCK_HEIGHT / 2, width, BLOCK_HEIGHT))
    return {
        **marks,
        ("target", unit, transfer.dst): ring(target, theme.TRANSIT, 2),
        ("route", unit, transfer.dst): Line(
            _route(source, target, BLOCK_HEIGHT / 2), theme.TRANSIT, 2.5, arrow=True, z=2
        ),
        **block(cast, ("flying", transfer.dst), [flying], theme.TRANSIT, z=10),
    }


def staged(cast: Cast, floor: Floor, state: State) -> Picture:
    """A copy that is passing through CPU RAM keeps its ring between its two legs, or a stall there would flash."""
    tier = cast.tiers.get("cpu")
    if tier is None or not tier.slot_bytes:
        return {}
    picture: Picture = {}
    for seat in floor.passing(state, "cpu"):
        if state.usable(seat.unit, tier.name):
            picture |= _source_marks(floor, ("source", seat.unit, tier.name), [seat.box])
    return picture


def copy_growing(cast: Cast, floor: Floor, state: State, transfer: Transfer) -> Picture:
    """For placements too quick to follow in flight: the copy fills in where it will stay."""
    target = floor.box(state, cast.kind(transfer.dst), transfer.unit)
    width = target.width * (state.t - transfer.t) / transfer.dur
    picture: Picture = {("growing", transfer.unit): replace(target, width=width, fill=theme.TRANSIT, radius=2, z=2)}
    if text := first_fitting(cast.labels(transfer.unit)[-1:], width - 12, Type.SMALL, bold=True):
        middle = target.x + width / 2, target.centre[1]
        picture["growing", transfer.unit, "label"] = Label(text, *middle, color=theme.INK, align=0.5, bold=True)
    return picture


def ghost(cast: Cast, floor: Floor, before: State, eviction: Evict, age: float) -> Picture:
    """`age` runs from 0, the moment of the eviction, to 1, when nothing is left."""
    kind = cast.kind(eviction.tier)
    seat = Seat(eviction.unit, floor.box(before, kind, eviction.unit))
    return faded(block(cast, ("ghost", kind), [seat], theme.RESIDENT, z=1), 1 - ease(age))


def flow(cast: Cast, floor: Floor, state: State, lapse: Lapse, now: int, elapsed: float) -> Picture:
    """All the copies of a time-lapse as steady streams, one for each place that they come from."""
    transfers = lapse.transfers
    inlets = {
        kind: lapse.inlet(kind, now) or floor.slot(kind, tier.slot_bytes)
        for kind, tier in cast.tiers.items()
        if tier.slot_bytes
    }
    streams: dict[tuple[str, str, bool], tuple[list[Box], list[Box]]] = {}
    for src, dst, unit in dict.fromkeys((cast.kind(t.src), cast.kind(t.dst), t.unit) for t in transfers):
        if cast.is_major(unit):
            at_home = src == "disk" or cast.homes.get(unit) == src
            sources, targets = streams.setdefault((src, dst, at_home), ([], []))
            sources += floor.pieces(state, src, unit)
            placing = transfers[0].reason == "place"
            slotted = dst in inlets and ((cast.caches and dst == "gpu") or not placing)
            targets.append(inlets[dst] if slotted else floor.box(state, dst, unit))
    picture: Picture = {}
    for dst in dict.fromkeys(dst for _, dst, _ in streams if transfers[0].reason != "place"):
        picture |= busy_slot(cast, lapse, dst, now)
    for (src, dst, at_home), (sources, targets) in streams.items():
        source = around(sources)
        if at_home:
            stretches = joined(sources, min(_NEIGHBOURING, max(box.width for box in sources) / 2))
            picture |= _source_marks(floor, ("flow", src, dst, "source"), stretches)
            source = max(stretches, key=lambda box: box.width)
        route = _route(source, around(targets), BLOCK_HEIGHT / 2 + PADDING)
        picture["flow", src, dst, at_home] = Line(route, theme.TRANSIT, 3.5, elapsed * _FLOW_SPEED, arrow=True, z=2)
    return picture


def busy_slot(cast: Cast, lapse: Lapse, kind: str, t: int) -> Picture:
    """Where copies land, steadily lit, named for the layers that take turns there. A cache's kept layers lie on top."""
    picture: Picture = {}
    z = 0 if cast.caches and kind == "gpu" else 2
    for index, box in enumerate(lapse.busy(kind)):
        edge = theme.PANEL if box.width > 7 else None
        picture["flow", kind, index] = replace(box, fill=theme.TRANSIT, stroke=edge, stroke_width=3, z=z)
    for index, box in enumerate(lapse.uncovered(kind, t)):
        numbers = [cast.number(unit) for unit in cast.major(lapse.landing_in(kind, box, t))]
        ranges = ", ".join(number_ranges(number for number in numbers if number is not None))
        options = ["the layers take turns"] if None in numbers else [ranges]
        text = first_fitting(options, box.width - 8, Type.SMALL, bold=True)
        if not text and kind == "cpu" and cast.tiers[kind].slot_bytes:
            text = first_fitting(["slot"], box.width - 16, Type.SMALL)  # A narrower one is named from the side.
        if text:
            picture["flow", kind, index, "label"] = Label(text, *box.centre, color=theme.INK, align=0.5, bold=True)
    return picture


def _source_marks(floor: Floor, name: Key, boxes: list[Box]) -> Picture:
    """All of one kind, or the two kinds would seem to mean different things."""
    if not any(map(floor.cuts_a_group, boxes)):
        return {(*name, index): replace(ring(box, theme.TRANSIT), z=2) for index, box in enumerate(boxes)}
    return {k: cap for index, box in enumerate(boxes) for k, cap in caps((*name, index), box, theme.TRANSIT).items()}


def _route(source: Box, target: Box, clearance: float) -> tuple[Point, ...]:
    """Out of the source's row, along the gap beside it, and into the target; `clearance` short of both centres."""
    (x0, y0), (x1, y1) = source.centre, target.centre
    direction = 1 if y1 > y0 else -1
    return corridor((x0, y0 + direction * clearance), y0 + direction * _CORRIDOR, (x1, y1 - direction * clearance))
