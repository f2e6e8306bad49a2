"""`tracereel table`."""

import statistics
from pathlib import Path
from typing import Annotated

import typer

from simulator.devices.choice import choose_gpus
from simulator.errors import InputError
from simulator.ranks.recording import record
from tracereel.cli.inspect import report_file
from tracereel.cli.options import Device, Live, TraceOutput
from tracereel.cli.terminal import importing, progress, say
from tracereel.cli.watch import watching

_RATES = {"SGD": 1.0, "ASGD": 1.0, "Adadelta": 10.0, "Adagrad": 0.1}


def table(
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to learn from.", show_default="Python's documentation")
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=2, max=10**10, help="Rows; the commonest words get one each.", show_default="every word"
        ),
    ] = None,
    dim: Annotated[int, typer.Option(metavar="D", min=1, max=10**6, help="Numbers in each row.")] = 128,
    store: Annotated[str, typer.Option(help="Where the table lives: cpu or disk.")] = "cpu",
    optimizer: Annotated[str, typer.Option(metavar="NAME", help="A torch.optim class, such as Adam or SGD.")] = "Adam",
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 300,
    batch_size: Annotated[int, typer.Option(min=1, help="Words in each step's passage.")] = 32,
    path: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder to keep the table in.")] = None,
    device: Device = "auto",
    live: Live = False,
    output: TraceOutput = "run.jsonl",
) -> None:
    """Train word vectors in a table that stays off the GPU, and record the rows coming and going."""
    with watching(output, live), record(output):
        with importing("torch"):
            from simulator.paging.embedding import PagedEmbedding
            from simulator.paging.optimizer import SUPPORTED, PagedOptimizer
            from simulator.paging.word_vectors import Corpus, train

        name = next((name for name in SUPPORTED if name.lower() == optimizer.lower()), None)
        if name is None:
            raise InputError(f"{optimizer} cannot be paged. Use one of: {', '.join(SUPPORTED)}.")
        corpus, reason = Corpus.of(text, rows), choose_gpus(device).reason
        with progress("Filling the table"):
            vectors = PagedEmbedding(
                rows or len(corpus.words), dim, scale=dim**-0.5, store=store, path=path, device=device
            )
            trainer = PagedOptimizer(vectors, SUPPORTED[name], lr=_RATES.get(name, 0.01))
        say(f"Device: {vectors.pager.device.description} ({reason})")
        vectors.pager.settings, vectors.pager.labels = (
            {"model": f"words of {corpus.name}", "optimizer": name},
            corpus.words,
        )
        losses: list[float] = []
        with progress("Training") as trained:
            for loss in train(vectors, trainer, corpus, steps, batch_size):
                losses.append(loss)
                trained(len(losses), steps)
        if path is not None:
            vectors.save()
        vectors.close()
    report_file(output)
    tenth = max(1, steps // 10)
    say(f"Loss: {statistics.mean(losses[:tenth]):.3f} at first, {statistics.mean(losses[-tenth:]):.3f} at the end")
