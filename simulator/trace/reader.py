"""Reads a trace file: whole, cut short by a kill, or still growing."""

import gc
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any, BinaryIO

from simulator.errors import InputError
from simulator.paths import PathLike, expanded
from simulator.trace.codec import decode, loads
from simulator.trace.events import FORMAT, VERSION, Clock, End, Event, RunStart, Sync
from simulator.trace.quantities import format_bytes
from simulator.trace.trace import Status, Trace

LONGEST_LINE = 64_000_000
DEEPEST_NESTING = 32
LARGEST_TRACE = 4_000_000_000  # unpacked
# Real traces pack to about a tenth. Without this limit, a small file could take minutes to reach the one above.
TIGHTEST_PACKING = 200

CHUNK = 2**20
_GZIP_MAGIC = b"\x1f\x8b"
_BOM = b"\xef\xbb\xbf"


def read(path: PathLike) -> Trace:
    """The trace at `path`, plain or gzipped. An unfinished one is read up to its last `sync`."""
    parser = Parser(os.fspath(path))
    with opened(parser.name) as file, without_collection():
        if os.fstat(file.fileno()).st_size > LARGEST_TRACE:
            raise _too_large(parser.name)
        while chunk := file.read(CHUNK):
            parser.feed(chunk)
        return parser.finish()


@contextmanager
def opened(name: str) -> Iterator[BinaryIO]:
    try:
        with expanded(name).open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read the trace {name}: {error.strerror}.") from None


@contextmanager
def without_collection() -> Iterator[None]:
    """Events hold no cycles, and looking for some among a million of them would double the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Parser:
    """Takes a file's bytes in pieces of any size."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.header: dict[str, Any] | None = None
        self.is_a_trace = False  # even if it is one that this version cannot read
        self.events: list[Event] = []  # in line order
        self._line = self._packed = self._unpacked = 0
        self._partial: list[bytes] = []
        self._opening: bytes | None = b""
        self._gzip: Any = None

    def feed(self, chunk: bytes) -> None:
        if self._opening is not None:
            self._opening = chunk = self._opening + chunk
            if len(chunk) < len(_GZIP_MAGIC):
                return
            self._opening, self._gzip = None, zlib.decompressobj(31) if chunk.startswith(_GZIP_MAGIC) else None
        self._packed += len(chunk)
        if self._gzip is None:
            self._take(chunk)
        try:
            while self._gzip is not None and (text := self._gzip.decompress(chunk, CHUNK)) + chunk:
                self._take(text)
                chunk = self._gzip.unused_data.lstrip(b"\0") if self._gzip.eof else self._gzip.unconsumed_tail
                self._gzip = zlib.decompressobj(31) if self._gzip.eof else self._gzip
        except zlib.error as error:
            raise self._damaged(f"the gzip data is corrupt ({error})", self._line + 1) from None

    def last_events(self) -> list[Event]:
        """From a last line that has no newline, if it is whole. It is kept, in case more of it comes."""
        with suppress(InputError):
            self._parse(b"".join(self._partial), may_be_cut=True)
        if self.header is None and b"".join(self._partial).strip():
            raise self._not_a_trace()
        events, self.events = self.events, []
        self._partial = [] if events else self._partial
        return events

    def finish(self) -> Trace:
        if (last := (self._opening or b"") + b"".join(self._partial)).strip():
            self._line += 1
            # Only a kill leaves half a line, and only at the very end of a trace that has no `end`.
            self._parse(last, may_be_cut=status_of(self.events) == "unfinished")
        if self.header is None:
            raise InputError(f"{self.name} is empty. Record a trace with `tracereel offload` or `tracereel.record`.")
        status = status_of(self.events)
        events = _up_to_last_sync(self.events) if status == "unfinished" else self.events
        started = {event.run for event in events if type(event) is RunStart}
        for event in events:
            if event.run not in started and not isinstance(event, Clock | Sync | End):
                raise self._damaged(f"it belongs to run {event.run}, which has no 'run' event", event.line)
        return Trace(self.name, self.header, sorted(events, key=attrgetter("t")), status)

    def _take(self, text: bytes) -> None:
        self._unpacked += len(text)
        if self._unpacked > min(LARGEST_TRACE, LONGEST_LINE + TIGHTEST_PACKING * self._packed):
            raise _too_large(self.name)
        whole, newline, rest = text.rpartition(b"\n")
        if newline:
            whole, self._partial = b"".join([*self._partial, whole]), []
            if not whole.strip():
                self._line += 1 + whole.count(b"\n")
            for line in whole.split(b"\n") if whole.strip() else ():
                self._line += 1
                self._parse(line)
        self._partial.append(rest)
        if sum(map(len, self._partial)) > LONGEST_LINE:
            raise self._too_long(self._line + 1)

    def _parse(self, line: bytes, may_be_cut: bool = False) -> None:
        if len(line) > LONGEST_LINE:
            raise self._too_long(self._line)
        try:
            record = loads(line.removeprefix(_BOM))
            if type(record) is not dict:
                raise ValueError
        except RecursionError:
            raise self._too_deep() from None
        except ValueError:
            if not line.removeprefix(_BOM).strip() or (may_be_cut and self.header is not None):
                return
            raise self._not_a_trace() if self.header is None else self._damaged("it is not a JSON object") from None
        if line.count(b"[") + line.count(b"{") > DEEPEST_NESTING and _depth(record) > DEEPEST_NESTING:
            raise self._too_deep()
        if self.header is None:
            self.header = self._checked_header(record)
            return
        try:
            event = decode(record, self._line)
        except ValueError as error:
            raise self._damaged(str(error)) from None
        if event is not None:
            self.events.append(event)

    def _checked_header(self, header: dict[str, Any]) -> dict[str, Any]:
        if header.get("format") != FORMAT:
            raise self._not_a_trace()
        self.is_a_trace = True
        name, version, requires = self.name, header.get("version"), header.get("requires", [])
        if type(version) is not int or version < 1 or not isinstance(requires, list):
            raise self._damaged("the header needs a whole 'version' from 1 and a list in 'requires'")
        if version > VERSION:
            raise InputError(f"{name} has format version {version}; this tracereel reads up to {VERSION}. Upgrade it.")
        if requires:
            raise InputError(
                f"{name} requires {', '.join(map(str, requires))}, which this tracereel lacks. Upgrade it."
            )
        return header

    def _damaged(self, problem: str, line: int | None = None) -> InputError:
        return InputError(
            f"{self.name} is damaged at line {line or self._line}: {problem}. Restore the file or record the run again."
        )

    def _too_long(self, line: int) -> InputError:
        return self._damaged(f"it is longer than the limit of {format_bytes(LONGEST_LINE)}", line)

    def _too_deep(self) -> InputError:
        return self._damaged(f"it is nested deeper than the limit of {DEEPEST_NESTING}")

    def _not_a_trace(self) -> InputError:
        return InputError(
            f'{self.name} is not a trace: line {self._line} should be a header, {{"format": "{FORMAT}", ...}}, '
            "in a UTF-8 file with one JSON object on each line."
        )


def _too_large(name: str) -> InputError:
    return InputError(
        f"{name} is over the limit for a trace: {format_bytes(LARGEST_TRACE)} unpacked, or "
        f"{TIGHTEST_PACKING} times its "
        "packed size. Record a shorter run."
    )


def _depth(record: Any) -> int:
    depth, level = 0, [record]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    return depth


def status_of(events: list[Event]) -> Status:
    ends = {event.rank: event.status for event in events if type(event) is End}
    if not ends or any(event.rank not in ends for event in events):
        return "unfinished"
    return "error" if "error" in ends.values() else "interrupted" if "interrupted" in ends.values() else "ok"


def _up_to_last_sync(events: list[Event]) -> list[Event]:
    ended = {event.rank for event in events if isinstance(event, End)}
    synced = {event.rank: (event.t, event.line) for event in events if isinstance(event, Sync)}
    return [e for e in events if e.rank in ended or (e.t, e.line) <= synced.get(e.rank, (-1, 0))]
