"""The dataloader lesson's storyboard. Every number and claim in it is computed from the trace."""

from scenes.storyboards.beats import Chapter, Storyboard
from scenes.storyboards.dataloader import dealing, outcome
from scenes.storyboards.dataloader.cast import Cast
from scenes.storyboards.dataloader.shots import Script, Shot
from scenes.storyboards.dataloader.window import Window
from scenes.storyboards.words import VERDICT, conditions_of
from simulator.trace.quantities import counted


def dataloader_storyboard(cast: Cast, window: Window) -> Storyboard[Shot]:
    run, script = cast.run, Script()
    dealt = "The same for all" if cast.pattern == "same" else "Dealing the samples"
    question = "Who gets which samples?"
    if cast.pattern == "same" or cast.dispatch:
        question = "What if only one rank reads?" if cast.dispatch else "What if nothing is sharded?"
    chapters = []
    for name, title, write in (
        ("question", question, dealing.question),
        (
            "batch-size",
            "Batch and global batch" if cast.pattern not in ("alone", "same") else "Order and batch",
            dealing.batch_sizes,
        ),
        ("dealing", "Read, broadcast, slice" if cast.dispatch else dealt, dealing.dealing),
        ("last-batch", "The last batch is short", dealing.last_batch),
        ("next-epoch", "The next epoch", outcome.next_epoch),
        ("gradients", "Averaging the gradients", outcome.gradients),
        ("ledger", "The ledger", outcome.ledger),
        ("verdict", VERDICT, outcome.verdict),
    ):
        write(cast, window, script)
        chapters.append(Chapter(name, title, script.cut()))
    facts = [counted(cast.size, "sample")] if cast.size else []
    facts += [f"batch size {size:,}"] if (size := run.setting("batch_size", int)) else []
    facts.append(counted(run.rank_count, "rank"))
    footnote = "Moves show the order of the steps, not how long they took. Ranks, steps and epochs count from 0."
    return Storyboard(" · ".join(facts), conditions_of([run]), footnote, chapters, featured="dealing")
