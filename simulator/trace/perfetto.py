"""A trace in Chrome's trace format, which Perfetto opens."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from simulator.trace import events
from simulator.trace.events import Event, Span
from simulator.trace.replay import Replay, State
from simulator.trace.summary import run_conditions
from simulator.trace.trace import Run, Trace

Record = dict[str, Any]
_DECLARATIONS = (
    events.RunStart,
    events.Tier,
    events.Unit,
    events.Module,
    events.File,
    events.Stage,
    events.Matrix,
    events.Sync,
    events.End,
)
_LONGEST_LIST = 64


def chrome_events(trace: Trace) -> Iterator[Record]:
    """Each rank of each run is a process, and each resource one of its threads."""
    processes: dict[tuple[int, int], int] = {}
    threads: dict[tuple[int, str], int] = {}
    for run in trace.runs:
        open_until: dict[tuple[int, str], list[int]] = {}
        for event in run.events:
            if (run.id, event.rank) not in processes and not isinstance(event, events.Sync | events.End):
                pid = processes[run.id, event.rank] = len(processes) + 1
                yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": _title(run, event.rank)}}
            if isinstance(event, _DECLARATIONS):
                continue
            pid, (lane, name) = processes[run.id, event.rank], _lane_and_name(event)
            if isinstance(event, Span):
                lane = _lane_with_room(open_until, pid, lane, event)
            if (pid, lane) not in threads:
                tid = threads[pid, lane] = 1000 + len(threads)
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": lane}}
            timing = {"ph": "X", "dur": event.dur / 1000} if isinstance(event, Span) else {"ph": "i", "s": "t"}
            place = {"pid": pid, "tid": threads[pid, lane], "ts": event.t / 1000}
            yield {"name": name, "cat": event.type, **place, **timing, "args": _details(event)}
        yield from _counters(run, processes)


def _title(run: Run, rank: int) -> str:
    parts = [f"run {run.id}: {run.setting('model', str) or run.kind}", *[f"rank {rank}"] * (run.rank_count > 1)]
    return " · ".join(parts + run_conditions(run))


def _lane_and_name(event: Event) -> tuple[str, str]:
    match event:
        case events.Transfer():
            return f"{event.src} → {event.dst}", event.unit
        case events.Compute():
            return f"compute on {event.tier}", event.module or "model"
        case events.Wait():
            return "waiting", event.unit
        case events.Evict():
            return f"evictions from {event.tier}", event.unit
        case events.Step():
            return "steps", f"step {event.index}"
        case events.Batch() | events.Read() | events.Broadcast() | events.AllReduce():
            return event.type, f"{event.type} of step {event.step}"
        case events.PageIn() | events.PageOut():
            return "to the GPU" if event.type == "page_in" else "from the GPU", event.matrix
        case events.Work():
            return "compute", f"{event.phase} {event.microbatch}"
        case events.Send() | events.Receive():
            return event.type, f"{event.type} {event.phase} {event.microbatch}"
    return event.type, event.type


def _lane_with_room(open_until: dict[tuple[int, str], list[int]], pid: int, lane: str, span: Span) -> str:
    """Spans on one thread must nest, so one that would straddle another moves to a lane beside it."""
    name, number = lane, 1
    while True:
        ends = open_until.setdefault((pid, name), [])
        while ends and ends[-1] <= span.t:
            ends.pop()
        if not ends or span.end <= ends[-1]:
            ends.append(span.end)
            return name
        name = f"{lane} ({(number := number + 1)})"


def _details(event: Event) -> Record:
    values = ((field.name, getattr(event, field.name)) for field in dataclasses.fields(event))
    return {
        name: f"{len(value):,} items" if isinstance(value, list) and len(value) > _LONGEST_LIST else value
        for name, value in values
        if name not in ("t", "dur", "run", "rank", "line") and value is not None
    }


def _levels(run: Run, state: State, rank: int) -> dict[str, int]:
    if run.kind == "paging":
        return {
            "gpu memory": state.pages.held,
            **{f"{m.tier} memory": state.pages.total for m in state.pages.matrices.values()},
        }
    if run.kind == "pipeline":
        return {"activations": state.stages.held_bytes(rank)}
    return {f"{tier} memory": state.used[tier] for tier in run.tiers}


def _counters(run: Run, processes: dict[tuple[int, int], int]) -> Iterator[Record]:
    replay, shown = Replay(run), dict[tuple[int, str], int]()
    changes = [
        (event.t, event.rank)
        for event in run.events
        if isinstance(event, events.Unit | events.Transfer | events.Evict | events.Release)
    ]
    for t, rank in sorted(
        {*changes, *((span.end, span.rank) for span in (*run.select(events.Work), *run.select(events.PageIn)))}
    ):
        for name, value in _levels(run, replay.at(t), rank).items():
            if shown.get((rank, name)) != value:
                shown[rank, name] = value
                yield {
                    "ph": "C",
                    "name": name,
                    "pid": processes[run.id, rank],
                    "ts": t / 1000,
                    "args": {"bytes": value},
                }
