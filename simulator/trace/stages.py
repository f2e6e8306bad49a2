"""What each stage of a pipeline is doing and holding, kept up to date by the replay; and the audit's rules for it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from simulator.trace.events import Event, Receive, Send, Work
from simulator.trace.trace import Run

Item = tuple[int, int, int, str]  # stage, step, micro-batch, phase


def item_of(event: Work | Send | Receive) -> Item:
    return event.rank, event.step, event.microbatch, event.phase


def prerequisite(item: Item, stages: int) -> Item | None:
    """The item whose result this one needs."""
    stage, step, microbatch, phase = item
    if phase == "forward":
        return (stage - 1, step, microbatch, phase) if stage else None
    return (stage, step, microbatch, "forward") if stage == stages - 1 else (stage + 1, step, microbatch, phase)


@dataclass
class Stages:
    running: dict[int, Work] = field(default_factory=dict)
    done: set[Item] = field(default_factory=set)
    # The bytes that each forward pass kept for its backward pass, by stage and by (step, micro-batch).
    held: defaultdict[int, dict[tuple[int, int], int]] = field(default_factory=lambda: defaultdict(dict))
    fullest: dict[int, dict[tuple[int, int], int]] = field(default_factory=dict)  # `held`, at its peak
    peak_bytes: Counter[int] = field(default_factory=Counter)
    peak_count: Counter[int] = field(default_factory=Counter)

    def held_bytes(self, stage: int) -> int:
        return sum(self.held[stage].values())

    def finish(self, work: Work) -> None:
        stage, held = work.rank, self.held[work.rank]
        if self.running.get(stage) is work:
            del self.running[stage]
        self.done.add(item_of(work))
        if work.phase == "backward":
            held.pop((work.step, work.microbatch), None)
        elif work.kept:
            held[work.step, work.microbatch] = work.kept
            if self.held_bytes(stage) > self.peak_bytes[stage]:
                self.fullest[stage] = dict(held)
            self.peak_bytes[stage] = max(self.peak_bytes[stage], self.held_bytes(stage))
            self.peak_count[stage] = max(self.peak_count[stage], len(held))


class PipelineAudit:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._sends = {item_of(send): send for send in run.select(Send)}
        self._receives = {item_of(receive): receive for receive in run.select(Receive)}

    def problems(self, event: Event, stages: Stages) -> Iterator[tuple[str, str]]:
        if not isinstance(event, Work | Send):
            return
        item, run = item_of(event), self._run
        what = f"the {event.phase} of micro-batch {event.microbatch} on stage {event.rank}"
        if isinstance(event, Send):
            if item not in stages.done:
                yield "input", f"the result of {what} is sent before it is done"
            return
        if event.rank >= run.rank_count:
            yield "undeclared", f"stage {event.rank} works in a run of {run.rank_count} stages"
        if item in stages.done:
            yield "declared-twice", f"{what} runs twice"
        if event.rank in stages.running:
            yield "busy", f"{what} starts while that stage is still at work"
        if event.phase == "backward" and (*item[:3], "forward") not in stages.done:
            yield "input", f"{what} starts before its forward is done"
        if (needed := prerequisite(item, run.rank_count)) and needed[0] != event.rank:
            sent, received = self._sends.get(needed), self._receives.get(item)
            if received is None or received.end > event.t:
                yield "input", f"{what} starts before its input has arrived"
            # If a run was cut short, the sender's part of the trace may end earlier.
            elif run.status == "ok" if sent is None else sent.t > event.t + run.clock_error:
                yield "input", f"{what} starts before stage {needed[0]} has sent its input"
