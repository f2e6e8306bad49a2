"""Which rows of a paged table are on the GPU, kept up to date by the replay."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from simulator.trace.events import Lookup, Matrix, PageIn, PageOut, Release, Update

PagingEvent = Matrix | Lookup | PageIn | Update | PageOut | Release


@dataclass
class Pages:
    matrices: dict[str, Matrix] = field(default_factory=dict)
    resident: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    changed: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # and not written back
    touches: Counter[int] = field(default_factory=Counter)  # in how many steps each row was brought in
    latest: Lookup | None = None
    steps: int = 0  # times that rows were brought in and let go again
    bytes_in: int = 0
    bytes_out: int = 0
    peak: int = 0
    rows_touched: int = 0

    @property
    def table(self) -> Matrix | None:
        """The weights, as against any state beside them."""
        return next(iter(self.matrices.values()), None)

    @property
    def held(self) -> int:
        return sum(len(self.resident[name]) * matrix.row_bytes for name, matrix in self.matrices.items())

    @property
    def total(self) -> int:
        return sum(matrix.rows * matrix.row_bytes for matrix in self.matrices.values())

    @property
    def share_touched(self) -> float:
        """Of the table's rows, by an average step."""
        return self.rows_touched / max(1, self.steps * self.table.rows) if self.table else 0.0

    def enter(self, event: PagingEvent) -> None:
        """A span takes effect when it ends."""
        match event:
            case Matrix():
                self.matrices[event.name] = event
            case Lookup():
                self.latest = event
            case PageIn():
                self.resident[event.matrix].update(event.rows)
                self.bytes_in += event.bytes
                self.peak = max(self.peak, self.held)
            case Update():
                for name in event.matrices:
                    self.changed[name].update(event.rows)
            case PageOut():
                self.changed[event.matrix].difference_update(event.rows)
                self.bytes_out += event.bytes
            case Release():
                rows = self.resident[self.table.name] if self.table else set()
                self.touches.update(rows)
                self.steps, self.rows_touched = self.steps + 1, self.rows_touched + len(rows)
                self.resident.clear()
                self.changed.clear()
