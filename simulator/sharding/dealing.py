"""The dealing rules, as pure functions over lists.

Every rule works one step at a time: take a global batch, pad it at its end with samples from the epoch's start if it
is short, and cut it among the ranks.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, cycle, islice, pairwise
from typing import Any, NamedTuple

from simulator.errors import InputError

DEALS = ("batches", "split", "stride", "none")


class Round(NamedTuple):
    """One step's global batch."""

    items: Sequence[Any]
    real: int  # how many of the items come before the padding
    cuts: Sequence[range]  # each rank's places in `items`; all empty if the round is dropped

    def hand(self, rank: int) -> list[Any]:
        cut = self.cuts[rank]
        return list(self.items[cut.start : cut.stop : cut.step])


@dataclass(frozen=True)
class Rule:
    deal: str
    ranks: int
    batch_size: int | None  # the loader's own; None if its batches vary
    drop_last: bool = False
    even: bool = True
    dispatch: bool = False

    def __post_init__(self) -> None:
        if self.deal not in DEALS:
            raise InputError(f"Unknown deal {self.deal!r}. Use {', '.join(DEALS)}.")
        if self.dispatch and self.deal in ("stride", "none"):
            raise InputError(
                f"Dispatch gives each rank one slice of a global batch, so it cannot deal by {self.deal!r}. "
                "Deal by batches or split, or turn dispatch off."
            )
        if self.deal == "split" and self.batch_size is None:
            raise InputError("To split batches, the batch sampler needs a `batch_size`. Deal whole batches instead.")
        if self.deal == "split" and self.batch_size and self.batch_size % self.ranks:
            raise InputError(
                f"A batch of {self.batch_size} cannot be split evenly among {self.ranks} ranks. "
                f"Use a multiple of {self.ranks}, or deal whole batches."
            )

    @cached_property
    def batches_per_round(self) -> int:
        return self.ranks if self.deal in ("batches", "stride") else 1

    @cached_property
    def round_size(self) -> int:
        """Samples taken from the epoch's order for each step."""
        assert self.batch_size is not None
        return self.batch_size * self.batches_per_round

    @cached_property
    def whole_cuts(self) -> list[range]:
        return self.cuts(self.round_size)

    def cuts(self, count: int) -> list[range]:
        """Each rank's places in a global batch of `count` samples. Places from `count` on are padding."""
        ranks = range(self.ranks)
        if self.drop_last and count < self.round_size:
            return [range(0)] * self.ranks
        if self.deal == "none" or self.ranks == 1:
            return [range(count)] * self.ranks
        width = -(-count // self.ranks)
        if self.deal != "stride" and not self.dispatch:
            width = max(width, self.round_size // self.ranks)
        end = width * self.ranks if self.even else count
        if self.deal == "stride":
            return [range(rank, end, self.ranks) for rank in ranks]
        return [range(rank * width, min(end, (rank + 1) * width)) for rank in ranks]

    def steps(self, samples: int) -> list[int]:
        """How many batches each rank gets from that many samples."""
        whole, rest = divmod(samples, self.round_size)
        return [whole + bool(rest and cut) for cut in self.cuts(rest)]


class Dealer:
    """Deals one epoch. It remembers the epoch's start, where padding comes from."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._start: Sequence[Any] = ()

    def deal(self, items: Sequence[Any]) -> Round:
        rule, count = self._rule, len(items)
        self._start = self._start or items
        if count == rule.round_size:
            return Round(items, count, rule.whole_cuts)
        cuts = rule.cuts(count)
        missing = max(cut.stop for cut in cuts) - count
        return Round([*items, *islice(cycle(self._start), max(0, missing))], count, cuts)


def deal_samples(rule: Rule, order: Iterable[Any]) -> Iterator[Round]:
    dealer, size = Dealer(rule), rule.round_size
    if isinstance(order, Sequence):
        # Slices of a range or a memoryview cost nothing, so a rank's time does not grow with the others' samples.
        return map(dealer.deal, (order[start : start + size] for start in range(0, len(order), size)))
    samples = iter(order)
    return map(dealer.deal, iter(lambda: list(islice(samples, size)), []))


def deal_batches(rule: Rule, batches: Iterable[Sequence[Any]]) -> Iterator[Round]:
    """For a batch sampler of the user's own. Batches that it made unequal on purpose stay as they are."""
    dealer, remaining = Dealer(rule), filter(len, batches)
    first = group = list(islice(remaining, rule.batches_per_round))
    while group:
        following = list(islice(remaining, rule.batches_per_round))
        sizes = [len(batch) for batch in group]
        usual = all(size == rule.batch_size for size in sizes[:-1]) and (
            sizes[-1] == rule.batch_size or (not following and sizes[-1] < (rule.batch_size or 0))
        )
        if usual or rule.deal == "split":
            yield dealer.deal(list(chain.from_iterable(group)))
        else:
            yield _whole_batches(rule, group, first)
        group = following


def _whole_batches(rule: Rule, group: list[Sequence[Any]], first: list[Sequence[Any]]) -> Round:
    items, missing = list(chain.from_iterable(group)), rule.batches_per_round - len(group)
    if rule.deal == "none" or (missing and rule.drop_last):
        return Round(items, len(items), [range(0 if missing else len(items))] * rule.ranks)
    padding = list(islice(cycle(first if rule.even else [[]]), missing))
    edges = accumulate(map(len, [*group, *padding]), initial=0)
    return Round([*items, *chain.from_iterable(padding)], len(items), [range(a, b) for a, b in pairwise(edges)])
