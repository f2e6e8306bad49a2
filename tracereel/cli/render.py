"""`tracereel render`."""

from pathlib import Path
from typing import Annotated

import typer

from simulator.trace.reader import read
from tracereel.cli.terminal import complain, progress, say


def render(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="A recorded trace.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the video.")] = Path(
        "out"
    ),
    quality: Annotated[str, typer.Option(help="preview (480p), hd (1080p) or 4k.")] = "hd",
    run: Annotated[int | None, typer.Option(metavar="ID", help="Which run, if the trace holds several.")] = None,
) -> None:
    """Turn a trace into a lesson video with captions."""
    from scenes.publishing.render import render_trace

    recorded = read(trace)
    for warning in recorded.warnings:
        complain("warning", warning)
    with progress("Rendering") as rendered:
        video = render_trace(recorded, output, quality, run, rendered)
    say(f"Video     {video.path}")
    say(f"Captions  {video.captions}")
