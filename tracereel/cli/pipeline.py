"""`tracereel pipeline`."""

import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from simulator.devices.choice import parse_device
from simulator.errors import InputError
from simulator.pipelining.placement import cut, place, require_schedule
from simulator.trace.quantities import counted
from tracereel.cli.inspect import report_file
from tracereel.cli.options import Live, Model, TraceOutput
from tracereel.cli.ranks import gpus_for, speaks
from tracereel.cli.terminal import importing, progress, say
from tracereel.cli.watch import watching


def pipeline(
    model: Model,
    stages: Annotated[int, typer.Option(metavar="P", min=1, help="How many stages, each a process.")],
    microbatches: Annotated[
        int | None, typer.Option(metavar="M", min=1, help="Pieces of a batch.", show_default="up to 4 a stage")
    ] = None,
    schedule: Annotated[str, typer.Option(help="forward (inference), gpipe or 1f1b.")] = "1f1b",
    placement: Annotated[
        str | None, typer.Option(metavar="N,N,...", help="Layers on each stage, with the embedding and head.")
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Rows in the batch.", show_default="16, or M")] = None,
    length: Annotated[int, typer.Option(min=2, help="Tokens in each row. They are random.")] = 32,
    steps: Annotated[int, typer.Option(min=1, help="Times to run the batch. The weights are not updated.")] = 2,
    check: Annotated[bool, typer.Option("--check", help="Compare with the unsplit model.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, or cuda:N for the first stage's GPU.")] = "auto",
    live: Live = False,
    output: TraceOutput = "run.jsonl",
) -> None:
    """Split a language model over several processes, and record micro-batches flowing through them."""
    schedule, rows = schedule.lower(), rows or max(16, microbatches or stages)
    require_schedule(schedule, stages, microbatches)
    sizes = cut(rows, schedule, stages, microbatches)
    parse_device(device)
    if placement is not None and not re.fullmatch(r"\s*\d{1,6}(\s*,\s*\d{1,6})*\s*", placement):
        raise InputError(f"Cannot read the placement {placement!r}. Give each stage's number of layers, as in 1,3,2,2.")
    with importing("torch"):
        from simulator.models.fitting import warn_of_unused
        from simulator.models.skeleton import Skeleton
        from simulator.models.transformers_adapter import match_checkpoint, unused_keys
        from simulator.pipelining.language_models import Job, as_layers
        from simulator.pipelining.weights import sizes_of, stored_by_identity
        from simulator.ranks.launcher import launch

    skeleton = Skeleton.of(model, "float32")
    stored = match_checkpoint(skeleton.model, skeleton.checkpoint)
    stored_by_identity(skeleton.model, stored)
    warn_of_unused(skeleton.model, unused_keys(skeleton.model, stored))
    by_hand = None if placement is None else [int(count) for count in placement.split(",")]
    spans = place([sizes_of(layer) for layer in as_layers(skeleton)], stages, by_hand)
    config = skeleton.model.config
    if length > (limit := min(config.max_position_embeddings, getattr(config, "sliding_window", None) or length)):
        raise InputError(f"{skeleton.source.name} handles rows of {limit} tokens here, not {length}. Lower --length.")
    gpus = gpus_for(device, stages, "stage")
    with tempfile.TemporaryDirectory(prefix="tracereel-") as folder:
        counts, results = list(map(len, spans)), Path(folder) if check else None
        job = Job(skeleton.source.folder, skeleton.settings, schedule, len(sizes), counts, rows, length, steps, results)
        with watching(output, live), progress("Running") as ran:
            launch(
                job,
                stages,
                gpus,
                output,
                ran,
                preload=["transformers.modeling_utils", "torch.distributed.pipelining"],
            )
        if speaks():
            report_file(output)
        if check:
            with progress("Running the unsplit model for the check"):
                errors = job.check(skeleton)
            parts = ["the logits"] * ("logits" in errors) + [counted(len(errors.keys() - {"logits"}), "gradient")] * (
                schedule != "forward"
            )
            if errors:
                say(
                    f"Check passed: {' and '.join(parts)} match the unsplit model, to {max(errors.values()):.0e} of "
                    "the largest value.",
                    "green",
                )
