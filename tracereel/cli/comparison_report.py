"""Two runs in one table."""

import json

from simulator.trace.comparison import Comparison, require_same_kind
from simulator.trace.quantities import format_bytes, format_time
from simulator.trace.summary import run_conditions
from simulator.trace.trace import Run
from tracereel.cli.offload_report import offload_figures
from tracereel.cli.terminal import out, plain_table, say


def report_comparison(first: Run, second: Run, as_json: bool) -> None:
    require_same_kind(first, second)
    comparison = Comparison(first, second)
    sides, noun = comparison.sides, comparison.noun
    verdict = list(filter(None, [comparison.result, comparison.cause, comparison.caveat]))
    figures = [{"name": side.name, **offload_figures(side.run)} for side in sides]
    rows = {
        f"Time per {noun}": [format_time(side.time) for side in sides],
        **{f"  {part}": [format_time(side.times[part]) for side in sides] for part in sides[0].times},
        f"Loaded per {noun}": [format_bytes(side.loaded) for side in sides],
        "Peak where it computes": [format_bytes(side.summary.tiers[0].peak_bytes) for side in sides],
    }
    if as_json:
        print(json.dumps({"runs": figures, "verdict": verdict}, indent=2))
        return
    table = plain_table()
    for heading in ("", *(side.name for side in sides)):
        table.add_column(heading, justify="right" if heading else "left")
    for name, cells in {**rows, "Conditions": ["\n".join(run_conditions(run)) for run in (first, second)]}.items():
        table.add_row(name, *cells)
    out.print(table)
    for line in verdict:
        say(line)
