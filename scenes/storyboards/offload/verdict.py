"""The last chapter: what the run cost, and what held it back."""

from collections import Counter
from typing import Literal

from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.shots import Part, Script
from scenes.storyboards.words import ENDINGS
from simulator.trace.quantities import counted, format_bytes, format_share
from simulator.trace.replay import Totals

_Cost = Literal["computing", "loading", "between layers"]
_CLEAR_LEAD = 1.25  # how many times longer one source of copies must take to be singled out


def verdict(cast: Cast, script: Script) -> None:
    summary, totals, noun = cast.summary, cast.summary.totals, cast.summary.step_noun
    ending = ENDINGS.get(cast.run.status)
    if not summary.steps:
        script.hold(f"{ending or 'The recording ends'} short of a whole pass, so there is nothing to measure.")
        return
    if ending:
        script.hold(f"{ending} here, after {counted(summary.steps, noun)}.")

    script.now, script.parts = cast.run.last_moment, Part.TIME_SPLIT
    size, peak = format_bytes(summary.model_bytes), format_bytes(cast.tiers["gpu"].peak_bytes)
    without_first = False
    if totals.loaded:
        _price(cast, script)
        without_first = _first_pass_misleads(cast)
        script.hold(_bottleneck(cast, without_first), without_first=without_first)
        how = "the layers take turns" + " or are skipped" * bool(cast.never_needed)
        answer = f"That is offloading: {how}, so a {size} model ran with at most {peak} {cast.on_fast}."
    else:
        computing = format_share(totals.computing / max(1, totals.stepping))
        script.hold(f"No layer waited for weights, and {computing} of the time went to computing.", motion=1.2)
        answer = f"Nothing was streamed: the weights in use never left {cast.fast}."
    script.parts |= Part.FIGURES
    script.hold(answer, motion=1.2, dimmed=Part.TIME_SPLIT, without_first=without_first)


def _price(cast: Cast, script: Script) -> None:
    totals = cast.summary.totals
    price = f"The price is time: {format_share(totals.waiting_share)} of it went to waiting for weights"
    why = f", mostly for the work around the {cast.copies}" * _waits_mostly_for_other_work(totals)
    script.hold(f"{price}{why}.", motion=1.2)
    if cast.prefetches and totals.hidden_copying:
        hidden = format_share(totals.hidden_copying / totals.copying)
        script.hold(f"Prefetch hid {hidden} of the copying time behind other work.")


def _first_pass_misleads(cast: Cast) -> bool:
    """Warming up must not decide what the lesson blames."""
    summary = cast.summary
    return summary.starts_slowly and _main_cost(cast, summary.later) != _main_cost(cast, summary.totals)


def _bottleneck(cast: Cast, without_first: bool) -> str:
    totals = cast.summary.later if without_first else cast.summary.totals
    cost = _main_cost(cast, totals)
    words = _in_words(cast, totals, cost)
    if without_first:
        return f"After the first {cast.summary.step_noun}, the main cost was {words}."
    if cost == "computing" and cast.maps:
        return f"The main cost was {words}."
    return f"What held this run back most was {'still ' * (cost == 'computing')}{words}."


def _main_cost(cast: Cast, totals: Totals) -> _Cost:
    copying = totals.copying_into(cast.tiers["gpu"].name) * cast.prefetches
    costs: dict[_Cost, int] = {
        "computing": totals.computing,
        "loading": max(totals.waiting, copying) * bool(totals.routes),
        "between layers": totals.between_layers,
    }
    return max(costs, key=costs.__getitem__)


def _in_words(cast: Cast, totals: Totals, cost: _Cost) -> str:
    if cost == "loading":
        return _copying(cast, totals)
    if cost == "between layers":
        return "the work between layers"
    return "computing, which includes reading the mapped files" if cast.maps else "computing, not copying"


def _waits_mostly_for_other_work(totals: Totals) -> bool:
    return totals.waiting > 2 * totals.copying


def _copying(cast: Cast, totals: Totals) -> str:
    if _waits_mostly_for_other_work(totals):
        return "waiting for weights"
    times = Counter[str]()
    for (source, _), time in totals.routes.items():
        times[cast.phrase(cast.kind(source))] += time
    action, (most, *others) = "mapping" if cast.maps else "copying", [source for source, _ in times.most_common()]
    if others and times[most] < _CLEAR_LEAD * times[others[0]]:
        return f"{action}, from {most} and {others[0]} alike"
    return f"{action}, {'above all ' * bool(others)}from {most}"
