"""Two offload runs on one clock. Every number and claim is computed from their traces."""

from dataclasses import dataclass, replace
from typing import Literal

from scenes.storyboards.beats import LONGEST_LESSON, Beat, Chapter, Storyboard
from scenes.storyboards.clock import Stretch, calm_slowdown, slowdown_to_fill
from scenes.storyboards.compare import introductions, sights
from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.later_tokens import skipped_layers
from scenes.storyboards.offload.naming import subject
from scenes.storyboards.words import VERDICT, conditions_of
from simulator.trace.comparison.offloads import Comparison
from simulator.trace.events import Step
from simulator.trace.quantities import counted, format_time
from simulator.trace.replay import Replay

_LONGEST_PLAY = 11.0


@dataclass(frozen=True)
class Shot(Stretch):
    """Its times are on the clock that both runs share."""

    stage: Literal["model", "tiers", "charts", "figures", "split"]
    windows: tuple[tuple[int, int], ...]  # the stretch of each trace that the clock covers; both start at its zero
    focus: int | None = None  # the side that the caption speaks of
    ringed: tuple[int, int] | None = None  # the stretch of that side's trace that it speaks of
    without_first: bool = False  # the averages leave a slow first pass out

    @property
    def length(self) -> int:
        return max(1, *(end - start for start, end in self.windows))


def offloads_storyboard(comparison: Comparison, casts: list[Cast]) -> Storyboard[Shot]:
    sides, noun = comparison.sides, comparison.noun
    count = min(len(cast.steps) for cast in casts)
    whole = tuple((cast.steps[0].t, cast.steps[count - 1].end) for cast in casts)
    opening = [
        Beat(introductions.question(casts), Shot("model", whole), 1.2, read_first=False),
        *(Beat(line, Shot("model", whole)) for line in introductions.stand_in(casts)),
        *(Beat(line, Shot("tiers", whole, side)) for side, line in enumerate(introductions.ways(sides, casts))),
        *(Beat(line, Shot("tiers", whole)) for line in introductions.cost_of_slots(sides, casts)),
    ]
    remarks = comparison.remarks_on_averages
    if comparison.paths_differ and (caveat := comparison.caveat):  # It colours all that follows.
        opening.append(Beat(caveat, Shot("tiers", whole)))
        remarks.remove(caveat)
    later = comparison.remarks_on_later_passes
    winner = None if comparison.winner is None else int(comparison.winner is sides[1])
    tied = comparison.is_a_tie and winner is None
    closing = [
        Beat(comparison.result, Shot("figures", whole), 1.0, read_first=False),
        Beat(comparison.cause, Shot("split", whole), 1.2, read_first=False),
        *(Beat(line, Shot("split", whole)) for line in remarks),
        *(Beat(line, Shot("split", whole, without_first=True)) for line in later),
        Beat(comparison.answer, Shot("split", whole, winner, without_first=bool(later) and not tied)),
    ]
    one_pass = _one_pass(comparison, casts)
    chapters = [
        Chapter("question", "Which way is faster?", opening),
        Chapter("token", f"One {noun}, on one clock", one_pass),
        Chapter("race", "The whole run", _race(comparison.noun, casts, whole, count)),
        Chapter("verdict", VERDICT, closing),
    ]
    conditions = conditions_of([cast.run for cast in casts], devices=False)
    footnote = "The runs were recorded apart, and start together here. Sizes count the weights only."
    storyboard = Storyboard(casts[0].model, conditions, footnote, chapters, "token")
    # The sights in one run's chart are what a long lesson can do without.
    sights_seen = [beat for beat in one_pass if beat.shot.focus is not None]
    while sights_seen and storyboard.seconds > LONGEST_LESSON:
        one_pass.remove(sights_seen.pop())
    return storyboard


def _examples(comparison: Comparison, casts: list[Cast]) -> tuple[str, list[Step]]:
    """The pass that each run shows, and what to call the two. Where passes vary, both show the same one.

    The first is left out where both have others, since it also reads the prompt.
    """
    noun, count = comparison.noun, min(len(cast.steps) for cast in casts)
    if count == 1:
        return f"the first {noun}", [cast.steps[0] for cast in casts]
    if all(path == side.paths[1] for side in comparison.sides for path in side.paths[1:]):
        return f"a typical {noun}", [sorted(c.steps[1:], key=lambda s: s.dur)[(len(c.steps) - 1) // 2] for c in casts]
    by_length = sorted(range(1, count), key=lambda index: sum(cast.steps[index].dur for cast in casts))
    index = by_length[len(by_length) // 2]
    return f"{noun} number {index + 1:,}", [cast.steps[index] for cast in casts]


def _one_pass(comparison: Comparison, casts: list[Cast]) -> list[Beat[Shot]]:
    example, steps = _examples(comparison, casts)
    windows, noun = tuple((step.t, step.end) for step in steps), comparison.noun
    first, second = sorted((0, 1), key=lambda index: steps[index].dur)
    quick, slow = steps[first].dur, steps[second].dur
    starts = [[c.t for c in cast.major_computes_in(step)] for cast, step in zip(casts, steps, strict=True)]
    calm = calm_slowdown(starts)
    lapse = calm * slow / 1e9 > 2 * _LONGEST_PLAY
    slowdown = max(0 if lapse else calm, slowdown_to_fill(_LONGEST_PLAY, slow))

    def play(caption: str, start: int, end: int) -> Beat[Shot]:
        shot = Shot("charts", windows, start=start, end=end, slowdown=slowdown, lapse=lapse)
        return Beat(caption, shot, shot.seconds)

    names = [side.name for side in comparison.sides]
    waits = [Replay(cast.run).between(step.t, step.end).waiting for cast, step in zip(casts, steps, strict=True)]
    hatching = " Where the compute is hatched, it stands still and waits for weights." * any(waits)
    beats = [
        Beat(
            f"Here is {example} from each. A chart records when weights come in, and when layers compute.",
            Shot("charts", windows),
        ),
        *(Beat(line, Shot("charts", windows)) for line in _skipped(casts) if steps[0] is not casts[0].steps[0]),
        *(
            Beat(
                f"“{names[side]}” is ahead: it copied {ahead} while the {noun} before was computed.",
                Shot("charts", windows, focus=side),
            )
            for side in (0, 1)
            if (ahead := sights.copied_ahead(casts[side], steps[side]))
        ),
        play(f"Both start together.{hatching}", 0, quick),
    ]
    if slow > 1.05 * quick:
        beats.append(
            play(
                f"“{names[first]}” is done after {format_time(quick)}. “{names[second]}” needs {format_time(slow)}.",
                quick,
                slow,
            )
        )
    beats += _sights(names, casts, steps, Shot("charts", windows, start=slow, end=slow))
    lines = [f"In this {noun}, “{names[0]}” waited {format_time(waits[0])}, and “{names[1]}” {format_time(waits[1])}."]
    if not any(waits):
        lines = [f"In this {noun}, neither waited for weights."]
    if slow > 1.05 * quick and not comparison.is_a_tie and comparison.faster is comparison.sides[second]:
        lines.append(
            f"On average, “{names[second]}” is the faster, but only because of the first {noun}."
            if comparison.won_at_the_start
            else f"One {noun} does not decide it: on average, “{names[second]}” is the faster."
        )
    return [*beats, *(Beat(line, Shot("charts", windows, start=slow, end=slow)) for line in lines)]


def _sights(names: list[str], casts: list[Cast], steps: list[Step], finished: Shot) -> list[Beat[Shot]]:
    beats = []
    for side, cast in enumerate(casts):
        if overlap := sights.overlap(cast, steps[side]):
            copy, compute = overlap
            running = subject([layer for layer in cast.layers if layer.name == compute.module])
            caption = f"Look here: “{names[side]}” copies {cast.who([copy.unit]).text} while {running} computes."
            ringed = min(copy.t, compute.t), max(copy.end, compute.end)
            beats.append(Beat(caption, replace(finished, focus=side, ringed=ringed)))
        if again := sights.needless_copy(cast, steps[side], casts[1 - side], steps[1 - side]):
            who = cast.who([again.unit])
            caption = (
                f"Look here: “{names[side]}” had dropped {who}, and must copy {who.verb('it', 'them')} again. "
                f"“{names[1 - side]}” kept {who.verb('it', 'them')}."
            )
            beats.append(Beat(caption, replace(finished, focus=side, ringed=(again.t, again.end))))
    return beats


def _skipped(casts: list[Cast]) -> list[str]:
    """Why some layers are on neither chart."""
    lines = [skipped_layers(cast) for cast in casts if cast.first_pass_only]
    return lines[:1] if len(lines) == 2 and lines[0] == lines[1] else []


def _race(noun: str, casts: list[Cast], windows: tuple[tuple[int, int], ...], count: int) -> list[Beat[Shot]]:
    if count < 2:
        return []
    length = max(end - start for start, end in windows)
    shot = Shot("charts", windows, end=length, slowdown=slowdown_to_fill(9, length), lapse=True)
    caption = f"Now {counted(count, noun)} of each, from the first. The charts add up each {noun}’s times."
    in_passes = [sum(step.dur for step in cast.steps[:count]) for cast in casts]
    if any(end - start > 1.05 * time for (start, end), time in zip(windows, in_passes, strict=True)):
        caption += " The clocks also count the gaps between."
    return [Beat(caption, shot, shot.seconds)]
