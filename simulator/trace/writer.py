"""Writes a trace file without harming the one that is already there."""

import gzip
import json
import os
import platform
import secrets
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from simulator import __version__
from simulator.errors import InputError
from simulator.trace.codec import encode
from simulator.trace.events import FORMAT, VERSION, Event


def _provenance() -> dict[str, Any]:
    versions = {"tracereel": __version__, "python": platform.python_version()}
    for library in ("torch", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return {"versions": versions, "system": f"{platform.system()} {platform.machine()}", "cores": os.cpu_count()}


class TraceWriter:
    """Writes to a hidden draft beside `path`, which takes its place on `publish`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.realpath(path))
        # A device or pipe, such as /dev/null, is written to and never replaced.
        self.published = self.path.exists() and not self.path.is_file()
        self._draft = self.path if self.published else self.path.with_name(f".tracereel-{secrets.token_hex(4)}.part")
        try:
            if not self.path.parent.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.is_file():
                self.path.open("ab").close()
            self._file = self._draft.open("wb")
        except OSError as error:
            raise InputError(f"Cannot write the trace to {path}: {error.strerror}. Choose another path.") from error
        self._stream: BufferedIOBase = self._file
        if self.path.suffix == ".gz":
            self._stream = gzip.GzipFile(filename="", mode="wb", fileobj=self._file, compresslevel=6, mtime=0)
        header = {"format": FORMAT, "version": VERSION, "requires": [], "provenance": _provenance()}
        self._stream.write(json.dumps(header).encode() + b"\n")

    def write(self, events: Iterable[Event]) -> None:
        self._stream.write("".join([encode(event) + "\n" for event in events]).encode())

    def publish(self) -> None:
        """Hands everything written so far to the system, under the trace's real name."""
        self._stream.flush()
        if not self.published:
            self._draft.replace(self.path)
            self.published = True

    def close(self) -> None:
        try:
            with self._file:
                self._stream.close()
        finally:
            if not self.published:
                self._draft.unlink(missing_ok=True)
