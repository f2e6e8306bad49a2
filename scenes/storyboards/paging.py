"""The paging lesson's storyboard. Every number and claim in it is computed from the trace."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum, auto

from scenes.storyboards.beats import Beat, Chapter, Storyboard
from scenes.storyboards.clock import Stretch, slowdown_to_fill
from scenes.storyboards.words import ENDINGS, STAND_IN, VERDICT, conditions_of
from simulator.errors import InputError
from simulator.trace.events import Lookup, PageIn, PageOut, Release, Update
from simulator.trace.quantities import counted, format_bytes, format_fine_share, listed, printable
from simulator.trace.replay import final_state
from simulator.trace.summary import is_emulated
from simulator.trace.trace import Run

MOST_WORDS = 8


class Scene(IntEnum):
    TABLE = auto()
    STATE = auto()
    GPU = auto()
    WORDS = auto()
    LIT = auto()
    MERGED = auto()
    ROWS_IN = auto()
    STATE_IN = auto()
    UPDATE = auto()
    WRITE_BACK = auto()
    DROP = auto()
    HEAT = auto()
    HOTTEST = auto()
    REACH = auto()
    TRAFFIC = auto()
    VERDICT = auto()


@dataclass(frozen=True)
class Shot(Stretch):
    scene: Scene


class Cast:
    """The table, and the one step that is shown slowly: the first that updates rows, or else the first."""

    def __init__(self, run: Run) -> None:
        self.run, self.final = run, final_state(run).pages
        ends, updates, table = run.select(Release), run.select(Update), self.final.table
        self.release = next((end for end in ends if updates and end.t >= updates[0].end), next(iter(ends), None))
        start = max((end.t for end in ends if self.release and end.t < self.release.t), default=-1)
        own = [event for event in run.events if self.release and start < event.t <= self.release.t]
        self.lookups = [event for event in own if isinstance(event, Lookup) and event.ids]
        if table is None or not table.rows * table.row_bytes or not self.lookups or len(self.final.matrices) > 2:
            raise InputError(
                f"Run {run.id} cannot be drawn: it has no complete step on a table. Record a lookup, or a "
                "training step."
            )
        self.table, self.state = table, next((m for m in self.final.matrices.values() if m is not table), None)
        self.update = next((event for event in own if isinstance(event, Update)), None)
        self.copies = [event for event in own if isinstance(event, PageIn)]
        self.write_backs = [event for event in own if isinstance(event, PageOut)]
        self.counts = Counter(id for lookup in self.lookups for id in lookup.ids)
        # A stretch of the first lookup; one that has a repeat, if there is any near its start.
        ids, updated = self.lookups[0].ids, set(self.update.rows if self.update else self.counts)
        stretches = [ids[at : at + MOST_WORDS] for at in range(max(1, min(200, len(ids) - MOST_WORDS + 1)))]
        self.words = min(
            stretches, key=lambda words: (not updated.issuperset(words), abs(len(words) - len(set(words)) - 2))
        )
        self.rows = list(dict.fromkeys(self.words))
        self.noun = "word" if table.labels else "id"
        self.home = "on disk" if table.tier == "disk" else "in CPU RAM"

    def label(self, row: int) -> str:
        return printable(self.table.labels[row], 12) if row < len(self.table.labels) else f"{row:,}"


def paging_storyboard(cast: Cast) -> Storyboard[Shot]:
    chapters = [
        Chapter("table", "Must the GPU hold the whole table?", _table(cast)),
        Chapter("batch", "A batch needs few rows", _batch(cast)),
        Chapter("step", "There and back" if cast.write_backs else "Only those rows travel", _step(cast)),
        Chapter("time-lapse", "Again for every step", _heat(cast)),
        Chapter("verdict", VERDICT, _verdict(cast)),
    ]
    subject = printable(cast.run.setting("model", str) or "A table", 40)
    footnote = "Sizes leave out gradients. Within a step, moves show order, not duration."
    return Storyboard(subject, conditions_of([cast.run]), footnote, chapters, "step")


def _still(caption: str, scene: Scene, t: int, motion: float = 0.0) -> Beat[Shot]:
    arrives = scene in (Scene.TABLE, Scene.STATE, Scene.TRAFFIC, Scene.VERDICT)
    return Beat(caption, Shot(scene, start=t, end=t), motion, read_first=not arrives)


def _table(cast: Cast) -> list[Beat[Shot]]:
    table, state, t = cast.table, cast.state, cast.lookups[0].t
    size = format_bytes(table.rows * table.row_bytes)
    beats = [
        _still(
            f"An embedding table has a row of numbers for each {cast.noun}. This one has "
            f"{counted(table.rows, 'row')}: {size}.",
            Scene.TABLE,
            t,
            1.6,
        )
    ]
    if state is not None:
        owner = f" {printable(state.owner, 20)}" if state.owner else ""
        caption = (
            f"To train it, the optimizer{owner} keeps state for every row: "
            f"{format_bytes(state.rows * state.row_bytes)} more. Both "
            f"stay {cast.home}."
        )
        beats.append(_still(caption, Scene.STATE, t, 1.6))
    return [
        *beats,
        _still("Tables can be far larger than a GPU. How much of this one does the GPU need at once?", Scene.GPU, t),
        *[_still(STAND_IN, Scene.GPU, t)] * is_emulated(cast.run),
    ]


def _batch(cast: Cast) -> list[Beat[Shot]]:
    t, lookups, distinct = cast.lookups[0].t, cast.counts.total(), len(cast.counts)
    some = f" Here are {len(cast.words)} of them." * (lookups > len(cast.words))
    beats = [
        _still(
            f"One {'training ' * bool(cast.update)}step looks up {counted(lookups, cast.noun)}.{some}", Scene.WORDS, t
        ),
        _still(f"Each {cast.noun} needs only its own row.", Scene.LIT, t, 2.6),
    ]
    caption = f"Repeats are merged: the {lookups:,} lookups need only {counted(distinct, 'row')}."
    return [
        *beats,
        _still(caption if distinct < lookups else "None is repeated, so each brings one row.", Scene.MERGED, t, 1.6),
    ]


def _step(cast: Cast) -> list[Beat[Shot]]:
    beats, now = [], cast.lookups[0].t

    def move(caption: str, scene: Scene, until: int, motion: float) -> None:
        nonlocal now
        beats.append(Beat(caption, Shot(scene, start=now, end=(now := max(now, until))), motion))

    for matrix, scene, what in (
        (cast.table, Scene.ROWS_IN, "Just those rows are copied to the GPU"),
        (
            cast.state,
            Scene.STATE_IN,
            "The model computes with them. To train them, the optimizer needs their state too",
        ),
    ):
        if copies := [copy for copy in cast.copies if matrix and copy.matrix == matrix.name]:
            move(f"{what}: {format_bytes(sum(copy.bytes for copy in copies))}.", scene, copies[-1].end, 3.0)
    both = "rows and their state" if cast.update and len(cast.update.matrices) > 1 else "rows"
    if cast.update:
        move(
            f"The optimizer changes the {both} on the GPU. The originals are now out of date.",
            Scene.UPDATE,
            cast.update.end,
            1.2,
        )
    if cast.write_backs:
        size = format_bytes(sum(each.bytes for each in cast.write_backs))
        move(
            f"So the changes must travel back: {size} is written over the originals.",
            Scene.WRITE_BACK,
            cast.write_backs[-1].end,
            4.0,
        )
    assert cast.release is not None
    move(
        "Only then are the GPU’s copies dropped."
        if cast.write_backs
        else "Nothing was changed, so the copies are simply dropped.",
        Scene.DROP,
        cast.release.t,
        1.4,
    )
    return beats


def _heat(cast: Cast) -> list[Beat[Shot]]:
    pages, end = cast.final, cast.run.last_moment
    if pages.steps < 3 or cast.release is None:
        return []
    shot = Shot(
        Scene.HEAT, start=cast.release.t, end=end, slowdown=slowdown_to_fill(9, end - cast.release.t), lapse=True
    )
    caption = f"Now all {pages.steps:,} steps. The more often a part of the table travels, the stronger its colour."
    hottest = [
        f"“{cast.label(row)}”" if cast.table.labels else f"row {row:,}" for row, _ in pages.touches.most_common(2)
    ]
    untouched = cast.table.rows - len(pages.touches)
    rest = (
        f"Counted one by one, {counted(untouched, 'row')} never had to travel."
        if untouched
        else "Every row travelled at least once."
    )
    return [
        Beat(caption, shot, shot.seconds),
        _still(f"Needed most often: {listed(hottest)}.", Scene.HOTTEST, end),
        _still(rest, Scene.REACH, end),
    ]


def _verdict(cast: Cast) -> list[Beat[Shot]]:
    pages, end = cast.final, cast.run.last_moment
    ending = ENDINGS.get(cast.run.status)
    back = f", and {format_bytes(pages.bytes_out / pages.steps)} back" if pages.bytes_out else ""
    return [
        *([_still(f"{ending} after {counted(pages.steps, 'step')}.", Scene.TRAFFIC, end)] if ending else []),
        _still(
            f"The price is traffic: {format_bytes(pages.bytes_in / pages.steps)} to the GPU in an average step{back}.",
            Scene.TRAFFIC,
            end,
            0.0 if ending else 1.2,
        ),
        _still(
            f"That is paging: a step needs {format_fine_share(pages.share_touched)} of the rows, so the GPU held at "
            f"most {format_bytes(pages.peak)} of {format_bytes(pages.total)}.",
            Scene.VERDICT,
            end,
            1.2,
        ),
    ]
