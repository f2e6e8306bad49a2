"""Paths, read as people type them."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def expanded(path: PathLike) -> Path:
    """With `~` resolved. `Path.expanduser` would raise on an unknown user, where a shell leaves the name as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
