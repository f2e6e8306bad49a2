"""The audit's rules for data loaders."""

from collections.abc import Iterator

from simulator.trace.events import AllReduce, Batch, Broadcast, Drop, EpochStart, Event, Read
from simulator.trace.ledger import Epoch, LoaderEvent
from simulator.trace.replay import State
from simulator.trace.trace import Run


class LoaderAudit:
    def __init__(self, run: Run) -> None:
        self._size = run.setting("samples", int)
        self._ranks = run.rank_count
        self._has_reads = any(isinstance(event, Read) for event in run.events)
        self._at_hand: dict[int, set[int]] = {}

    def problems(self, event: Event, state: State) -> Iterator[tuple[str, str]]:
        if not isinstance(event, LoaderEvent):
            return
        rank = event.rank
        if rank >= self._ranks:
            yield "undeclared", f"rank {rank} acts in a run of {self._ranks} ranks"
        if isinstance(event, EpochStart):
            self._at_hand.pop(rank, None)
        if isinstance(event, Read | Broadcast | Batch | Drop):
            yield from self._sample_problems(event)
        epoch = state.epochs.of(event)
        if isinstance(event, Batch):
            if any(position >= len(event.samples) for position in event.padded):
                yield "padding", f"rank {rank} marks padding beyond the end of its batch"
            if epoch is not None and (rank, event.step) in epoch.batches:
                yield "declared-twice", f"rank {rank} gets two batches in step {event.step}"
        if isinstance(event, AllReduce) and epoch is not None:
            yield from self._average_problems(event, epoch)

    def _sample_problems(self, event: Read | Broadcast | Batch | Drop) -> Iterator[tuple[str, str]]:
        if self._size is not None and (largest := max(event.samples, default=-1)) >= self._size:
            yield "undeclared", f"there is no sample {largest} in a dataset of {self._size}"
        at_hand = self._at_hand.setdefault(event.rank, set())
        if isinstance(event, Read) or (isinstance(event, Broadcast) and event.src != event.rank):
            at_hand.update(event.samples)
        elif self._has_reads and not isinstance(event, Drop) and not at_hand.issuperset(event.samples):
            sample = min(set(event.samples) - at_hand)
            yield "source", f"rank {event.rank} has sample {sample}, which it neither read nor was sent"

    def _average_problems(self, event: AllReduce, epoch: Epoch) -> Iterator[tuple[str, str]]:
        """Checked when the last rank's part comes."""
        before, after = [], []
        for rank in range(self._ranks):
            part = event if rank == event.rank else epoch.all_reduces.get((rank, event.step))
            if part is None or part.before is None or part.after is None:
                return
            before.append(part.before)
            after.append(part.after)
        mean, rounding = sum(value / len(before) for value in before), 1e-5 * max(map(abs, before))
        if any(abs(value - mean) > rounding for value in after):
            yield "average", f"the gradient after step {event.step} is not the mean of the ranks' own"
