"""The two rows that samples come from: the dataset, and the sampler's order."""

from dataclasses import replace
from itertools import groupby

from scenes.storyboards.dataloader.cast import Card
from scenes.storyboards.dataloader.shots import Action, Part, Shot
from scenes.widgets import theme
from scenes.widgets.dataloader.cards import Style, card, ellipsis
from scenes.widgets.dataloader.floor import DATASET_TOP, HEIGHT, ORDER_TOP, Floor, Row
from scenes.widgets.key import row_title
from scenes.widgets.shapes import Box, Label, Line, Picture, dimmed, faded, in_flight, staggered, turn
from scenes.widgets.theme import LEFT, RIGHT, Type
from scenes.widgets.typesetting import first_fitting, width_of
from simulator.trace.quantities import counted

_ADDRESS_Y = ORDER_TOP + HEIGHT + 22


def dataset_row(floor: Floor, shot: Shot, arrival: float) -> Picture:
    cast, middle = floor.cast, DATASET_TOP + HEIGHT / 2
    detail = counted(cast.size, "sample") if cast.size and cast.size < 10**6 else ""
    picture = row_title("dataset", "Stream" if cast.stream else "Dataset", detail, middle)
    if not floor.dataset_has_cells:
        ends: Picture = {
            ("dataset", "first"): Label("0", LEFT + 18, middle, Type.LABEL, bold=True),
            ("dataset", "between"): Label("too many to draw one by one", (LEFT + RIGHT) / 2, middle, align=0.5),
            ("dataset", "last"): Label(
                str(cast.extent - 1) + " …" * (not cast.size), RIGHT - 18, middle, Type.LABEL, align=1, bold=True
            ),
        }
        return picture | faded(
            {("dataset",): Box(LEFT, DATASET_TOP, RIGHT - LEFT, HEIGHT, theme.STORED), **ends}, arrival
        )
    tallied = Part.LEDGER in shot.parts and floor.deal.whole
    for sample in range(cast.extent):
        box, times = floor.in_dataset(sample), floor.deal.epoch.deliveries[sample]
        cell = card(("dataset", sample), sample, box, style="dropped" if tallied and not times else "solid")
        if tallied:
            color = theme.MUTED if times == 1 else theme.TEXT
            cell["times", sample] = Label(
                f"×{times}", box.centre[0], box.bottom + 22, color=color, align=0.5, bold=times != 1
            )
            if width_of(f"×{times}", Type.SMALL, bold=True) > floor.dataset_pitch - 2:
                cell["times", sample] = Label(str(times), box.centre[0], box.bottom + 22, align=0.5, bold=True)
        picture |= faded(cell, staggered(arrival, sample, cast.extent))
    if tallied:
        picture["times", "heading"] = Label("seen", LEFT - 14, DATASET_TOP + HEIGHT + 22, color=theme.FAINT, align=1)
    return picture


def order_row(floor: Floor, shot: Shot, step: int, progress: float) -> Picture:
    cast, row = floor.cast, floor.order(step)
    detail = f"epoch {floor.deal.epoch.number:,}" if floor.window.whole_order else f"step {step:,}"
    picture = row_title("order", "Order" if cast.stream else "Sampler", detail, ORDER_TOP + HEIGHT / 2)
    real = [each for each in row.boxes if not each.padded]
    padding = [each for each in row.boxes if each.padded]
    for index, each in enumerate(real):
        share = turn(progress, index, len(real)) if shot.action is Action.ORDER else 1
        if share:
            picture |= _card(floor, shot, each, in_flight(floor.in_dataset(each.sample), row.boxes[each], share), share)
    for index, each in enumerate(padding if shot.tail != "plain" else ()):
        share = (
            turn(progress, index, len(padding), 0.92) if shot.action is Action.PAD else float(shot.tail == "settled")
        )
        if share < 1:
            picture |= card(("hole", each.step, each.place), each.sample, row.boxes[each], style="hole")
        if share:
            source = next((row.boxes[c] for c in real if c.sample == each.sample), floor.in_dataset(each.sample))
            box = in_flight(source, row.boxes[each], share)
            lift = 62 * min(1.0, 5 * share, 5 - 5 * share) * (source.y == box.y)
            picture |= _card(floor, shot, each, replace(box, y=box.y - lift), share)
    shown = [each for each in row.boxes if not each.padded or shot.tail != "plain"]
    last = max(row.boxes[each].right for each in shown) if shown else LEFT
    for x in row.ellipses:
        if x < last or not padding:
            picture |= faded(
                ellipsis(("order", round(x)), x, ORDER_TOP + HEIGHT / 2), progress if shot.action is Action.ORDER else 1
            )
    if shot.addressed:
        picture |= _addresses(floor, shot, row)
    return _bracketed(floor, shot, row, picture) if shot.bracket else picture


def _card(floor: Floor, shot: Shot, each: Card, box: Box, share: float) -> Picture:
    mine = shot.addressed and not each.dropped and floor.cast.pattern != "same"
    style: Style = "repeat" if each.padded else "dropped" if each.dropped and shot.tail == "settled" else "solid"
    name = ("order", each.step, each.place)
    color = floor.hue(each.rank) if mine else theme.STORED
    return card(
        name if share >= 1 else ("flying", *name),
        each.sample,
        box,
        color,
        style,
        z=1 if share >= 1 else 10 + 3 * each.place,
    )


def _addresses(floor: Floor, shot: Shot, row: Row) -> Picture:
    """Under each batch, who gets it: colour is never the only cue."""
    groups = [list(cards) for _, cards in groupby(row.boxes, key=lambda each: (each.step, each.rank))]
    spans = [(row.boxes[group[0]].x, row.boxes[group[-1]].right) for group in groups]
    to_all = floor.cast.pattern == "same"
    names = [("all ranks", "all") if to_all else (f"rank {group[0].rank}", str(group[0].rank)) for group in groups]
    terse = any(
        width_of(f"to {name[0]}", Type.SMALL) > right - left + 6
        for name, (left, right), group in zip(names, spans, groups, strict=True)
        if not group[0].dropped
    )
    picture: Picture = (
        {("address",): Label("to rank", LEFT - 14, _ADDRESS_Y, color=theme.MUTED, align=1)} if terse else {}
    )
    for name, (left, right), (first, *others) in zip(names, spans, groups, strict=True):
        options = [name[1] if terse else f"to {name[0]}"]
        if first.dropped:
            options = ["dropped", "–"] if shot.tail == "settled" else []
        if first.padded and shot.tail == "plain":
            continue
        if text := first_fitting(options, right - left + 6, Type.SMALL):
            if shot.tail == "plain":
                right = max(row.boxes[each].right for each in (first, *others) if not each.padded)
            picture["address", first.step, first.place] = Label(
                text, (left + right) / 2, _ADDRESS_Y, color=theme.MUTED, align=0.5
            )
    return picture


def _bracketed(floor: Floor, shot: Shot, row: Row, picture: Picture) -> Picture:
    opening = [each for each in floor.cast.opening if not each.padded]
    inside = [each for each in opening if shot.bracket == "global batch" or each.rank == opening[0].rank]
    places = {("order", each.step, each.place) for each in inside}
    boxes = [box for each, box in row.boxes.items() if ("order", each.step, each.place) in places]
    left, right, y = boxes[0].x, boxes[-1].right, ORDER_TOP - 14
    text = f"{shot.bracket}: {len(places):,}"
    x = max((left + right) / 2, LEFT + width_of(text, Type.LABEL, bold=True) / 2)
    picture = dimmed(picture) | {key: shape for key, shape in picture.items() if key[-3:] in places or key[0] == "row"}
    return picture | {
        ("bracket",): Line(((left, y + 8), (left, y), (right, y), (right, y + 8)), theme.TEXT, 2.5),
        ("bracket", "label"): Label(text, x, y - 24, Type.LABEL, align=0.5, bold=True),
    }
