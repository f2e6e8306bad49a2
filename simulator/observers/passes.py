"""What is known of another library's loader, and of one pass over it.

It is loaded while torch is still being imported, so it knows the libraries' classes only by name.
"""

from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any

from simulator.ranks.place import Place, process_group
from simulator.sharding.journal import LoaderJournal
from simulator.trace import events


def is_a(thing: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(thing).__mro__)


def samplers_of(loader: Any) -> list[Any]:
    """The loader's samplers, outermost first."""
    found: list[Any] = []
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None and len(found) < 8:
        found.append(sampler)
        sampler = (
            getattr(sampler, "batch_sampler", None)
            if is_a(sampler, "BatchSamplerShard") or is_a(sampler, "SkipBatchSampler")
            else getattr(sampler, "sampler", None)
        )
    return found


class Observed:
    """One loader, through all its epochs."""

    def __init__(self, loader: Any, engine: str, dispatcher: Any = None) -> None:
        chain, self.epochs = samplers_of(loader), 0
        self.stream = dispatcher is not None or is_a(loader.dataset, "IterableDataset")
        self.strider = next((sampler for sampler in chain if is_a(sampler, "DistributedSampler")), None)
        self.dealer = next(
            (
                part
                for part in (*chain, loader.dataset)
                if type(part).__name__.endswith(("SamplerShard", "DatasetShard"))
            ),
            None,
        )
        self.place = Place.of_this_process()
        if self.place.ranks == 1 and self.dealer is not None:
            self.place = Place(self.dealer.process_index, self.dealer.num_processes)
        elif self.place.ranks == 1 and self.strider is not None:
            self.place = Place(self.strider.rank, self.strider.num_replicas)
        self.size = len(loader.dataset) if isinstance(loader.dataset, Sized) and not self.stream else None
        self._drawn = len(chain[-1]) if isinstance(chain[-1], Sized) and not self.stream else None
        sharder = self.dealer if dispatcher is None else dispatcher
        self.batch_size = getattr(chain[0] if self.dealer is None else self.dealer, "batch_size", None)
        self.deal = "stride" if self.strider is not None else "none"
        if sharder is not None:
            self.deal = "split" if sharder.split_batches else "batches"
        order = chain[-1]
        settings = {
            "samples": self.size,
            "batch_size": self.batch_size,
            "ranks": self.place.ranks,
            "deal": self.deal,
            "dispatch": dispatcher is not None,
            "stream": self.stream,
            "shuffle": bool(getattr(order, "shuffle", is_a(order, "RandomSampler"))),
            "sampler": None
            if self.stream or type(order).__name__.endswith(("SequentialSampler", "RandomSampler"))
            else type(order).__name__,
            "drop_last": any(getattr(part, "drop_last", False) for part in chain),
            "shardings": (self.strider is not None) + (sharder is not None),
            "backend": str(process_group().get_backend()) if self.place.connected else None,
        }
        self.journal = LoaderJournal(self.place.rank, lambda: settings, plain_indices=False, engine=engine)

    def places(self, step: int, count: int, read: int) -> tuple[int | None, int, list[int]]:
        """Where a batch lies in its global batch, and which of it is padding: whatever lies beyond the epoch's end."""
        if self.dealer is not None and self.strider is None and self.batch_size:
            ranks = self.dealer.num_processes
            width = self.batch_size // ranks if self.dealer.split_batches else self.batch_size
            first, stride, start, end = self.dealer.process_index * width, 1, step * width * ranks, self._drawn or read
        elif self.strider is not None and self.dealer is None and self.batch_size:
            first, stride = self.strider.rank, self.strider.num_replicas
            start, end = step * self.batch_size * stride, len(self.strider.dataset)
        else:
            return None, 1, []
        return first, stride, [index for index in range(count) if start + first + index * stride >= end]


@dataclass
class Pass:
    loader: Observed
    epoch: int
    step: int = 0
    read: int = 0  # how far into a stream
    looks_ahead: bool = False  # Accelerate fetches a batch before it hands over the one before
    fetched: deque[list[int]] = field(default_factory=deque)

    def begin_step(self) -> int:
        self.loader.journal.recording(self.epoch, self.step)
        return perf_counter_ns()

    def note(self, event_type: Callable[..., Any], since: int | None = None, ahead: int = 0, **fields: Any) -> None:
        self.loader.journal.note(event_type, since, epoch=self.epoch, step=self.step + ahead, **fields)

    def deliver(self, samples: list[int], places: tuple[int | None, int, list[int]] | None = None) -> None:
        first, stride, padded = places or self.loader.places(self.step, len(samples), self.read)
        self.note(events.Batch, samples=samples, padded=padded, first=first, stride=stride)
        self.step += 1
        self.loader.journal.sync()

    def end(self) -> None:
        if self.loader.journal.recording(self.epoch, self.step):
            self.loader.journal.note(events.EpochEnd, epoch=self.epoch)
            self.loader.journal.sync(now=True)
