"""Runs one function on several real processes, on loopback, and ends them all if one fails."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from simulator.errors import InputError, RunError
from simulator.progress import Progress, unreported
from simulator.ranks.place import Place, under_torchrun
from simulator.ranks.recording import record
from simulator.ranks.relay import Collector, relayed

T = TypeVar("T")
Work = Callable[[torch.device, Progress], T]

_MOST_RANKS = 64
_LOOPBACK = "127.0.0.1"
_GRACE = 1.5  # seconds for the other ranks to finish their traces after one has failed


@dataclass(frozen=True)
class _Failure:
    when: float
    message: str
    bad_input: bool = False


def launch(
    work: Work[T],
    ranks: int,
    gpus: Sequence[int] = (),
    trace: str | Path | None = None,
    progress: Progress = unreported,
    preload: Sequence[str] = (),
) -> list[T]:
    """Each rank's result of `work(device, progress)`, run in a process group: NCCL on `gpus`, or else gloo.

    `work` and its result are pickled. Under `torchrun` this process is a rank already, and only its result is known.
    """
    if under_torchrun():
        return [_join_torchrun(work, ranks, gpus, trace, progress)]
    require_startable(ranks)
    context = multiprocessing.get_context("forkserver")
    # Forked from a process that has imported torch, a rank starts in milliseconds.
    context.set_forkserver_preload(["torch.distributed", "torch._dynamo", *preload])
    with ExitStack() as stack:
        store = _loopback_store()
        if trace is not None:
            stack.callback(Collector(dist.PrefixStore("trace", store), ranks, trace).close)
        processes: dict[Connection, BaseProcess] = {}
        stack.callback(_end, processes)
        for rank in range(ranks):
            reader, writer = context.Pipe(duplex=False)
            arguments = (work, Place(rank, ranks), gpus[rank] if gpus else None, store.port, bool(trace), writer)
            process = context.Process(target=_rank_main, args=arguments, name=f"tracereel rank {rank}")
            with writer:
                process.start()
            processes[stack.enter_context(reader)] = process
        return _supervise(processes, progress)


def require_startable(ranks: int, way_out: str = "Use fewer.") -> None:
    if ranks > _MOST_RANKS and not under_torchrun():
        raise InputError(f"{ranks:,} processes are too many for one machine; the most is {_MOST_RANKS}. {way_out}")


def _loopback_store() -> dist.TCPStore:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _supervise(processes: dict[Connection, BaseProcess], progress: Progress) -> list[Any]:
    ranks = {pipe: rank for rank, pipe in enumerate(processes)}
    results: dict[int, Any] = {}
    failures: dict[int, _Failure] = {}
    # Once a rank has failed, a moment more shows whether it was the cause or only the first to notice.
    while ranks and (ready := wait(list(ranks), 0.3 if failures else None)):
        for pipe in (pipe for pipe in list(ranks) if pipe in ready):
            try:
                kind, value = pipe.recv()
            except EOFError:
                processes[pipe].join(_GRACE)
                kind, value = "failure", _Failure(0, _cause_of_death(processes[pipe].exitcode))
            if kind == "progress":
                progress(*value)
            else:
                (results if kind == "result" else failures)[ranks.pop(pipe)] = value
        if failures and time.monotonic() > max(failure.when for failure in failures.values()) + _GRACE:
            break
    if failures:
        rank, failure = min(failures.items(), key=lambda item: item[1].when)
        raise InputError(failure.message) if failure.bad_input else RunError(f"Rank {rank} {failure.message}")
    for process in processes.values():
        process.join(_GRACE)
    return [results[rank] for rank in sorted(results)]


def _cause_of_death(code: int | None) -> str:
    if code is not None and code < 0:
        hint = ", as happens when memory runs out" * (code == -signal.SIGKILL)
        return f"was killed by {signal.Signals(-code).name}{hint}."
    return f"exited with status {code} before it was done."


def _end(processes: dict[Connection, BaseProcess]) -> None:
    for process in processes.values():
        process.terminate()
    deadline = time.monotonic() + _GRACE
    for process in processes.values():
        process.join(max(0.0, deadline - time.monotonic()))
    # A rank that is blocked in a collective never gets to its signal handler.
    for process in processes.values():
        process.kill()
        process.join()


def _rank_main(work: Work[Any], place: Place, gpu: int | None, port: int, recorded: bool, pipe: Connection) -> None:
    # Ctrl-C reaches the launcher too, which then ends each rank exactly once.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // place.ranks))

    def report(done: float, total: float) -> None:
        if place.rank == 0:
            pipe.send(("progress", (done, total)))

    failed_at = None
    try:
        store: Any = dist.TCPStore(_LOOPBACK, port)
        with (
            relayed(dist.PrefixStore("trace", store.clone()), place.rank) if recorded else nullcontext(),
            _process_group(gpu, store=store, rank=place.rank, world_size=place.ranks) as device,
        ):
            try:
                result = work(device, report)
            finally:
                failed_at = time.monotonic()
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pipe.send(("result", result))
    except BaseException as error:
        with suppress(OSError):
            pipe.send(("failure", _failure_from(error, failed_at or time.monotonic())))
        os._exit(1)


def _failure_from(error: BaseException, when: float) -> _Failure:
    if isinstance(error, InputError):
        return _Failure(when, str(error), bad_input=True)
    if isinstance(error, KeyboardInterrupt):
        return _Failure(when, "was told to stop.")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return _Failure(when, f"failed with {type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno})")


def _exit_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)


@contextmanager
def _process_group(gpu: int | None, **rendezvous: Any) -> Iterator[torch.device]:
    if gpu is None:
        device = torch.device("cpu")
        dist.init_process_group("gloo", **rendezvous)
    else:
        device = torch.device("cuda", gpu)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device, **rendezvous)
    yield device
    # Skipped after a failure, when the other ranks may never come.
    dist.barrier()
    dist.destroy_process_group()


def _join_torchrun(work: Work[T], ranks: int, gpus: Sequence[int], trace: str | Path | None, progress: Progress) -> T:
    if (started := Place.of_this_process().ranks) != ranks:
        raise InputError(f"torchrun started {started} processes, but {ranks} were asked for. Make the two agree.")
    gpu = gpus[int(os.environ["LOCAL_RANK"])] if gpus else None
    with record(trace) if trace else nullcontext(), _process_group(gpu) as device:
        return work(device, progress)
