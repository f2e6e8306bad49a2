"""The last chapter: what the run cost, and what held it back."""

from scenes.storyboards.offload.cast import TIER_PHRASES, Cast
from scenes.storyboards.offload.shots import Part, Script
from simulator.trace.quantities import counted, format_bytes, format_share
from simulator.trace.summary import last_moment

_ENDINGS = {
    "unfinished": "The recording breaks off",
    "interrupted": "The run was interrupted",
    "error": "The run failed",
}


def verdict(cast: Cast, script: Script) -> None:
    summary, totals, noun = cast.summary, cast.summary.totals, cast.summary.step_noun
    ending = _ENDINGS.get(cast.run.status)
    if not summary.steps:
        script.hold(f"{ending or 'The recording ends'} before a whole pass is done, so there is nothing to measure.")
        return
    if ending:
        script.hold(f"{ending} here, after {counted(summary.steps, noun)}.")

    script.now, script.parts = last_moment(cast.run), Part.FIGURES
    size, peak = format_bytes(summary.model_bytes), format_bytes(cast.tiers["gpu"].peak_bytes)
    if not totals.copied:
        script.hold("Nothing was streamed: the weights in use never left the GPU.", motion=1.2)
        script.parts |= Part.TIME_SPLIT
        computing = format_share(totals.computing / max(1, totals.stepping))
        script.hold(f"No layer waited for weights, and {computing} of the time went to computing.", motion=1.2)
        return
    script.hold(f"That is offloading: a {size} model ran with at most {peak} on the GPU.", motion=1.2)
    script.parts |= Part.TIME_SPLIT
    script.hold(
        f"The price: {format_bytes(summary.per_step(totals.copied))} of copies per {noun}, "
        f"and {format_share(totals.waiting_share)} of the time spent waiting.",
        motion=1.2,
    )
    if totals.waiting > totals.computing and totals.routes:
        source = cast.kind(totals.routes.most_common(1)[0][0][0])
        mostly = "mostly " * (len(totals.routes) > 1)
        cause = f"Copying, {mostly}from {TIER_PHRASES[source]}, held this run back more than computing did."
    else:
        cause = "Even so, computing took longer than waiting: it held this run back the most."
    script.hold(cause, dimmed=Part.FIGURES)
