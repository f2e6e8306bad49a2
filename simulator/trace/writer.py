"""Writes a trace file without harming the one that is already there."""

import fcntl
import gzip
import json
import os
import platform
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from simulator import __version__
from simulator.errors import InputError, RunError
from simulator.paths import PathLike, expanded
from simulator.trace.events import FORMAT, VERSION
from simulator.trace.reader import Parser


def _provenance() -> dict[str, Any]:
    versions = {"tracereel": __version__, "python": platform.python_version()}
    for library in ("torch", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return {"versions": versions, "system": f"{platform.system()} {platform.machine()}", "cores": os.cpu_count()}


def _holds_something_else(path: Path) -> bool:
    parser = Parser(path.name)
    with path.open("rb") as file, suppress(InputError):
        if not (start := file.read(4096)):
            return False
        parser.feed(start)
    return not parser.is_a_trace


class TraceWriter:
    """Writes to a hidden draft beside `path`, which takes its place on `publish`."""

    def __init__(self, path: PathLike) -> None:
        named = expanded(path)
        try:
            if os.fspath(path).endswith("/"):
                raise IsADirectoryError(0, "that names a folder, not a file")
            # A device or pipe, such as /dev/null, is written to and never replaced.
            self.published = named.exists() and not named.is_file()
            self.path = Path(named if self.published else os.path.realpath(named))
            draft = f".tracereel-{secrets.token_hex(4)}.part"
            self._draft = self.path if self.published else self.path.with_name(draft)
            if not self.path.parent.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.is_file():
                self.path.open("ab").close()
                if not named.name.endswith((".jsonl", ".jsonl.gz")) and _holds_something_else(self.path):
                    raise FileExistsError(0, "that file is not a trace, and would be lost")
            self._file = self._draft.open("wb")
        except OSError as error:
            raise InputError(f"Cannot write the trace to {path}: {error.strerror}. Choose another path.") from error
        with suppress(OSError):  # The lock only tells `watch` that the run is alive.
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._run_ids: dict[str, int] = {}
        self._stream: BufferedIOBase = self._file
        if self.path.suffix == ".gz":
            self._stream = gzip.GzipFile(filename="", mode="wb", fileobj=self._file, compresslevel=6, mtime=0)
        header = {"format": FORMAT, "version": VERSION, "requires": [], "provenance": _provenance()}
        self._stream.write(json.dumps(header).encode() + b"\n")

    def run_id(self, key: str) -> int:
        return self._run_ids.setdefault(key, len(self._run_ids))

    def write(self, lines: bytes) -> None:
        with self._reporting():
            self._stream.write(lines)

    def publish(self) -> None:
        """Hands everything written so far to the system, under the trace's real name."""
        with self._reporting():
            self._stream.flush()
            if not self.published:
                self._draft.replace(self.path)
                self.published = True

    def close(self, ok: bool) -> None:
        """A recording that is empty, or failed before its first `publish`, never replaces an earlier one."""
        try:
            with self._reporting(), self._file, self._stream:
                if (ok and self._run_ids) or ((ok or self._run_ids) and not self.path.exists()):
                    self.publish()
                elif ok and not self.published:
                    warnings.warn(f"Nothing was recorded, so the earlier {self.path.name} is kept.", stacklevel=1)
        finally:
            if not self.published:
                self._draft.unlink(missing_ok=True)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot go on writing the trace {self.path.name}: {error.strerror}.") from error
