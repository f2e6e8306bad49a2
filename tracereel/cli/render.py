"""`tracereel render`."""

from pathlib import Path
from typing import Annotated

import typer

from tracereel.cli.options import OtherTrace, TraceInput
from tracereel.cli.terminal import progress, read_with_warnings, say
from tracereel.shadowing import require_own


def render(
    trace: TraceInput,
    other: OtherTrace = None,
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The folder for the video.")] = "out",
    quality: Annotated[str, typer.Option(help="preview (480p), hd (1080p) or 4k.")] = "hd",
    theme: Annotated[str, typer.Option(help="dark or light.")] = "dark",
    chapter: Annotated[str | None, typer.Option(metavar="NAME", help="Render only this chapter.")] = None,
    run: Annotated[int | None, typer.Option(metavar="ID", help="Which run, if the trace holds several.")] = None,
) -> None:
    """Turn a trace into a lesson video, with captions, a poster, a GIF and snippets to embed it."""
    require_own("scenes")
    from scenes.publishing.render import Options, render_traces

    options = Options(quality, theme, chapter, run)
    traces = [read_with_warnings(path) for path in (trace, other) if path is not None]
    with progress("Rendering") as rendered:
        video = render_traces(traces, Path(output), options, rendered)
    if video.reused:
        say("Nothing has changed, so the earlier render is kept.")
    say(f"Video      {video.path}")
    say(f"Beside it  {video.path.stem}.vtt (captions), .chapters.vtt, .png (poster), .txt (transcript), .gif")
    say(f"To embed   {video.path.stem}.html, .md or .rst")
