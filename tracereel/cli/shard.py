"""`tracereel shard`."""

from typing import Annotated

import typer

from simulator.devices.choice import parse_device
from simulator.errors import InputError
from simulator.sharding.dealing import Rule
from simulator.sharding.forecast import empty_epoch, forecast, uneven_steps
from simulator.trace.quantities import counted
from tracereel.cli.inspect import report_file
from tracereel.cli.options import Live, TraceOutput
from tracereel.cli.ranks import gpus_for, speaks
from tracereel.cli.reports.dataloader import print_ledger
from tracereel.cli.terminal import complain, importing, progress, say
from tracereel.cli.watch import watching


def shard(
    samples: Annotated[int, typer.Option(metavar="N", min=1, max=10**15, help="Samples in the dataset.")],
    batch_size: Annotated[int, typer.Option(metavar="B", min=1, max=10**9, help="The DataLoader's batch size.")],
    ranks: Annotated[int, typer.Option(metavar="P", min=1, max=10**6, help="How many processes.")],
    deal: Annotated[
        str,
        typer.Option(help="batches (whole, in turn), split (each sliced), stride (as DistributedSampler) or none."),
    ] = "batches",
    dispatch: Annotated[bool, typer.Option("--dispatch", help="Rank 0 alone reads, and broadcasts.")] = False,
    stream: Annotated[bool, typer.Option("--stream", help="Use an IterableDataset.")] = False,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Shuffle anew in each epoch.")] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="The seed of the shuffling.")] = 0,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the dataset.")] = 1,
    drop_last: Annotated[bool, typer.Option("--drop-last", help="Drop a last global batch that is short.")] = False,
    uneven: Annotated[bool, typer.Option("--uneven", help="Do not pad a last global batch that is short.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the ledger; start and write nothing.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, or cuda:N for the first rank's GPU.")] = "auto",
    live: Live = False,
    output: TraceOutput = "run.jsonl",
) -> None:
    """Train a small model on several processes, and record who gets which samples."""
    rule = Rule(deal, ranks, batch_size, drop_last, not uneven, dispatch)
    parse_device(device)
    if stream and shuffle:
        raise InputError("A stream has no indices to shuffle. Leave out --shuffle or --stream.")
    steps = rule.steps(samples)
    if empty := empty_epoch(rule, steps):
        if not dry_run:
            raise InputError(empty)
        complain("warning", empty)
    if speaks() and (problem := uneven_steps(steps)):
        complain("warning", problem + " This run avoids that with DDP's join()." * (not dry_run))
    if dry_run:
        say("Dry run: worked out from the dealing rule. No process ran.", "bold")
        say(f"Each epoch, for {counted(samples, 'sample')} on {counted(ranks, 'rank')}:")
        print_ledger(forecast(rule, samples, stream))
        return

    with importing("torch"):
        from simulator.ranks.launcher import launch, require_startable
        from simulator.sharding.training import Training
    require_startable(ranks, "Try --dry-run.")
    gpus = gpus_for(device, ranks, "rank")
    with watching(output, live), progress("Training") as trained:
        launch(Training(rule, samples, stream, shuffle, seed, epochs), ranks, gpus, output, trained)
    if speaks():
        report_file(output)
