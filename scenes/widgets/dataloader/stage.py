"""Composes the dataloader lesson's picture for any moment of any beat."""

from collections.abc import Iterator

from scenes.storyboards.beats import Beat
from scenes.storyboards.dataloader import dataloader_storyboard
from scenes.storyboards.dataloader.cast import Cast
from scenes.storyboards.dataloader.listing import listing
from scenes.storyboards.dataloader.shots import Action, Part, Shot
from scenes.widgets import theme
from scenes.widgets.dataloader import panels
from scenes.widgets.dataloader.floor import FRAME, PANEL_LEFT, RANKS_TOP, Floor
from scenes.widgets.dataloader.ranks import Moment, moment_of, rank_rows
from scenes.widgets.dataloader.supply import dataset_row, order_row
from scenes.widgets.key import Meaning, key
from scenes.widgets.listing import code_panel
from scenes.widgets.shapes import Picture, dimmed, moved
from simulator.trace.trace import Run

_TO_CENTRE_STAGE = 330


class DataloaderStage:
    def __init__(self, run: Run) -> None:
        self.cast = cast = Cast(run)
        self.floors = [Floor(cast, deal) for deal in cast.deals]
        self.storyboard = dataloader_storyboard(cast, self.floors[0].window)
        self.listing = listing(cast)

    def draw(self, beat: Beat[Shot], elapsed: float) -> Picture:
        shot, progress = beat.shot, beat.progress(elapsed)
        floor = self.floors[shot.deal]
        moment = moment_of(floor, shot, progress)
        picture: Picture = {}
        for part in shot.parts:
            drawn = self._part(part, floor, shot, moment, progress)
            picture |= dimmed(drawn) if part in shot.dimmed else drawn
        return picture | key(list(self._meanings(floor, shot)))

    def _part(self, part: Part, floor: Floor, shot: Shot, moment: Moment, progress: float) -> Picture:
        arrival = progress if shot.action is Action.APPEAR else 1.0
        match part:
            case Part.DATASET:
                alone = shot.parts == part
                return moved(dataset_row(floor, shot, arrival if alone else 1.0), 0, _TO_CENTRE_STAGE * alone)
            case Part.ORDER:
                return order_row(floor, shot, moment.step, progress)
            case Part.RANKS:
                spare = (theme.WIDTH - theme.MARGIN - floor.rows_right) / 2 - theme.MARGIN / 2
                return moved(rank_rows(floor, shot, moment, progress), spare * (Part.FIGURES in shot.parts), 0)
            case Part.CODE:
                # Once the dealing has begun, the code would lie in the cards' way, and comes back only when spoken of.
                if Part.COUNTERS in shot.parts and (
                    shot.dealing or not any(shot.code in line for line in self.listing if shot.code)
                ):
                    return {}
                return code_panel(self.listing, PANEL_LEFT, RANKS_TOP - FRAME, panels.COUNTERS_Y - 38, shot.code)
            case Part.COUNTERS:
                return panels.counters(floor, moment.done)
            case Part.GRADIENTS:
                return panels.gradients(floor, shot, progress)
            case Part.FIGURES:
                return panels.verdict(floor, arrival)
        return panels.ledger(floor, arrival)

    def _meanings(self, floor: Floor, shot: Shot) -> Iterator[Meaning]:
        if Part.DATASET in shot.parts:
            yield Meaning("sample", theme.STORED)
        if shot.addressed or shot.dealt:
            yield Meaning("dealt, in its rank’s colour", theme.RANKS[0], also=theme.RANKS[1 : len(floor.tops)])
        if floor.deal.tallies[shot.dealt][1] or (shot.tail == "settled" and floor.deal.ledger.padding):
            yield Meaning("repeat", theme.MUTED, "hatched")
        if shot.tail == "settled" and floor.deal.ledger.dropped:
            yield Meaning("dropped", theme.FAINT, "empty")
