"""The recording that engines write to, if there is one."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, Protocol

from simulator.errors import InputError
from simulator.trace.codec import encode
from simulator.trace.events import End, Event, Sync

_EAGER_SYNCS = 64
_SYNC_INTERVAL = 200_000_000
_active: "Recorder | None" = None


class Sink(Protocol):
    """Where a recorder's lines go: a file, or the process that merges all ranks' lines into one."""

    def run_id(self, key: str) -> int:
        """The same id for the same key, and otherwise the next unused one."""

    def write(self, lines: bytes) -> None: ...

    def publish(self) -> None:
        """Makes what was written survive a kill."""

    def close(self, ok: bool) -> None: ...


class Recorder:
    """One process's clock and events. Safe to use from several threads."""

    def __init__(self, sink: Sink, rank: int = 0, origin: int | None = None) -> None:
        self.rank = rank
        self.origin = time.perf_counter_ns() if origin is None else origin
        self._sink = sink
        self._lock = threading.RLock()
        self._ranks = {rank}
        self._runs: Counter[tuple[str, int]] = Counter()
        self._pending: list[Event] = []
        self._unwritten: dict[int, int] = {}
        self._syncs = self._next_sync = 0
        self._closed = False

    @property
    def has_runs(self) -> bool:
        return bool(self._runs)

    def now(self) -> int:
        return time.perf_counter_ns() - self.origin

    def new_run(self) -> int:
        """A run of this process alone."""
        return self.join_run(f"rank {self.rank} alone", self.rank)

    def join_run(self, likeness: str, rank: int) -> int:
        """The ranks' first runs with one `likeness` are one run, and so are their second ones, and so on."""
        with self._lock:
            self._ranks.add(rank)
            self._runs[likeness, rank] += 1
            return self._sink.run_id(f"{self._runs[likeness, rank]} {likeness}")

    def begin_work(self, run: int, since: int | None = None) -> None:
        """The run has work that it will write later, so no `sync` may claim more than `since`, or else now."""
        with self._lock:
            self._unwritten.setdefault(run, self.now() if since is None else since)

    def finish_work(self, run: int) -> None:
        with self._lock:
            self._unwritten.pop(run, None)

    def write(self, events: Iterable[Event]) -> None:
        with self._lock:
            if not self._closed:
                self._pending += events

    def sync(self) -> None:
        """Makes the trace so far survive a kill. The first call replaces any earlier trace at this path."""
        with self._lock:
            if not self._closed:
                t = min(self._unwritten.values(), default=self.now())
                self._drain(Sync(t=t, rank=rank) for rank in self._ranks)
                self._sink.publish()
                self._syncs += 1
                self._next_sync = self.now() + _SYNC_INTERVAL

    def sync_if_due(self) -> None:
        """For steps that may take only microseconds: the first few are synced, and then five a second."""
        if self._syncs < _EAGER_SYNCS or self.now() >= self._next_sync:
            self.sync()

    def finish(self, error: BaseException | None) -> None:
        status = status_after(error)
        cause = type(error).__name__ if status == "error" else None
        with self._lock:
            self._closed = True
            try:
                self._drain(End(t=self.now(), rank=rank, status=status, error=cause) for rank in self._ranks)
            finally:
                self._sink.close(status == "ok")

    def _drain(self, last: Iterable[Event]) -> None:
        events, self._pending = [*self._pending, *last], []
        self._sink.write(("\n".join(map(encode, events)) + "\n").encode())


def status_after(error: BaseException | None) -> Literal["ok", "error", "interrupted"]:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "ok"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "error"


def active_recorder() -> Recorder | None:
    return _active


def _forget_recording() -> None:
    global _active
    _active = None


# A forked child, such as a DataLoader's worker, must not write to its parent's file.
os.register_at_fork(after_in_child=_forget_recording)


def require_no_recording() -> None:
    if _active is not None:
        raise InputError("A recording is already in progress. Leave that `with tracereel.record(...)` block first.")


@contextmanager
def activated(recorder: Recorder) -> Iterator[None]:
    """Engines write to `recorder` inside the block, and it is finished afterwards."""
    global _active
    _active = recorder
    failure: BaseException | None = None
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        _active = None
        recorder.finish(failure)
