"""The chapters after the first epoch is dealt: the next epoch, the gradients, the ledger and the verdict."""

from scenes.storyboards.dataloader.cast import Cast, Deal
from scenes.storyboards.dataloader.shots import Action, Part, Script
from scenes.storyboards.dataloader.window import Window
from scenes.storyboards.words import ENDINGS, sentence
from simulator.trace.quantities import counted, listed, ranks_named


def next_epoch(cast: Cast, window: Window, script: Script) -> None:
    if len(cast.deals) < 2:
        return
    first, second = cast.deals
    script.set(deal=1, step=second.steps[0], dealt=0, addressed=False, tail="plain")
    number, changed = second.epoch.number, first.order != second.order
    if changed:
        caption = "In the next epoch, the sampler shuffles anew. All ranks still agree on the order."
        if len(second.ranks) == 1 or not cast.one_order or cast.dispatch:
            caption = "In the next epoch, the samples come in a new order."
    elif "DistributedSampler" in str(cast.run.settings.get("sampler")) and not cast.in_order:
        caption = "The next epoch has the very same order: nothing was reshuffled. Was set_epoch forgotten?"
    else:
        caption = f"Epoch {number} has the same order again: nothing reshuffles it."
    script.say(caption, 2.4, action=Action.ORDER, code="shuffle=True" if changed else "for epoch", dimmed=Part.RANKS)
    script.set(addressed=True, tail="settled")
    rank = second.ranks[0]
    before, after = ({s for step in deal.steps for s in deal.hand(rank, step)} for deal in cast.deals)
    if not changed:
        caption = "So each rank gets the same batches as before."
    elif after - before and first.hand(rank, first.steps[0]):
        shown = [*map(str, first.hand(rank, first.steps[0])[:4]), *["…"] * (len(first.hand(rank, first.steps[0])) > 4)]
        caption = (
            f"The rule is the same, but the batches are not. Last time, rank {rank} began with {', '.join(shown)}."
        )
    else:
        caption = f"Rank {rank} gets the same samples as before, in another order."
    script.deal(caption, len(second.steps), 4.4)
    if changed and first.ledger.padding and first.epoch.repeated_samples() != second.epoch.repeated_samples():
        script.say("This time, the padding falls on other samples.", dimmed=Part.DATASET)


def gradients(cast: Cast, window: Window, script: Script) -> None:
    deal = cast.deals[script.scene.deal]
    parts = [deal.epoch.all_reduces.get((rank, deal.steps[0])) for rank in deal.ranks]
    own = [part.before for part in parts if part and part.before is not None and part.after is not None]
    if len(own) < max(2, cast.run.rank_count) or not all(deal.hand(rank, deal.steps[0]) for rank in deal.ranks):
        return
    script.set(parts=Part.DATASET | Part.ORDER | Part.RANKS | Part.GRADIENTS, addressed=False, step=deal.steps[0])
    aside = {"dimmed": Part.DATASET | Part.ORDER, "one_step": True}
    script.say(
        f"Back to step {deal.steps[0]}. From its batch, each rank works out a gradient: how a weight should change.",
        **aside,
    )
    if len(set(own)) == 1:
        script.say(
            "The ranks average their gradients. But the same batch gave the same gradient everywhere.",
            1.8,
            action=Action.AVERAGE,
            **aside,
        )
        script.say(f"So {len(own):,} ranks have learnt no more than one would.", 1.8, action=Action.SHARE, **aside)
        return
    script.say(
        "In every step, the ranks average their gradients, in an exchange called all-reduce.",
        1.8,
        action=Action.AVERAGE,
        **aside,
    )
    script.say(
        "Every rank applies that same average, so all copies of the model stay alike.",
        1.8,
        action=Action.SHARE,
        **aside,
    )


def ledger(cast: Cast, window: Window, script: Script) -> None:
    deal = cast.deals[script.scene.deal]
    counts = deal.ledger
    script.set(parts=Part.DATASET | Part.RANKS | Part.LEDGER, tail="settled")
    if not deal.whole:
        reason = ENDINGS.get(cast.run.status, "Only part of the epoch was recorded")
        script.say(
            f"{reason}. Up to there, {counted(counts.delivered, 'sample')} had been delivered.",
            1.2,
            action=Action.APPEAR,
        )
        return
    script.say(
        f"The {'stream' if cast.stream else 'dataset'} has {counted(counts.size or 0, 'sample')}. In this epoch, the "
        f"ranks’ batches held {counts.delivered:,}.",
        1.2,
        action=Action.APPEAR,
    )
    readers = [rank for rank, line in counts.ranks.items() if line.reads]
    if cast.dispatch and len(readers) == 1 < len(counts.ranks):
        script.say(
            f"{sentence(ranks_named(readers))} did all the reading. That suits data that only one process can read, "
            "but costs a broadcast."
        )
    elif counts.reads > counts.delivered and len(readers) > 1:
        script.say(f"That took {counts.reads:,} reads, since every rank read the whole stream.")
    script.say(_tally(cast, deal))


def _tally(cast: Cast, deal: Deal) -> str:
    counts = deal.ledger
    lost = f"{counted(counts.dropped or 0, 'sample')} reached no rank"
    if not counts.repeated:
        if counts.dropped and (cast.run.setting("shardings", int) or 0) > 1:
            return f"{sentence(lost)}: the data was sharded twice."
        return (
            f"No sample was seen twice, but {lost}."
            if counts.dropped
            else "Every sample was trained on by one rank, exactly once."
        )
    times = set(deal.epoch.deliveries.values())
    if len(times) == 1 and not counts.padding:
        cure = " The cure is to shard: deal each rank its own batches." if cast.pattern == "same" else ""
        each = f"{sentence(lost)}, and each other one" if counts.dropped else "Each sample"
        return f"{each} was trained on {times.pop():,} times.{cure}"
    again = deal.epoch.repeated_samples()
    which = (
        f"sample{'s' * (len(again) > 1)} {listed(list(map(str, again)))}"
        if len(again) <= 4
        else f"{len(again):,} samples"
    )
    cause = ", as padding" if counts.padding == counts.repeated else ""
    often = "twice" if max(times) == 2 else "more than once"
    seen = f"{which} {'was' if len(again) == 1 else 'were'} seen {often}{cause}"
    return f"{sentence(lost) if counts.dropped else 'No sample was lost'}, and {seen}."


def verdict(cast: Cast, window: Window, script: Script) -> None:
    deal = cast.deals[script.scene.deal]
    if not deal.whole:
        return
    shares = {line.samples for line in deal.ledger.ranks.values()}
    each = f"{'up to ' * (len(shares) > 1)}{counted(max(shares), 'sample')}"
    if cast.pattern == "alone":
        caption = f"With one rank, there is nothing to share out: it trains on {each} in an epoch."
    elif cast.pattern == "same":
        caption = f"That is the mistake: without sharding, all {cast.run.rank_count:,} ranks train on the same {each}."
    else:
        twice = " done twice" * ((cast.run.setting("shardings", int) or 0) > 1)
        caption = f"That is sharding{twice}: each rank takes {_share(cast)}. So it trains on {each} in an epoch."
    script.set(parts=Part.RANKS | Part.FIGURES)
    script.say(caption, 1.2, action=Action.APPEAR)


def _share(cast: Cast) -> str:
    ranks = cast.run.rank_count
    rules = {
        "batches": f"one of every {ranks:,} batches",
        "stride": f"one of every {ranks:,} samples",
        "split": "a slice of each batch",
    }
    known = cast.all_ranks_recorded and cast.one_order and (cast.run.setting("shardings", int) or 0) <= 1
    return rules[cast.pattern] if known else "a part of the data"
