"""A row for each rank, with the batches that it has got and the cards on their way to it."""

from dataclasses import dataclass, replace
from itertools import pairwise

from scenes.storyboards.dataloader.cast import Card
from scenes.storyboards.dataloader.shots import Action, Part, Shot
from scenes.widgets import theme
from scenes.widgets.dataloader.cards import Style, card, ellipsis
from scenes.widgets.dataloader.floor import FRAME, HEADINGS_Y, HEIGHT, Floor
from scenes.widgets.shapes import Box, Label, Line, Picture, dimmed, ease, faded, in_flight, turn
from scenes.widgets.theme import LEFT, MARGIN, Type
from simulator.trace.quantities import counted


@dataclass(frozen=True)
class Moment:
    done: int  # steps that have reached the ranks
    step: int  # the one being dealt or spoken of
    flight: float = 0  # how far that step's cards have come


def moment_of(floor: Floor, shot: Shot, progress: float) -> Moment:
    """Each step that is drawn gets an equal share of the motion, and so does each stretch that is not."""
    steps, start = floor.deal.steps, shot.dealt - shot.dealing
    if not shot.dealing:
        return Moment(shot.dealt, shot.step)
    drawn = [index for index in map(steps.index, floor.window.steps) if start <= index < shot.dealt]
    stretches = list(pairwise(sorted({start, shot.dealt, *drawn, *(index + 1 for index in drawn)})))
    number, share = divmod(progress * len(stretches), 1)
    if number >= len(stretches):
        return Moment(shot.dealt, steps[drawn[-1]] if drawn else shot.step)
    first, end = stretches[int(number)]
    if first in drawn:
        return Moment(first, steps[first], share)
    latest = max((steps[index] for index in drawn if index < first), default=shot.step)
    return Moment(first + int(share * (end - first)), latest)


def rank_rows(floor: Floor, shot: Shot, moment: Moment, progress: float) -> Picture:
    picture = _frames(floor)
    if shot.action in (Action.READ, Action.BROADCAST) or (shot.action is Action.SLICE and progress < 1):
        return picture | _whole_batch(floor, shot.action, progress)
    if Part.ORDER not in shot.parts and not shot.dealt:
        for rank, top in floor.tops.items():
            x = (LEFT + floor.rows_right) / 2
            picture["rank", rank, "unknown"] = Label(
                "?", x, top + HEIGHT / 2, Type.HEADING, theme.MUTED, 0.5, bold=True
            )
    arrived = set(floor.deal.steps[: moment.done])
    for step, column in floor.columns.items():
        flying = step == moment.step and moment.flight > 0
        if step not in arrived and not flying:
            continue
        batches: Picture = {
            ("step", step): Label(f"Step {step:,}", column.centre[0], HEADINGS_Y, Type.SMALL + 2, theme.MUTED, 0.5)
        }
        for index, rank in enumerate(floor.window.ranks):
            share = turn(moment.flight, index, len(floor.window.ranks), 0.45) if flying else 1
            batches |= _hand(floor, rank, step, share) if share else {}
        picture |= dimmed(batches) if shot.one_step and step != shot.step else batches
    for index, x in enumerate(floor.skipped_steps):
        if moment.done > len([step for step, column in floor.columns.items() if column.x < x]):
            for rank, top in floor.tops.items():
                picture |= ellipsis(("steps", index, rank), x, top + HEIGHT / 2)
    return picture


def _frames(floor: Floor) -> Picture:
    picture: Picture = {}
    for rank, top in floor.tops.items():
        picture["rank", rank] = Box(
            LEFT - FRAME,
            top - FRAME,
            floor.rows_right - LEFT + 2 * FRAME,
            HEIGHT + 2 * FRAME,
            theme.PANEL,
            theme.OUTLINE,
            1.5,
            10,
            z=-1,
        )
        picture["rank", rank, "name"] = Label(
            f"Rank {rank}", MARGIN, top + HEIGHT / 2, Type.HEADING, floor.hue(rank), bold=True
        )
    for before, rank in pairwise(floor.tops):
        if rank > before + 1:
            y = (floor.tops[before] + HEIGHT + floor.tops[rank]) / 2
            picture["rank", rank, "skipped"] = Label(
                f"… {counted(rank - before - 1, 'more rank')}", MARGIN, y, color=theme.FAINT
            )
    return picture


def _hand(floor: Floor, rank: int, step: int, share: float) -> Picture:
    row = floor.hand(rank, step)
    picture: Picture = {}
    for each, box in row.boxes.items():
        picture |= _own(floor, each, in_flight(floor.in_order(each), box, share), share)
    for x in row.ellipses if share >= 1 else ():
        picture |= ellipsis((rank, step), x, floor.tops[rank] + HEIGHT / 2)
    return picture


def _own(floor: Floor, each: Card, box: Box, share: float) -> Picture:
    name = ("batch", each.rank, each.step, each.position)
    z = 1 if share >= 1 else 10 + 3 * floor.window.ranks.index(each.rank)
    style: Style = "repeat" if each.repeat else "solid"
    return card(name if share >= 1 else ("flying", *name), each.sample, box, floor.hue(each.rank), style, z)


def _whole_batch(floor: Floor, action: Action, progress: float) -> Picture:
    """The first global batch on each rank that reads it or is sent it, and then shrinking to that rank's slice."""
    deal, step = floor.deal, floor.deal.steps[0]
    sender = next((sent.src for sent in deal.epoch.broadcasts.values() if sent.src in floor.tops), None)
    holders = [rank for rank in floor.tops if action is not Action.READ or sender in (None, rank)]
    receivers = [rank for rank in holders if action is Action.READ or rank != sender]
    picture: Picture = {}
    for rank in holders:
        row, held = floor.global_batch(floor.tops[rank]), deal.held(rank, step)
        share = (
            turn(progress, receivers.index(rank), len(receivers), 0.6)
            if rank in receivers and action is not Action.SLICE
            else 1
        )
        if action is Action.BROADCAST and sender is not None and rank != sender:
            x, start, end = floor.rows_right + FRAME + 2, floor.tops[sender] + HEIGHT / 2, floor.tops[rank] + HEIGHT / 2
            picture["broadcast", rank] = Line(
                ((x, start), (x + 22, start), (x + 22, end), (x + 2, end)), floor.hue(sender), 2.5, arrow=True
            )
        staying = 1 - ease(progress * 2.2) if action is Action.SLICE else 1
        for each, box in row.boxes.items():
            if not share or each.sample not in held:
                continue
            if action is Action.SLICE and each.rank == rank:
                sliding = ease(progress * 2 - 1)
                picture |= _own(
                    floor, each, replace(box, x=box.x + (floor.hand(rank, step).boxes[each].x - box.x) * sliding), 0
                )
                continue
            source = (
                floor.in_order(each) if action is Action.READ or sender is None else replace(box, y=floor.tops[sender])
            )
            name = ("held", rank, each.place)
            z = 1 if share >= 1 else 10 + 3 * holders.index(rank)
            drawn = card(
                name if share >= 1 else ("flying", *name),
                each.sample,
                in_flight(source, box, share),
                floor.hue(each.rank),
                z=z,
            )
            picture |= faded(drawn, staying)
        for x in row.ellipses if share >= 1 else ():
            picture |= faded(ellipsis(("held", rank, round(x)), x, floor.tops[rank] + HEIGHT / 2), staying)
    return picture
