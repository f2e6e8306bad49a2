"""The chapter in which one pass runs slowly, layer by layer."""

from collections import Counter
from statistics import median_low

from scenes.storyboards.clock import MOST_FLASHES_PER_SECOND, calm_slowdown, round_factor
from scenes.storyboards.offload.caching import making_room
from scenes.storyboards.offload.cast import Cast, units_of
from scenes.storyboards.offload.naming import subject
from scenes.storyboards.offload.shots import Part, Script
from scenes.storyboards.offload.skipping import skipping
from scenes.storyboards.offload.visits import Visit, onsets_in, route_of, visits_in
from scenes.storyboards.words import sentence
from simulator.trace.events import Evict, Map, Step, Wait
from simulator.trace.quantities import format_bytes, format_time, printable
from simulator.trace.replay import Replay

_SHORTEST_COPY = 1.5  # seconds on screen, for a copy that a caption describes
_LONGEST_SLOW_PART = 4.0
_LONGEST_STRETCH = 9.0  # a stretch of layers that would take longer becomes a time-lapse
_LAPSE = 5.0
_HARDLY_ANY_WAITING = 0.03  # of a pass's time
_HARDLY_ANY_BYTES = 0.01


def first_token(cast: Cast, script: Script) -> None:
    if not cast.steps:
        return
    step, noun = cast.steps[0], cast.summary.step_noun
    script.now, script.axis = step.t, (step.t, max(step.end, step.t + 1))
    script.parts |= Part.TEXT
    tiers = Part.GPU | Part.CPU | Part.DISK
    if cast.summary.tokens:
        which = "the first" if cast.first_pass_only else "one"
        ran = {compute.module for compute in cast.computes_in(step)}
        layers = "every layer" if all(layer.name in ran for layer in cast.layers) else "the layers that it needs"
        caption = f"To write {which} token, a word or part of one, the input passes through {layers}."
        script.hold(caption, dimmed=tiers)
    else:
        script.hold(
            f"In one pass, {cast.input or 'the input'} goes through the layers in turn, and a result comes out.",
            dimmed=tiers,
        )
    skipping(cast, script, step, tiers)
    script.parts |= Part.TIMELINE

    totals = Replay(cast.run).between(step.t, step.end)
    visits = visits_in(cast, step)
    major = _easy_to_see(cast, visits)
    if not major:
        caption = f"All their weights are {cast.on_fast} already, so the layers run back to back."
        script.play(caption, step.end - 1, script.slowdown_for(step.end, 6.0))
    else:
        if ahead := _example_of_overlap(cast, step, major):
            _overlap(cast, script, visits, ahead)
        elif on_demand := [visit for visit in major if all(t.reason != "prefetch" for t in visit.transfers)]:
            _one_by_one(cast, script, step, visits, on_demand)
        rest = [visit for visit in visits if visit.start >= script.now]
        script.parts |= Part.COUNTERS
        caption = _the_rest(cast, step, script.now, rest, totals.waiting)
        if script.now == step.t:  # No copy was fit to be the example, so there is nothing to go on from.
            caption = f"The layers run in turn. A chart records the time, and the {cast.copies}."
        _stretch(script, caption, rest, step.end - 1, seconds=min(7.0, 2.0 + 0.9 * len(rest)))

    script.now = max(script.now, step.end)
    script.parts |= Part.COUNTERS
    copied = totals.loaded
    cost = f"{format_time(step.dur)} and {f'{format_bytes(copied)} of' if copied else 'no'} {cast.copies}"
    if (early := _not_used_yet(cast, step)) > _HARDLY_ANY_BYTES * copied:
        cost += f", {format_bytes(early)} of them made ahead and not used yet"
    token = printable(step.token or "", 16).strip()
    result = f"Out comes one token, “{token}”" if token else f"That was one {noun}"
    gibberish = " Random weights write nonsense." * bool(token and cast.run.settings.get("random_weights"))
    script.hold(f"{result}. It took {cost}.{gibberish}", dimmed=tiers)
    arrivals = Counter(t.unit for visit in visits for t in visit.transfers if cast.kind(t.dst) == "gpu")
    if again := [unit for unit in cast.shared if arrivals[unit] > 1 and cast.is_major(unit)]:
        unit = max(again, key=cast.size)
        caption = f"The block that {cast.who([unit])} share was {cast.copied} {arrivals[unit]} times in that one pass."
        script.aside(caption.replace(" 2 times", " twice"), spotlight=frozenset([unit]))


def _the_rest(cast: Cast, step: Step, now: int, rest: list[Visit], waiting: int) -> str:
    if not any(now < transfer.end < step.end for transfer in cast.streams):
        return f"Nothing else has to be {cast.copied} to finish the pass."
    computes = cast.computes_in(step)
    for visit in rest if cast.caches else []:
        shared = {t.unit for t in visit.transfers if t.unit in cast.shared and cast.is_major(t.unit)}
        if shared and shared & units_of(compute for compute in computes if compute.end <= visit.start):
            who = subject([visit.layer])
            if _bypasses_slot(cast, visit):
                return f"And so on. For {who}, the shared block comes again, straight from disk: the slot is too small."
            return f"And so on. Once {who} is reached, the shared block must be copied in again."
    end = "the last layer" if computes and computes[-1].module == cast.layers[-1].name else "the end of the pass"
    if waiting < _HARDLY_ANY_WAITING * step.dur:
        return f"And so on, to {end}. The {cast.copies} add up, with hardly any waiting."
    return f"And so on, to {end}. The {cast.copies} and the waits add up."


def _not_used_yet(cast: Cast, step: Step) -> int:
    """Bytes that arrived during the pass, after the last use that it made of them."""
    last_use = {unit: compute.t for compute in cast.computes_in(step) for unit in compute.units}
    ahead = (t for t in cast.streams if t.reason == "prefetch" and cast.kind(t.dst) == "gpu")
    return sum(t.bytes for t in ahead if last_use.get(t.unit, step.t) < t.end <= step.end)


def _easy_to_see(cast: Cast, visits: list[Visit]) -> list[Visit]:
    """The visits that are fit to be the example: no slivers, and none far smaller than is usual in this pass."""
    major = [visit for visit in visits if any(cast.is_major(t.unit) for t in visit.transfers)] or visits
    usual = median_low([visit.largest for visit in major] or [0])
    return [visit for visit in major if 2 * visit.largest >= usual]


def _one_by_one(cast: Cast, script: Script, step: Step, visits: list[Visit], major: list[Visit]) -> None:
    first = major[0]
    _lead_in(cast, script, step, visits, first)
    _narrate(cast, script, first)
    second = next((visit for visit in major if route_of(cast, visit) != route_of(cast, first)), None)
    if second is not None and second.start > script.now and script.has_time_for_asides:
        between = [visit for visit in visits if script.now <= visit.start < second.start]
        if between:
            who = subject([visit.layer for visit in between if visit in major] or [between[0].layer])
            drops = any(
                script.now <= e.t <= between[-1].end and cast.kind(e.tier) == "gpu" for e in cast.run.select(Evict)
            )
            acts = ("make room, copy, run" if cast.caches else "copy, run, drop") if drops else "copy, run"
            caption = f"{sentence(who.text)} {who.verb('does', 'do')} the same: {acts}."
            _stretch(script, caption, between, between[-1].end, seconds=3.0)
        _residents(cast, script, visits, until=second.start)
        _other_route(cast, script, second)


def _residents(cast: Cast, script: Script, visits: list[Visit], until: int) -> None:
    """They would otherwise run under a caption that speaks of the next copy."""
    streamed = {visit.layer.name for visit in visits}
    ran = [c for c in cast.computes if script.now <= c.t and c.end < until and c.module not in streamed]
    if ran := [compute for compute in ran if any(map(cast.is_major, compute.units))]:
        who = subject([layer for layer in cast.layers if any(compute.module == layer.name for compute in ran)])
        end = max(compute.end for compute in ran)
        slowdown = max(script.slowdown_for(end, 1.6), calm_slowdown([[compute.t for compute in ran]]))
        _play_or_lapse(script, f"{sentence(who.text)} {who.verb('needs', 'need')} no copy.", end, slowdown)


def _example_of_overlap(cast: Cast, step: Step, major: list[Visit]) -> Visit | None:
    """The first large copy that was made ahead while a layer computed, for most of its time if any was."""
    partly = None
    for visit in (visit for visit in major if visit.transfers[-1].reason == "prefetch"):
        end = visit.transfers[-1].end
        beside = sum(max(0, min(c.end, end) - max(c.t, visit.start)) for c in cast.computes if c.t < step.end)
        if beside and 2 * beside >= end - visit.start:
            return visit
        if beside and partly is None:
            partly = visit
    return partly


def _overlap(cast: Cast, script: Script, visits: list[Visit], visit: Visit) -> None:
    who = subject([visit.layer])
    arrival, compute = visit.transfers[-1].end, visit.compute
    if any(c.t < visit.start and c.end > script.now for c in cast.computes) or visits[0].start < visit.start:
        earlier = [each for each in visits if each.start < visit.start]
        _stretch(script, "The layers start to run. A chart records the time.", earlier, visit.start - 1, seconds=2.0)
    script.now = max(script.now, visit.start - 1)
    slowdown = _slow_enough(script, visit, arrival - script.now)
    script.play(f"Prefetch: while earlier layers run, {who} is already being copied in.", arrival, slowdown)
    units = {transfer.unit for transfer in visit.transfers}
    waited = sum(
        wait.dur for wait in cast.run.select(Wait) if wait.unit in units and visit.start <= wait.end <= compute.t
    )
    took = arrival - visit.start
    if waited < 0.05 * took:
        caption = f"So when its turn comes, {who} runs at once. The copy cost no waiting."
    elif waited < took:
        caption = f"The copy took {format_time(took)}, and {who} waited {format_time(waited)} of that. Now it runs."
    else:
        caption = f"It was not early enough: {who} still waited {format_time(waited)}. Now it runs."
    between = [each for each in visits if script.now <= each.start < compute.end]
    _stretch(script, caption, between, min(compute.end, visit.end - 1), seconds=2.6)
    if not Replay(cast.run).at(visit.end).usable(visit.transfers[-1].unit, compute.tier):
        caption = "Then the copy is dropped, and its slot takes the next. Nothing travels back."
        script.play(caption, visit.end, slowdown, lingering=1.8)


def _lead_in(cast: Cast, script: Script, step: Step, visits: list[Visit], first: Visit) -> None:
    streamed = {visit.layer.name for visit in visits}
    ran = [c for c in cast.computes if step.t <= c.t < first.start and c.module not in streamed]
    # The stall has begun, but no byte has moved yet.
    wait = next((w for w in cast.run.select(Wait) if w.t <= first.start < w.end), None)
    victims = [
        e for e in cast.run.select(Evict) if wait and wait.t <= e.t <= first.start and cast.kind(e.tier) == "gpu"
    ]
    stall = min([first.start, *(victim.t for victim in victims)]) - 1
    small = [visit for visit in visits if visit.start < first.start]
    if ran or small:
        first_ones = "The first layer is" if len(small) == 1 else "The first layers are"
        opening = f"Layers whose weights are {cast.on_fast} run right away" if ran else f"{first_ones} small"
        if any(cast.is_major(transfer.unit) for visit in small for transfer in visit.transfers):
            opening = f"The first layers {f'are {cast.on_fast} already, or ' * bool(ran)}need smaller {cast.copies}"
        if any(visit.largest >= first.largest for visit in small):  # It was copied ahead, and so is no example.
            opening = "The layers start to run"
        _stretch(script, f"{opening}. A chart records the time.", small, stall, seconds=3.6)
    script.now = max(script.now, stall)
    who = subject([first.layer])
    script.hold(
        f"The input reaches {who}, whose weights are not {cast.on_fast}. It has to wait.",
        spotlight=frozenset(transfer.unit for transfer in first.transfers),
    )
    if victims and cast.caches:
        caption = making_room(cast, victims)
        script.play(caption, first.start - 1, script.slowdown_for(first.start - 1, 0.3), lingering=1.8)


def _narrate(cast: Cast, script: Script, visit: Visit) -> None:
    route, compute = route_of(cast, visit), visit.compute
    slowdown = _slow_enough(script, visit, compute.t - script.now)
    weights = f"The weights of {subject([visit.layer])}" if cast.caches else "They"
    into = "the cache" if cast.caches else "the slot" if cast.tiers["gpu"].slot_bytes else cast.fast
    if isinstance(visit.transfers[-1], Map):
        caption = "Their file is mapped into memory. Nothing is copied: it is read as the layer computes."
    elif len(route) > 1:
        caption = f"{weights} are copied from {cast.phrase(route[0])}, through {cast.phrase(route[1])}, to {cast.fast}."
    else:
        caption = f"{weights} are copied from {cast.phrase(route[0])} into {into}. The original stays where it is."
    script.play(caption, visit.transfers[-1].end, slowdown)
    slowdown = min(slowdown, script.slowdown_for(compute.end, 2.6))
    who = subject([visit.layer])
    stays = ", and its copy stays until the room is needed" * cast.caches
    script.play(f"Now {who} can run{stays}.", min(compute.end, visit.end - 1), slowdown)
    if not Replay(cast.run).at(visit.end).usable(visit.transfers[-1].unit, compute.tier):
        back = "" if cast.summary.totals.copied_back else " Nothing travels back: the weights did not change."
        script.play(
            f"Then the {'mapping' if cast.maps else 'copy'} is simply dropped.{back}",
            visit.end,
            slowdown,
            lingering=1.8,
        )


def _other_route(cast: Cast, script: Script, visit: Visit) -> None:
    route, who = route_of(cast, visit), sentence(subject([visit.layer]).text)
    if len(route) > 1:
        caption = f"{who} lives on disk. It is read into the slot in CPU RAM, then copied to the GPU."
    elif _bypasses_slot(cast, visit):
        caption = f"{who} does not fit the slot in CPU RAM, so it comes straight from the file."
    elif route == ["disk"]:
        caption = f"{who} lives on disk, and comes straight from the file."
    else:
        caption = f"{who} lives in {cast.phrase(route[0])}, so one copy brings it to the GPU."
    script.play(caption, visit.end, _slow_enough(script, visit, (visit.end - script.now) * 2 // 3))


def _bypasses_slot(cast: Cast, visit: Visit) -> bool:
    slot = cast.tiers["cpu"].slot_bytes if "cpu" in cast.tiers else 0
    return route_of(cast, visit) == ["disk"] and 0 < slot < visit.largest


def _slow_enough(script: Script, visit: Visit, longest: int) -> float:
    """Slow enough to follow the quickest large copy, unless that would make `longest` drag."""
    quickest = min(transfer.dur for transfer in visit.transfers if transfer.bytes == visit.largest)
    return round_factor(
        script.pace * 1e9 * min(_SHORTEST_COPY / max(1, quickest), _LONGEST_SLOW_PART / max(1, longest))
    )


def _stretch(script: Script, caption: str, visits: list[Visit], until: int, seconds: float) -> None:
    """Plays several layers: slowly enough that the slot never flashes, or else as a time-lapse."""
    starts = [visit.start for visit in visits]
    tightest = min((b - a for a, b in zip(starts, starts[MOST_FLASHES_PER_SECOND - 1 :], strict=False)), default=None)
    slowdown = max(script.slowdown_for(until, seconds), calm_slowdown(onsets_in(visits)))
    if tightest is not None:
        slowdown = max(slowdown, round_factor(0.8e9 / max(1, tightest), up=True))
    _play_or_lapse(script, caption, until, slowdown)


def _play_or_lapse(script: Script, caption: str, until: int, slowdown: float) -> None:
    if (until - script.now) * slowdown / 1e9 <= _LONGEST_STRETCH * script.pace:
        script.play(caption, until, slowdown)
    else:
        script.play(caption, until, script.slowdown_for(until, _LAPSE), lapse=True)
