"""Which ranks, steps and samples of an epoch are drawn, when not all of them fit."""

from collections.abc import Iterator
from dataclasses import dataclass

from scenes.storyboards.dataloader.cast import Card, Deal

_MOST_ROWS = 6
_MOST_CARDS = 18
_MOST_COLUMNS = 12


@dataclass(frozen=True)
class Window:
    deal: Deal
    ranks: list[int]
    steps: list[int]
    per_batch: int
    whole_order: bool  # whether the sampler's row holds all those steps, or only the one being dealt

    def cards(self, step: int) -> list[Card]:
        cards = self.deal.cards(step)
        lengths = {rank: len(self.deal.hand(rank, step)) for rank in self.ranks} | {-1: len(cards)}
        return [card for card in cards if card.rank in lengths and self._shows(card, lengths[card.rank])]

    def _shows(self, card: Card, length: int) -> bool:
        """A batch's first cards and its last, which is where padding goes."""
        most = max(4, self.per_batch) if card.dropped else self.per_batch
        return length <= most or card.position < most - 1 or card.position == length - 1


def windows(deal: Deal) -> Iterator[Window]:
    """Those that show most come first."""
    steps = deal.steps
    longest = max(len(deal.hand(rank, step)) for rank in deal.ranks for step in {*steps[:_MOST_COLUMNS], steps[-1]})
    three, two = (sorted({*steps[:count], steps[-1]}) for count in (2, 1))
    choices = [(steps, True)] * (len(steps) <= _MOST_COLUMNS) + [(three, True), (three, False), (two, False)]
    for rows in (_MOST_ROWS, 4, 3):
        for per_batch in range(min(longest, _MOST_CARDS), 0, -1):
            for shown, whole_order in choices:
                # Abridged batches say little more for being long, so they give way to a third step.
                if per_batch == longest or per_batch <= 3 or shown is not two:
                    yield Window(deal, _ranks(deal, rows), shown, per_batch, whole_order)


def _ranks(deal: Deal, rows: int) -> list[int]:
    """The first ranks, the last, and the first one on which the epoch's end differs."""
    ranks, last = deal.ranks, deal.steps[-1]
    if len(ranks) <= rows:
        return ranks
    padded = {card.rank for card in deal.cards(last) if card.padded}
    usual = len(deal.hand(ranks[0], last))
    odd = [rank for rank in ranks if rank in padded or len(deal.hand(rank, last)) != usual]
    return sorted(list(dict.fromkeys([ranks[0], ranks[-1], *odd[:1], *ranks]))[: rows - 1])
