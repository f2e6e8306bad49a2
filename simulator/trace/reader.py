"""Reads a trace file, whole or cut short by a kill."""

import gzip
import json
import os
import zlib
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from simulator.errors import InputError
from simulator.trace.codec import decode
from simulator.trace.events import FORMAT, VERSION, Clock, End, Event, RunStart, Sync
from simulator.trace.trace import Status, Trace

_GZIP_MAGIC = b"\x1f\x8b"


def read(path: str | os.PathLike[str]) -> Trace:
    """The trace at `path`, plain or gzipped. An unfinished one is read up to its last `sync`."""
    name = os.fspath(path)
    header: dict[str, Any] | None = None
    events: list[Event] = []
    for number, line in _lines(name):
        try:
            # Given bytes, `json.loads` also drops a byte order mark.
            record = json.loads(line)
            if not isinstance(record, dict):
                raise ValueError
        except (ValueError, RecursionError):
            if header is None:
                raise _not_a_trace(name, number) from None
            # Only a kill leaves half a line, and only at the very end of a trace that has no `end`.
            if not line.endswith(b"\n") and _status(events) == "unfinished":
                break
            raise _damaged(name, number, "it is not a JSON object") from None
        if header is None:
            header = _checked_header(record, name, number)
            continue
        try:
            event = decode(record, number)
        except ValueError as error:
            raise _damaged(name, number, str(error)) from None
        if event is not None:
            events.append(event)
    if header is None:
        raise InputError(f"{name} is empty. Record a trace with `tracereel offload` or `tracereel.record`.")
    status = _status(events)
    if status == "unfinished":
        events = _up_to_last_sync(events)
    _check_runs(events, name)
    return Trace(name, header, sorted(events, key=attrgetter("t")), status)


def _lines(name: str) -> Iterator[tuple[int, bytes]]:
    number = 0
    try:
        with open(os.path.expanduser(name), "rb") as file:  # noqa: PTH111, PTH123 (Path raises on an unknown user)
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            for number, line in enumerate(stream, start=1):
                if line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield number, line
    except EOFError:
        return  # A killed writer never closes its gzip stream.
    except (zlib.error, gzip.BadGzipFile) as error:
        raise _damaged(name, number + 1, f"the gzip data is corrupt ({error})") from None
    except OSError as error:
        raise InputError(f"Cannot read the trace {name}: {error.strerror}.") from None


def _damaged(name: str, line: int, problem: str) -> InputError:
    return InputError(f"{name} is damaged at line {line}: {problem}. Restore the file or record the run again.")


def _not_a_trace(name: str, line: int) -> InputError:
    return InputError(
        f'{name} is not a trace: line {line} should be a header, {{"format": "{FORMAT}", ...}}, '
        "in a UTF-8 file with one JSON object on each line."
    )


def _checked_header(header: dict[str, Any], name: str, line: int) -> dict[str, Any]:
    if header.get("format") != FORMAT:
        raise _not_a_trace(name, line)
    version, requires = header.get("version"), header.get("requires", [])
    if type(version) is not int or version < 1 or not isinstance(requires, list):
        raise _damaged(name, line, "the header needs a whole 'version' from 1 and a list in 'requires'")
    if version > VERSION:
        raise InputError(f"{name} has format version {version}; this tracereel reads up to {VERSION}. Upgrade it.")
    if requires:
        raise InputError(f"{name} requires {', '.join(map(str, requires))}, which this tracereel lacks. Upgrade it.")
    return header


def _status(events: list[Event]) -> Status:
    ends = {event.rank: event.status for event in events if isinstance(event, End)}
    if not ends or any(event.rank not in ends for event in events):
        return "unfinished"
    return "error" if "error" in ends.values() else "interrupted" if "interrupted" in ends.values() else "ok"


def _up_to_last_sync(events: list[Event]) -> list[Event]:
    ended = {event.rank for event in events if isinstance(event, End)}
    synced = {event.rank: (event.t, event.line) for event in events if isinstance(event, Sync)}
    return [e for e in events if e.rank in ended or (e.t, e.line) <= synced.get(e.rank, (-1, 0))]


def _check_runs(events: list[Event], name: str) -> None:
    started = {event.run for event in events if isinstance(event, RunStart)}
    for event in events:
        if event.run not in started and not isinstance(event, Clock | Sync | End):
            raise _damaged(name, event.line, f"it belongs to run {event.run}, which has no 'run' event")
