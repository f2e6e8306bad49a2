"""Pipeline runs with chosen orders, times and sizes."""

from dataclasses import replace

from simulator.trace.events import Cut, Stage, Work
from simulator.trace.schedule import retimed
from tests.trace import by_hand

EVEN = {"split": [4, 4], "microbatches": 8}


def piped(folder, schedule, orders, sizes, per_sample=100):
    """`orders` lists each stage's passes, as in "F0 B0 | F0 B0". A second stage keeps twice as much as the first."""
    run = replace(by_hand.read(folder).run(), kind="pipeline")
    run.events[:] = [Cut(t=0, step=0, sizes=sizes, schedule=schedule)]
    for rank, order in enumerate(orders.split("|")):
        run.events.append(Stage(t=0, rank=rank, layers=[str(rank)], sizes=[1], bytes=1, parameters=1, trainable=1))
        for t, (letter, number) in enumerate(order.split(), start=10 * rank):
            phase, kept = ("forward", (rank + 1) * per_sample * max(sizes)) if letter == "F" else ("backward", 0)
            work = Work(t=t, rank=rank, dur=1, step=0, microbatch=int(number), phase=phase, cpu=1, kept=kept)
            run.events.append(work)
    return run


def timed(folder, split, microbatches, schedule="forward", costs=None, delay=0):
    """Each layer takes 1 ms and keeps 100 B, unless `costs` gives the stages' times. The rest start `delay` late."""
    run = replace(by_hand.read(folder).run(), kind="pipeline")
    run.settings["ranks"], works = len(split), []
    run.events[:] = [Cut(t=0, step=0, sizes=[1] * microbatches, schedule=schedule)]
    for rank, count in enumerate(split):
        layers = [str(sum(split[:rank]) + index) for index in range(count)]
        run.events.append(
            Stage(t=0, rank=rank, layers=layers, sizes=[1] * count, bytes=count, parameters=1, trainable=1)
        )
        for phase in ["forward"] if schedule == "forward" else ["forward", "backward"]:
            kept, cpu = 100 * count * (schedule != phase == "forward"), (costs or split)[rank] * 10**6
            works += [
                Work(t=0, rank=rank, dur=1, step=0, microbatch=index, phase=phase, cpu=cpu, kept=kept)
                for index in range(microbatches)
            ]
    works = retimed(works, len(split), lambda work: work.cpu)
    run.events += sorted((replace(w, t=w.t + delay * 10**6 * bool(w.rank)) for w in works), key=lambda work: work.t)
    return run


def weighing(run, per_layer):
    run.events[:] = [
        replace(e, sizes=[per_layer] * len(e.layers), bytes=per_layer * len(e.layers)) if isinstance(e, Stage) else e
        for e in run.events
    ]
    return run
