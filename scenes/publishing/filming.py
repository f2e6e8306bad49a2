"""Films a lesson into an MP4, with its poster and its GIF.

Manim's own writer converts and queues every frame anew, then joins a file for each beat. Most of our frames equal the
one before, so this draws with Manim's camera, converts only the frames that changed, and encodes one stream.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import av
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter
from manim import tempconfig
from PIL import Image

from scenes.lesson import Lesson
from scenes.lessons import scene_of
from scenes.publishing.gif import Excerpt
from scenes.publishing.programme import Programme
from scenes.publishing.video import Video
from simulator.progress import Progress
from simulator.trace.trace import Run

# The frames are converted with the BT.601 matrix; untagged, players would assume BT.709 and shift every hue.
_ENCODER = {
    "preset": "veryfast",
    "crf": "20",
    "x264-params": "colormatrix=smpte170m:colorprim=bt709:transfer=iec61966-2-1",
}


@contextmanager
def staged(runs: Sequence[Run], width: int, height: int, theme: str) -> Iterator[Lesson]:
    with (
        tempfile.TemporaryDirectory(prefix="tracereel-media-") as media,
        tempconfig(
            {
                "media_dir": media,
                "pixel_width": width,
                "pixel_height": height,
                "renderer": "cairo",
                "verbosity": "ERROR",
            }
        ),
    ):
        yield scene_of(*runs)(*runs, theme=theme)


def film(
    lesson: Lesson,
    chapter: str | None,
    programme: Programme,
    rate: int,
    video: Video,
    progress: Progress,
) -> None:
    camera: Any = lesson.camera
    excerpt, excerpted = Excerpt(), None
    in_excerpt = range(round(programme.excerpt.start * rate), round(programme.excerpt.end * rate), rate // 15)
    reformatter = VideoReformatter()
    keyframes = {round(cue.start * rate) for cue in programme.chapters}
    with av.open(f"file:{video.path}", "w", "mp4", options={"movflags": "faststart"}) as container:
        stream: Any = container.add_stream("libx264", rate, _ENCODER)
        stream.width, stream.height, stream.pix_fmt = camera.pixel_width, camera.pixel_height, "yuv420p"
        stream.thread_type = "FRAME"
        shown, frame, number = None, av.VideoFrame(), 0
        for take in lesson.takes(chapter):
            for index in range(round(take.beat.seconds * rate)):
                take.show(index / rate)
                if lesson.canvas.submobjects != shown:
                    shown = lesson.canvas.submobjects
                    camera.reset()
                    camera.capture_mobjects([lesson.canvas])
                    drawn = av.VideoFrame.from_numpy_buffer(camera.pixel_array, "rgba")
                    frame = reformatter.reformat(drawn, format="yuv420p")
                if number in in_excerpt and excerpted is not shown:
                    excerpted = shown
                    excerpt.add(drawn, number / rate)
                if number == int(programme.poster_time * rate):
                    Image.fromarray(camera.pixel_array).convert("RGB").save(video.poster, "PNG")
                frame.pts, frame.pict_type = number, PictureType.I if number in keyframes else PictureType.NONE
                container.mux(stream.encode(frame))
                number += 1
                progress(number, programme.seconds * rate)
        container.mux(stream.encode())
    excerpt.write(video.gif, programme.excerpt.end)
