"""The chapters before the first token: the problem, the skeleton, the checkpoint and the plan."""

from itertools import takewhile

from scenes.storyboards.clock import MOST_FLASHES_PER_SECOND
from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.naming import Subject, subject
from scenes.storyboards.offload.shots import Part, Script
from scenes.storyboards.words import NAMELESS, STAND_IN, sentence
from simulator.trace.events import Slot, Transfer
from simulator.trace.quantities import counted, format_bytes
from simulator.trace.replay import Replay

_SECONDS_PER_PLACEMENT = 1.4
_LONGEST_PLACEMENT = 3.6
_PARTS = {"gpu": Part.GPU, "cpu": Part.CPU}


def problem(cast: Cast, script: Script) -> None:
    size, room = cast.summary.model_bytes, cast.tiers["gpu"].capacity
    script.parts = Part.MODEL_BAR
    where, this = ("the CPU", "Its share of RAM") if cast.on_cpu else ("a GPU", "This GPU")
    model = {"toy": "a toy model", NAMELESS: "a model"}.get(cast.model, cast.model)
    script.hold(f"We want to run {model} on {where}. It has {format_bytes(size)} of weights.", motion=1.2)
    script.parts |= Part.GPU_BAR
    if room is None:
        script.hold(f"No limit was recorded for {cast.fast}. How much did it have to hold?")
    elif room < size:
        script.hold(f"{this} has room for only {format_bytes(room)}. How can the model run at all?")
    else:
        script.hold(f"{this} has room for {format_bytes(room)}, so the whole model fits. What happens then?")
    if cast.tiers["gpu"].emulated:
        script.hold(STAND_IN)


def skeleton(cast: Cast, script: Script) -> None:
    script.parts = Part.SKELETON
    script.hold("A model runs one layer at a time, and each layer needs only its own weights.", motion=1.6)
    if cast.run.engine == "accelerate":
        script.hold("Accelerate handles each small module by itself, so here each counts as a layer.")
    elif "disk" not in cast.tiers:
        script.hold(
            f"This one starts with none of its weights {cast.on_fast}."
            if cast.placements
            else "This one is in memory already."
        )
    elif cast.placements or not cast.tiers["gpu"].units:
        script.hold("So it starts as a skeleton: every layer, and no weights.")
    else:
        script.hold("This one was loaded before the recording began.")
    if cast.encoder:
        script.aside(f"Here an encoder reads {cast.encoded} once. Then a decoder writes, token by token.")


def checkpoint(cast: Cast, script: Script) -> None:
    if not cast.files:
        return
    script.parts = Part.STRIP | Part.DISK | Part.LINKS
    files = "one file" if len(cast.files) == 1 else f"{counted(len(cast.files), 'file')}, called shards"
    script.hold(f"The weights lie on disk in {files}. A wider block holds more bytes.", motion=1.2)
    stored = sum(sum(file.units.values()) for file in cast.files)
    if abs(stored / cast.summary.model_bytes - 1) > 0.1:
        script.hold(f"In memory they take {format_bytes(cast.summary.model_bytes)}, in another dtype.")
    if (unit := cast.shared_block) is not None:
        users = cast.users[unit]
        names = subject(users)
        ends = len(users) == 2 and users[0] is cast.layers[0] and users[1] is cast.layers[-1]
        who = f"The first and last layers, {names}," if ends else sentence(names.text)
        script.hold(f"{who} share one block.", spotlight=frozenset([unit]))


def plan(cast: Cast, script: Script) -> None:
    script.parts = Part.STRIP | (Part.DISK if "disk" in cast.tiers else Part.NOTHING)
    for kind in ("gpu", "cpu") if "disk" in cast.tiers else ("cpu", "gpu"):
        if kind in cast.tiers:
            script.parts |= _PARTS[kind]
            _fill_tier(cast, script, kind)
    on_disk = cast.tiers["disk"].units if "disk" in cast.tiers else []
    if on_disk:
        who = _housed(cast, on_disk)
        reason = "With no CPU budget" if "cpu" in cast.tiers and cast.tiers["cpu"].capacity == 0 else "For lack of room"
        caption = f"{reason}, {who} {who.verb('stays', 'stay')} on disk until needed."
        if cast.caches:
            caption = "Whatever neither the cache nor CPU RAM holds is read from disk when it is needed."
            held = Replay(cast.run).at(script.now).held[cast.tiers["gpu"].name]
            on_disk = [unit for unit in on_disk if unit not in held]
        script.hold(caption, spotlight=frozenset(on_disk))


def _fill_tier(cast: Cast, script: Script, kind: str) -> None:
    tier = cast.tiers[kind]
    first_pass = cast.computes[0].t if cast.computes else None
    placements = [p for p in cast.placements if p.dst == tier.name and (first_pass is None or p.end <= first_pass)]
    slots = [slot for slot in cast.run.select(Slot) if slot.tier == tier.name]
    if kind == "cpu":
        who = _housed(cast, tier.units)
        slot = ", and a slot for disk reads" if slots else ""
        if "disk" not in cast.tiers:
            script.hold("The originals of the weights lie in CPU RAM. A wider block holds more bytes.")
        elif tier.units:
            _place(script, f"CPU RAM keeps {who} close at hand{slot}.", placements, slots)
        elif slots:
            _place(script, "CPU RAM has room only for a slot that disk reads pass through.", [], slots)
        return

    if len(tier.units) == len(cast.run.units):
        _place(script, f"Everything fits, so every block is put {cast.on_fast} once, and stays.", placements, [])
        return
    if cast.caches:
        _fill_cache(cast, script, placements, slots[-1])
        return
    shared = list(takewhile(lambda placement: placement.unit in cast.shared, placements))
    placed_first = {placement.unit for placement in shared}
    others = [unit for unit in cast.mostly_in(tier.units) if unit not in placed_first]
    # A head's bias may be shared too, and have a home while the block that the lesson has shown has none.
    if cast.shared_block not in placed_first:
        shared = []
    if shared:
        _place(script, f"The shared block is needed most often, so it gets a home {cast.on_fast} first.", shared, [])
    if others:
        who = cast.who(others)
        where = "there too" if shared else cast.on_fast
        caption = (
            f"{sentence(who.text)} {who.verb('fits', 'fit')} {where}: {'copied' if placements else 'put'} in "
            "once, to stay."
        )
        if _decoder_is_favoured(cast, others):
            caption = f"The decoder runs for every token, so {who} {who.verb('gets', 'get')} a home {where}."
        _place(script, caption, placements[len(shared) :], [])
        if _are_spread(cast, others):
            script.aside("They are spread through the model, so that others can be copied in while they run.")
    if slots:
        rest = "All other layers" if others or shared else "All the layers"
        rest += " that run" * (not cast.never_needed.issubset(tier.units))
        caption = f"One {format_bytes(tier.slot_bytes)} slot is kept free. {rest} will take turns in it."
        if not tier.units and tier.slot_bytes == max(map(cast.size, cast.run.units)):
            caption = f"The largest block needs a slot of {format_bytes(tier.slot_bytes)}. {rest} take turns in it."
        if cast.has_room_ahead:
            caption = (
                f"{format_bytes(tier.slot_bytes)} is kept free as slots: for the layer that runs, and for "
                "copying ahead."
            )
        script.now = max(script.now, slots[-1].t)
        script.hold(caption, spotlit_slot=tier.name)
    elif not others and not shared:
        script.hold(f"No layer has a home {cast.on_fast}. Each will be brought in for its turn.")


def _housed(cast: Cast, units: list[str]) -> Subject:
    """No layer is given a home by its bias alone."""
    whole = cast.mostly_in(units)
    return cast.who(whole) if whole else Subject("some small weights", plural=True, layers=[])


def _are_spread(cast: Cast, on_gpu: list[str]) -> bool:
    """Our planner's rule for prefetch, where it shows: the residents have gaps between them."""
    numbers = {unit: number for unit in on_gpu if (number := cast.number(unit)) is not None}
    has_gaps = bool(numbers) and max(numbers.values()) - min(numbers.values()) >= len(numbers)
    one_size = len(set(map(cast.size, numbers))) == 1
    return cast.run.engine == "tracereel" and cast.has_room_ahead and has_gaps and one_size


def _decoder_is_favoured(cast: Cast, on_gpu: list[str]) -> bool:
    """Our planner's rule, where it shows: only the decoder's blocks got a home, though the encoder's come first."""
    passed_over = cast.first_pass_only.difference(on_gpu)
    large = cast.layers_of(filter(cast.is_major, on_gpu))
    only_decoder = bool(large) and not any(layer in cast.encoder for layer in [*large, *cast.who(on_gpu).layers])
    return cast.run.engine == "tracereel" and bool(cast.encoder and passed_over) and only_decoder


def _fill_cache(cast: Cast, script: Script, placements: list[Transfer], slot: Slot) -> None:
    if fixed := list(filter(cast.is_major, cast.tiers["gpu"].units)):
        kept = cast.who(fixed)
        caption = f"{sentence(kept.text)} {kept.verb('gets', 'get')} a home {cast.on_fast}: copied in once, to stay."
        _place(script, caption, [placement for placement in placements if placement.t < slot.t], [])
    script.now = max(script.now, slot.t)
    script.hold(
        f"The GPU keeps a cache of {format_bytes(slot.bytes)}. No layer has a fixed place in it.",
        spotlit_slot=slot.tier,
    )
    if cached := [placement for placement in placements if placement.t >= slot.t]:
        units = {placement.unit for placement in cached}
        # The layers are drawn as they ran, but the cache was filled as they are declared.
        row = cast.major(unit for layer in cast.layers for unit in layer.units)
        first = set(takewhile(units.__contains__, row))
        who = "the first layers, as far as they fit" if first and first == units.intersection(row) else cast.who(units)
        _place(script, f"It starts with {who}.", cached, [])
    victim = "least recently used" if cast.policy == "lru" else "whose next turn is farthest off"
    script.hold(f"To make room, the “{cast.policy}” policy drops the block {victim}.")


def _place(script: Script, caption: str, placements: list[Transfer], slots: list[Slot]) -> None:
    until = max([script.now, *(placement.end for placement in placements), *(slot.t for slot in slots)])
    if not placements:
        script.now = until
        script.hold(caption)
        return
    # Before the first copy, time goes to allocating memory, and there is nothing to see.
    script.now = max(script.now, placements[0].t - 1)
    seconds = min(_LONGEST_PLACEMENT, _SECONDS_PER_PLACEMENT * (len(placements) + 0.6))
    lapse = len(placements) / seconds > MOST_FLASHES_PER_SECOND / 2
    script.play(caption, until, script.slowdown_for(until, seconds), lapse=lapse)
