"""Renders a trace's lesson into a folder. Files appear there only once they are complete."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from scenes.lessons import LESSONS, checked_run
from scenes.publishing.captions import webvtt
from simulator.errors import InputError
from simulator.trace.reader import read
from simulator.trace.trace import Run, Trace

_QUALITIES = {"preview": (854, 480, 15), "hd": (1920, 1080, 30), "4k": (3840, 2160, 30)}
# The frames are converted with the BT.601 matrix; untagged, players would assume BT.709 and shift every hue.
_ENCODER = {
    "preset": "veryfast",
    "crf": "20",
    "x264-params": "colormatrix=smpte170m:colorprim=bt709:transfer=iec61966-2-1",
}

Progress = Callable[[float, float], None]


@dataclass(frozen=True)
class Video:
    """The files of a rendered lesson. It can be used wherever a path can, and then means the MP4."""

    path: Path
    captions: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def render(
    trace: str | os.PathLike[str] | Trace,
    output: str | os.PathLike[str] = "out",
    *,
    quality: str = "hd",
    run: int | None = None,
) -> Video:
    """Writes `<lesson>.mp4` and `<lesson>.vtt` into the folder `output`.

    `quality` is "preview", "hd" or "4k". `run` chooses among several runs. A trace that fails the audit is refused.
    """
    recorded = trace if isinstance(trace, Trace) else read(trace)
    for warning in recorded.warnings:
        warnings.warn(warning, stacklevel=2)
    return render_trace(recorded, Path(output), quality, run)


def render_trace(
    trace: Trace, folder: Path, quality: str, run_id: int | None, progress: Progress | None = None
) -> Video:
    if quality not in _QUALITIES:
        raise InputError(f"Unknown quality {quality!r}. Use {', '.join(_QUALITIES)}.")
    run = checked_run(trace, run_id)
    name = LESSONS[run.kind][0]
    video = Video(folder / f"{name}.mp4", folder / f"{name}.vtt")
    with _workspace(video) as workspace:
        draft = _film(run, Path(workspace), quality, progress)
        draft.captions.replace(video.captions)
        draft.path.replace(video.path)
    return video


def _workspace(video: Video) -> tempfile.TemporaryDirectory[str]:
    """Beside the video, so that an unwritable folder is found first and the finished files move in atomically."""
    folder = video.path.parent
    for path in (video.path, video.captions):
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where the folder cannot be read)
            raise InputError(f"Cannot write {path}: it is a folder. Choose another output folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".tracereel-", dir=folder.absolute())
    except OSError as error:
        reason = "it is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write to {folder}: {reason}. Choose another output folder.") from None


def _film(run: Run, workspace: Path, quality: str, progress: Progress | None) -> Video:
    try:
        from manim import tempconfig
    except ImportError as error:
        raise InputError(f"Rendering needs Manim ({error}). Install it, or render this trace elsewhere.") from error
    module, scene_name = LESSONS[run.kind]
    width, height, frame_rate = _QUALITIES[quality]
    # Manim reads braces in its folder names as templates, so it works apart from the user's path.
    with (
        tempfile.TemporaryDirectory(prefix="tracereel-media-") as media,
        tempconfig(
            {
                "media_dir": media,
                "pixel_width": width,
                "pixel_height": height,
                "frame_rate": frame_rate,
                "format": "mp4",
                "renderer": "cairo",
                "video_encoder_options": _ENCODER,
                "progress_bar": "none",
                "verbosity": "ERROR",
            }
        ),
    ):
        scene = getattr(import_module(f"scenes.{module}"), scene_name)(run, progress)
        scene.render()
        draft = Video(workspace / "video.mp4", workspace / "captions.vtt")
        shutil.move(scene.renderer.file_writer.movie_file_path, draft.path)
    draft.captions.write_text(webvtt(scene.stage.storyboard), encoding="utf-8")
    return draft
