"""A pipeline run's summary, as text and as JSON."""

from typing import Any

from simulator.errors import InputError
from simulator.trace.quantities import counted, format_bytes, format_share, format_time, printable
from simulator.trace.schedule import Chart
from simulator.trace.summary import run_conditions
from simulator.trace.trace import Run
from tracereel.cli.terminal import out, plain_table, say


def pipeline_figures(run: Run) -> dict[str, Any]:
    try:
        return chart_figures(Chart(run))
    except InputError:
        return {}


def chart_figures(chart: Chart) -> dict[str, Any]:
    return {
        "step": chart.cut.step,
        "microbatch_rows": chart.cut.sizes,
        "rebuilt_from_cpu_times": chart.rebuilt,
        "nanoseconds": chart.length,
        "bubble": chart.bubble,
        "textbook_bubble": chart.textbook_bubble,
        "stages": [
            {
                "layers": stage.layers,
                "parameters": stage.parameters,
                "trainable_parameters": stage.trainable,
                "busy_nanoseconds": chart.busy(rank),
                "peak_activation_bytes": chart.final.peak_bytes[rank],
            }
            for rank, stage in chart.stages.items()
        ],
    }


def print_pipeline(run: Run) -> None:
    try:
        chart = Chart(run)
    except InputError:
        say("No step was begun by all stages.")
        return
    facts = [
        run.setting("model", str) or "pipeline",
        *["random weights"] * bool(run.settings.get("random_weights")),
        chart.name,
    ]
    facts += [
        f"{counted(sum(chart.cut.sizes), 'row')} in {counted(len(chart.cut.sizes), 'micro-batch')}",
        *run_conditions(run),
    ]
    say(" · ".join(facts), "bold")
    table = plain_table()
    table.add_column("Stage")
    table.add_column("Layers", overflow="fold")
    for heading in ("Parameters", "Trainable", "Busy", "Activations"):
        table.add_column(heading, justify="right", no_wrap=True)
    for rank, stage in chart.stages.items():
        layers = printable(" … ".join(dict.fromkeys(stage.layers[:1] + stage.layers[-1:])), 40)
        cells = (
            f"{stage.parameters:,}",
            f"{stage.trainable:,}",
            format_time(chart.busy(rank)),
            format_bytes(chart.final.peak_bytes[rank]),
        )
        table.add_row(str(rank), layers, *cells)
    out.print(table)
    say(f"Step {chart.cut.step:<6}{format_time(chart.length)}{' (only part of it was recorded)' * (not chart.whole)}")
    say(
        f"Idle       {format_share(chart.bubble)}; the textbook's (P-1)/(M+P-1) gives "
        f"{format_share(chart.textbook_bubble)}"
    )
    if chart.rebuilt:
        say(
            "There were more stages than cores, so these times are rebuilt from the executed order and CPU times.",
            "yellow",
        )
