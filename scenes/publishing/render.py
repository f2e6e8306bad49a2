"""Renders a trace's lesson into a folder. Files appear there only once all are complete."""

import functools
import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import simulator.trace
from scenes.lessons import checked_run, lesson_for
from scenes.publishing import snippets
from scenes.publishing.programme import Programme, chapter_named, webvtt
from scenes.publishing.video import ENDINGS, Video, is_current, receipt_of, write_receipt
from scenes.widgets.theme import checked_theme
from simulator.errors import InputError, RunError
from simulator.paths import PathLike, expanded
from simulator.progress import Progress, unreported
from simulator.trace.reader import read
from simulator.trace.trace import Run, Trace

_QUALITIES = {"preview": (854, 480, 15), "hd": (1920, 1080, 30), "4k": (3840, 2160, 30)}

TraceLike = PathLike | Trace


@dataclass(frozen=True)
class Options:
    quality: str = "hd"
    theme: str = "dark"
    chapter: str | None = None
    run: int | None = None

    def __post_init__(self) -> None:
        if self.quality not in _QUALITIES:
            raise InputError(f"Unknown quality {self.quality!r}. Use {', '.join(_QUALITIES)}.")
        checked_theme(self.theme)


def render(
    trace: TraceLike,
    output: PathLike = "out",
    *,
    other: TraceLike | None = None,
    quality: str = "hd",
    theme: str = "dark",
    chapter: str | None = None,
    run: int | None = None,
) -> Video:
    """Writes `<lesson>.mp4` and its companions into the folder `output`, unless they are there and up to date.

    `other` is a second trace to compare with. `quality` is "preview", "hd" or "4k", and `theme` is "dark" or "light".
    `chapter` names the only one to render. `run` chooses among several runs. A trace that fails the audit is refused.
    """
    options = Options(quality, theme, chapter, run)
    traces = [each if isinstance(each, Trace) else read(each) for each in (trace, other) if each is not None]
    for warning in (warning for each in traces for warning in each.warnings):
        warnings.warn(warning, stacklevel=2)
    return render_traces(traces, Path(output), options)


def render_traces(traces: Sequence[Trace], folder: Path, options: Options, progress: Progress = unreported) -> Video:
    runs = [checked_run(trace, options.run) for trace in traces]
    video = Video(expanded(folder) / f"{lesson_for(runs)}.mp4")
    fingerprint = _fingerprint(runs, options)
    if is_current(video, fingerprint):
        return Video(video.path, reused=True)
    with _workspace(video) as workspace:
        draft = Video(Path(workspace, video.path.name))
        try:
            write_receipt(draft, fingerprint, _produce(runs, options, draft, progress))
            for path in (receipt_of(draft), *map(draft.path.with_suffix, ENDINGS)):
                path.replace(video.path.with_name(path.name))
        except OSError as error:
            raise RunError(f"Cannot finish writing to {folder}: {error.strerror}.") from error
    return video


def _produce(runs: Sequence[Run], options: Options, draft: Video, progress: Progress) -> Programme:
    try:
        from scenes.publishing.filming import film, staged
    except ImportError as error:
        raise InputError(f"Rendering needs Manim ({error}). Install it, or render this trace elsewhere.") from error
    width, height, rate = _QUALITIES[options.quality]
    with staged(runs, width, height, options.theme) as lesson:
        storyboard = lesson.stage.storyboard
        chapter = None if options.chapter is None else chapter_named(storyboard, options.chapter)
        programme = Programme.of(storyboard, chapter)
        film(lesson, chapter, programme, rate, draft, progress)

    def beside(ending: str) -> str:
        return draft.path.with_suffix(ending).name

    for ending, text in {
        ".vtt": webvtt(programme.captions),
        ".chapters.vtt": webvtt(programme.chapters),
        ".txt": programme.transcript(),
        ".html": snippets.html(programme, beside),
        ".md": snippets.markdown(programme, beside),
        ".rst": snippets.restructuredtext(programme, beside),
    }.items():
        draft.path.with_suffix(ending).write_text(text, encoding="utf-8")
    return programme


def _fingerprint(runs: Sequence[Run], options: Options) -> str:
    digest = hashlib.sha256(_code_digest() + json.dumps(astuple(options), default=str).encode())
    for run in runs:
        digest.update(run.status.encode())
        for event in run.events:
            digest.update(repr(event).encode(errors="backslashreplace"))
    return digest.hexdigest()


@functools.cache
def _code_digest() -> bytes:
    """Of all the code that decides a picture, so that an upgrade or an edit renders anew."""
    folders = (Path(__file__).parent.parent, Path(simulator.trace.__file__).parent)
    return hashlib.sha256(b"".join(path.read_bytes() for top in folders for path in sorted(top.rglob("*.py")))).digest()


def _workspace(video: Video) -> tempfile.TemporaryDirectory[str]:
    """Beside the video, so that an unwritable folder is found first and the finished files move in atomically."""
    folder = video.path.parent
    for path in map(video.path.with_suffix, ENDINGS):
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where the folder cannot be read)
            raise InputError(f"Cannot write {path}: it is a folder. Choose another output folder.")
        if path.suffix in (".md", ".rst", ".html", ".txt") and _is_someone_elses(path, video):
            raise InputError(f"{path} was not written by a render, and would be lost. Choose another output folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".tracereel-", dir=folder.absolute())
    except OSError as error:
        reason = "it is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write to {folder}: {reason}. Choose another output folder.") from None


def _is_someone_elses(path: Path, video: Video) -> bool:
    """A docs folder may well hold an `offload.md` of its own. Ours always come with a chapters file."""
    return os.path.isfile(path) and not os.path.isfile(video.chapters)  # noqa: PTH113
