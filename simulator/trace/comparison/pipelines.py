"""Two pipeline runs side by side: which needs less memory, and why."""

from simulator.errors import InputError
from simulator.trace.quantities import format_bytes, format_share, format_time
from simulator.trace.schedule import Chart
from simulator.trace.trace import Run


def compared_charts(first: Run, second: Run) -> list[Chart]:
    """Both are rebuilt if either must be, so that their times mean the same."""
    rebuilt = any(run.settings.get("contended") for run in (first, second))
    charts = [Chart(first, rebuilt), Chart(second, rebuilt)]
    layers = [[name for stage in chart.stages.values() for name in stage.layers] for chart in charts]
    if layers[0] != layers[1] or first.settings.get("model") != second.settings.get("model"):
        raise InputError("These runs cannot be compared: they are of different models.")
    if not all(chart.whole for chart in charts):
        raise InputError("These runs cannot be compared: one has no complete step. Record it again.")
    return charts


def chart_traits(chart: Chart) -> dict[str, str]:
    sizes = chart.cut.sizes
    return {
        "schedule": chart.name,
        "stages": f"{len(chart.stages)} stages",
        "cut": f"{len(sizes)} micro-batches",
        "rows": f"{sum(sizes)} samples",
    }


def chart_verdict(charts: list[Chart], names: list[str]) -> list[str]:
    (lean, lean_name), (full, full_name) = sorted(zip(charts, names, strict=True), key=lambda pair: pair[0].peak)
    peaks = f"{format_bytes(lean.peak)} against {format_bytes(full.peak)}"
    counts = [
        chart.final.peak_count[max(chart.stages, key=chart.final.peak_bytes.__getitem__)] for chart in (lean, full)
    ]
    lines = [f"Their fullest stages hold about as many activations: {peaks}."]
    if lean.peak < 0.95 * full.peak:
        lines = [f"“{lean_name}” needs less memory: its fullest stage holds {peaks}."]
        if not lean.peak:
            lines.append("It runs no backward pass, so it keeps nothing for one.")
        elif counts[0] < counts[1]:
            why = (
                "It starts backward passes sooner, and each frees"
                if lean.cut.schedule == "1f1b" != full.cut.schedule
                else "It has fewer under way, and frees"
            )
            lines.append(
                f"{why} a micro-batch’s activations. So it holds {counts[0]} at once, where “{full_name}” holds "
                f"{counts[1]}."
            )
    times = " and ".join(f"{format_time(chart.length)} for “{name}”" for chart, name in zip(charts, names, strict=True))
    idle = " and ".join(format_share(chart.bubble) for chart in charts)
    (less, _), (more, name) = sorted((sum(map(c.busy, c.stages)), n) for c, n in zip(charts, names, strict=True))
    work = f" The passes themselves took {more / max(1, less):.1f}× as long in “{name}”." * (more > 1.15 * less)
    return [f"A step takes {times}, with {idle} idle.{work}", *lines]
