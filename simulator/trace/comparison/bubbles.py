"""Why one pipeline idles more than another."""

from statistics import fmean

from simulator.trace.quantities import format_share
from simulator.trace.schedule import CLEAR_GAP, Chart

_LESS_EQUAL = 1.1


def why_idler(charts: list[Chart], names: list[str]) -> str | None:
    """A bubble is filling and draining, what unequal stages add to that, and a rest. The part that differs most."""
    (busy, _), (idle, name) = sorted(zip(charts, names, strict=True), key=lambda pair: pair[0].bubble)
    gap = idle.bubble - busy.bubble
    if gap < CLEAR_GAP:
        return None
    filling = idle.textbook_bubble - busy.textbook_bubble
    steady = idle.steady_bubble - busy.steady_bubble
    unequal, rest = steady - filling, gap - steady
    if rest >= max(filling, unequal):
        return f"“{name}” idles more, mostly through uneven passes or delays between them. That may not repeat."
    if filling >= unequal:
        return (
            f"“{name}” idles more at the start and the end, when only some stages have work. With equal stages, "
            f"that alone is {format_share(idle.textbook_bubble)}, against {format_share(busy.textbook_bubble)}."
        )
    if _overload(idle) < _LESS_EQUAL * _overload(busy):
        return f"Both have unequal stages, and “{name}” loses more time to that."
    by_chance = " That may not repeat." * (idle.placement == busy.placement and idle.trains == busy.trains)
    return (
        f"“{name}” idles more, waiting for stage {max(idle.stages, key=idle.busy)}, "
        f"which works {_overload(idle):.1f}× as long as the average stage.{by_chance}"
    )


def _overload(chart: Chart) -> float:
    times = list(map(chart.busy, chart.stages))
    return max(times) / max(1, fmean(times))
