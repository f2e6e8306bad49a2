"""Writes what one rank's loader does to the active recording."""

import json
import operator
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from simulator.errors import InputError
from simulator.trace import events
from simulator.trace.recording import Recorder, active_recorder

# The DataLoaders inside our sharded ones, which the observers must not record a second time.
OWN_LOADERS: weakref.WeakSet[Any] = weakref.WeakSet()


class LoaderJournal:
    def __init__(
        self, rank: int, settings: Callable[[], dict[str, Any]], plain_indices: bool, engine: str = "tracereel"
    ) -> None:
        self._engine = engine
        self._rank = rank
        self._settings = settings
        self._plain_indices = plain_indices
        self._size: int | None = None
        self._recorder: Recorder | None = None
        self._run = 0
        self._epoch_start: events.EpochStart | None = None

    def recording(self, epoch: int, step: int) -> bool:
        """Whether the coming step is recorded. A recording that began since the last one is joined here."""
        recorder = active_recorder()
        if recorder is None:
            return False
        # A dataset that has grown makes a new run.
        if recorder is not self._recorder or (self._epoch_start is None and self._settings()["samples"] != self._size):
            settings = self._settings()
            self._size = settings["samples"]
            likeness = json.dumps(settings)
            self._recorder, self._run = recorder, recorder.join_run(likeness, self._rank)
            self._epoch_start = None
            self.note(events.RunStart, kind="dataloader", engine=self._engine, settings=settings)
        if self._epoch_start is None:
            self._epoch_start = self.note(events.EpochStart, epoch=epoch, step=step)
        return True

    @property
    def active(self) -> bool:
        return self._recorder is not None and self._recorder is active_recorder()

    def new_epoch(self) -> None:
        self._epoch_start = None

    def note(self, event_type: Callable[..., Any], since: int | None = None, **fields: Any) -> Any:
        """An event now, or a span from the `perf_counter_ns` reading `since` until now."""
        recorder, t = self._recorder, time.perf_counter_ns()
        if recorder is None or recorder is not active_recorder():
            return None
        if since is not None:
            t, fields["dur"] = since, t - since
        event = event_type(t=t - recorder.origin, run=self._run, rank=self._rank, **fields)
        recorder.write((event,))
        return event

    def numbered(self, indices: Sequence[Any]) -> list[int]:
        if self._plain_indices:
            return indices if type(indices) is list else list(indices)
        try:
            return [operator.index(index) % self._size if self._size else operator.index(index) for index in indices]
        except TypeError:
            raise InputError(
                f"Cannot record this loader: its sampler gives a {type(indices[0]).__name__}, and a trace numbers "
                "samples by their integer index. Iterate it outside `tracereel.record`."
            ) from None

    def sync(self, now: bool = False) -> None:
        if self._recorder is not None:
            self._recorder.sync() if now else self._recorder.sync_if_due()
