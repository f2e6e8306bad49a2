"""`tracereel watch`, and the engine commands' `--live`."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.live import Live
from rich.text import Text

from simulator.errors import InputError, TracereelError
from simulator.paths import expanded
from simulator.trace.following import Follower
from simulator.trace.quantities import format_time
from simulator.trace.reader import opened
from tracereel.cli import terminal
from tracereel.cli.options import TraceInput
from tracereel.cli.ranks import speaks
from tracereel.cli.terminal import complain, out, say
from tracereel.cli.views import View, view_of

_FRAME = 0.25  # seconds; each frame takes its time from the run that is being watched
_LONGEST_LAG = 10**9
_PATIENCE = 10.0  # seconds to wait for a file that does not grow, and that no recorder holds


def watch(
    trace: TraceInput,
    speed: Annotated[float, typer.Option(help="For a finished trace: 2 is twice as fast, 0.1 ten times slower.")] = 1.0,
    run: Annotated[int | None, typer.Option(metavar="ID", help="Which run; by default the latest.")] = None,
) -> None:
    """Draw a run in the terminal, as it happens or as a replay."""
    if not 0 < speed < math.inf:
        raise InputError(f"The speed must be above 0, not {speed}. Use 1 for real time.")
    _follow(str(trace), speed, run, threading.Event(), live=False)


@contextmanager
def watching(path: str, wanted: bool) -> Iterator[None]:
    """Draws the trace that the block is about to write."""
    if not wanted or not speaks():
        yield
        return
    file = expanded(path)
    if os.path.exists(file) and not os.path.isfile(file):  # noqa: PTH110, PTH113
        raise InputError(f"--live follows the trace file, and {path} is not one. Choose another output.")
    earlier, done = _identity(file), threading.Event()

    def follow() -> None:
        while _identity(file) == earlier and not done.wait(0.05):
            pass
        if _identity(file) != earlier:
            with suppress(TracereelError):  # The report that follows the run names any fault.
                _follow(path, 1.0, None, done, live=True)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        with terminal.without_bars():
            yield
    finally:
        done.set()
        thread.join()


def _identity(file: Path) -> int | None:
    """A new trace takes an earlier one's place as a new file."""
    try:
        return file.stat().st_ino
    except OSError:
        return None


def _follow(name: str, speed: float, run: int | None, done: threading.Event, live: bool) -> None:
    with opened(name) as file, _screen() as show:
        follower = Follower(name, file)
        follower.poll()
        growing = live or follower.is_being_written
        if not growing:
            follower.take_last_line()
        now, last_frame = -1.0, time.monotonic()
        last_growth = last_frame
        while True:
            ending, moment = done.is_set(), time.monotonic()
            if follower.poll() or follower.is_being_written:
                last_growth = moment
            if starts := [replay.run.events[0].t for replay in follower.replays.values()]:
                lagging = follower.horizon - _LONGEST_LAG * speed if growing else 0
                now = max(now + (moment - last_frame) * 1e9 * speed, min(starts), lagging)
                now = follower.horizon if ending else min(now, follower.horizon)
                begun = [
                    id for id, replay in follower.replays.items() if replay.run.events[0].t <= now and run in (None, id)
                ]
                if begun:
                    replay = follower.replays[begun[-1]]
                    show(view_of(replay.run, replay.at(int(now)), min(out.width, 100)), _clock(now, speed))
            last_frame = moment
            given_up = not follower.finished and moment - last_growth > _PATIENCE and not live
            if ending or ((follower.finished or given_up) and (now >= follower.horizon or not starts)):
                break
            done.wait(min(_FRAME, max(0.01, (follower.horizon - now) / 1e9 / speed)) if follower.finished else _FRAME)
    if not any(run in (None, id) for id in follower.replays) and not live:
        raise InputError(f"{name} holds no run{'' if run is None else f' {run}'}.")
    if given_up:
        complain("warning", f"{name} has no end, and has stopped growing: its run was killed.")
    elif failed := next((end for end in follower.ends.values() if end.status != "ok" and not live), None):
        complain("warning", f"The run ended early: {failed.error or failed.status}.")


def _clock(now: float, speed: float) -> str:
    return format_time(now) + f" at {speed:g}× speed" * (speed != 1)


@contextmanager
def _screen() -> Iterator[Callable[[View, str], None]]:
    """A terminal gets a picture that is redrawn. A log gets the heading, and then a line for each change."""
    printed = [""] * 2

    def log(view: View, clock: str) -> None:
        for index, line in enumerate((view.heading, view.status)):
            if line != printed[index]:
                printed[index] = line
                say(f"{clock}: {line}" if index else line)

    with ExitStack() as stack:
        if not out.is_terminal or out.is_dumb_terminal:
            yield log
            return
        live = stack.enter_context(Live(console=out, auto_refresh=False, redirect_stderr=False))

        def draw(view: View, clock: str) -> None:
            heading = Text(view.heading, "bold").wrap(out, out.width)
            lines = [*heading, *view.rows, Text(view.status), Text(clock, "dim")]
            for line in lines:
                line.truncate(out.width, overflow="ellipsis")
            live.update(Text("\n").join(lines), refresh=True)

        yield draw
