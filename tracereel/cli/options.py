"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

_SIZES = "such as 256MB, 1.5GiB or 40%"

# Text, not a Path, which would drop the slash that marks a folder.
TraceOutput = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="Where to write the trace.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub name, a local folder, or toy.")]
Gpu = Annotated[
    str | None, typer.Option(metavar="SIZE", help=f"GPU room for weights, {_SIZES}.", show_default="about 50%")
]
Cpu = Annotated[
    str | None, typer.Option(metavar="SIZE", help="CPU RAM for weights; 0 for none.", show_default="about 25%")
]
Dtype = Annotated[str, typer.Option(help="float32, float16, bfloat16, float64, or the checkpoint's.")]
AutoClass = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A transformers class, such as AutoModel.", show_default="the checkpoint's"),
]
Policy = Annotated[str, typer.Option(help="static (each layer keeps one home), lru or farthest.")]
Prefetch = Annotated[
    int | None,
    typer.Option(metavar="N", min=0, help="Layers to copy ahead.", show_default="1 on CUDA or a paced link, else 0"),
]
Link = Annotated[str | None, typer.Option(metavar="RATE", help="Pace the emulated copies, as in 2GB/s.")]
Device = Annotated[str, typer.Option(help="auto, cpu (emulates the GPU in RAM) or cuda:N.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]
Live = Annotated[bool, typer.Option("--live", help="Draw the run in the terminal as it happens.")]
TraceInput = Annotated[Path, typer.Argument(metavar="TRACE", help="A recorded trace.")]
OtherTrace = Annotated[Path | None, typer.Argument(metavar="[OTHER_TRACE]", help="A second run, to compare.")]
