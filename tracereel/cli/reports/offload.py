"""An offload run's summary, as text and as JSON."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from simulator.trace.quantities import counted, format_bytes, format_share, format_time, number_ranges, printable
from simulator.trace.summary import (
    OffloadSummary,
    brought_in_for_each_pass,
    prefetched_in_vain,
    run_conditions,
    summarise_offload,
)
from simulator.trace.trace import Run
from tracereel.cli.terminal import out, plain_table, say

_NUMBER = re.compile(r"(?<![^.])\d{1,9}(?![^.])")  # a whole part of a dotted name


def offload_figures(run: Run) -> dict[str, Any]:
    summary = summarise_offload(run)
    totals = summary.totals
    return {
        "model_bytes": summary.model_bytes,
        "tiers": [dataclasses.asdict(tier) for tier in summary.tiers],
        "steps": summary.steps,
        "bytes_copied_per_step": summary.per_step(totals.copied),
        "bytes_mapped_per_step": summary.per_step(totals.mapped),
        "bytes_copied_back_per_step": summary.per_step(totals.copied_back),
        "bytes_loaded_outside_steps": summary.loaded_outside,
        "nanoseconds_per_step": summary.per_step(totals.stepping),
        "waiting_share": totals.waiting_share,
        "prompt": summary.prompt,
        "generated": "".join(summary.tokens),
    }


def print_offload(run: Run) -> None:
    summary = summarise_offload(run)
    facts = [str(run.settings[key]) for key in ("model", "dtype") if key in run.settings]
    facts.append(format_bytes(summary.model_bytes))
    facts += ["random weights"] * bool(run.settings.get("random_weights"))
    facts += [f"policy {run.settings['policy']}"] if run.settings.get("policy", "static") != "static" else []
    facts += [f"prefetch {run.settings['prefetch']}"] if run.settings.get("prefetch") else []
    facts += run_conditions(run)
    say(" · ".join(facts), "bold")

    table = plain_table()
    table.add_column("Tier")
    for heading in ("Budget", "Placed", "Slot", "Peak"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Home of", overflow="fold")
    everything = [unit for tier in summary.tiers for unit in tier.units]
    for tier in summary.tiers:
        sizes = (tier.capacity, tier.placed_bytes, tier.slot_bytes or None, tier.peak_bytes)
        cells = ("-" if size is None else format_bytes(size) for size in sizes)
        table.add_row(printable(tier.name), *cells, printable(abridged(tier.units, everything)) or "-")
    out.print(table)
    say("Budgets cover weights, not activations or the KV cache.", "dim")

    if summary.steps:
        _print_passes(run, summary)
    else:
        say("No forward pass was completed.")
    if summary.loaded_outside:
        say(f"Besides    {format_bytes(summary.loaded_outside)} loaded outside complete calls of the whole model")


def _print_passes(run: Run, summary: OffloadSummary) -> None:
    totals, noun = summary.totals, summary.step_noun
    if summary.tokens:
        if summary.prompt:
            say(f"Prompt     {printable(summary.prompt, 200)}")
        say(f"Generated  {printable(''.join(summary.tokens), 1000).lstrip()}")
        if len(summary.tokens) < summary.steps - (run.status != "ok"):  # A stopped run may not name its last token.
            say(
                f"           The last text in the trace, from {len(summary.tokens):,} of its {summary.steps:,} passes.",
                "dim",
            )
    say(f"Time       {counted(summary.steps, noun)}, {format_time(summary.per_step(totals.stepping))} per {noun}")
    if summary.starts_slowly:
        say(f"           {summary.first_against_later}", "dim")
    copied, back = (format_bytes(summary.per_step(size)) for size in (totals.copied, totals.copied_back))
    target = "the GPU" if any(tier.kind == "gpu" for tier in summary.tiers) else "CPU RAM, where it computes"
    say(f"Copied     {copied} per {noun} to {target}, {back} back")
    if totals.copied and not totals.mapped and (details := _uneven_copies(run, summary)):
        say(f"           {details}", "dim")
    if totals.mapped:
        say(
            f"Mapped     {format_bytes(summary.per_step(totals.mapped))} per {noun} from files, and read during compute"
        )
    say(f"Waiting    {format_share(totals.waiting_share)} of the time")


def _uneven_copies(run: Run, summary: OffloadSummary) -> str:
    """What the average hides: a first pass that differs, and copies that served no pass."""
    fastest = summary.tiers[0].name
    first, *later = (units.total() for units in brought_in_for_each_pass(run, fastest))
    each, lines = format_bytes(sum(later) / len(later) if later else first), []
    if format_bytes(first) != each:
        rest = summary.of_later_passes(each)
        lines.append(f"The first {summary.step_noun} needed {format_bytes(first)} of copies, and {rest}.")
    if unused := prefetched_in_vain(run, fastest):
        lines.append(f"{format_bytes(unused)} was copied ahead, and no pass used it.")
    return " ".join(lines)


def abridged(units: list[str], everything: Iterable[str]) -> str:
    """`h.0, h.1, h.2` as `h.0–2`, and many small modules as `h.0–2.*` if `everything` has no others in there."""
    divided = {unit[: number.end()] for unit in {*everything} - {*units} for number in _NUMBER.finditer(unit)}
    stacks: dict[tuple[str, str], set[int]] = {}
    for unit in units:
        for number in _NUMBER.finditer(unit):
            rest = "" if number.end() == len(unit) else ".*"
            if (len(units) > 8 and unit[: number.end()] not in divided) or (number.start() and not rest):
                stacks.setdefault((unit[: number.start()], rest), set()).add(int(number[0]))
                break
        else:
            stacks.setdefault((unit, ""), set())
    names = [stem + part + rest for (stem, rest), numbers in stacks.items() for part in number_ranges(numbers) or [""]]
    return ", ".join(names[:12]) + f" and {len(names) - 12:,} more" * (len(names) > 12)
