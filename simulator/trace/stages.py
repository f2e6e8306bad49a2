"""What each stage of a pipeline is doing and holding, kept up to date by the replay."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from simulator.trace.events import Receive, Send, Work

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
