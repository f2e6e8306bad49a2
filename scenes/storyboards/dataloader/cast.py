"""The epochs of one data loader run, as cards: one for each sample that a rank got, or that was dropped."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from simulator.errors import InputError
from simulator.trace.events import Batch
from simulator.trace.ledger import Epoch
from simulator.trace.replay import Replay
from simulator.trace.trace import Run

Pattern = Literal["alone", "same", "stride", "split", "batches"]


@dataclass(frozen=True, order=True)
class Card:
    step: int
    place: int  # in the step's global batch
    rank: int  # -1 if the sample was dropped
    position: int  # in the rank's batch
    sample: int
    padded: bool = False
    repeat: bool = False

    @property
    def dropped(self) -> bool:
        return self.rank < 0


class Deal:
    """One epoch. Ranks work side by side, so a repeat is judged by step, then by place, then by rank."""

    def __init__(self, run: Run, epoch: Epoch) -> None:
        self.epoch = epoch
        self.ledger = epoch.ledger(run)
        self.whole = self.ledger.dropped is not None
        self.ranks = list(self.ledger.ranks)
        self._batches: dict[int, list[Batch]] = {}
        for (_, step), batch in sorted(epoch.batches.items()):
            if batch.samples:
                self._batches.setdefault(step, []).append(batch)
        self.steps = sorted(self._batches)
        self._repeats: set[tuple[int, int, int]] = set()
        self.tallies = [(0, 0)]  # deliveries and repeats, after each number of steps
        seen: set[int] = set()
        for step in self.steps:
            entries = sorted(self._entries(step))
            for _, rank, position, sample in entries:
                if sample in seen:
                    self._repeats.add((rank, step, position))
                seen.add(sample)
            self.tallies.append((self.tallies[-1][0] + len(entries), len(self._repeats)))

    def cards(self, step: int) -> list[Card]:
        if step not in self._batches:
            return [Card(step, at, -1, at, sample) for at, sample in enumerate(self.epoch.drops[step].samples)]
        padded = {(batch.rank, position) for batch in self._batches[step] for position in batch.padded}
        return [
            Card(step, place, rank, at, sample, (rank, at) in padded, (rank, step, at) in self._repeats)
            for place, rank, at, sample in sorted(self._entries(step))
        ]

    def length(self, step: int) -> int:
        """Of the step's global batch."""
        return 1 + max(place for place, _, _, _ in self._entries(step))

    def hand(self, rank: int, step: int) -> list[int]:
        batch = self.epoch.batches.get((rank, step))
        return [] if batch is None else batch.samples

    def held(self, rank: int, step: int) -> set[int]:
        """All that the rank read or was sent in that step."""
        sent = self.epoch.broadcasts.get((rank, step))
        read = (sample for read in self.epoch.reads.get(rank, ()) if read.step == step for sample in read.samples)
        return {*read, *(sent.samples if sent else ())}

    def repeats_on(self, rank: int) -> int:
        return self._repeats_by_rank[rank]

    @cached_property
    def _repeats_by_rank(self) -> Counter[int]:
        return Counter(rank for rank, _, _ in self._repeats)

    @cached_property
    def dropped_step(self) -> int | None:
        return max(
            (step for step, drop in self.epoch.drops.items() if drop.samples and step not in self._batches),
            default=None,
        )

    @cached_property
    def order(self) -> list[int]:
        return [
            sample for step in self.steps for sample in {p: s for p, _, _, s in sorted(self._entries(step))}.values()
        ]

    def _entries(self, step: int) -> list[tuple[int, int, int, int]]:
        """(place, rank, position, sample). Batches that name no place stand one after another."""
        entries: list[tuple[int, int, int, int]] = []
        batches = self._batches[step]
        alike = all(batch.samples == batches[0].samples for batch in batches)
        for batch in batches:
            first = batch.first if batch.first is not None else 0 if alike else len(entries)
            entries += [(first + at * batch.stride, batch.rank, at, sample) for at, sample in enumerate(batch.samples)]
        return entries


class Cast:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.epochs = [e for e in Replay(run).at_end().epochs.all if any(b.samples for b in e.batches.values())]
        if not self.epochs:
            raise InputError(f"Run {run.id} cannot be drawn: no rank got a batch. Iterate the loader while recording.")
        # A peek at the loader, or a resumed epoch, gives way to a whole one.
        self.start = next((index for index, epoch in enumerate(self.epochs) if epoch.is_whole(run)), 0)
        self.first = first = Deal(run, self.epochs[self.start])
        self.stream = bool(run.settings.get("stream"))
        # A stream's samples are known only by position, which says nothing of how its epochs differ.
        following = [] if self.stream else self.epochs[self.start + 1 : self.start + 2]
        self.deals = [first, *(Deal(run, epoch) for epoch in following if epoch.is_whole(run))]
        self.dispatch = bool(first.epoch.broadcasts)
        self.all_ranks_recorded = len(first.ranks) >= run.rank_count
        self.size = run.setting("samples", int) or first.ledger.size
        drops = [sample for deal in self.deals for drop in deal.epoch.drops.values() for sample in drop.samples]
        self.extent = max(self.size or 0, *(1 + max([*deal.epoch.deliveries, *drops]) for deal in self.deals))
        self.opening = first.cards(first.steps[0])
        real = [card.sample for step in first.steps[:50] for card in first.cards(step) if not card.repeat]
        self.in_order = real == sorted(real)
        self.shuffled = not self.in_order and bool(run.settings.get("shuffle")) and not run.settings.get("sampler")
        self.one_order = all(batch.first is not None for batch in first.epoch.batches.values())

    @cached_property
    def pattern(self) -> Pattern:
        """How the first step was dealt."""
        first, step = self.first, self.first.steps[0]
        if self.run.rank_count == 1:
            return "alone"
        if len({card.place for card in self.opening}) < len(self.opening):
            return "same"
        if any(batch.stride > 1 for (_, at), batch in first.epoch.batches.items() if at == step):
            return "stride"
        return "split" if self.run.settings.get("deal") == "split" else "batches"

    @cached_property
    def reads_too_much(self) -> bool:
        """Whether, in the first step, each rank read the others' samples as well as its own."""
        first, step = self.first, self.first.steps[0]
        return not self.dispatch and all(first.held(rank, step) > set(first.hand(rank, step)) for rank in first.ranks)
