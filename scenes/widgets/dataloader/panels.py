"""What stands beside the ranks' rows: counters, gradients, the ledger and the verdict."""

from scenes.storyboards.dataloader.shots import Action, Shot
from scenes.widgets import theme
from scenes.widgets.curves import bend, part_of
from scenes.widgets.dataloader.floor import HEADINGS_Y, HEIGHT, PANEL_LEFT, Floor
from scenes.widgets.key import figure, headline
from scenes.widgets.shapes import Box, Label, Line, Picture, ease, faded, staggered
from scenes.widgets.theme import LEFT, MARGIN, RIGHT, Type

COUNTERS_Y = 796


def counters(floor: Floor, done: int) -> Picture:
    delivered, repeats = floor.deal.tallies[done]
    values = {"steps": done, "delivered": delivered, "repeats": repeats}
    picture: Picture = {}
    for x, (name, value) in zip((0, 190, 440), values.items(), strict=True):
        meaning = name.removesuffix("s") if value == 1 else name
        picture |= figure(name, _short(value), meaning, PANEL_LEFT + x, COUNTERS_Y)
    return picture


def _short(value: int) -> str:
    return f"{value:,}" if value < 10**6 else f"{value / 1e6:.3g} M"


def gradients(floor: Floor, shot: Shot, progress: float) -> Picture:
    """One weight's gradient on each rank, before the all-reduce and after."""
    parts = {rank: floor.deal.epoch.all_reduces[rank, shot.step] for rank in floor.tops}
    largest = max(abs(part.before or 0) for part in parts.values())
    form = "+.3f" if 0.05 <= largest < 100 else "+.1e"
    middles = {rank: top + HEIGHT / 2 for rank, top in floor.tops.items()}
    own_x = floor.rows_right + 116
    after_x = min(RIGHT - 60, own_x + 800)
    hub_x = (own_x + after_x) / 2
    hub_y = (min(middles.values()) + max(middles.values())) / 2
    gathered = ease(progress) if shot.action is Action.AVERAGE else float(shot.action is Action.SHARE)
    shared = ease(progress) if shot.action is Action.SHARE else 0.0

    def number(value: float | None, x: float, y: float, color: theme.Color) -> Label:
        return Label(format(value, form).replace("-", "−"), x, y, Type.HEADING, color, 0.5, bold=True)

    picture: Picture = {("gradient", "own"): Label("own gradient", own_x, HEADINGS_Y, Type.SMALL + 2, theme.MUTED, 0.5)}
    after: Picture = {("gradient", "applied"): Label("applied", after_x, HEADINGS_Y, Type.SMALL + 2, theme.MUTED, 0.5)}
    for rank, y in middles.items():
        hue = floor.hue(rank)
        picture["gradient", rank, "before"] = number(parts[rank].before, own_x, y, hue)
        if gathered:
            picture["gradient", rank, "in"] = Line(
                part_of(bend((own_x + 74, y), (hub_x - 86, hub_y)), gathered), hue, 2.5
            )
        if shared:
            way = part_of(bend((hub_x + 86, hub_y), (after_x - 74, y)), shared)
            picture["gradient", rank, "out"] = Line(way, theme.MUTED, 2.5, arrow=True)
        after["gradient", rank, "after"] = number(parts[rank].after, after_x, y, theme.TEXT)
    hub: Picture = {
        ("gradient", "hub"): Box(hub_x - 86, hub_y - 48, 172, 96, theme.PANEL, theme.TEXT, 2, 12),
        ("gradient", "hub", "name"): Label("average", hub_x, hub_y - 22, color=theme.MUTED, align=0.5),
        ("gradient", "mean"): number(next(iter(parts.values())).after, hub_x, hub_y + 16, theme.TEXT),
    }
    return picture | faded(hub, ease(gathered * 3 - 2)) | faded(after, ease(shared * 3 - 2))


def ledger(floor: Floor, arrival: float) -> Picture:
    deal, counts = floor.deal, floor.deal.ledger
    totals = {"delivered": counts.delivered, "repeats": counts.repeated, "reads": counts.reads}
    if counts.reads == 0 or all(line.reads == line.samples for line in counts.ranks.values()):
        del totals["reads"]
    if counts.dropped is not None:
        totals["dropped"] = counts.dropped
    y = HEADINGS_Y - 52
    first = max(floor.rows_right, LEFT + 300) + 200
    picture: Picture = {("ledger",): Label("All ranks", MARGIN, y, Type.HEADING, bold=True)}
    for index, (name, total) in enumerate(totals.items()):
        x = first + index * min(226, (RIGHT - first) / (len(totals) - 1))
        column: Picture = {
            ("figure", f"total {name}"): Label(
                _short(total), x, y, Type.FIGURE, theme.TEXT if total else theme.MUTED, 1, bold=True
            ),
            ("ledger", name): Label(name, x, HEADINGS_Y, Type.SMALL + 2, theme.MUTED, align=1),
        }
        for rank, top in floor.tops.items() if name != "dropped" else ():  # A dropped sample has no rank.
            value = (counts.ranks[rank].samples, deal.repeats_on(rank), counts.ranks[rank].reads)[index]
            color = floor.hue(rank) if value else theme.FAINT
            column["ledger", name, rank] = Label(f"{value:,}", x, top + HEIGHT / 2, Type.HEADING, color, 1, bold=True)
        picture |= faded(column, staggered(arrival, index, len(totals)))
    return picture


def verdict(floor: Floor, arrival: float) -> Picture:
    counts = floor.deal.ledger
    shares = {line.samples for line in counts.ranks.values()}
    figures = (
        (
            "each",
            max(shares),
            f"of {_short(counts.size or 0)} samples on {'each' if len(shares) == 1 else 'the fullest'} rank",
        ),
        (
            "total repeats",
            counts.repeated,
            "repeats, as padding" if counts.padding == counts.repeated > 0 else "repeats",
        ),
        ("total dropped", counts.dropped or 0, "dropped"),
    )
    return headline([(name, _short(value), meaning, theme.TEXT) for name, value, meaning in figures], 210, arrival)
