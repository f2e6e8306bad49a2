"""`tracereel export`."""

import json
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from simulator.errors import InputError
from simulator.paths import expanded
from simulator.trace.perfetto import chrome_events
from tracereel.cli.options import TraceInput
from tracereel.cli.terminal import read_with_warnings, say


def export(
    trace: TraceInput,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write it.")] = Path(
        "perfetto.json"
    ),
) -> None:
    """Write a Chrome trace, which Perfetto opens."""
    recorded = read_with_warnings(trace)
    try:
        if output.exists() and output.samefile(expanded(trace)):
            raise InputError(f"{output} is the trace itself, which would be lost. Choose another path.")
        lines = (json.dumps(record, separators=(",", ":")) for record in chrome_events(recorded))
        output.parent.mkdir(parents=True, exist_ok=True)
        is_device = output.exists() and not output.is_file()
        with tempfile.TemporaryDirectory(prefix=".tracereel-", dir=None if is_device else output.parent) as folder:
            draft = output if is_device else Path(folder, "draft")
            with draft.open("w") as file:
                file.write('{"displayTimeUnit":"ms","traceEvents":[\n' + next(lines, ""))
                file.writelines(f",\n{line}" for line in lines)
                file.write("\n]}\n")
            if not is_device:
                draft.replace(os.path.realpath(output))
                say(f"Written to {output}. Open it in Perfetto, or at chrome://tracing.")
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another path.") from None
