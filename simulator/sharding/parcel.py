"""What a reader hands to the loader for each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from simulator.sharding.dealing import Round


class Parcel(NamedTuple):
    step: int
    round: Round  # of indices, or of a stream's positions
    batches: dict[int, Any]  # collated, for each rank that was asked for and gets one
    read: list[Any]  # what was fetched from the dataset for them


@dataclass
class Position:
    """All that decides which batch comes next. It is the same on every rank."""

    seed: int
    epoch: int = 0
    step: int = 0
    order: list[Any] | None = None  # the epoch's, once drawn


class Reader(Protocol):
    sampler_name: str | None  # None unless the sampler is the user's own
    shuffles: bool

    @property
    def size(self) -> int | None: ...

    def steps(self, position: Position) -> list[int] | None:
        """Each rank's number of batches in the whole epoch, where that can be known."""

    def draw(self, position: Position) -> None:
        """Fixes `position.order`, if the seed alone might not."""

    def parcels(self, position: Position, ranks: Sequence[int]) -> Iterator[Parcel]: ...
