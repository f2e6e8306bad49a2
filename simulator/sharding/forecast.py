"""What a rule will do with a number of samples, worked out without dealing them."""

from collections.abc import Sequence

from simulator.sharding.dealing import Rule
from simulator.trace.ledger import Ledger, RankLine
from simulator.trace.quantities import counted, ranks_named


def forecast(rule: Rule, samples: int, stream: bool) -> Ledger:
    whole, rest = divmod(samples, rule.round_size)
    last_cuts = rule.cuts(rest) if rest else [range(0)] * rule.ranks
    counts = [whole * len(usual) + len(last) for usual, last in zip(rule.whole_cuts, last_cuts, strict=True)]
    if rule.dispatch:
        reads = [samples if stream else sum(counts)] + [0] * (rule.ranks - 1)
    else:
        reads = [samples] * rule.ranks if stream else counts
    lines = [
        RankLine(whole + bool(last), count, len(last) - len(range(last.start, min(last.stop, rest), last.step)), read)
        for last, count, read in zip(last_cuts, counts, reads, strict=True)
    ]
    dropped = rest if rule.drop_last else 0
    return Ledger(samples, dict(enumerate(lines)), distinct=samples - dropped, dropped=dropped)


def empty_epoch(rule: Rule, steps: Sequence[int]) -> str | None:
    if any(steps):
        return None
    if rule.drop_last:
        return (
            "Every epoch will be empty: there are too few samples for one global batch, and drop_last drops them all. "
            "Lower the batch size, or keep the last batch."
        )
    return "Every epoch will be empty: there are no samples."


def uneven_steps(steps: Sequence[int]) -> str | None:
    most = max(steps)
    short = [rank for rank, count in enumerate(steps) if count < most]
    if not short:
        return None
    return (
        f"The ranks will take unequal numbers of steps: {counted(min(steps), 'step')} on {ranks_named(short)}, and "
        f"{most:,} on the others. A collective in each step, such as the gradient all-reduce, would hang."
    )
