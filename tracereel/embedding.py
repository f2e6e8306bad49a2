"""What the Sphinx directive and the MkDocs plugin share: rendering into a cache, and copying into a site."""

import hashlib
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from tracereel.shadowing import require_own

require_own("scenes")

from scenes.publishing import snippets  # noqa: E402
from scenes.publishing.render import Options, render_traces  # noqa: E402
from scenes.publishing.video import Video, programme_of  # noqa: E402
from simulator.errors import InputError  # noqa: E402
from simulator.trace.reader import read  # noqa: E402

__all__ = ["OPTIONS", "Video", "player", "publish", "rendered"]

OPTIONS = ("quality", "theme", "chapter", "run", "compare")
_PUBLISHED = (".mp4", ".png", ".vtt", ".chapters.vtt", ".txt")


def rendered(
    paths: Sequence[Path], given: Mapping[str, str], root: Path, cache: Path, tell: Callable[[str], None]
) -> Video:
    """Each choice of traces and options has one folder in the cache, whichever pages use it."""
    if unknown := given.keys() - OPTIONS:
        raise InputError(f"Unknown option {min(unknown)!r}. Use {', '.join(OPTIONS)}.")
    if not given.get("run", "0").isdecimal():
        raise InputError(f"The option run takes a run's number, not {given['run']!r}.")
    run = int(given["run"]) if "run" in given else None
    options = Options(given["quality"], given["theme"], given.get("chapter"), run)
    traces = [read(path) for path in paths]
    for warning in (warning for trace in traces for warning in trace.warnings):
        tell(warning)
    # Relative paths keep a video's address the same on every machine that builds the site.
    names = [os.path.relpath(path, root) for path in paths]
    folder = cache / hashlib.sha256(repr((names, options)).encode()).hexdigest()[:12]

    def progress(done: float, total: float) -> None:
        if done == 1:
            tell(f"rendering {' and '.join(names)}")

    return render_traces(traces, folder, options, progress)


def player(video: Video, videos_url: str) -> str:
    """`videos_url` leads from the page to the folder that `publish` copies into."""
    stem = f"{videos_url.rstrip('/')}/{quote(video.path.parent.name)}/{video.path.stem}"
    return snippets.html(programme_of(video), lambda ending: stem + ending)


def publish(video: Video, videos: Path) -> None:
    folder = videos / video.path.parent.name
    folder.mkdir(parents=True, exist_ok=True)
    for ending in _PUBLISHED:
        shutil.copy2(video.path.with_suffix(ending), folder)
