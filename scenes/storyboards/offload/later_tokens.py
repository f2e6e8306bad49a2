"""The chapter in which all passes after the first go by as a time-lapse."""

from scenes.storyboards.offload.caching import between_passes, had_head_start
from scenes.storyboards.offload.cast import Cast, units_of
from scenes.storyboards.offload.shots import Part, Script, steps_per_sum
from scenes.storyboards.words import sentence
from simulator.trace.quantities import counted, format_bytes
from simulator.trace.replay import Replay, Totals

_STARTLING = 5  # how many times slower a first reading is before it calls for a reason
_MUCH = 1 / 3


def _repetition(cast: Cast) -> str:
    noun, needed = cast.summary.step_noun, cast.bytes_needed[1:]
    each = format_bytes(sum(needed) / len(needed))
    if not any(needed):
        return f"No later {noun} needs a copy."
    if cast.caches:
        return between_passes(cast, each)
    first, second, *others = cast.brought_in
    if second.keys() <= first.keys() and all(other == second for other in others):
        return f"Every {'later ' * cast.passes_differ}{noun} brings in the same {each} again."
    if len({frozenset(units_of(cast.computes_in(step))) for step in cast.steps[1:]}) > 1:
        return f"Not every {noun} needs the same layers. A later one brings in {each} on average."
    return f"What is brought in varies: {each} for a later {noun}, on average."


def remaining_tokens(cast: Cast, script: Script) -> None:
    first, later = cast.steps[:1], cast.steps[1:]
    if not later:
        return
    noun, end = cast.summary.step_noun, max(step.end for step in later)
    if cast.first_pass_only:
        _skipped(cast, script)
    script.axis = (first[0].t, max(end, first[0].t + 1))
    times = "twice" if len(cast.steps) == 2 else f"{len(cast.steps):,} times"
    calls = "" if cast.summary.tokens else f"The model is called {times}. "
    each = steps_per_sum(len(cast.steps))
    sums = f"each {noun}’s times" if each == 1 else f"{counted(each, noun)} to a bar"
    caption = f"{calls}{_repetition(cast)} The chart now adds up {sums}."
    seconds = min(9.0, 3.0 + len(later))
    script.play(caption, end, script.slowdown_for(end, seconds), lapse=True)
    if cast.caches and had_head_start(cast):
        caption = f"The first {noun} copied fewer bytes, since the cache was filled in advance."
        script.aside(caption, dimmed=Part.STRIP | Part.GPU | Part.CPU | Part.DISK | Part.TEXT | Part.COUNTERS)
    _slow_first_reading(cast, script)


def _slow_first_reading(cast: Cast, script: Script) -> None:
    """Said only if that reading was the slowest, and waiting for it accounts for much of the first pass's delay."""
    replay = Replay(cast.run)
    first, *later = (replay.between(step.t, step.end) for step in cast.steps)
    cold, readings = _disk_time(cast, first), [_disk_time(cast, totals) for totals in later]
    warm, delay = readings[-1], cast.steps[0].dur - cast.steps[-1].dur
    stands_out = cast.bytes_needed[0] == cast.bytes_needed[-1] and cold > 2 * warm > 0 and cold > max(readings)
    explained = min(cold - warm, first.waiting - later[-1].waiting)
    if not (stands_out and delay > 0.3 * cast.steps[-1].dur and explained > _MUCH * delay):
        return
    noun, dimmed = cast.summary.step_noun, Part.GPU | Part.CPU | Part.COUNTERS | Part.TEXT | Part.STRIP
    script.aside(
        f"The first {noun} was slow: the file’s first reading took {cold / warm:.0f}× as long as a later one.",
        dimmed=dimmed,
    )
    if cold > _STARTLING * warm:
        script.aside("Later readings can come from a copy that the system keeps in spare RAM.", dimmed=dimmed)


def _skipped(cast: Cast, script: Script) -> None:
    noun, units = cast.summary.step_noun, frozenset(cast.first_pass_only)
    who = cast.who(units)
    lit = units.intersection(unit for layer in who.layers for unit in layer.units)  # A lit sliver would draw the eye.
    if cast.encoder and all(layer in cast.encoder for layer in cast.layers_of(units)):
        caption = f"The encoder has read {cast.encoded}, and is done. Every later {noun} skips it."
        script.hold(caption, spotlight=lit, brackets_encoder=True)
        return
    script.hold(skipped_layers(cast), spotlight=lit)


def skipped_layers(cast: Cast) -> str:
    noun, who = cast.summary.step_noun, cast.who(cast.first_pass_only)
    return (
        f"{sentence(who.text)} {who.verb('was', 'were')} needed for the first {noun} only. "
        f"Every later {noun} skips {who.verb('it', 'them')}."
    )


def _disk_time(cast: Cast, totals: Totals) -> int:
    return sum(time for (source, _), time in totals.routes.items() if cast.kind(source) == "disk")
