"""`tracereel record`."""

import os
import runpy
import signal
import sys
import traceback
import warnings
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from simulator.errors import InputError
from simulator.ranks import recording
from simulator.ranks.place import Place
from simulator.trace.recording import active_recorder
from tracereel.cli.options import TraceOutput
from tracereel.cli.terminal import complain, err, plain_warnings

_NOTHING_SEEN = (
    "Nothing was recorded. What can be: a model that Accelerate offloads (device_map, dispatch_model, cpu_offload, "
    "disk_offload) as it runs; an Accelerate-prepared DataLoader; a DataLoader with a DistributedSampler, or any under "
    "torchrun; and tracereel's own engines. Processes that the script itself starts are not followed."
)


def record(
    command: Annotated[
        list[str], typer.Argument(metavar="-- SCRIPT [ARGS]...", help="Or -m MODULE, or torchrun ... SCRIPT.")
    ],
    output: TraceOutput = "run.jsonl",
) -> None:
    """Run a Python script as it is, and record its Accelerate models and its DataLoaders."""
    if Path(command[0]).name == "torchrun":
        _restart_under_torchrun(command[1:], output)
    if Path(command[0]).name.rstrip("0123456789.") == "python":
        command = command[1:]
    if not command or command == ["-m"] or (command[0] != "-m" and not Path(command[0]).exists()):
        raise InputError(
            f"There is no script {' '.join(command[:1])!r}. Write: tracereel record -o run.jsonl -- script.py ARGS"
        )
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    warnings.showwarning = plain_warnings
    warnings.filterwarnings("ignore", "Nothing was recorded")
    seen, failure = True, None
    try:
        with recording.record(output):
            try:
                _run(command)
            except BaseException as error:
                failure = error
                raise
            finally:
                seen = (recorder := active_recorder()) is not None and recorder.has_runs
    except BaseException as error:
        if error is not failure:
            raise
    if Place.of_this_process().rank == 0:
        err.print(f"Trace written to {output}", soft_wrap=True) if seen else complain("warning", _NOTHING_SEEN)
    if isinstance(failure, Exception):
        _print_as_python_would(failure)
        raise typer.Exit(1)
    if failure is not None:
        raise failure


def _run(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv, sys.path[0] = command[1:], str(Path.cwd())
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, script = command, Path(command[0]).absolute()
        if script.is_dir():
            runpy.run_path(command[0], run_name="__main__")
            return
        # Unlike runpy's, this module outlives the script, as exit handlers may need it to.
        sys.path[0], main = str(script.resolve().parent), ModuleType("__main__")
        main.__file__, sys.modules["__main__"] = str(script), main
        exec(compile(script.read_bytes(), script, "exec", dont_inherit=True), vars(main))


def _print_as_python_would(error: Exception) -> None:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def _restart_under_torchrun(arguments: list[str], output: str) -> None:
    """Each rank must record for itself, so this command takes the script's place in torchrun's."""
    from torch.distributed.run import get_args_parser

    parsed = get_args_parser().parse_args(arguments)
    script = [*["-m"] * parsed.module, parsed.training_script, *parsed.training_script_args]
    options = [word for word in arguments[: -len(parsed.training_script_args) - 1] if word not in ("-m", "--module")]
    launcher = [sys.executable, "-m", "torch.distributed.run", *options]
    os.execv(sys.executable, [*launcher, "-m", "tracereel", "record", "-o", output, "--", *script])
