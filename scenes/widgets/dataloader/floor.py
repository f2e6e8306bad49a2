"""Where each card of one epoch stands: in the dataset, in the sampler's order, and in its rank's row."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from scenes.storyboards.dataloader.cast import Card, Cast, Deal
from scenes.storyboards.dataloader.window import Window, windows
from scenes.widgets import theme
from scenes.widgets.shapes import Box
from scenes.widgets.theme import LEFT, RIGHT, Color, Type
from scenes.widgets.typesetting import width_of

HEIGHT, GAP, ELLIPSIS = 54, 4, 34
DATASET_TOP, ORDER_TOP, HEADINGS_Y, RANKS_TOP, BOTTOM = 136, 268, 392, 424, 858
PANEL_LEFT = 1168
FRAME = 8
_ROW_ROOM = PANEL_LEFT - 40 - LEFT
_BATCH_GAP, _COLUMN_GAP, _SKIPPED_RANKS = 14, 30, 26
_NARROWEST_CELL = 38


@dataclass(frozen=True)
class Row:
    """Cards from left to right, with an ellipsis wherever some are left out."""

    boxes: dict[Card, Box]
    ellipses: list[float]
    right: float


class Floor:
    def __init__(self, cast: Cast, deal: Deal) -> None:
        self.cast, self.deal = cast, deal
        tightest = max(40.0, width_of(str(cast.extent - 1), Type.SMALL, bold=True) + 14)
        for window in windows(deal):
            self.window: Window = window
            self.cards = functools.cache(window.cards)
            roomy = (width for width in (max(62, tightest + 12), max(54, tightest + 6), max(46, tightest), tightest))
            if any(self._fits_with(width) for width in roomy):
                break
        self.order = functools.cache(self._order)
        ranks, y = window.ranks, float(RANKS_TOP)
        skips = sum(b > a + 1 for a, b in pairwise(ranks))
        pitch = min(96.0, (BOTTOM - RANKS_TOP - HEIGHT - skips * _SKIPPED_RANKS) / max(1, len(ranks) - 1))
        self.tops = {ranks[0]: y}
        for before, rank in pairwise(ranks):
            self.tops[rank] = y = y + pitch + _SKIPPED_RANKS * (rank > before + 1)
        self.dataset_pitch = min(self.width + GAP, (RIGHT - LEFT + GAP) / cast.extent)
        self.dataset_has_cells = self.dataset_pitch >= _NARROWEST_CELL

    def hue(self, rank: int) -> Color:
        return theme.RANKS[self.window.ranks.index(rank)]

    def in_dataset(self, sample: int) -> Box:
        if self.dataset_has_cells:
            return Box(LEFT + sample * self.dataset_pitch, DATASET_TOP, self.dataset_pitch - GAP, HEIGHT)
        x = LEFT + (RIGHT - LEFT - self.width) * sample / (self.cast.extent - 1)
        return Box(x, DATASET_TOP, self.width, HEIGHT)

    def in_order(self, card: Card) -> Box:
        boxes = self.order(card.step).boxes
        return next(box for other, box in boxes.items() if (other.step, other.place) == (card.step, card.place))

    def hand(self, rank: int, step: int) -> Row:
        cards = [card for card in self.cards(step) if card.rank == rank]
        row = self._row(cards, [card.position for card in cards], self.columns[step].x, 0)
        return replace(row, boxes={card: replace(box, y=self.tops[rank]) for card, box in row.boxes.items()})

    def global_batch(self, top: float) -> Row:
        """The first step's cards, as one rank holds them before it keeps its own."""
        cards = self.cards(self.deal.steps[0])
        return self._row(cards, [card.place for card in cards], LEFT, top)

    def _fits_with(self, width: float) -> bool:
        self.width, self.columns, self.skipped_steps = width, {}, []
        steps, x = self.window.steps, float(LEFT)
        for index, step in enumerate(steps):
            if index and self.deal.steps.index(step) > self.deal.steps.index(steps[index - 1]) + 1:
                self.skipped_steps.append(x + ELLIPSIS / 2 - 8)
                x += ELLIPSIS + _COLUMN_GAP - 16
            hands = [[card for card in self.cards(step) if card.rank == rank] for rank in self.window.ranks]
            widest = max(self._row(hand, [card.position for card in hand], 0, 0).right for hand in hands)
            self.columns[step] = Box(x, HEADINGS_Y, max(widest, width_of(f"Step {step:,}", Type.SMALL + 2)), 0)
            x = self.columns[step].right + _COLUMN_GAP
        self.rows_right = x - _COLUMN_GAP
        if self.cast.dispatch or self.cast.reads_too_much:
            self.rows_right = max(self.rows_right, self.global_batch(0).right)
        return self.rows_right - LEFT <= _ROW_ROOM and all(self._order(step).right <= RIGHT for step in self._steps)

    @property
    def _steps(self) -> list[int]:
        return self.window.steps + ([] if self.deal.dropped_step is None else [self.deal.dropped_step])

    def _order(self, step: int) -> Row:
        steps = self._steps if self.window.whole_order or step not in self._steps else [step]
        by_place = {(card.step, card.place): card for each in steps for card in reversed(self.cards(each))}
        cards = sorted(by_place.values())
        row = self._row(cards, [self._number(card) for card in cards], LEFT, ORDER_TOP, batches=True)
        more = steps[-1] != self._steps[-1] or not self.deal.whole
        return Row(row.boxes, [*row.ellipses, row.right + ELLIPSIS / 2], row.right + ELLIPSIS) if more else row

    def _number(self, card: Card) -> int:
        """The card's place in the whole epoch's order."""
        return self._starts[card.step] + card.place

    @functools.cached_property
    def _starts(self) -> dict[int, int]:
        starts, total = {}, 0
        for step in self.deal.steps:
            starts[step] = total
            total += self.deal.length(step)
        return starts | dict.fromkeys(self.deal.epoch.drops.keys() - starts.keys(), total)

    def _row(self, cards: Sequence[Card], numbers: Sequence[int], x: float, top: float, batches: bool = False) -> Row:
        boxes, ellipses = {}, []
        for index, card in enumerate(cards):
            if numbers[index] > (numbers[index - 1] + 1 if index else 0):
                ellipses.append(x + (ELLIPSIS - GAP) / 2)
                x += ELLIPSIS
            elif batches and index and self._batch_of(card) != self._batch_of(cards[index - 1]):
                x += _BATCH_GAP
            boxes[card] = Box(x, top, self.width, HEIGHT)
            x += self.width + GAP
        return Row(boxes, ellipses, x - GAP)

    def _batch_of(self, card: Card) -> tuple[int, int]:
        return card.step, 0 if self.cast.pattern == "stride" else card.rank
