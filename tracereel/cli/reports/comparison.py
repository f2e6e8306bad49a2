"""Two runs in one table."""

import json
from typing import Any

from simulator.trace.comparison.offloads import Comparison
from simulator.trace.comparison.pipelines import (
    chart_names,
    compared_charts,
    memory_verdict,
    sum_verdict,
    time_verdict,
    weights_verdict,
)
from simulator.trace.comparison.sides import require_same_kind
from simulator.trace.quantities import format_bytes, format_share, format_time
from simulator.trace.summary import run_conditions
from simulator.trace.trace import Run
from tracereel.cli.reports.offload import offload_figures
from tracereel.cli.reports.pipeline import chart_figures
from tracereel.cli.terminal import out, plain_table, say

Report = tuple[list[str], dict[str, list[str]], list[dict[str, Any]], list[str]]  # names, rows, figures, verdict


def _offloads(first: Run, second: Run) -> Report:
    comparison = Comparison(first, second)
    sides, noun = comparison.sides, comparison.noun
    rows = {
        f"Time per {noun}": [format_time(side.time) for side in sides],
        **{f"  {part}": [format_time(side.times[part]) for side in sides] for part in sides[0].times},
        f"Loaded per {noun}": [format_bytes(side.loaded) for side in sides],
        "Peak where it computes": [format_bytes(side.summary.tiers[0].peak_bytes) for side in sides],
    }
    verdict = [comparison.result, comparison.cause, *comparison.remarks]
    return [side.name for side in sides], rows, [offload_figures(side.run) for side in sides], verdict


def _pipelines(first: Run, second: Run) -> Report:
    charts = compared_charts(first, second)
    names = chart_names(charts)
    rows = {
        "Step, rebuilt from CPU times" if charts[0].rebuilt else "Step": [
            format_time(chart.length) for chart in charts
        ],
        "Idle": [format_share(chart.bubble) for chart in charts],
        "Activations, at most": [format_bytes(chart.peak) for chart in charts],
    }
    activations = [finding.text for finding in memory_verdict(charts, names)]
    verdict = [*time_verdict(charts, names), *activations, *weights_verdict(charts, names), *sum_verdict(charts, names)]
    return names, rows, list(map(chart_figures, charts)), verdict


def report_comparison(first: Run, second: Run, as_json: bool) -> None:
    require_same_kind(first, second)
    names, rows, figures, verdict = (_pipelines if first.kind == "pipeline" else _offloads)(first, second)
    if as_json:
        print(
            json.dumps(
                {
                    "runs": [{"name": name, **each} for name, each in zip(names, figures, strict=True)],
                    "verdict": verdict,
                },
                indent=2,
            )
        )
        return
    table = plain_table()
    for heading in ("", *names):
        table.add_column(heading, justify="right" if heading else "left")
    for name, cells in {**rows, "Conditions": ["\n".join(run_conditions(run)) for run in (first, second)]}.items():
        table.add_row(name, *cells)
    out.print(table)
    for line in verdict:
        say(line)
