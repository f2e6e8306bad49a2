"""Two offload runs on one clock. Every number and claim is computed from their traces."""

from dataclasses import dataclass
from typing import Literal

from scenes.storyboards.beats import MOST_FLASHES_PER_SECOND, RECORDINGS, Beat, Chapter, Storyboard, round_factor
from scenes.storyboards.offload.cast import Cast
from simulator.trace.comparison.offloads import Comparison, Side
from simulator.trace.events import Step
from simulator.trace.quantities import counted, format_bytes, format_time
from simulator.trace.replay import Replay

_LONGEST_PLAY = 11.0


@dataclass(frozen=True)
class Shot:
    stage: Literal["tiers", "charts", "figures", "split"]
    windows: tuple[tuple[int, int], ...]  # the stretch of each trace that the clock covers; both start at its zero
    start: int = 0  # on that clock
    end: int = 0
    slowdown: float | None = None
    lapse: bool = False
    focus: int | None = None  # the side that the caption speaks of

    @property
    def length(self) -> int:
        return max(1, *(end - start for start, end in self.windows))

    def time(self, progress: float) -> int:
        return self.start + round((self.end - self.start) * progress)


def compare_storyboard(comparison: Comparison, casts: list[Cast]) -> Storyboard[Shot]:
    sides, noun = comparison.sides, comparison.noun
    steps = [_typical(cast) for cast in casts]
    one = tuple((step.t, step.end) for step in steps)
    size = format_bytes(max(side.summary.model_bytes for side in sides))
    too_many = ", more than fit" * any(cast.streams for cast in casts)
    opening = [
        Beat(
            f"{casts[0].model} has {size} of weights{too_many}. It is run in two ways. Which is faster, and why?",
            Shot("tiers", one),
        )
    ]
    opening += [Beat(_introduction(sides[i], casts[i]), Shot("tiers", one, focus=i)) for i in (0, 1)]

    count = min(len(cast.steps) for cast in casts)
    whole = tuple((cast.steps[0].t, cast.steps[count - 1].end) for cast in casts)
    closing = [
        Beat(comparison.result, Shot("figures", whole), 1.0, read_first=False),
        Beat(comparison.cause, Shot("split", whole), 1.2, read_first=False),
        *(Beat(remark, Shot("split", whole)) for remark in (comparison.price, comparison.caveat) if remark),
    ]
    chapters = [
        Chapter("question", "One model, two ways", opening),
        Chapter("token", f"One {noun}, on one clock", _one_pass(comparison, casts, steps)),
        Chapter("race", "The whole run", _race(comparison, whole, count)),
        Chapter("verdict", "The verdict", closing),
    ]
    statuses = dict.fromkeys(RECORDINGS[cast.run.status] for cast in casts)
    conditions = ["random weights"] * any(cast.run.settings.get("random_weights") for cast in casts)
    conditions.append("two recorded runs" if list(statuses) == ["recorded run"] else " and ".join(statuses))
    footnote = "The runs were recorded apart, and start together here. Sizes count the weights only."
    return Storyboard(casts[0].model, conditions, footnote, [chapter for chapter in chapters if chapter.beats], "token")


def _typical(cast: Cast) -> Step:
    """The pass of median length. The first is left out, since it also reads the prompt."""
    candidates = sorted(cast.steps[1:] or cast.steps, key=lambda step: step.dur)
    return candidates[len(candidates) // 2]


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
        when = "ahead, while earlier layers run" if cast.prefetches else "only when their turn comes"
        how = (
            f"keeps some layers {cast.on_fast}, and copies in the others {when}"
            if cast.tiers["gpu"].units
            else f"copies in the layers {when}"
        )
    return f"“{side.name}” {how}."


def _one_pass(comparison: Comparison, casts: list[Cast], steps: list[Step]) -> list[Beat[Shot]]:
    windows, noun = tuple((step.t, step.end) for step in steps), comparison.noun
    first, second = sorted((0, 1), key=lambda index: steps[index].dur)
    quick, slow = steps[first].dur, steps[second].dur
    starts = [
        [c.t for c in cast.computes if step.t <= c.t < step.end and any(map(cast.is_major, c.units))]
        for cast, step in zip(casts, steps, strict=True)
    ]
    gaps = [b - a for each in starts for a, b in zip(each, each[MOST_FLASHES_PER_SECOND:], strict=False)]
    calm = round_factor(1e9 / max(1, min(gaps, default=10**18)), up=True) if gaps else 0
    lapse = calm * slow / 1e9 > 2 * _LONGEST_PLAY
    slowdown = max(0 if lapse else calm, round_factor(_LONGEST_PLAY * 1e9 / max(1, slow)))

    def play(caption: str, start: int, end: int) -> Beat[Shot]:
        return Beat(caption, Shot("charts", windows, start, end, slowdown, lapse), (end - start) * slowdown / 1e9)

    names = [side.name for side in comparison.sides]
    beats = [
        Beat(
            f"Here is a typical {noun} from each. Two charts record the time: loading weights, and computing.",
            Shot("charts", windows),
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
    waits = [Replay(cast.run).between(step.t, step.end).waiting for cast, step in zip(casts, steps, strict=True)]
    caption = f"In this {noun}, “{names[0]}” waited {format_time(waits[0])}, and “{names[1]}” {format_time(waits[1])}."
    return [*beats, Beat(caption, Shot("charts", windows, slow, slow))]


def _race(comparison: Comparison, windows: tuple[tuple[int, int], ...], count: int) -> list[Beat[Shot]]:
    if count < 2:
        return []
    length = max(end - start for start, end in windows)
    slowdown = round_factor(9e9 / max(1, length))
    caption = f"Now {counted(count, comparison.noun)} of each, from the first, on the same clock."
    return [Beat(caption, Shot("charts", windows, 0, length, slowdown, lapse=True), length * slowdown / 1e9)]
