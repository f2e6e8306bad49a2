"""Sizes, times and counts in words, so that the terminal and the videos agree."""

import math
from collections.abc import Iterable, Sequence

_BYTE_UNITS = (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3))
_TIME_UNITS = (("s", 10**9), ("ms", 10**6), ("µs", 10**3))
_WHOLE_FROM = 19.95  # smaller figures get a decimal


def _in_units(value: float, units: Sequence[tuple[str, int]], smallest: str) -> tuple[str, int]:
    return next(((name, size) for name, size in units if value >= size * 0.9995), (smallest, 1))


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= _WHOLE_FROM else f"{value:.1f}".removesuffix(".0")


def format_bytes(count: float) -> str:
    name, size = _in_units(count, _BYTE_UNITS, "B")
    return f"{_digits(count / size)} {name}"


def format_difference(larger: int, smaller: int) -> str:
    """No finer than `larger` is written in the same unit, or 27 MB less 13 MB would read 13.6 MB."""
    name, size = _in_units(larger, _BYTE_UNITS, "B")
    if larger / size >= _WHOLE_FROM and larger - smaller >= size:
        return f"{(larger - smaller) / size:,.0f} {name}"
    return format_bytes(larger - smaller)


def format_at_least(count: int) -> str:
    """A size rounded up, so that it is enough when typed back as a budget."""
    name, size = _in_units(count, _BYTE_UNITS, "B")
    return f"{math.ceil(count * 10 / size) / 10:g}{name}"


def time_unit(nanoseconds: float) -> tuple[str, int]:
    return _in_units(nanoseconds, _TIME_UNITS, "ns") if nanoseconds else _TIME_UNITS[1]


def format_time(nanoseconds: float) -> str:
    name, size = time_unit(nanoseconds)
    return f"{_digits(nanoseconds / size)} {name}"


def format_share(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def format_fine_share(share: float) -> str:
    """Two digits, however small it is."""
    return f"{100 * share:.{max(0, 1 - math.floor(math.log10(100 * share)))}f}%" if share > 0 else "0%"


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def listed(items: Sequence[str], most: int = 4) -> str:
    """`a, b and c`, or `a, b, c and 9 more`."""
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def number_ranges(numbers: Iterable[int]) -> list[str]:
    """Sorted numbers, with three or more in a row written as `2–4`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return [text for run in runs for text in ([f"{run[0]}–{run[-1]}"] if len(run) > 2 else map(str, run))]


def printable(text: str, most: int | None = None) -> str:
    """Users' text on one line, with control characters made harmless, cut to `most` characters."""
    if most is not None and len(text) > most:
        text = text[: most - 1] + "…"
    return "".join(c if c.isprintable() else "¶" if c == "\n" else " " if c.isspace() else "·" for c in text)


def ranks_named(ranks: Sequence[int]) -> str:
    """`rank 3`, or `ranks 0–2 and 5`."""
    return f"rank{'s' * (len(ranks) > 1)} {listed(number_ranges(ranks))}"
