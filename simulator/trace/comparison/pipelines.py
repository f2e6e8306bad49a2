"""Two pipeline runs side by side: which idles less, which needs less memory, and why."""

from typing import NamedTuple

from simulator.errors import InputError
from simulator.trace.comparison.bubbles import why_idler
from simulator.trace.comparison.sides import side_names
from simulator.trace.quantities import counted, format_bytes, format_share, format_time
from simulator.trace.schedule import Chart
from simulator.trace.trace import Run

_LONGEST_SPLIT = 16  # characters
_ALIKE = 0.95  # of the larger size


class Finding(NamedTuple):
    text: str
    stage: int | None = None  # the stage that it compares in both runs, if not each one's fullest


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


def chart_names(charts: list[Chart]) -> list[str]:
    traits = list(map(_traits, charts))
    splits = ["+".join(str(len(layers)) for layers in chart.placement) for chart in charts]
    # Another number of stages implies another split.
    if len(charts[0].stages) == len(charts[1].stages) and max(map(len, splits)) <= _LONGEST_SPLIT:
        traits = [each | {"split": f"{split} layers"} for each, split in zip(traits, splits, strict=True)]
    return side_names(traits)


def _traits(chart: Chart) -> dict[str, str]:
    sizes = chart.cut.sizes
    return {
        "schedule": chart.name,
        "stages": f"{len(chart.stages)} stages",
        "cut": f"{len(sizes)} micro-batches",
        "rows": f"{sum(sizes)} samples",
    }


def either_trains(charts: list[Chart]) -> bool:
    return any(chart.trains for chart in charts)


def time_verdict(charts: list[Chart], names: list[str]) -> list[str]:
    times = " and ".join(f"{format_time(chart.length)} for “{name}”" for chart, name in zip(charts, names, strict=True))
    idle = " and ".join(format_share(chart.bubble) for chart in charts)
    tie = "Neither way clearly idles less here." * (not either_trains(charts))
    reason = why_idler(charts, names)
    lines = [
        f"A step takes {times}, with {idle} idle.",
        reason or tie,
        _work(charts, names, one_idles_more=bool(reason)),
    ]
    return list(filter(None, lines))


def _work(charts: list[Chart], names: list[str], one_idles_more: bool) -> str | None:
    totals = [sum(map(chart.busy, chart.stages)) for chart in charts]
    less, more = sorted((0, 1), key=totals.__getitem__)
    if totals[more] <= 1.15 * totals[less]:
        return None
    ratio = f"{totals[more] / max(1, totals[less]):.1f}× as long"
    if one_idles_more and charts[more].bubble < charts[less].bubble and charts[more].length > charts[less].length:
        return f"Less idling need not be faster: added up, the passes of “{names[more]}” took {ratio}."
    return f"Added up, the passes of “{names[more]}” took {ratio} as the other run’s."


def memory_verdict(charts: list[Chart], names: list[str]) -> list[Finding]:
    (lean, lean_name), (full, full_name) = sorted(zip(charts, names, strict=True), key=lambda pair: pair[0].peak)
    peaks = f"{format_bytes(lean.peak)} against {format_bytes(full.peak)}"
    if not either_trains(charts):
        return [Finding("Neither runs a backward pass, so neither keeps activations for one.")]
    if lean.peak >= _ALIKE * full.peak:
        return [Finding(f"Their fullest stages hold about as many activations: {peaks}.")]
    return [
        Finding(f"“{lean_name}” needs less memory for activations: its fullest stage holds {peaks}."),
        _why_less(lean, full, full_name),
    ]


def weights_verdict(charts: list[Chart], names: list[str]) -> list[str]:
    """With two placements, the weights can outweigh the difference in activations."""
    heaviest = [max(chart.weights.values()) for chart in charts]
    if min(heaviest) >= _ALIKE * max(heaviest):
        return []
    sizes = " and ".join(f"{format_bytes(size)} for “{name}”" for size, name in zip(heaviest, names, strict=True))
    return [f"Weights need memory too. The most on one stage is {sizes}."]


def sum_verdict(charts: list[Chart], names: list[str]) -> list[str]:
    """With two placements, the stage with most weights need not be the one with most activations."""
    if charts[0].placement == charts[1].placement or not either_trains(charts):
        return []
    most = [max(chart.footprints.values()) for chart in charts]
    less, more = sorted((0, 1), key=most.__getitem__)
    who = "both need about as much" if most[less] >= _ALIKE * most[more] else f"“{names[less]}” needs less"
    overturned = charts[more].peak < _ALIKE * charts[less].peak
    return [
        f"{'But with' if overturned else 'With'} weights and activations added up, {who}: at most "
        f"{format_bytes(most[less])} per device, against {format_bytes(most[more])}. Gradients are not counted."
    ]


def _why_less(lean: Chart, full: Chart, full_name: str) -> Finding:
    """A peak is the samples held times the bytes kept for each. The factor that differs more is the reason."""
    if not lean.peak:
        return Finding(
            "It kept no activations." if lean.trains else "It runs no backward pass, so it keeps nothing for one."
        )
    count, other_count = (chart.final.peak_count[chart.fullest] for chart in (lean, full))
    samples, other_samples = (_samples_held(chart, chart.fullest) for chart in (lean, full))
    padded = ", padding included" * any(len(set(chart.cut.sizes)) > 1 for chart in (lean, full))
    each, other_each = lean.peak / samples, full.peak / other_samples
    if other_each / each > other_samples / samples:
        # Two stages of one placement differ in every run, so that difference is no reason.
        alike = lean.placement == full.placement
        if alike and lean.fullest != full.fullest and (there := _samples_held(lean, full.fullest)) < other_samples:
            return Finding(
                f"“{full_name}” peaks in stage {full.fullest}. There the other run holds fewer samples at once: "
                f"{there:,} against {other_samples:,}{padded}.",
                full.fullest,
            )
        layers, other_layers = (len(chart.placement[chart.fullest]) for chart in (lean, full))
        fewer = f"has fewer layers, {layers} against {other_layers}, and " * (layers < other_layers)
        # The piles show micro-batches, but only those of one size can be compared.
        rows = samples // count
        item, rows = ("micro-batch", rows) if rows == other_samples // other_count else ("sample", 1)
        sizes = f"{format_bytes(rows * each)} against {format_bytes(rows * other_each)}"
        return Finding(f"Its fullest stage {fewer}keeps less for each {item}: {sizes}.")
    if count < min(other_count, len(lean.cut.sizes)) and lean.cut.schedule == "1f1b" != full.cut.schedule:
        return Finding(
            "It starts backward passes sooner, and each frees a micro-batch’s activations. "
            f"So it holds {count} at once, where “{full_name}” holds {other_count}."
        )
    if lean.fullest != full.fullest:
        return Finding(
            f"It peaks in stage {lean.fullest}, holding {counted(samples, 'sample')} at once. “{full_name}” peaks in "
            f"stage {full.fullest}, holding {other_samples:,}{padded}."
        )
    return Finding(f"It holds the activations of fewer samples at once: {samples:,} against {other_samples:,}{padded}.")


def _samples_held(chart: Chart, stage: int) -> int:
    """At most. Shorter micro-batches are padded, and padding leaves activations too."""
    return chart.final.peak_count[stage] * max(1, *chart.cut.sizes)
