"""`shard`, and the loader that it returns."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from numbers import Integral
from time import perf_counter_ns
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from simulator.errors import InputError
from simulator.ranks.place import Place, process_group
from simulator.sharding.anatomy import batch_sampler_of, is_stream, nested_samplers, require_shardable
from simulator.sharding.dealing import Rule
from simulator.sharding.dispatch import dispatched
from simulator.sharding.forecast import empty_epoch, uneven_steps
from simulator.sharding.gathering import Receipt, gather
from simulator.sharding.indexed import IndexedReader
from simulator.sharding.journal import LoaderJournal
from simulator.sharding.parcel import Parcel, Position, Reader
from simulator.sharding.streamed import StreamReader
from simulator.trace import events


def shard(
    loader: DataLoader[Any],
    deal: str = "batches",
    *,
    even_batches: bool = True,
    dispatch: bool = False,
    seed: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> "ShardedLoader":
    """This rank's share of `loader`. Call it, and start each epoch, on every rank.

    `deal` is "batches" (whole batches in turn), "split" (each batch sliced), "stride" (as `DistributedSampler`) or
    "none". `even_batches` pads the last step with samples from the epoch's start. With `dispatch`, rank 0 alone reads.
    `seed` fixes the shuffling; it defaults to that of the loader's generator, or else to 0. `rank` and `world_size`
    default to the process group's. A stream is dealt by position: unless its order is the same on every rank, or
    comes from the global random generators, use `dispatch`.
    """
    require_shardable(loader)
    place, batcher = Place.chosen(rank, world_size), batch_sampler_of(loader)
    batch_size = 1 if batcher is None else getattr(batcher, "batch_size", None)
    rule = Rule(deal, place.ranks, batch_size, bool(getattr(batcher, "drop_last", False)), even_batches, dispatch)
    if dispatch:
        place.require_connection("Dispatch")
    if seed is None:
        generators = (getattr(part, "generator", None) for part in nested_samplers(loader))
        seed = next((each.initial_seed() for each in generators if isinstance(each, torch.Generator)), 0)
    elif type(seed) is not int:
        raise InputError(f"The seed must be a whole number, not {seed!r}.")
    return ShardedLoader(loader, rule, place, seed)


class ShardedLoader:
    """Iterate it as you would the DataLoader. Each pass is a new epoch, even if the last one was left early."""

    def __init__(self, loader: DataLoader[Any], rule: Rule, place: Place, seed: int) -> None:
        self.dataset = loader.dataset
        self.batch_size = rule.batch_size and rule.batch_size // (rule.ranks if rule.deal == "split" else 1)
        self._rule, self._place = rule, place
        self._stream, self._workers = is_stream(loader), loader.num_workers
        self._reader: Reader = StreamReader(loader, rule) if self._stream else IndexedReader(loader, rule)
        self._reads_own_hand = not self._stream and not rule.dispatch
        self._coming = Position(self._agreed_seed(seed))
        self._running: Position | None = None  # stays set after an early `break`, for `state_dict`
        self._iterating = False
        self._parcel: Parcel | None = None
        self._receipts: list[Receipt] = []
        self._gathered: list[Receipt] = []
        self._collates = loader.collate_fn is default_collate
        self.journal = LoaderJournal(place.rank, self._settings, plain_indices=self._reader.sampler_name is None)
        if (steps := self._reader.steps(self._coming)) is not None:
            if problem := empty_epoch(rule, steps):
                warnings.warn(problem, stacklevel=3)
            elif problem := uneven_steps(steps):
                warnings.warn(f"{problem} Use even_batches, drop_last or DDP's join().", stacklevel=3)

    def __len__(self) -> int:
        """This rank's batches in the epoch that is running, or else in the next; fewer if that one is resumed."""
        position = self._started if self._iterating else self._coming
        steps = self._reader.steps(position)
        if steps is None:
            raise TypeError("This loader has no length: its stream or sampler has none, or several workers share it.")
        return max(0, steps[self._place.rank] - position.step)

    def __iter__(self) -> Iterator[Any]:
        start = self._coming
        if self._place.rank == 0 or not self._place.connected:
            self._reader.draw(start)
        if self._reader.shuffles or self._stream or self._rule.dispatch:
            start = self._place.from_rank_0(start)
        self._started, self._running = start, dataclasses.replace(start)
        self._coming = Position(start.seed, start.epoch + 1)
        self._iterating, self._parcel, self._receipts, self._gathered = True, None, [], []
        self.journal.new_epoch()
        return self._batches(start, self._running)

    @property
    def epoch(self) -> int:
        """The epoch that is running, or else the next one."""
        return (self._started if self._iterating else self._coming).epoch

    @property
    def samples(self) -> list[Any]:
        """The latest batch's indices in the dataset, or its positions in the stream."""
        return [] if self._parcel is None else self._parcel.round.hand(self._place.rank)

    @property
    def padded(self) -> torch.Tensor:
        """For each sample of the latest batch, whether it is only there as padding."""
        if self._parcel is None:
            return torch.zeros(0, dtype=torch.bool)
        round = self._parcel.round
        return torch.tensor([at >= round.real for at in round.cuts[self._place.rank]], dtype=torch.bool)

    def gather(self, values: Any) -> Any:
        """All ranks' values, each sample once, in the epoch's order. Call it on every rank.

        `values` is a tensor or a list, or a tuple or dict of them, with one row for each sample of the latest batch,
        or of all this epoch's batches since the last gather.
        """
        # The same batches may be gathered more than once: their predictions, say, and then their labels.
        receipts = self._receipts or self._gathered
        is_collated = self._collates and self._parcel is not None and values is self._parcel.batches[self._place.rank]
        gathered = gather(values, [receipts[-1:], receipts], self._place, is_collated)
        self._receipts, self._gathered = [], receipts
        return gathered

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that epoch. Not needed for reshuffling."""
        if not isinstance(epoch, Integral) or epoch < 0:
            raise InputError(f"An epoch is a whole number from 0, not {epoch!r}.")
        if epoch != self._coming.epoch:
            self._coming = Position(self._coming.seed, int(epoch))
        self._running = None

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, after the latest batch. Any rank's state serves for all."""
        return {**vars(self._running or self._coming), "dealing": self._dealing()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from `state`."""
        try:
            position = Position(state["seed"], state["epoch"], state["step"], state["order"])
            changed = [name for name, value in self._dealing().items() if state["dealing"][name] != value]
        except (KeyError, TypeError):
            raise InputError("That is not the `state_dict()` of a sharded loader.") from None
        if changed and (position.step or position.order):
            name = changed[0]
            raise InputError(
                f"Cannot resume inside an epoch: the state has {name}={state['dealing'][name]!r}, and this loader "
                f"{self._dealing()[name]!r}. Restore that, or start an epoch afresh with set_epoch."
            )
        self._coming, self._running, self._iterating = position, None, False

    def _batches(self, start: Position, running: Position) -> Iterator[Any]:
        journal, rank, epoch = self.journal, self._place.rank, start.epoch
        try:
            recording = journal.recording(epoch, start.step)
            for parcel in self._received(start) if self._rule.dispatch else self._read(start, [rank]):
                running.step = max(running.step, parcel.step + 1)
                if rank in parcel.batches:
                    self._parcel, round = parcel, parcel.round
                    self._receipts.append((parcel.step, round.cuts[rank], round.real))
                    if recording:
                        self._note_batch(epoch, parcel)
                    yield parcel.batches[rank]
                    recording = journal.recording(epoch, running.step)
                elif recording and not any(parcel.round.cuts):
                    journal.note(
                        events.Drop, epoch=epoch, step=parcel.step, samples=journal.numbered(parcel.round.items)
                    )
            journal.note(events.EpochEnd, epoch=epoch)
            journal.sync(now=True)
            if self._running is running:
                self._running = None
        finally:
            if self._started is start:
                self._iterating = False

    def _read(self, start: Position, ranks: list[int]) -> Iterator[Parcel]:
        journal, began = self.journal, perf_counter_ns()
        for parcel in self._reader.parcels(start, ranks):
            if parcel.read and journal.active:
                journal.note(
                    events.Read, began, epoch=start.epoch, step=parcel.step, samples=journal.numbered(parcel.read)
                )
            yield parcel
            began = perf_counter_ns()

    def _received(self, start: Position) -> Iterator[Parcel]:
        journal = self.journal
        for parcel, began in dispatched(self._read(start, list(range(self._place.ranks))), self._place):
            if parcel.batches and journal.active:
                samples = journal.numbered(parcel.round.items)
                journal.note(events.Broadcast, began, epoch=start.epoch, step=parcel.step, src=0, samples=samples)
            yield parcel

    def _note_batch(self, epoch: int, parcel: Parcel) -> None:
        round, journal = parcel.round, self.journal
        cut = round.cuts[self._place.rank]
        journal.note(
            events.Batch,
            epoch=epoch,
            step=parcel.step,
            samples=journal.numbered(parcel.read if self._reads_own_hand else round.hand(self._place.rank)),
            padded=[index for index, at in enumerate(cut) if at >= round.real] if cut[-1] >= round.real else [],
            first=cut.start,
            stride=cut.step,
        )
        journal.sync()

    def _dealing(self) -> dict[str, Any]:
        rule = self._rule
        return {
            "samples": self._reader.size,
            "batch_size": rule.batch_size,
            "ranks": rule.ranks,
            "deal": rule.deal,
            "dispatch": rule.dispatch,
            "stream": self._stream,
            "shuffle": self._reader.shuffles,
            "sampler": self._reader.sampler_name,
            "drop_last": rule.drop_last,
            "even_batches": rule.even,
            "stream_workers": self._workers if self._stream else 0,
        }

    def _settings(self) -> dict[str, Any]:
        backend = str(process_group().get_backend()) if self._place.connected else None
        return self._dealing() | {"seed": self._coming.seed, "backend": backend}

    def _agreed_seed(self, seed: int) -> int:
        """Rank 0's, once it is clear that all ranks shard the same thing in the same way."""
        (seed, first), *others = self._place.from_each((seed, self._dealing()))
        for rank, (_, other) in enumerate(others, start=1):
            for name in (name for name in first if first[name] != other[name]):
                raise InputError(
                    f"The ranks' loaders differ: {name} is {first[name]!r} on rank 0 and {other[name]!r} on rank "
                    f"{rank}. Give every rank the same loader over the whole dataset."
                )
        return seed
