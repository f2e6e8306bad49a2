"""The audit's rules for pipelines."""

from collections.abc import Iterator

from simulator.trace.events import Event, Receive, Send, Work
from simulator.trace.stages import Stages, item_of, prerequisite
from simulator.trace.trace import Run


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
