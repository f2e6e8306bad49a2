"""One step of a pipeline as a chart of stages against time, and its figures."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import fmean

from simulator.errors import InputError
from simulator.trace.events import Cut, Event, Stage, Work
from simulator.trace.replay import Replay
from simulator.trace.stages import Item, item_of, prerequisite
from simulator.trace.trace import Run

SCHEDULE_NAMES = {"forward": "forward only", "gpipe": "GPipe", "1f1b": "1F1B"}
REBUILT = "chart rebuilt from CPU times"
CLEAR_GAP = 0.04  # between two shares of all the stages' time


class Chart:
    """The last whole step, which is past any warming up; or else the last that was begun."""

    def __init__(self, run: Run, rebuilt: bool | None = None) -> None:
        self.run = run
        self.stages = {stage.rank: stage for stage in sorted(run.select(Stage), key=lambda stage: stage.rank)}
        by_step: dict[int, list[Work]] = {}
        for work in run.select(Work):
            by_step.setdefault(work.step, []).append(work)
        cuts = [cut for cut in run.select(Cut) if cut.step in by_step and cut.sizes]
        if not cuts or list(self.stages) != list(range(min(run.rank_count, 10**4))):
            raise InputError(f"Run {run.id} has no pipeline step that all its stages began. Record it again.")

        def is_whole(cut: Cut) -> bool:
            return len(by_step[cut.step]) == run.rank_count * len(cut.sizes) * (1 if cut.schedule == "forward" else 2)

        self.cut = next(filter(is_whole, reversed(cuts)), cuts[-1])
        self.whole, works = is_whole(self.cut), by_step[self.cut.step]
        # With more stages than cores, wall-clock times show who had a core, and not the schedule.
        self.rebuilt = bool(run.settings.get("contended")) if rebuilt is None else rebuilt
        self.works = (
            retimed(works, run.rank_count, lambda work: work.cpu)
            if self.rebuilt
            else [replace(w, t=w.t - works[0].t) for w in works]
        )
        events: list[Event] = [*self.works]
        self.timed = replace(run, events=events)
        self.length = max(1, *(work.end for work in self.works))
        self.final = Replay(self.timed).at_end().stages

    @property
    def name(self) -> str:
        return SCHEDULE_NAMES.get(self.cut.schedule, "another schedule")

    @property
    def placement(self) -> list[list[str]]:
        return [stage.layers for stage in self.stages.values()]

    def busy(self, stage: int) -> int:
        return sum(work.dur for work in self.works if work.rank == stage)

    def overlap(self, start: int, end: int) -> float:
        """The share of that stretch in which several stages work."""
        changes = sorted(change for work in self.works for change in ((work.t, 1), (work.end, -1)))
        spans = zip(pairwise(t for t, _ in changes), accumulate(change for _, change in changes), strict=False)
        together = sum(max(0, min(until, end) - max(since, start)) for (since, until), working in spans if working > 1)
        return together / max(1, end - start)

    @property
    def bubble(self) -> float:
        return idle_share(self.works, len(self.stages))

    @property
    def textbook_bubble(self) -> float:
        """For stages that are equally fast, and sending that takes no time."""
        return (len(self.stages) - 1) / (len(self.cut.sizes) + len(self.stages) - 1)

    @property
    def steady_bubble(self) -> float:
        """In the executed order, if each stage always took its average time and sending took none."""
        times = defaultdict[tuple[int, str], list[int]](list)
        for work in self.works:
            times[work.rank, work.phase].append(work.dur)
        means = {key: round(fmean(durations)) for key, durations in times.items()}
        works = retimed(self.works, len(self.stages), lambda work: means[work.rank, work.phase])
        return idle_share(works, len(self.stages))

    @property
    def trains(self) -> bool:
        return self.cut.schedule != "forward"

    @property
    def fullest(self) -> int:
        """The stage whose activations peak highest."""
        return max(self.stages, key=self.final.peak_bytes.__getitem__)

    @property
    def peak(self) -> int:
        return max(self.final.peak_bytes.values(), default=0)

    @property
    def weights(self) -> dict[int, int]:
        return {rank: stage.bytes for rank, stage in self.stages.items()}

    @property
    def weighs_evenly(self) -> bool:
        """Whether no stage's weights are larger than another's."""
        return len(set(self.weights.values())) == 1

    @property
    def footprints(self) -> dict[int, int]:
        """Each stage's weights, plus its activations at their peak."""
        return {rank: size + self.final.peak_bytes[rank] for rank, size in self.weights.items()}


def idle_share(works: list[Work], stages: int) -> float:
    """Of all the stages' time, from 0 until the last work ends."""
    return 1 - sum(work.dur for work in works) / (stages * max(1, *(work.end for work in works)))


def retimed(works: list[Work], stages: int, duration: Callable[[Work], int]) -> list[Work]:
    """Each stage keeps its executed order, and starts an item as soon as it is free and has the input."""
    queues = [deque(work for work in works if work.rank == stage) for stage in range(stages)]
    recorded, ends, free = set(map(item_of, works)), dict[Item, int](), [0] * stages
    placed: list[Work] = []
    moved = True
    while moved:
        moved = False
        for stage, queue in enumerate(queues):
            while queue and ((needed := prerequisite(item_of(queue[0]), stages)) in ends or needed not in recorded):
                work, moved = queue.popleft(), True
                placed.append(
                    replace(work, t=max(free[stage], ends.get(needed, 0) if needed else 0), dur=max(1, duration(work)))
                )
                free[stage] = ends[item_of(work)] = placed[-1].end
    return sorted(placed, key=lambda work: work.t) or works
