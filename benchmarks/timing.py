"""Timing that is fair on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping


def race(runners: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each runner's median seconds, with the runners taking turns."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}
