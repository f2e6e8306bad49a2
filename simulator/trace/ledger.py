"""Who got which samples in an epoch, kept up to date by the replay."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby

from simulator.trace.events import AllReduce, Batch, Broadcast, Drop, EpochEnd, EpochStart, Read
from simulator.trace.trace import Run

LoaderEvent = EpochStart | EpochEnd | Read | Broadcast | Batch | Drop | AllReduce


@dataclass(frozen=True)
class RankLine:
    steps: int
    samples: int
    padding: int
    reads: int


@dataclass(frozen=True)
class Ledger:
    """One epoch's counts, from a trace or from a forecast."""

    size: int | None  # of the dataset; unknown for a stream that was not read to its end
    ranks: dict[int, RankLine]
    distinct: int
    dropped: int | None  # samples that no rank got; unknown for part of an epoch

    @property
    def delivered(self) -> int:
        return sum(line.samples for line in self.ranks.values())

    @property
    def repeated(self) -> int:
        """Deliveries of a sample after its first."""
        return self.delivered - self.distinct

    @property
    def padding(self) -> int:
        return sum(line.padding for line in self.ranks.values())

    @property
    def reads(self) -> int:
        return sum(line.reads for line in self.ranks.values())

    def alike(self) -> list[tuple[list[int], RankLine]]:
        """The ranks, with neighbours that have equal lines taken together."""
        return [(list(ranks), line) for line, ranks in groupby(sorted(self.ranks), key=self.ranks.__getitem__)]


@dataclass
class Epoch:
    """One pass of all ranks over their loaders. The dictionaries are keyed by (rank, step)."""

    number: int
    resumed: bool = False
    batches: dict[tuple[int, int], Batch] = field(default_factory=dict)
    broadcasts: dict[tuple[int, int], Broadcast] = field(default_factory=dict)
    all_reduces: dict[tuple[int, int], AllReduce] = field(default_factory=dict)
    reads: dict[int, list[Read]] = field(default_factory=dict)
    drops: dict[int, Drop] = field(default_factory=dict)  # by step; every rank drops the same
    deliveries: Counter[int] = field(default_factory=Counter)
    delivered: int = 0
    started: set[int] = field(default_factory=set)
    ended: set[int] = field(default_factory=set)

    def enter(self, event: LoaderEvent) -> None:
        match event:
            case Batch():
                self.batches[event.rank, event.step] = event
                self.deliveries.update(event.samples)
                self.delivered += len(event.samples)
            case Read():
                self.reads.setdefault(event.rank, []).append(event)
            case Broadcast():
                self.broadcasts[event.rank, event.step] = event
            case AllReduce():
                self.all_reduces[event.rank, event.step] = event
            case Drop():
                self.drops[event.step] = event
            case EpochStart():
                self.started.add(event.rank)
                self.resumed |= event.step > 0
            case EpochEnd():
                self.ended.add(event.rank)

    def is_whole(self, run: Run) -> bool:
        if not self.started:  # A recorder that writes only batches is taken at its word.
            return run.status == "ok"
        return not self.resumed and len(self.ended) >= run.rank_count

    def ledger(self, run: Run) -> Ledger:
        batches: dict[int, list[Batch]] = {rank: [] for rank in (*self.started, *self.reads)}
        for batch in self.batches.values():
            batches.setdefault(batch.rank, []).append(batch)
        lines = {
            rank: RankLine(
                steps=len(own),
                samples=sum(len(batch.samples) for batch in own),
                padding=sum(len(batch.padded) for batch in own),
                reads=sum(len(read.samples) for read in self.reads.get(rank, ())),
            )
            for rank, own in sorted(batches.items())
        }
        whole, size = self.is_whole(run), run.setting("samples", int)
        if size is None and whole:
            size = len(set(self.deliveries).union(*(drop.samples for drop in self.drops.values())))
        distinct = len(self.deliveries)
        return Ledger(size, lines, distinct, size - distinct if whole and size is not None else None)

    def repeated_samples(self) -> list[int]:
        return sorted(sample for sample, count in self.deliveries.items() if count > 1)

    def dropped_samples(self) -> list[int]:
        """Those that `drop_last` left out. A sampler may leave out others by never drawing them."""
        return sorted({s for drop in self.drops.values() for s in drop.samples}.difference(self.deliveries))


class Epochs:
    """Matches each rank's nth pass with the others' nth, since an epoch's number may come up twice."""

    def __init__(self) -> None:
        self.all: list[Epoch] = []
        self._current: dict[int, tuple[int, int]] = {}  # rank: (index, number)

    def of(self, event: LoaderEvent) -> Epoch | None:
        """The pass that the event goes on with, or None if it starts one."""
        index, number = self._current.get(event.rank, (-1, -1))
        return self.all[index] if number == event.epoch and not isinstance(event, EpochStart) else None

    def enter(self, event: LoaderEvent) -> None:
        epoch = self.of(event)
        if epoch is None:
            index = self._current.get(event.rank, (-1, -1))[0] + 1
            self._current[event.rank] = index, event.epoch
            if index == len(self.all):
                self.all.append(Epoch(event.epoch))
            epoch = self.all[index]
        epoch.enter(event)
