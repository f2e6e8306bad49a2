"""The files of one rendered lesson, and the record that lets an unchanged one be reused."""

import base64
import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from scenes.publishing import snippets
from scenes.publishing.programme import Cue, Programme

# The MP4 comes last, so that it is the last to be replaced.
ENDINGS = (".vtt", ".chapters.vtt", ".png", ".txt", ".gif", ".html", ".md", ".rst", ".mp4")
_MEDIA_TYPES = {".mp4": "video/mp4", ".png": "image/png", ".txt": "text/plain;charset=utf-8"}


@dataclass(frozen=True)
class Video:
    """It can be used wherever a path can, and then means the MP4. In a notebook, it shows itself."""

    path: Path
    reused: bool = False  # nothing had changed, so nothing was rendered

    @property
    def captions(self) -> Path:
        return self.path.with_suffix(".vtt")

    @property
    def chapters(self) -> Path:
        return self.path.with_suffix(".chapters.vtt")

    @property
    def poster(self) -> Path:
        return self.path.with_suffix(".png")

    @property
    def transcript(self) -> Path:
        return self.path.with_suffix(".txt")

    @property
    def gif(self) -> Path:
        return self.path.with_suffix(".gif")

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def _repr_html_(self) -> str:
        """Everything is inline, since a notebook may run on another machine than its browser."""

        def inline(ending: str) -> str:
            content = base64.b64encode(self.path.with_suffix(ending).read_bytes()).decode()
            return f"data:{_MEDIA_TYPES.get(ending, 'text/vtt')};base64,{content}"

        return snippets.html(programme_of(self), inline)


def receipt_of(video: Video) -> Path:
    return video.path.with_name(f".{video.path.stem}.json")


def write_receipt(video: Video, fingerprint: str, programme: Programme) -> None:
    receipt = {"fingerprint": fingerprint, "files": _digests(video), "programme": asdict(programme)}
    receipt_of(video).write_text(json.dumps(receipt))


def is_current(video: Video, fingerprint: str) -> bool:
    """Whether all its files are there, just as a render with this fingerprint left them."""
    try:
        receipt = json.loads(receipt_of(video).read_text())
        return bool(receipt["fingerprint"] == fingerprint and receipt["files"] == _digests(video))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def programme_of(video: Video) -> Programme:
    fields = json.loads(receipt_of(video).read_text())["programme"]
    cues = {name: [Cue(**cue) for cue in fields[name]] for name in ("chapters", "captions")}
    return Programme(**fields | cues | {"excerpt": Cue(**fields["excerpt"])})


def _digests(video: Video) -> list[str]:
    return [hashlib.sha256(video.path.with_suffix(ending).read_bytes()).hexdigest() for ending in ENDINGS]
