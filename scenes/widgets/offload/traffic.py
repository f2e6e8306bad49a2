"""Bytes on the move: copies in flight, evicted copies fading where they stood, and the flow of a time-lapse."""

from dataclasses import replace

from scenes.storyboards.offload.cast import Cast
from scenes.widgets import theme
from scenes.widgets.curves import along, corridor
from scenes.widgets.offload.blocks import Seat, block
from scenes.widgets.offload.floor import BLOCK_HEIGHT, PADDING, ROW_TOPS, Floor
from scenes.widgets.shapes import Box, Label, Line, Picture, Point, ease, faded, ring
from scenes.widgets.theme import Type
from scenes.widgets.typesetting import first_fitting
from simulator.trace.events import Evict, Map, Transfer
from simulator.trace.quantities import number_ranges
from simulator.trace.replay import State

_CORRIDOR = (ROW_TOPS["cpu"] - ROW_TOPS["gpu"]) / 2
_FLOW_SPEED = 36  # pixels a second: under three dashes pass any point


def copy_in_flight(cast: Cast, floor: Floor, state: State, transfer: Transfer) -> Picture:
    """A second block leaves the source, which stays. It arrives when the trace says the copy is usable."""
    unit, progress = transfer.unit, ease((state.t - transfer.t) / transfer.dur)
    source, target = (floor.box(state, cast.kind(tier), unit) for tier in (transfer.src, transfer.dst))
    if isinstance(transfer, Map):  # No bytes travel, so no block does.
        route = Line(_route(source, target, BLOCK_HEIGHT / 2), theme.TRANSIT, 2.5, dash_offset=0, arrow=True, z=2)
        return {
            **_source_ring(unit, transfer.src, source),
            ("route", unit, transfer.dst): route,
            ("flying", transfer.dst, (unit,)): ring(target, theme.TRANSIT),
        }
    x, y = along(_route(source, target, 0), progress)
    width = source.width + (target.width - source.width) * progress
    flying = Seat(unit, Box(x - width / 2, y - BLOCK_HEIGHT / 2, width, BLOCK_HEIGHT))
    return {
        **_source_ring(unit, transfer.src, source),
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
            picture |= _source_ring(seat.unit, tier.name, seat.box)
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


def flow(cast: Cast, floor: Floor, state: State, transfers: list[Transfer], elapsed: float) -> Picture:
    """All the copies of a time-lapse as steady streams, one for each place that they come from."""
    streams: dict[tuple[str, str, bool], tuple[list[Box], list[Box]]] = {}
    for src, dst, unit in dict.fromkeys((cast.kind(t.src), cast.kind(t.dst), t.unit) for t in transfers):
        if cast.is_major(unit):
            at_home = src == "disk" or cast.homes.get(unit) == src
            sources, targets = streams.setdefault((src, dst, at_home), ([], []))
            sources.append(floor.box(state, src, unit))
            placing = transfers[0].reason == "place"
            slot = floor.slot(dst, cast.tiers[dst].slot_bytes)
            targets.append(
                slot if slot.width and ((cast.caches and dst == "gpu") or not placing) else floor.box(state, dst, unit)
            )
    picture: Picture = {}
    for dst in dict.fromkeys(dst for _, dst, _ in streams if transfers[0].reason != "place"):
        picture |= busy_slot(cast, floor, dst, [t.unit for t in transfers if cast.kind(t.dst) == dst])
    for (src, dst, at_home), (sources, targets) in streams.items():
        target = _around(targets)
        source = _around(sources)
        if at_home:
            for index, stretch in enumerate(_stretches(sources)):
                picture["flow", src, dst, "source", index] = replace(ring(stretch, theme.TRANSIT), z=2)
            source = max(_stretches(sources), key=lambda box: box.width)
        route = _route(source, target, BLOCK_HEIGHT / 2 + PADDING)
        picture["flow", src, dst, at_home] = Line(route, theme.TRANSIT, 3.5, elapsed * _FLOW_SPEED, arrow=True, z=2)
    return picture


def busy_slot(cast: Cast, floor: Floor, kind: str, units: list[str]) -> Picture:
    """The slot, steadily lit, named for the layers that take turns in it."""
    box = floor.slot(kind, max(cast.tiers[kind].slot_bytes, *map(cast.size, units)))
    picture: Picture = {("flow", kind): replace(box, fill=theme.TRANSIT, stroke=theme.PANEL, stroke_width=3, z=2)}
    numbers = [cast.number(unit) for unit in cast.major(units)]
    ranges = ", ".join(number_ranges(number for number in numbers if number is not None))
    ranges = "the layers take turns" if None in numbers else ranges
    if first_fitting([ranges], box.width - 8, theme.Type.SMALL, bold=True):
        picture["flow", kind, "label"] = Label(ranges, *box.centre, color=theme.INK, align=0.5, bold=True)
    return picture


def _source_ring(unit: str, tier: str, box: Box) -> Picture:
    return {("source", unit, tier): replace(ring(box, theme.TRANSIT), z=2)}


def _around(boxes: list[Box]) -> Box:
    left = min(box.x for box in boxes)
    return replace(boxes[0], x=left, width=max(box.right for box in boxes) - left)


def _stretches(boxes: list[Box]) -> list[Box]:
    """The boxes, with neighbours joined."""
    joined: list[Box] = []
    for box in sorted(boxes, key=lambda box: box.x):
        if joined and box.x - joined[-1].right < 24:
            joined[-1] = _around([joined[-1], box])
        else:
            joined.append(box)
    return joined


def _route(source: Box, target: Box, clearance: float) -> tuple[Point, ...]:
    """Out of the source's row, along the gap beside it, and into the target; `clearance` short of both centres."""
    (x0, y0), (x1, y1) = source.centre, target.centre
    direction = 1 if y1 > y0 else -1
    return corridor((x0, y0 + direction * clearance), y0 + direction * _CORRIDOR, (x1, y1 - direction * clearance))
