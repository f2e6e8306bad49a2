"""The chapters that follow the first epoch's samples to the ranks."""

from scenes.storyboards.dataloader.cast import Cast
from scenes.storyboards.dataloader.listing import listing
from scenes.storyboards.dataloader.shots import Action, Part, Script
from scenes.storyboards.dataloader.window import Window
from scenes.storyboards.words import sentence
from simulator.trace.quantities import counted, ranks_named


def question(cast: Cast, window: Window, script: Script) -> None:
    ranks, source = cast.run.rank_count, "stream" if cast.stream else "dataset"
    amount = counted(cast.size, "numbered sample") if cast.size else "numbered samples"
    script.bring(Part.DATASET)
    script.say(
        f"A {source} of {amount}. In one epoch, training should see each of them once.", 1.2, action=Action.APPEAR
    )
    script.bring(Part.RANKS)
    if ranks == 1:
        script.say("One process, called rank 0, trains the model. Which samples does it get?")
    else:
        script.say(f"{ranks:,} processes, called ranks, each train a copy of the model. Who gets which samples?")
    if not cast.all_ranks_recorded:
        script.say(f"Only {ranks_named(cast.first.ranks)} of them can be seen in this recording.")
    if listing(cast):
        script.bring(Part.CODE)
        caption = "It runs these few lines." if ranks == 1 else "Every rank runs these same few lines."
        shards = ranks > 1 and cast.pattern != "same"
        caption += " The marked one gives each its part of the data: its shard." * shards
        script.say(caption, code="tracereel.shard(" if shards else "", dimmed=Part.DATASET)


def batch_sizes(cast: Cast, window: Window, script: Script) -> None:
    ranks = cast.run.rank_count
    script.set(step=cast.first.steps[0])
    script.bring(Part.ORDER)
    script.say(_ordering(cast), 2.4, action=Action.ORDER, dimmed=Part.RANKS, code="shuffle=True")
    real = [card for card in cast.opening if not card.padded]
    own, everyone = sum(card.rank == real[0].rank for card in real), len({card.place for card in real})
    aside = {"dimmed": Part.RANKS | Part.DATASET}
    size, code = cast.run.setting("batch_size", int), "batch_size="
    if cast.pattern != "split" and own != size:
        size = None
    if not cast.all_ranks_recorded or cast.pattern in ("alone", "same"):
        caption = f"In each step, a rank trains on one batch: here, {counted(own, 'sample')}."
        script.say(caption, bracket="batch", code=code, **aside)
    elif cast.pattern == "split" and size == everyone:
        caption = f"In each step, the ranks together train on one global batch: here {counted(size, 'sample')}."
        script.say(caption, bracket="global batch", code=code, **aside)
        script.say(
            f"Each rank’s own batch is its part of that: {size:,} ÷ {ranks:,} = {own:,}.", bracket="batch", **aside
        )
    elif size and everyone == size * ranks:
        caption = f"In each step, a rank trains on one batch. The batch size is {size:,}."
        script.say(caption, bracket=None if cast.pattern == "stride" else "batch", code=code, **aside)
        caption = f"All ranks step together, on {ranks:,} × {size:,} = {everyone:,} samples. That is the global batch."
        script.say(caption, bracket="global batch", **aside)
    else:
        caption = f"The ranks’ batches of one step are the global batch. The first holds {everyone:,}."
        script.say(caption, bracket="global batch", code=code, **aside)


def _ordering(cast: Cast) -> str:
    if cast.stream:
        return "A stream has no index: its samples come one after another, and are numbered as they come."
    order = "shuffles the samples" if cast.shuffled else "lines the samples up" if cast.in_order else "picks an order"
    if cast.run.rank_count == 1 or not cast.all_ranks_recorded:
        return f"A sampler {order}."
    if cast.dispatch:
        return f"A sampler {order}. In this run, only rank 0’s is used."
    if not cast.one_order and cast.pattern != "same":
        return "Each rank’s sampler picks its own samples. Here they stand side by side."
    agreed = "they share a seed, so all get the same order" if cast.shuffled else "all come to the same order"
    return f"A sampler {order}. Each rank has its own, and {agreed}."


def dealing(cast: Cast, window: Window, script: Script) -> None:
    first = cast.first
    usual = len(first.steps) - ends_short(cast)
    if not usual:
        return
    script.set(addressed=True)
    if rule := _rule(cast):
        script.say(rule, code="deal=", dimmed=Part.DATASET)
    script.bring(Part.COUNTERS)
    _first_step(cast, script)
    beats = [usual] if window.whole_order else [min(usual, len(first.steps) - 1), usual]
    for until in beats:
        start = script.scene.dealt
        if until > start:
            shown = [step for step in window.steps if step in first.steps[start:until]]
            script.set(step=shown[0] if shown else script.scene.step)
            ending = until == len(first.steps)
            script.deal(_going_on(cast, until - start, ending), until, min(6.0, 1.8 + 1.1 * len(shown)))


def _rule(cast: Cast) -> str | None:
    if not cast.all_ranks_recorded or not (cast.one_order or cast.pattern == "same"):
        return None
    return {
        "alone": None,
        "same": "Nothing gives each rank a part, or shard, of its own. A plain DataLoader does just this.",
        "stride": "The samples are dealt like cards: one to each rank in turn.",
        "split": "Each global batch is cut into equal slices, one for each rank.",
        "batches": "Whole batches are dealt in turn: the first to rank 0, the second to rank 1"
        + ", and so on" * (cast.run.rank_count > 2)
        + ".",
    }[cast.pattern]


def _first_step(cast: Cast, script: Script) -> None:
    ranks = len(cast.first.ranks)
    if cast.dispatch and ranks > 1:
        script.say(
            "With dispatch, rank 0 alone reads the data: the whole global batch.",
            2.6,
            action=Action.READ,
            code="dispatch=",
        )
        script.say("It broadcasts all of that to every other rank.", 2.6, action=Action.BROADCAST)
        script.deal("Each rank keeps its own slice, and discards the rest.", 1, 2.6, action=Action.SLICE)
    elif cast.reads_too_much:
        script.say(
            "A stream cannot be skipped through, so every rank reads all of the global batch.", 2.8, action=Action.READ
        )
        script.deal("Each rank keeps its own samples, and discards the rest.", 1, 2.6, action=Action.SLICE)
    elif cast.pattern == "same":
        script.deal(f"All {ranks:,} ranks get the very same batch. Every copy after the first is a repeat.", 1, 3.4)
    elif ranks > 1 and all(cast.first.held(r, cast.first.steps[0]) for r in cast.first.ranks):
        script.deal("Each rank reads only its own samples, and trains on them. That is one step.", 1, 3.6)
    else:
        script.deal(
            "The first batch is delivered, and trained on. That is one step."
            if ranks == 1
            else "Each rank gets its batch. That is one step.",
            1,
        )


def _going_on(cast: Cast, steps: int, ending: bool) -> str:
    ledger = cast.first.ledger
    which = f"the {'last' if ending and cast.first.whole else 'next'} {counted(steps, 'step').removeprefix('1 ')}"
    again = "; the three moves are drawn as one" if cast.dispatch and len(cast.first.ranks) > 1 else ""
    if ledger.padding and any(
        batch.padded for (_, step), batch in cast.first.epoch.batches.items() if step != cast.first.steps[-1]
    ):
        again += ", with some padding"
    caption = f"{sentence(which)} {'goes' if steps == 1 else 'go'} the same way{again}."
    if ending and cast.first.whole and not (ledger.repeated or ledger.dropped or again):
        return f"{caption} Nothing is left over."
    return caption


def ends_short(cast: Cast) -> bool:
    """Whether the epoch's last step is padded, or smaller than a whole one."""
    first = cast.first
    if not first.whole:
        return False
    last = first.cards(first.steps[-1])
    usual = cast.run.setting("batch_size", int)
    if usual is None or len(first.steps) > 1:
        usual = len(cast.opening)
    elif cast.pattern != "split":
        usual *= len(first.ranks)
    return any(card.padded for card in last) or len(last) < usual


def last_batch(cast: Cast, window: Window, script: Script) -> None:
    first, aside = cast.first, Part.DATASET | Part.RANKS
    if first.dropped_step is not None and not ends_short(cast):
        left = sum(len(drop.samples) for drop in first.epoch.drops.values())
        script.set(step=first.dropped_step)
        script.say(
            f"{counted(left, 'sample')} {'is' if left == 1 else 'are'} left: too few for "
            f"{'another step' if len(first.epoch.drops) == 1 else 'the steps they fell in'}.",
            dimmed=aside,
        )
        script.set(tail="settled")
        script.say(
            f"With drop_last, no rank gets {'it' if left == 1 else 'them'} in this epoch.",
            code="drop_last=",
            dimmed=Part.RANKS,
        )
    if not ends_short(cast):
        return
    step, until = first.steps[-1], len(first.steps)
    cards = first.cards(step)
    padding = [card for card in cards if card.padded]
    left = len({card.place for card in cards if not card.padded})
    script.set(step=step, addressed=True, tail="holes")
    script.bring(Part.COUNTERS)
    only = f"Only {counted(left, 'sample')} {'is' if left == 1 else 'are'} left for the last step"
    if padding:
        short = sorted({card.rank for card in padding})
        script.say(f"{only}, so {ranks_named(short)} would come up short.", dimmed=aside)
        script.set(tail="settled")
        source = "from the epoch’s start" if padding[0].sample in first.order[: len(cards)] else "used before"
        verb = "is" if len(padding) == 1 else "are"
        caption = f"To keep all batches equal, {counted(len(padding), 'sample')} {source} {verb} dealt again: padding."
        script.say(caption, 2.4, action=Action.PAD, dimmed=aside)
        script.deal("Padding is a repeat. When you evaluate, discard it, or it counts twice in the score.", until, 2.4)
        return
    script.set(tail="settled")
    idle = [rank for rank in first.ranks if not first.hand(rank, step)]
    script.deal(f"{only}. Nothing is padded, so the step is simply smaller.", until, code="even_batches=")
    if idle:
        who = f"{sentence(ranks_named(idle))} {'has' if len(idle) == 1 else 'have'}"
        script.say(
            f"{who} no batch at all. Unless told, the others would wait for a gradient that never comes.", one_step=True
        )
