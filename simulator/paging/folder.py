"""A table's folder. `table.json` names the files of the last save, and is replaced in one step."""

import fcntl
import json
import os
import re
import secrets
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from simulator.errors import InputError, RunError
from simulator.paging.matrices import Array

FORMAT, VERSION = "tracereel-table", 1
_MANIFEST = "table.json"
_GENERATION = re.compile(r"\w+-[0-9a-f]{8}\.(npy|json)")


@contextmanager
def writing(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write to {what}: {error.strerror or error}. What was last saved there is whole."
        ) from error


def write_npy(path: Path, dtype: np.dtype[Any], shape: tuple[int, ...], chunks: Iterable[Array]) -> None:
    """Through plain writes: a full disk then gives an error, where a mapping would kill the process."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_2_0(
            file, {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        )
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())


def _unlock(lock: int, owner: int) -> None:
    """Closing alone would leave it locked for as long as any forked worker lives."""
    if os.getpid() == owner:
        fcntl.flock(lock, fcntl.LOCK_UN)
    os.close(lock)


class Folder:
    def __init__(self, path: Path, writable: bool = True) -> None:
        self.path, self.writable = path, writable
        try:
            self._lock = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot open the table {path}: {error.strerror}.") from None
        self._closer = weakref.finalize(self, _unlock, self._lock, os.getpid())
        try:
            fcntl.flock(self._lock, (fcntl.LOCK_EX if writable else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise InputError(
                f"The table {path} is open elsewhere, and a writer must have it alone. Close it there first."
            ) from None

    @classmethod
    @contextmanager
    def created(cls, path: Path) -> Iterator["Folder"]:
        """Built under another name, so that a table is either whole or absent."""
        taken = InputError(
            f"{path} exists, and creating a table never overwrites anything. Open it, or choose another path."
        )
        try:
            if path.exists() and (not path.is_dir() or any(path.iterdir())):
                raise taken
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts = tempfile.TemporaryDirectory(prefix=".tracereel-", dir=path.parent)
        except OSError as error:
            raise InputError(f"Cannot create the table {path}: {error.strerror}.") from None
        with drafts, writing(path):
            (draft := Path(drafts.name, "table")).mkdir()
            folder = cls(draft)
            yield folder
            if path.exists() and any(path.iterdir()):
                raise taken
            folder.path = draft.rename(path)

    def manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads((self.path / _MANIFEST).read_bytes())
            is_ours, is_newer = manifest["format"] == FORMAT, manifest["version"] > VERSION
        except (OSError, ValueError, KeyError, TypeError):
            is_ours = is_newer = False
        if not is_ours:
            raise InputError(f"{self.path} is not a table: it has no readable {_MANIFEST}.")
        if is_newer:
            raise InputError(
                f"{self.path} has format version {manifest['version']}; this tracereel reads up to "
                f"{VERSION}. Upgrade it."
            )
        return manifest

    def file(self, name: str) -> Path:
        return self.path / Path(name).name

    def new_name(self, stem: str, ending: str = "npy") -> str:
        return f"{stem}-{secrets.token_hex(4)}.{ending}"

    def commit(self, manifest: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT, "version": VERSION} | manifest, indent=1)
        with (draft := self.file(self.new_name("table", "json"))).open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.fsync(self._lock)
        draft.replace(self.path / _MANIFEST)
        os.fsync(self._lock)

    def sweep(self) -> None:
        """Removes what earlier or failed saves left."""
        named = (self.path / _MANIFEST).read_text() if (self.path / _MANIFEST).exists() else ""
        for path in self.path.iterdir():
            if _GENERATION.fullmatch(path.name) and f'"{path.name}"' not in named:
                path.unlink()

    def close(self) -> None:
        self._closer()
