"""A data loader run's ledger, as text and as JSON."""

import dataclasses
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from simulator.trace.ledger import Epoch, Ledger
from simulator.trace.mistakes import loader_mistakes
from simulator.trace.quantities import counted, listed, number_ranges, ranks_named
from simulator.trace.replay import final_state
from simulator.trace.summary import run_conditions
from simulator.trace.trace import Run
from tracereel.cli.terminal import out, plain_table, say

_MOST_EPOCHS = 6
_FLAGS = {"dispatch": "dispatched", "stream": "stream", "shuffle": "shuffled", "drop_last": "drop last"}


def ledger_figures(run: Run) -> dict[str, Any]:
    epochs = final_state(run).epochs.all
    return {
        "epochs": [_figures(epoch, epoch.ledger(run)) for epoch in epochs],
        "mistakes": dict(loader_mistakes(run, epochs)),
    }


def _figures(epoch: Epoch, ledger: Ledger) -> dict[str, Any]:
    return {
        "epoch": epoch.number,
        "samples": ledger.size,
        "delivered": ledger.delivered,
        "repeated": ledger.repeated,
        "padding": ledger.padding,
        "dropped": ledger.dropped,
        "reads": ledger.reads,
        "repeated_samples": epoch.repeated_samples(),
        "dropped_samples": epoch.dropped_samples(),
        "ranks": [{"rank": rank, **dataclasses.asdict(line)} for rank, line in ledger.ranks.items()],
    }


def print_ledgers(run: Run) -> None:
    settings = run.settings
    facts = [counted(run.rank_count, "rank")]
    facts += [
        f"{label} {settings[key]}"
        for key, label in (("batch_size", "batch size"), ("deal", "deal"))
        if settings.get(key)
    ]
    facts += [str(settings["sampler"])] if settings.get("sampler") else []
    facts += [
        label
        for key, label in _FLAGS.items()
        if settings.get(key) and (key != "shuffle" or not settings.get("sampler"))
    ]
    facts += ["uneven"] * (settings.get("even_batches") is False)
    facts += run_conditions(run)
    say(" · ".join(facts), "bold")

    epochs = final_state(run).epochs.all
    if not epochs:
        say("No epoch was started.")
    alike = [(ledger, list(group)) for ledger, group in groupby(epochs, key=lambda epoch: epoch.ledger(run))]
    for ledger, group in alike[:_MOST_EPOCHS]:
        numbers = listed(number_ranges({epoch.number for epoch in group}))
        part = "" if ledger.dropped is not None else " (only part of it was recorded)"
        say(f"Each of epochs {numbers}{part}:" if group[1:] else f"Epoch {numbers}{part}:")
        named = [(epoch.repeated_samples(), epoch.dropped_samples()) for epoch in group]
        print_ledger(ledger, *(named[0] if named.count(named[0]) == len(named) else ()))
        if len(ledger.ranks) < run.rank_count <= 10**6:
            say(f"Nothing was recorded for {ranks_named([r for r in range(run.rank_count) if r not in ledger.ranks])}.")
    for _, advice in loader_mistakes(run, epochs):
        say(advice, "bold yellow")
    if settings.get("stream") and not settings.get("dispatch") and run.rank_count > 1:
        say("Samples are counted by position, which is right only if the stream has one order on all ranks.", "dim")
    if len(alike) > _MOST_EPOCHS:
        say("Later epochs differ again; --json lists them all.")


def print_ledger(ledger: Ledger, repeated: Sequence[int] = (), dropped: Sequence[int] = ()) -> None:
    table = plain_table()
    table.add_column("Rank")
    for heading in ("Steps", "Samples", "Padding", "Reads"):
        table.add_column(heading, justify="right", no_wrap=True)
    for ranks, line in ledger.alike():
        name = f"{ranks[0]}–{ranks[-1]}, each" if ranks[1:] else str(ranks[0])
        table.add_row(name, *(f"{count:,}" for count in dataclasses.astuple(line)))
    out.print(table)
    dataset = "" if ledger.size is None else f" from a dataset of {ledger.size:,}"
    say(f"Delivered  {ledger.delivered:,}{dataset}")
    padding = f" ({ledger.padding:,} as padding)" * bool(ledger.padding)
    say(f"Repeated   {ledger.repeated:,}{padding}{_named(repeated)}", "yellow" if ledger.repeated else None)
    if ledger.dropped is not None:
        named = _named(dropped) if len(dropped) == ledger.dropped else ""
        say(f"Dropped    {ledger.dropped:,}{named}", "yellow" if ledger.dropped else None)
    say(f"Reads      {ledger.reads:,}")


def _named(samples: Sequence[int]) -> str:
    if not samples:
        return ""
    ranges = number_ranges(samples)
    return f": sample{'s' * (len(samples) > 1)} " + (
        listed(ranges, 8) if len(ranges) <= 8 else ", ".join(ranges[:7]) + ", …"
    )
