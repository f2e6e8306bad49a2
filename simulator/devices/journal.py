"""Notes what one model, stage or table does, cheaply, and writes it to the active recording between steps."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from simulator.devices.base import Device, Mark
from simulator.trace.events import Event
from simulator.trace.recording import Recorder, active_recorder


class Journal:
    def __init__(
        self,
        device: Device,
        describe: Callable[[], Iterable[Event]],
        unnoted_since: Callable[[], int | None],
        likeness: str | None = None,
    ) -> None:
        """`describe` introduces the model, as it stands, to a recording. `unnoted_since` dates the copies under way."""
        self._unnoted_since = unnoted_since
        self._likeness = likeness  # which ranks share the run; see `Recorder.join_run`
        self._device = device
        self._describe = describe
        self._recorder: Recorder | None = None
        self._introduced_to: Recorder | None = None
        self._run = 0
        self._notes: list[tuple[Callable[..., Event], Mark, Mark | None, dict[str, Any]]] = []

    @property
    def recording(self) -> bool:
        return self._recorder is not None

    @contextmanager
    def page(self) -> Iterator[None]:
        """Work that is written when the page closes, even by an exception. Pages do not nest."""
        self._open()
        try:
            yield
            self.flush()
        finally:
            self._write()
            if self._recorder is not None:
                self._recorder.finish_work(self._run)
            self._recorder, self._device.timing = None, False

    def note(self, event_type: Callable[..., Event], start: Mark, end: Mark | None = None, **fields: Any) -> None:
        if self._recorder is not None:
            self._notes.append((event_type, start, end, fields))

    def amend_last(self, event_type: type[Event], **fields: Any) -> None:
        if self._notes and self._notes[-1][0] is event_type:
            self._notes[-1][3].update(fields)

    def flush(self) -> None:
        """Writes the notes so far and a `sync`. Only for moments when no span is open."""
        if self._recorder is not None:
            self._write()
            self._recorder.finish_work(self._run)
            if (since := self._unnoted_since()) is not None:
                self._recorder.begin_work(self._run, since - self._recorder.origin)
            self._recorder.sync_if_due()
            self._recorder.begin_work(self._run)

    def _open(self) -> None:
        self._recorder = recorder = active_recorder()
        self._device.timing = recorder is not None
        if recorder is None:
            return
        if recorder is not self._introduced_to:
            self._introduced_to = recorder
            self._run = (
                recorder.new_run() if self._likeness is None else recorder.join_run(self._likeness, recorder.rank)
            )
            events, now = list(self._describe()), recorder.now()
            for event in events:
                event.t, event.run, event.rank = now, self._run, recorder.rank
            recorder.write(events)
        recorder.begin_work(self._run)

    def _write(self) -> None:
        notes, self._notes = self._notes, []
        if self._recorder is None or not notes:
            return
        events = []
        for event_type, start, end, fields in notes:
            t = self._device.time_of(start)
            if end is not None:
                fields["dur"] = self._device.time_of(end) - t
            events.append(event_type(t=t - self._recorder.origin, run=self._run, rank=self._recorder.rank, **fields))
        self._recorder.write(events)
