"""Follows a trace as it is written."""

import fcntl
from operator import attrgetter
from typing import BinaryIO

from simulator.trace.events import Clock, End, Event, RunStart, Span, Sync
from simulator.trace.reader import CHUNK, Parser
from simulator.trace.replay import Replay
from simulator.trace.trace import Run


class Follower:
    """Keeps a replay of each run, with all the events before `horizon`, which every rank has reached."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.replays: dict[int, Replay] = {}
        self.horizon = 0
        self.ends: dict[int, End] = {}
        self._file, self._parser = file, Parser(name)
        self._reached: dict[int, float] = {}
        self._waiting: list[Event] = []

    @property
    def finished(self) -> bool:
        return bool(self.ends) and self.ends.keys() == self._reached.keys()

    @property
    def is_being_written(self) -> bool:
        """Our writer holds a lock for as long as it lives."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:  # Some file systems have no locks.
            return False
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return False

    def poll(self) -> bool:
        """Whether there was anything new."""
        grew = False
        while chunk := self._file.read(CHUNK):
            self._parser.feed(chunk)
            grew = True
        fresh, self._parser.events = self._parser.events, []
        self._admit(fresh)
        return grew

    def take_last_line(self) -> None:
        """A file that was saved by hand may lack its last newline."""
        self._admit(self._parser.last_events())

    def _admit(self, fresh: list[Event]) -> None:
        for event in fresh:
            self._reached.setdefault(event.rank, 0)
            if isinstance(event, End):
                self.ends[event.rank], self._reached[event.rank] = event, float("inf")
            elif isinstance(event, Sync):
                self._reached[event.rank] = max(event.t, self._reached[event.rank])
            elif not isinstance(event, Clock):
                self._waiting.append(event)
        reached = min(self._reached.values(), default=0)
        ready = sorted((event for event in self._waiting if event.t <= reached), key=attrgetter("t"))
        self._waiting = [event for event in self._waiting if event.t > reached]
        for event in ready:
            if isinstance(event, RunStart) and event.run not in self.replays:
                self.replays[event.run] = Replay(
                    Run(event.run, event.kind, event.engine, event.settings, "unfinished", [])
                )
            if event.run in self.replays:
                self.replays[event.run].run.events.append(event)
            self.horizon = max(self.horizon, event.end if isinstance(event, Span) else event.t)
