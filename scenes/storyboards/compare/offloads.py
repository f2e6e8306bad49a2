"""Two offload runs on one clock. Every number and claim is computed from their traces."""

from dataclasses import dataclass
from typing import Literal

from scenes.storyboards.beats import Beat, Chapter, Storyboard
from scenes.storyboards.clock import Stretch, calm_slowdown, slowdown_to_fill
from scenes.storyboards.compare import sights
from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.later_tokens import skipped_layers
from scenes.storyboards.offload.naming import subject
from scenes.storyboards.words import STAND_IN, VERDICT, conditions_of
from simulator.trace.comparison.offloads import Comparison, Side
from simulator.trace.events import Step
from simulator.trace.quantities import counted, format_bytes, format_time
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
    steps = [_typical(cast) for cast in casts]
    count = min(len(cast.steps) for cast in casts)
    whole = tuple((cast.steps[0].t, cast.steps[count - 1].end) for cast in casts)
    size = format_bytes(max(side.summary.model_bytes for side in sides))
    too_many = ", more than fit" * any(cast.streams for cast in casts)
    opening = [
        Beat(
            f"{casts[0].model} has {size} of weights{too_many}. It is run in two ways. Which is faster, and why?",
            Shot("model", whole),
            1.2,
            read_first=False,
        ),
        *(Beat(caption, Shot("model", whole)) for caption in _stand_in(casts)),
        *(Beat(_introduction(sides[i], casts[i]), Shot("tiers", whole, focus=i)) for i in (0, 1)),
        *(
            Beat(line, Shot("tiers", whole))
            for i in (0, 1)
            if (line := _cost_of_slots(sides[i], casts[i], casts[1 - i]))
        ),
    ]
    tied, slow_start = comparison.is_a_tie, comparison.slow_start
    winner = None if tied or comparison.won_at_the_start else int(comparison.faster is sides[1])
    closing = [
        Beat(comparison.result, Shot("figures", whole), 1.0, read_first=False),
        Beat(comparison.cause, Shot("split", whole), 1.2, read_first=False),
        *(Beat(line, Shot("split", whole)) for line in comparison.remarks_on_averages),
        *([Beat(slow_start, Shot("split", whole, without_first=True))] if slow_start else []),
        Beat(comparison.answer, Shot("split", whole, winner, without_first=bool(slow_start) and not tied)),
    ]
    chapters = [
        Chapter("question", "Which way is faster?", opening),
        Chapter("token", f"One {noun}, on one clock", _one_pass(comparison, casts, steps)),
        Chapter("race", "The whole run", _race(comparison, whole, count)),
        Chapter("verdict", VERDICT, closing),
    ]
    conditions = conditions_of([cast.run for cast in casts], devices=False)
    footnote = "The runs were recorded apart, and start together here. Sizes count the weights only."
    return Storyboard(casts[0].model, conditions, footnote, chapters, "token")


def _typical(cast: Cast) -> Step:
    """The pass of median length. The first is left out, since it also reads the prompt."""
    candidates = sorted(cast.steps[1:] or cast.steps, key=lambda step: step.dur)
    return candidates[len(candidates) // 2]


def _stand_in(casts: list[Cast]) -> list[str]:
    link, other = (cast.run.setting("link", int) for cast in casts)
    if not all(cast.tiers["gpu"].emulated for cast in casts):
        return []
    if link and link == other:
        return [f"Plain RAM stands in for the GPU here, and copies into it are held to {format_bytes(link)}/s."]
    return [STAND_IN]


def _introduction(side: Side, cast: Cast) -> str:
    if not cast.streams:
        how = f"keeps all the weights {cast.on_fast}"
    elif cast.caches:
        how = (
            "makes room by dropping the layer "
            f"{'unused for the longest' if cast.policy == 'lru' else 'whose next turn is farthest off'}"
        )
    elif cast.maps:
        how = "keeps some weights in RAM, and maps the others from disk, module by module"
    else:
        when = (
            "into its slots ahead of time, while earlier layers run"
            if cast.prefetches
            else "into its slot only when their turn comes"
        )
        how = (
            f"keeps some layers {cast.on_fast}, and copies the others {when}"
            if cast.tiers["gpu"].units
            else f"copies the layers {when}"
        )
        how = how if cast.tiers["gpu"].slot_bytes else how.replace("into its slot", "in")
    return f"“{side.name}” {how}."


def _cost_of_slots(side: Side, cast: Cast, other: Cast) -> str | None:
    own, theirs = cast.tiers["gpu"], other.tiers["gpu"]
    alike = not (cast.caches or other.caches) and own.capacity == theirs.capacity
    if alike and own.slot_bytes > theirs.slot_bytes > 0 and own.placed_bytes < theirs.placed_bytes:
        return f"Slots take room. So “{side.name}” keeps fewer layers {cast.on_fast}, and has more to copy."
    return None


def _one_pass(comparison: Comparison, casts: list[Cast], steps: list[Step]) -> list[Beat[Shot]]:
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
    beats = [
        Beat(
            f"Here is a typical {noun} from each. A chart records when weights come in, and when layers compute.",
            Shot("charts", windows),
        ),
        *(Beat(line, Shot("charts", windows)) for line in _skipped(casts)),
        *(
            Beat(
                f"“{names[side]}” is ahead: it copied {ahead} while the {noun} before was computed.",
                Shot("charts", windows, focus=side),
            )
            for side in (0, 1)
            if (ahead := sights.copied_ahead(casts[side], steps[side]))
        ),
        play("Both start together. Where the compute is hatched, it stands still and waits for weights.", 0, quick),
    ]
    if slow > 1.05 * quick:
        beats.append(
            play(
                f"“{names[first]}” is done after {format_time(quick)}. “{names[second]}” needs {format_time(slow)}.",
                quick,
                slow,
            )
        )
    for side, cast in enumerate(casts):
        if overlap := sights.overlap(cast, steps[side]):
            copy, compute = overlap
            running = subject([layer for layer in cast.layers if layer.name == compute.module])
            caption = f"Look here: “{names[side]}” copies {cast.who([copy.unit]).text} while {running} computes."
            ringed = min(copy.t, compute.t), max(copy.end, compute.end)
            beats.append(Beat(caption, Shot("charts", windows, side, ringed, start=slow, end=slow)))
        if again := sights.needless_copy(cast, steps[side], casts[1 - side], steps[1 - side]):
            who = cast.who([again.unit])
            caption = (
                f"Look here: “{names[side]}” had dropped {who}, and must copy {who.verb('it', 'them')} again. "
                f"“{names[1 - side]}” kept {who.verb('it', 'them')}."
            )
            beats.append(Beat(caption, Shot("charts", windows, side, (again.t, again.end), start=slow, end=slow)))
    waits = [Replay(cast.run).between(step.t, step.end).waiting for cast, step in zip(casts, steps, strict=True)]
    caption = f"In this {noun}, “{names[0]}” waited {format_time(waits[0])}, and “{names[1]}” {format_time(waits[1])}."
    return [*beats, Beat(caption, Shot("charts", windows, start=slow, end=slow))]


def _skipped(casts: list[Cast]) -> list[str]:
    """Why some layers are on neither chart."""
    lines = [skipped_layers(cast) for cast in casts if cast.first_pass_only]
    return lines[:1] if len(lines) == 2 and lines[0] == lines[1] else []


def _race(comparison: Comparison, windows: tuple[tuple[int, int], ...], count: int) -> list[Beat[Shot]]:
    if count < 2:
        return []
    length = max(end - start for start, end in windows)
    shot = Shot("charts", windows, end=length, slowdown=slowdown_to_fill(9, length), lapse=True)
    noun = comparison.noun
    caption = f"Now {counted(count, noun)} of each, from the first. The charts add up each {noun}’s times."
    return [Beat(caption, shot, shot.seconds)]
