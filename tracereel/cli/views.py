"""One moment of a run, as lines for a terminal."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from rich.text import Text

from simulator.trace.quantities import counted, format_bytes, format_share, printable
from simulator.trace.replay import State
from simulator.trace.summary import FASTEST_FIRST, run_conditions
from simulator.trace.trace import Run

_MOST_RANKS = 16
_RANK_STYLES = ("cyan", "yellow", "green", "magenta")


@dataclass(frozen=True)
class View:
    heading: str
    rows: list[Text]
    status: str


def view_of(run: Run, state: State, width: int) -> View:
    heading = " · ".join([printable(run.setting("model", str) or run.kind, 40), *run_conditions(run)])
    rows, status = _VIEWS.get(run.kind, lambda *_: ([], "This kind of run has no live view."))(run, state, width)
    return View(heading, rows, status)


def _tier_bar(run: Run, state: State, name: str, scale: float) -> Text:
    """Each unit to scale, with as much of its name as fits."""
    tier, bar = run.tiers[name], Text(f"{printable(name, 6):<7}[")
    running = {unit for compute in state.computes if compute.tier == name for unit in compute.units}
    filled = drawn = 0
    for index, (unit, holding) in enumerate(state.held[name].items()):
        filled += holding.bytes
        if cells := round(filled * scale) - drawn:
            label = printable(unit.rpartition(".")[2])
            mark, color = (
                ("*", "green")
                if unit in running
                else ("~", "yellow")
                if not holding.usable
                else ("", ("cyan", "blue")[index % 2])
            )
            text = (mark + label if len(mark + label) < cells else mark).ljust(cells - 1, "=") + "|"
            bar.append(text[:cells] if cells > 1 else mark or "=", color)
            drawn += cells
    room = max(drawn, min(round((tier.capacity or 0) * scale), round(sum(u.bytes for u in run.units.values()) * scale)))
    limit = "" if tier.capacity is None else f" of {format_bytes(tier.capacity)}"
    return bar.append(f"{'.' * (room - drawn)}] {format_bytes(filled)}{limit}")


def _offload(run: Run, state: State, width: int) -> tuple[list[Text], str]:
    scale = (width - 29) / max(1, sum(unit.bytes for unit in run.units.values()))
    order = sorted(run.tiers, key=lambda name: FASTEST_FIRST.index(run.tiers[name].kind))
    rows = [_tier_bar(run, state, name, scale) for name in order]
    if state.waits:
        rows.append(Text(f"waiting for {printable(state.waits[-1].unit)}  (~ being loaded)", "yellow"))
    else:
        rows.append(
            Text(f"running {printable(state.computes[-1].module)}  (* computing)" if state.computes else "", "green")
        )
    if state.prompt or state.tokens:
        rows.append(Text(printable((state.prompt[-width:] + "".join(state.tokens[-width:]))[-(width - 10) :])))
    totals = state.totals
    moved = f"{format_bytes(totals.loaded)} {'mapped' if totals.mapped > totals.copied else 'copied'}"
    done = counted(state.steps_done, "token" if state.tokens or state.prompt else "pass")
    return rows, f"{done} · {moved} · {format_share(totals.waiting_share)} of the time waiting"


def _dataloader(run: Run, state: State, width: int) -> tuple[list[Text], str]:
    if not state.epochs.all:
        return [], "No epoch has begun."
    epoch, rows = state.epochs.all[-1], []
    latest = list(islice(reversed(epoch.batches.values()), 20 * _MOST_RANKS))
    for rank in sorted(epoch.started)[:_MOST_RANKS]:
        row, room = Text(), width - 9
        for batch in (batch for batch in latest if batch.rank == rank):
            numbers = [f"{sample}{'*' * (at in batch.padded)}" for at, sample in enumerate(batch.samples[: room // 2])]
            text = f"[{' '.join(numbers)}] "
            if len(text) > room and row:
                break
            row, room = (
                Text(printable(text, room), _RANK_STYLES[rank % 4] if not row else "dim") + row,
                room - len(text),
            )
            if room < 4:
                break
        rows.append(Text(f"rank {rank:<4}") + row)
    if len(epoch.started) > _MOST_RANKS:
        rows.append(Text(f"and {len(epoch.started) - _MOST_RANKS:,} more ranks", "dim"))
    step = max((batch.step for batch in latest), default=0)
    repeats = epoch.delivered - len(epoch.deliveries)
    return (
        rows,
        f"epoch {epoch.number}, step {step:,} · {epoch.delivered:,} delivered · {repeats:,} repeated (* padding)",
    )


def _pipeline(run: Run, state: State, width: int) -> tuple[list[Text], str]:
    stages, rows = state.stages, []
    scale = (width - 45) / max(1, *stages.peak_bytes.values(), 0)
    for stage in range(min(run.rank_count, _MOST_RANKS)):
        work, held = stages.running.get(stage), stages.held_bytes(stage)
        doing = (
            Text(f"{'idle':<14}", "dim")
            if work is None
            else Text(f"{work.phase} {work.microbatch}".ljust(14), "green" if work.phase == "forward" else "magenta")
        )
        rows.append(
            Text(f"stage {stage:<3}")
            + doing
            + Text("=" * round(held * scale), "yellow")
            + Text(f" {format_bytes(held)} held")
        )
    peak = format_bytes(max(stages.peak_bytes.values(), default=0))
    return rows, f"{counted(len(stages.done), 'pass')} done · at most {peak} of activations on a stage"


def _paging(run: Run, state: State, width: int) -> tuple[list[Text], str]:
    pages, cells = state.pages, width - 10
    if (table := pages.table) is None or not table.rows:
        return [], "No table yet."
    latest = pages.latest.ids[:200] if pages.latest else []
    lit = {row * cells // table.rows for row in latest}
    words = " ".join(table.labels[row] if row < len(table.labels) else str(row) for row in latest[:width])
    rows = [
        Text("rows   [") + Text("".join("#" if cell in lit else "." for cell in range(cells)), "cyan") + Text("]"),
        Text(f"lookup {printable(words, width - 8)}"),
        Text(
            f"gpu    {format_bytes(pages.held)} now, at most {format_bytes(pages.peak)}, of {format_bytes(pages.total)}"
        ),
    ]
    return (
        rows,
        f"{counted(pages.steps, 'step')} · {format_bytes(pages.bytes_in)} copied · {format_bytes(pages.bytes_out)} "
        "written back",
    )


_VIEWS: dict[str, Callable[[Run, State, int], tuple[list[Text], str]]] = {
    "offload": _offload,
    "dataloader": _dataloader,
    "pipeline": _pipeline,
    "paging": _paging,
}
