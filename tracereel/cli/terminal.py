"""Terminal output. Markup is off throughout, so users' text stays text."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from simulator.trace.quantities import printable

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(message: str, style: str | None = None) -> None:
    out.print(printable(message), style=style, soft_wrap=True)


def complain(level: str, message: str) -> None:
    label = (f"{level}: ", "bold red" if level == "error" else "bold yellow")
    err.print(Text.assemble(label, printable(message)), soft_wrap=True)


@contextmanager
def progress(description: str) -> Iterator[Callable[[float, float], None]]:
    """Yields `report(done, total)`. A terminal gets a bar; a log gets one plain line."""
    if not err.is_terminal:
        err.print(f"{description}...", soft_wrap=True)
        yield lambda done, total: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    # Redrawing competes with the run that is being timed, so it is done seldom.
    with Progress(*columns, console=err, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
