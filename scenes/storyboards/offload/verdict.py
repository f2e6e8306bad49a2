"""The last chapter: what the run cost, and what held it back."""

from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.shots import Part, Script
from scenes.storyboards.words import ENDINGS
from simulator.trace.quantities import counted, format_bytes, format_share


def verdict(cast: Cast, script: Script) -> None:
    summary, totals, noun = cast.summary, cast.summary.totals, cast.summary.step_noun
    ending = ENDINGS.get(cast.run.status)
    if not summary.steps:
        script.hold(f"{ending or 'The recording ends'} before a whole pass is done, so there is nothing to measure.")
        return
    if ending:
        script.hold(f"{ending} here, after {counted(summary.steps, noun)}.")

    script.now, script.parts = cast.run.last_moment, Part.TIME_SPLIT
    size, peak = format_bytes(summary.model_bytes), format_bytes(cast.tiers["gpu"].peak_bytes)
    if totals.loaded:
        _price(cast, script)
        answer = f"That is offloading: the layers take turns, so a {size} model ran with at most {peak} {cast.on_fast}."
    else:
        computing = format_share(totals.computing / max(1, totals.stepping))
        script.hold(f"No layer waited for weights, and {computing} of the time went to computing.", motion=1.2)
        answer = f"Nothing was streamed: the weights in use never left {cast.fast}."
    script.parts |= Part.FIGURES
    script.hold(answer, motion=1.2, dimmed=Part.TIME_SPLIT)


def _price(cast: Cast, script: Script) -> None:
    totals = cast.summary.totals
    script.hold(
        f"The price is time: {format_share(totals.waiting_share)} of it went to waiting for weights.", motion=1.2
    )
    to_gpu = sum(time for (_, target), time in totals.routes.items() if cast.kind(target) == "gpu")
    if cast.prefetches and to_gpu > totals.waiting:
        script.hold(f"Prefetch hid {format_share(1 - totals.waiting / to_gpu)} of the copying time behind other work.")
    if max(totals.waiting, to_gpu * cast.prefetches) > totals.computing and totals.routes:
        script.hold(f"What held this run back most was {'mapping' if cast.maps else 'copying'}{_from_where(cast)}.")
    elif cast.maps:
        script.hold("Most of the time went to computing, which includes reading the mapped files.")
    else:
        script.hold("What held this run back most was still computing, not copying.")


def _from_where(cast: Cast) -> str:
    routes = cast.summary.totals.routes
    (source, _), _ = routes.most_common(1)[0]
    return f", {'above all ' * (len(routes) > 1)}from {cast.phrase(cast.kind(source))}"
