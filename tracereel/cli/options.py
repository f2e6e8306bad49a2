"""Options that several commands share."""

from typing import Annotated

import typer

# Text, not a Path, which would drop the slash that marks a folder.
TraceOutput = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="Where to write the trace.")]
