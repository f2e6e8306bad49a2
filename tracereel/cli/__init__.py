"""The `tracereel` command. Each subcommand imports its heavy libraries only when it runs."""

import io
import signal
import sys
import warnings

import typer

from simulator.errors import InputError, TracereelError
from tracereel.cli.doctor import doctor
from tracereel.cli.export import export
from tracereel.cli.inspect import inspect
from tracereel.cli.offload import offload
from tracereel.cli.pipeline import pipeline
from tracereel.cli.plan import plan
from tracereel.cli.record import record
from tracereel.cli.render import render
from tracereel.cli.shard import shard
from tracereel.cli.table import table
from tracereel.cli.terminal import complain
from tracereel.cli.watch import watch

app = typer.Typer(
    help="Run a real model, record what happened, and turn the record into a lesson.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich would double the time that --help takes.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (offload, plan, shard, pipeline, table, record, inspect, watch, export, render, doctor):
    app.command(context_settings={"allow_interspersed_args": command is not record})(command)


def main() -> None:
    # `kill` and job schedulers then end a run as Ctrl-C does: with a finished trace and no drafts left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
    try:
        app(prog_name="tracereel")
    except TracereelError as error:
        complain("error", str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
