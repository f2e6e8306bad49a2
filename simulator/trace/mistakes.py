"""The classic mistakes that a data loader's ledger can show."""

from collections.abc import Iterator
from itertools import pairwise

from simulator.trace.ledger import Epoch
from simulator.trace.quantities import counted
from simulator.trace.trace import Run


def loader_mistakes(run: Run, epochs: list[Epoch]) -> Iterator[tuple[str, str]]:
    """Each one's name, and what to do about it."""
    whole = [epoch for epoch in epochs if epoch.is_whole(run)]
    if not whole:
        return
    ledger = whole[0].ledger(run)
    for before, after in pairwise(whole[:2]) if run.settings.get("shuffle") and run.engine != "tracereel" else ():
        if all(_batches(before) == _batches(epoch) for epoch in whole) and ledger.distinct > 3:
            yield (
                "set_epoch",
                (
                    f"The loader shuffles, yet epochs {before.number} and {after.number} have the very same order. "
                    "Call sampler.set_epoch(epoch) before each epoch."
                ),
            )
            break
    if ledger.dropped and (run.setting("shardings", int) or 0) > 1:
        yield (
            "double-sharding",
            (
                f"The data is sharded twice, so no rank gets {ledger.dropped:,} of its {ledger.size:,} samples. "
                "Give Accelerate a loader without a DistributedSampler."
            ),
        )
    if (
        run.rank_count > 1
        and ledger.repeated - ledger.padding >= ledger.distinct > 0
        and run.settings.get("deal") == "none"
    ):
        yield "no-sharding", "Every rank goes through the same samples. Shard the loader."
    if ledger.padding:
        yield (
            "padding",
            (
                f"{counted(ledger.padding, 'sample')} of each epoch "
                f"{'is a repeat' if ledger.padding == 1 else 'are repeats'}, "
                "added as padding. Leave the padding out of any metric."
            ),
        )


def _batches(epoch: Epoch) -> dict[tuple[int, int], list[int]]:
    return {key: batch.samples for key, batch in epoch.batches.items()}
