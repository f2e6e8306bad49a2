"""WebVTT captions."""

import html
from typing import Any

from scenes.storyboards.beats import Storyboard


def webvtt(storyboard: Storyboard[Any]) -> str:
    cues, start = ["WEBVTT\n"], 0.0
    for beat in storyboard.beats:
        end = start + beat.seconds
        cues.append(f"{_timestamp(start)} --> {_timestamp(end)}\n{html.escape(beat.caption, quote=False)}\n")
        start = end
    return "\n".join(cues)


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
