"""The chapters after the first epoch is dealt: the next epoch, the gradients and the ledger."""

from scenes.storyboards.beats import ENDINGS, sentence
from scenes.storyboards.dataloader.cast import Cast, Deal
from scenes.storyboards.dataloader.shots import Action, Part, Script
from scenes.storyboards.dataloader.window import Window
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
    elif cast.shuffled:
        caption = "The next epoch has the very same order: nothing was reshuffled. Was set_epoch forgotten?"
    else:
        caption = f"Without shuffling, epoch {number} has the same order again."
    script.say(caption, 2.4, action=Action.ORDER, code="shuffle=True" if changed else "for epoch", dimmed=Part.RANKS)
    script.set(addressed=True, tail="settled")
    rank = second.ranks[0]
    before, after = ({s for step in deal.steps for s in deal.hand(rank, step)} for deal in cast.deals)
    if not changed:
        caption = "So each rank gets the same batches as before."
    elif new := len(after - before):
        share = f"{new:,} of rank {rank}’s {counted(len(after), 'sample')} {'is' if new == 1 else 'are'} new to it"
        caption = f"The rule is the same, but the batches are not: {share}."
    else:
        caption = f"Rank {rank} gets the same samples as before, in another order."
    script.deal(caption, len(second.steps), 4.4)
    if changed and first.ledger.padding and first.epoch.repeated_samples() != second.epoch.repeated_samples():
        script.say("This time, the padding falls on other samples.", dimmed=Part.DATASET)


def gradients(cast: Cast, window: Window, script: Script) -> None:
    deal = cast.deals[script.scene.deal]
    parts = [deal.epoch.all_reduces.get((rank, deal.steps[0])) for rank in deal.ranks]
    own = [part.before for part in parts if part and part.before is not None and part.after is not None]
    if len(own) < max(2, cast.run.rank_count):
        return
    script.set(parts=Part.DATASET | Part.ORDER | Part.RANKS | Part.GRADIENTS, addressed=False, step=deal.steps[0])
    aside = {"dimmed": Part.DATASET | Part.ORDER, "one_step": True}
    script.say(
        "From its batch, each rank works out a gradient: how each weight should change. Here is one weight’s.", **aside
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
        "The ranks then average their gradients, in an exchange called all-reduce.", 1.8, action=Action.AVERAGE, **aside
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
        f"In epoch {deal.epoch.number}, {counted(counts.size or 0, 'sample')} made {counts.delivered:,} deliveries.",
        1.2,
        action=Action.APPEAR,
    )
    readers = [rank for rank, line in counts.ranks.items() if line.reads]
    if cast.dispatch and len(readers) == 1 < len(counts.ranks):
        script.say(f"{sentence(ranks_named(readers))} did all the reading. The others never touched the data.")
    elif counts.reads > counts.delivered and len(readers) > 1:
        script.say(f"That took {counts.reads:,} reads, since every rank read the whole stream.")
    script.say(_verdict(cast, deal))


def _verdict(cast: Cast, deal: Deal) -> str:
    counts = deal.ledger
    lost = f"{counted(counts.dropped or 0, 'sample')} reached no rank"
    if not counts.repeated:
        return (
            f"No sample was seen twice, but {lost}."
            if counts.dropped
            else "Every sample reached exactly one rank, exactly once."
        )
    times = set(deal.epoch.deliveries.values())
    if len(times) == 1 and not counts.padding:
        cure = " Shard the loader, and each rank gets a part." if cast.pattern == "same" else ""
        return f"Each sample was trained on {times.pop():,} times{f', and {lost}' if counts.dropped else ''}.{cure}"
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
