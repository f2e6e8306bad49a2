"""Terminal output. Markup is off throughout, so users' text stays text."""

import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar
from rich.table import Table
from rich.text import Text

from simulator.paths import PathLike
from simulator.progress import Progress, unreported
from simulator.trace.quantities import printable
from simulator.trace.reader import read
from simulator.trace.trace import Trace

_LOG_INTERVAL = 10.0
_bars = ContextVar("bars", default=True)
plain_warnings = warnings.showwarning

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(message: str, style: str | None = None) -> None:
    out.print(printable(message), style=style, soft_wrap=True)


def complain(level: str, message: str) -> None:
    label = (f"{level}: ", "bold red" if level == "error" else "bold yellow")
    err.print(Text.assemble(label, printable(message)), soft_wrap=True)


def read_with_warnings(path: PathLike) -> Trace:
    trace = read(path)
    for warning in trace.warnings:
        complain("warning", warning)
    return trace


@contextmanager
def importing(library: str) -> Iterator[None]:
    """Holds Ctrl-C back until the block ends: inside an import, it is swallowed or turns into a baffling error."""
    caught: list[int] = []
    handlers = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        with progress(f"Importing {library}"):
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if caught:
        raise KeyboardInterrupt


@contextmanager
def without_bars() -> Iterator[None]:
    """For while something else draws on the terminal."""
    token = _bars.set(False)
    try:
        yield
    finally:
        _bars.reset(token)


def plain_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


@contextmanager
def progress(description: str) -> Iterator[Progress]:
    """Yields `report(done, total)`. A terminal gets a bar; a log gets a plain line, and more if it is slow."""
    if not _bars.get():
        yield unreported
        return
    if not err.is_terminal:
        err.print(f"{description}...", soft_wrap=True)
        yield _logged(description)
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    # Redrawing competes with the run that is being timed, so it is done seldom.
    with ProgressBar(*columns, console=err, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _logged(description: str) -> Progress:
    due = time.monotonic() + _LOG_INTERVAL

    def report(done: float, total: float) -> None:
        nonlocal due
        if total and time.monotonic() >= due:
            due = time.monotonic() + _LOG_INTERVAL
            err.print(f"{description}: {done / total:.0%}...", soft_wrap=True)

    return report
