"""Where the tiers, and every unit in them, stand. One scale serves all tiers."""

from dataclasses import dataclass, replace

from scenes.storyboards.offload.cast import Cast
from scenes.widgets.offload.seats import Seat, grouped, seat, span
from scenes.widgets.shapes import Box
from scenes.widgets.theme import LEFT, RIGHT
from simulator.trace.replay import Replay, State
from simulator.trace.summary import TierSummary

BLOCK_HEIGHT = 60
PADDING = 6
MOST_ROOM = 1.15  # of the model's size: a vast tier is cut off, or the weights would be a sliver
ROW_TOPS = {"gpu": 268, "cpu": 418, "disk": 568}
PANEL_LEFT = 1290  # the counters and the text stand to the right of the two memory rows
_MEMORY_ROOM = 850
_FILE_GAPS = 130


@dataclass(frozen=True)
class Shelf:
    """One frame of a row: a tier's budget, or one file on disk."""

    name: str
    room: Box
    groups: list[list[Seat]]
    cut_short: bool = False  # the budget is far larger than the model, and is not drawn to its end


class Floor:
    def __init__(self, cast: Cast, scale: float | None = None) -> None:
        self._cast = cast
        final = Replay(cast.run).at_end()
        staying = {kind: final.residents(tier.name) for kind, tier in cast.tiers.items()}
        files = {file.name: file.units for file in cast.files}
        if not files and "disk" in cast.tiers:
            files = {"": {unit: cast.size(unit) for unit in staying["disk"]}}
        self._file_gap = min(22.0, _FILE_GAPS / max(1, len(files) - 1))
        on_disk = sum(sum(units.values()) for units in files.values())
        memory = {kind: tier for kind, tier in cast.tiers.items() if kind != "disk"}
        self.scale = scale or min(
            (RIGHT - LEFT - self._file_gap * (len(files) - 1)) / max(1, on_disk),
            _MEMORY_ROOM / max(1, *map(self.drawn_bytes, memory.values())),
        )
        self.file_padding = min(PADDING, self._file_gap / 3)
        self.shelves = {kind: [self._memory_shelf(kind, staying[kind])] for kind in memory}
        if "disk" in cast.tiers:
            self.shelves["disk"] = self._file_shelves(files)
        self._pieces: dict[str, dict[str, list[Box]]] = {kind: {} for kind in self.shelves}
        for kind, shelves in self.shelves.items():
            for piece in (piece for shelf in shelves for group in shelf.groups for piece in group):
                self._pieces[kind].setdefault(piece.unit, []).append(piece.box)

    def slot(self, kind: str, size: int) -> Box:
        x = max((boxes[-1].right for boxes in self._pieces[kind].values()), default=LEFT)
        return Box(x, ROW_TOPS[kind], size * self.scale, BLOCK_HEIGHT)

    def at(self, kind: str, offset: int, size: int) -> Box:
        return Box(LEFT + offset * self.scale, ROW_TOPS[kind], size * self.scale, BLOCK_HEIGHT)

    def passing(self, state: State, kind: str) -> list[Seat]:
        """Units that are only passing through: at their recorded addresses, or else side by side in the slot."""
        x, seats = self.slot(kind, 0).x, []
        for unit, holding in state.held[self._cast.tiers[kind].name].items():
            if unit not in self._pieces[kind]:
                box = self.at(kind, holding.offset or 0, holding.bytes)
                seats.append(Seat(unit, replace(box, x=x) if holding.offset is None else box))
                x = seats[-1].box.right
        return seats

    def pieces(self, state: State, kind: str, unit: str) -> list[Box]:
        """More than one if the unit straddles files."""
        found = self._pieces[kind].get(unit) or [s.box for s in self.passing(state, kind) if s.unit == unit]
        return found or [self.slot(kind, self._cast.size(unit))]

    def box(self, state: State, kind: str, unit: str) -> Box:
        return max(self.pieces(state, kind, unit), key=lambda box: box.width)

    def cuts_a_group(self, box: Box) -> bool:
        """Whether a side of `box` falls within a block of several layers."""
        blocks = (span(group) for shelves in self.shelves.values() for shelf in shelves for group in shelf.groups)
        return any(b.y == box.y and b.x + 1 < side < b.right - 1 for b in blocks for side in (box.x, box.right))

    def drawn_bytes(self, tier: TierSummary) -> int:
        most = round(self._cast.summary.model_bytes * MOST_ROOM)
        return max(tier.peak_bytes, min(most, most if tier.capacity is None else tier.capacity))

    def _memory_shelf(self, kind: str, units: list[str]) -> Shelf:
        tier = self._cast.tiers[kind]
        top, drawn = ROW_TOPS[kind], self.drawn_bytes(tier)
        seats = seat(((unit, self._cast.size(unit)) for unit in units), LEFT, top, BLOCK_HEIGHT, self.scale)
        room = Box(LEFT, top, drawn * self.scale, BLOCK_HEIGHT)
        return Shelf(tier.name, room, grouped(self._cast, seats), tier.capacity is None or tier.capacity > drawn)

    def _file_shelves(self, files: dict[str, dict[str, int]]) -> list[Shelf]:
        shelves, room = [], Box(LEFT - self._file_gap, ROW_TOPS["disk"], 0, BLOCK_HEIGHT)
        for name, units in files.items():
            room = replace(room, x=room.right + self._file_gap, width=sum(units.values()) * self.scale)
            seats = seat(units.items(), room.x, room.y, BLOCK_HEIGHT, self.scale)
            shelves.append(Shelf(name, room, grouped(self._cast, seats)))
        return shelves
