"""Carries every rank's events to one trace file, through a torch.distributed store.

The store is the one channel that all ranks have before `init_process_group`, after `destroy_process_group`, and
without a shared file system. Each rank posts numbered messages, and a thread beside the file collects them.
"""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from simulator.errors import RunError
from simulator.paths import PathLike
from simulator.trace.events import Clock
from simulator.trace.recording import Recorder, activated
from simulator.trace.writer import TraceWriter

_HELLO, _RUN, _PART, _LINES, _OK, _FAILED = b"h", b"r", b"p", b"l", b"o", b"f"
_POLL = 0.01
_CLOCK_PROBES = 8
_LONGEST_WAIT_FOR_COLLECTOR = 300.0


class Collector:
    def __init__(self, store: Any, ranks: int, path: PathLike) -> None:
        self._store = store
        self._writer = TraceWriter(path)
        self._origin = time.perf_counter_ns()
        self._ranks = ranks
        self._taken: Counter[int] = Counter()
        self._parts: dict[int, list[bytes]] = {}
        self._endings: dict[int, bytes] = {}
        self._failure: Exception | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._collect, name="tracereel collector", daemon=True)
        self._thread.start()

    def wait(self, for_silent: float, for_running: float) -> list[int]:
        """Waits, for those many seconds at most, until every rank has ended. Returns the ranks that never joined."""
        start = time.monotonic()
        while True:
            silent = [rank for rank in range(self._ranks) if not self._taken[rank]]
            running = self._ranks - len(silent) - len(self._endings)
            patience = max(for_silent * bool(silent), for_running * bool(running))
            if time.monotonic() - start >= patience or not self._thread.is_alive():
                return silent
            time.sleep(_POLL)

    def close(self) -> None:
        self._stop.set()
        self._thread.join(timeout=5)
        self._writer.close(ok=set(self._endings.values()) == {_OK})
        if isinstance(self._failure, RunError):
            raise self._failure

    def _collect(self) -> None:
        try:
            seen, last_round = 0, False
            while not last_round:
                last_round = self._stop.wait(_POLL)
                posted = self._store.add("posted", 0)
                if posted > seen or last_round:
                    seen = posted
                    for rank in range(self._ranks):
                        self._take_from(rank)
            self._store.set("closed", b"")
        except Exception as error:  # A full disk, or a store that has gone with its host.
            self._failure = error

    def _take_from(self, rank: int) -> None:
        while self._store.check([key := f"{rank}/{self._taken[rank]}"]):
            message = self._store.get(key)
            self._store.delete_key(key)
            self._taken[rank] += 1
            kind, body = message[:1], message[1:]
            if kind == _HELLO:
                self._store.set(f"{key}/answer", b"")
                self._tell_time(rank)
            elif kind == _RUN:
                self._store.set(f"{key}/answer", str(self._writer.run_id(body.decode())))
            elif kind == _PART:
                self._parts.setdefault(rank, []).append(body)
            else:
                self._writer.write(b"".join([*self._parts.pop(rank, []), body]))
                if kind == _LINES or self._writer.published:
                    self._writer.publish()
                if kind != _LINES:
                    self._endings[rank] = kind

    def _tell_time(self, rank: int) -> None:
        for probe in range(_CLOCK_PROBES):
            # Polled, so that a rank which dies now cannot hold the collector.
            deadline = time.monotonic() + 3
            while not self._store.check([f"{rank}/ping/{probe}"]) and time.monotonic() < deadline:
                if self._stop.is_set():
                    return
            self._store.set(f"{rank}/pong/{probe}", str(time.perf_counter_ns() - self._origin))


class _Courier:
    """A recorder's sink that posts to the collector."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self._rank = rank
        self._numbers = itertools.count()
        self._unsent: list[bytes] = []

    def set_clock(self) -> tuple[int, Clock]:
        """The recording's start on this process's clock, from the quickest of a few round trips."""
        self._ask(_HELLO)
        joined, probes = time.perf_counter_ns(), []
        for probe in range(_CLOCK_PROBES):
            sent = time.perf_counter_ns()
            self._store.set(f"{self._rank}/ping/{probe}", b"")
            theirs = int(self._store.get(f"{self._rank}/pong/{probe}"))
            half = (time.perf_counter_ns() - sent) // 2
            probes.append((half, sent + half - theirs))
        uncertainty, origin = min(probes)
        origin = min(origin, joined)
        return origin, Clock(t=joined - origin, rank=self._rank, offset=joined - origin, uncertainty=uncertainty)

    def run_id(self, key: str) -> int:
        return int(self._ask(_RUN + key.encode()))

    def write(self, lines: bytes) -> None:
        self._unsent.append(lines)

    def publish(self) -> None:
        self._send(_LINES)

    def close(self, ok: bool) -> None:
        self._send(_OK if ok else _FAILED)

    def _send(self, kind: bytes) -> None:
        lines, self._unsent = b"".join(self._unsent), []
        # A TCPStore refuses values over 8 MB.
        pieces = [lines[start : start + 2**22] for start in range(0, len(lines), 2**22)] or [b""]
        for piece in pieces[:-1]:
            self._post(_PART + piece)
        self._post(kind + pieces[-1])

    def _post(self, message: bytes) -> str:
        key = f"{self._rank}/{next(self._numbers)}"
        self._store.set(key, message)
        self._store.add("posted", 1)
        return key

    def _ask(self, question: bytes) -> bytes:
        answer, deadline = f"{self._post(question)}/answer", time.monotonic() + _LONGEST_WAIT_FOR_COLLECTOR
        while not self._store.check([answer]):
            if self._store.check(["closed"]) or time.monotonic() > deadline:
                raise RunError(
                    f"Rank {self._rank} is recording, but rank 0, which writes the trace, is not. "
                    "Enter `tracereel.record` on every rank."
                )
            time.sleep(_POLL / 10)
        return bytes(self._store.get(answer))


@contextmanager
def relayed(store: Any, rank: int) -> Iterator[None]:
    """Records this process, as `rank`, to the collector on the other side of `store`."""
    courier = _Courier(store, rank)
    origin, clock = courier.set_clock()
    recorder = Recorder(courier, rank, origin)
    recorder.write([clock])
    with activated(recorder):
        yield
