"""The recording that engines write to, if there is one."""

import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from simulator.errors import InputError, RunError
from simulator.trace.events import End, Event, Sync
from simulator.trace.writer import TraceWriter

_active: "Recorder | None" = None


class Recorder:
    """One process's clock and trace file. Safe to use from several threads."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._writer = TraceWriter(path)
        self._lock = threading.RLock()
        self._run_ids = itertools.count()
        self._unwritten: dict[int, int] = {}
        self._has_events = False
        self._closed = False
        self.origin = time.perf_counter_ns()

    def now(self) -> int:
        return time.perf_counter_ns() - self.origin

    def new_run(self) -> int:
        return next(self._run_ids)

    def begin_work(self, run: int) -> None:
        """The run starts work that it will write later, so no `sync` may claim more than this moment."""
        with self._lock:
            self._unwritten.setdefault(run, self.now())

    def finish_work(self, run: int) -> None:
        with self._lock:
            self._unwritten.pop(run, None)

    def write(self, events: Iterable[Event]) -> None:
        with self._lock, self._reporting():
            if not self._closed:
                self._has_events = True
                self._writer.write(events)

    def sync(self) -> None:
        """Makes the trace so far survive a kill. The first call replaces any earlier trace at this path."""
        with self._lock, self._reporting():
            if not self._closed:
                self._writer.write([Sync(t=min(self._unwritten.values(), default=self.now()))])
                self._writer.publish()

    def finish(self, error: BaseException | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            end = End(t=self.now(), status="ok")
        elif isinstance(error, KeyboardInterrupt):
            end = End(t=self.now(), status="interrupted")
        else:
            end = End(t=self.now(), status="error", error=type(error).__name__)
        with self._lock, self._reporting():
            self._closed = True
            try:
                self._writer.write([end])
                nothing_to_lose = self._has_events and not self._writer.path.exists()
                if end.status == "ok" or nothing_to_lose:
                    self._writer.publish()
            finally:
                self._writer.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot go on writing the trace {self._writer.path.name}: {error.strerror}.") from error


def active_recorder() -> Recorder | None:
    return _active


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Records what the engines do inside the `with` block to `path` (gzipped if it ends in `.gz`).

    An earlier trace at `path` is kept until a run has started successfully.
    """
    global _active
    if _active is not None:
        raise InputError("A recording is already in progress. Leave that `with tracereel.record(...)` block first.")
    _active = recorder = Recorder(path)
    failure: BaseException | None = None
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        _active = None
        recorder.finish(failure)
