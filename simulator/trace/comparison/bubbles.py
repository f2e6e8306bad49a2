"""Why one pipeline idles more than another."""

from collections import defaultdict
from statistics import fmean

from simulator.trace.quantities import format_share
from simulator.trace.schedule import Chart, idle_share, retimed

_CLEAR_GAP = 0.04  # of all the stages' time
_LESS_EQUAL = 1.1


def why_idler(charts: list[Chart], names: list[str]) -> str | None:
    """A bubble is filling and draining, what unequal stages add to that, and a rest. The part that differs most."""
    (busy, _), (idle, name) = sorted(zip(charts, names, strict=True), key=lambda pair: pair[0].bubble)
    gap = idle.bubble - busy.bubble
    if gap < _CLEAR_GAP:
        return None
    filling = idle.textbook_bubble - busy.textbook_bubble
    steady = _steady_bubble(idle) - _steady_bubble(busy)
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


def _steady_bubble(chart: Chart) -> float:
    """In the executed order, if each stage always took its average time and sending took none."""
    times = defaultdict[tuple[int, str], list[int]](list)
    for work in chart.works:
        times[work.rank, work.phase].append(work.dur)
    means = {key: round(fmean(durations)) for key, durations in times.items()}
    works = retimed(chart.works, len(chart.stages), lambda work: means[work.rank, work.phase])
    return idle_share(works, len(chart.stages))


def _overload(chart: Chart) -> float:
    times = list(map(chart.busy, chart.stages))
    return max(times) / max(1, fmean(times))
