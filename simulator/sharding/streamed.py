"""Reads a stream. It cannot skip ahead, so a rank reads every sample and collates only its own."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from simulator.sharding.anatomy import kept_options
from simulator.sharding.dealing import Dealer, Rule
from simulator.sharding.parcel import Parcel, Position
from simulator.sharding.randomness import Randomness, epoch_generator


class _DealingCollate:
    """Given a global batch, collates the wanted ranks' hands. With workers, each has its own copy and its own start."""

    def __init__(
        self, rule: Rule, ranks: Sequence[int], collate: Callable[[Any], Any], batched: bool, aside: Randomness
    ) -> None:
        self._dealer = Dealer(rule)
        self._ranks = ranks
        self._collate = collate
        self._batched = batched
        self._aside = aside
        self._worker: int | None = None

    def __call__(self, samples: list[Any]) -> tuple[int | None, int, dict[int, Any]]:
        if self._worker is None and (worker := get_worker_info()):
            self._worker = worker.id
            self._aside = Randomness(worker.seed, (1 + self._ranks[0]) * worker.num_workers)
        round = self._dealer.deal(samples)
        hands = {rank: round.hand(rank) for rank in self._ranks if round.cuts[rank]}
        # Ranks collate different samples. If that drew on the stream's randomness, their orders would drift apart.
        with self._aside:
            batches = {rank: self._collate(hand if self._batched else hand[0]) for rank, hand in hands.items()}
        return self._worker, len(samples), batches


class StreamReader:
    size: int | None = None
    sampler_name: str | None = None
    shuffles = False

    def __init__(self, loader: DataLoader[Any], rule: Rule) -> None:
        self._loader = loader
        self._rule = rule

    def steps(self, position: Position) -> list[int] | None:
        stream = self._loader.dataset
        # Each worker ends with a short batch of its own, and its share is unknown.
        if not isinstance(stream, Sized) or self._loader.num_workers > 1:
            return None
        return self._rule.steps(len(stream))

    def draw(self, position: Position) -> None:
        """A stream's order is known only as it is read."""

    def parcels(self, position: Position, ranks: Sequence[int]) -> Iterator[Parcel]:
        user, rule, stream = self._loader, self._rule, self._loader.dataset
        randomness = Randomness(position.seed, position.epoch)
        generator = epoch_generator(position.seed, position.epoch)
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(position.epoch)
        elif isinstance(own := getattr(stream, "generator", None), torch.Generator):
            own.manual_seed(generator.initial_seed())
        # Workers start afresh in each epoch, with the same seeds on every rank.
        collate = _DealingCollate(rule, ranks, user.collate_fn, user.batch_size is not None, randomness)
        loader = DataLoader(stream, rule.round_size, collate_fn=collate, generator=generator, **kept_options(user))
        with randomness:
            fetched = iter(loader)
        # These deal positions just as the workers' dealers dealt the samples.
        dealers: dict[int | None, Dealer] = {}
        step = count = 0
        while True:
            with randomness:
                worker, length, batches = next(fetched, (None, 0, {}))
            if not length:
                return
            positions = list(range(count, count + length))
            round = dealers.setdefault(worker, Dealer(rule)).deal(positions)
            yield Parcel(step, round, batches if step >= position.step else {}, positions)
            step, count = step + 1, count + length
