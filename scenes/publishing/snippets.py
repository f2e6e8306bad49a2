"""Markup that embeds a video. Whatever came from a trace is escaped."""

import re
from collections.abc import Callable
from html import escape

from scenes.publishing.programme import Programme, clock

Locate = Callable[[str], str]  # from a file's ending, such as ".mp4", to its address

# A server without range requests, such as `mkdocs serve`, leaves a video unseekable until it is fetched whole.
# A link lands just inside its chapter: on the very boundary, Chromium can keep the caption before it on screen.
_SEEK = """
const link = event.target.closest('a'), video = this.closest('figure').querySelector('video');
if (!link) return;
event.preventDefault();
const time = Number(link.dataset.time) + 0.01,
  seek = () => { video.currentTime = time; video.play().catch(() => {}); };
if (video.seekable.length && video.seekable.end(0) >= time) seek();
else fetch(video.currentSrc || video.src).then(reply => reply.blob()).then(blob => {
  video.src = window.URL.createObjectURL(blob); seek();
}, seek);
"""


def html(programme: Programme, locate: Locate) -> str:
    """The frames show the captions already, so the track is for screen readers and translation, and starts off."""

    def address(ending: str) -> str:
        return escape(locate(ending))

    inline = locate(".mp4").startswith("data:")
    links = "".join(
        f'    <a href="{"" if inline else address(".mp4")}#t={cue.start:g}" data-time="{cue.start:g}" '
        f'style="margin-right:1.2em;display:inline-block">{clock(cue.start)} {escape(cue.text)}</a>\n'
        for cue in programme.chapters
    )
    markup = f"""\
<figure class="tracereel" style="margin:1em 0;width:100%">
  <video controls playsinline preload="metadata" style="width:100%" aria-label="{escape(_described(programme))}"
         src="{address(".mp4")}" poster="{address(".png")}">
    <track kind="captions" srclang="en" label="English" src="{address(".vtt")}">
    <track kind="chapters" srclang="en" src="{address(".chapters.vtt")}">
  </video>
  <nav aria-label="Chapters" style="font-size:0.9em" onclick="{escape(" ".join(_SEEK.split()), quote=False)}">
{links}  </nav>
  <figcaption style="font-size:0.9em">{escape(programme.conditions)} ·
    <a href="{address(".txt")}"{' download="transcript.txt"' * inline}>Transcript</a></figcaption>
</figure>
"""
    return markup.encode("ascii", "xmlcharrefreplace").decode()  # It then reads the same whatever the page's encoding.


def markdown(programme: Programme, locate: Locate) -> str:
    """A GIF that links to the MP4, since GitHub does not play a committed video."""
    # Entities, not backslashes: every dialect reads them, and none takes them for markup.
    described = re.sub(r"[^\w\s.,:?·’-]|_", lambda match: f"&#{ord(match[0])};", _described(programme))
    return (
        f"[![{described}]({locate('.gif')})]({locate('.mp4')})\n\n"
        f"[Watch the video ({clock(programme.seconds)})]({locate('.mp4')}) · [Transcript]({locate('.txt')})\n"
    )


def restructuredtext(programme: Programme, locate: Locate) -> str:
    return (
        f".. image:: {locate('.gif')}\n   :target: {locate('.mp4')}\n   :alt: {_described(programme)}\n\n"
        f"`Watch the video ({clock(programme.seconds)}) <{locate('.mp4')}>`__ · "
        f"`Transcript <{locate('.txt')}>`__\n"
    )


def _described(programme: Programme) -> str:
    return f"{programme.title} ({programme.conditions})"
