"""Reads a dataset that has indices: the order is dealt first, so each rank fetches only its own samples."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from itertools import islice, tee
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from simulator.errors import InputError
from simulator.sharding.anatomy import batch_sampler_of, kept_options, nested_samplers
from simulator.sharding.dealing import Round, Rule, deal_batches, deal_samples
from simulator.sharding.journal import OWN_LOADERS
from simulator.sharding.parcel import Parcel, Position
from simulator.sharding.randomness import Randomness, epoch_generator

_ENDLESS_CHUNK = 1024


class _Feed:
    """The sampler of our DataLoader. It outlives epochs, so that persistent workers do too."""

    def __init__(self) -> None:
        self.hands: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.hands


class IndexedReader:
    def __init__(self, loader: DataLoader[Any], rule: Rule) -> None:
        self._rule = rule
        self._batcher = batcher = batch_sampler_of(loader)
        # torch's own batch sampler only counts off samples, which the dealing does faster.
        self._draws_batches = batcher is not None and type(batcher) is not BatchSampler
        sampler: Any = loader.sampler if batcher is None else batcher if self._draws_batches else batcher.sampler
        self._sampler: Any = sampler
        if self._draws_batches and rule.deal == "stride":
            raise InputError(
                f"Dealing by stride would break up the batches that {type(batcher).__name__} makes. "
                "Deal whole batches instead."
            )
        self._dataset = loader.dataset
        kind = type(self._sampler)
        self._seed_decides = kind in (SequentialSampler, RandomSampler)
        is_plain = self._seed_decides and operator.length_hint(sampler) == self.size and not _replaces(sampler)
        self.sampler_name = None if is_plain else kind.__name__
        self.shuffles = kind is not SequentialSampler
        self._counted: tuple[list[Any], list[int]] | None = None
        self._feed = _Feed()
        feeding: dict[str, Any] = {"batch_sampler": self._feed}
        if loader.batch_sampler is None:
            feeding = {"sampler": self._feed, "batch_size": None}
        self._loader = DataLoader(
            loader.dataset,
            collate_fn=loader.collate_fn,
            generator=loader.generator,
            persistent_workers=loader.persistent_workers,
            **feeding,
            **kept_options(loader),
        )
        OWN_LOADERS.add(self._loader)

    @property
    def size(self) -> int | None:
        return len(self._dataset) if isinstance(self._dataset, Sized) else None

    def steps(self, position: Position) -> list[int] | None:
        if self._seed_decides:
            return self._rule.steps(len(self._sampler))
        # A sampler's own `len` may be wrong, or change with each epoch, so its order is counted.
        # One that has not begun is drawn again when it does, since the user may yet change the sampler.
        self.draw(position := dataclasses.replace(position))
        if position.order is None:
            return None
        if not self._draws_batches:
            return self._rule.steps(len(position.order))
        if self._counted is None or self._counted[0] is not position.order:
            dealt = [round.cuts for round in self._rounds(position)]
            self._counted = position.order, [sum(bool(cuts[r]) for cuts in dealt) for r in range(self._rule.ranks)]
        return self._counted[1]

    def draw(self, position: Position) -> None:
        if position.order is None and not self._seed_decides and _length_is_known(self._sampler):
            position.order = [_plain(entry) for entry in self._order(position)]

    def parcels(self, position: Position, ranks: Sequence[int]) -> Iterator[Parcel]:
        rounds: Iterator[Round] = islice(self._rounds(position), position.step, None)
        fetch: Callable[[list[Any]], Any] = self._fetch
        if self._loader.num_workers or self._loader.pin_memory or self._loader.batch_sampler is None:
            # Workers fetch ahead of the loop, so they get an iterator of their own over the same rounds.
            ahead, rounds = tee(rounds)
            hands = (round.hand(rank) for round in ahead for rank in ranks if round.cuts[rank])
            self._feed.hands = (hand[0] for hand in hands) if self._batcher is None else hands
            fetch = partial(_next_from, iter(self._loader))
        for step, round in enumerate(rounds, position.step):
            batches, read = {}, []
            for rank in ranks:
                if hand := round.hand(rank):
                    read += hand
                    batches[rank] = fetch(hand)
            yield Parcel(step, round, batches, read)

    def _fetch(self, indices: list[Any]) -> Any:
        """All that a DataLoader without workers does, without its overhead for each batch."""
        dataset = self._loader.dataset
        fetch_many = getattr(dataset, "__getitems__", None)
        return self._loader.collate_fn(fetch_many(indices) if fetch_many else [dataset[index] for index in indices])

    def _rounds(self, position: Position) -> Iterator[Round]:
        order = self._order(position) if position.order is None else position.order
        return deal_batches(self._rule, order) if self._draws_batches else deal_samples(self._rule, order)

    def _order(self, position: Position) -> Iterable[Any]:
        sampler = self._sampler
        if type(sampler) is SequentialSampler:
            return range(len(sampler))
        if self.sampler_name is None:
            generator = epoch_generator(position.seed, position.epoch)
            return torch.randperm(len(sampler), generator=generator, device="cpu").numpy().data
        return self._own_order(position.seed, position.epoch)

    def _own_order(self, seed: int, epoch: int) -> Iterator[Any]:
        """From the user's sampler, with every source of randomness that can be reached seeded for this epoch."""
        randomness, generator = Randomness(seed, epoch), epoch_generator(seed, epoch)
        with randomness:
            for sampler in nested_samplers(self._sampler):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
        lenders = [s for s in nested_samplers(self._sampler) if _takes_generator(s)]
        drawn = None
        while True:
            own = [sampler.generator for sampler in lenders]
            try:
                for sampler in lenders:
                    sampler.generator = generator
                with randomness:
                    drawn = iter(self._sampler) if drawn is None else drawn
                    # A sampler may refill one list for every batch.
                    chunk = list(islice(map(list, drawn) if self._draws_batches else drawn, _ENDLESS_CHUNK))
            finally:
                for sampler, its_own in zip(lenders, own, strict=True):
                    sampler.generator = its_own
            if not chunk:
                return
            yield from chunk


def _plain(entry: Any) -> Any:
    """NumPy's integers would keep a saved state from loading with torch's `weights_only`."""
    return [*map(_plain, entry)] if type(entry) is list else int(entry) if isinstance(entry, np.integer) else entry


def _next_from(batches: Iterator[Any], indices: list[Any]) -> Any:
    return next(batches)


def _replaces(sampler: Any) -> bool:
    return bool(getattr(sampler, "replacement", False))


def _takes_generator(sampler: Any) -> bool:
    generator = vars(sampler).get("generator", False) if hasattr(sampler, "__dict__") else False
    return isinstance(generator, torch.Generator) or (generator is None and isinstance(sampler, RandomSampler))


def _length_is_known(sampler: Any) -> bool:
    """Without a length it may be endless, and cannot be drawn in advance."""
    try:
        return len(sampler) < sys.maxsize
    except (TypeError, NotImplementedError, OverflowError):
        return False
