"""What the captions say of layers that the input jumps over, before it does."""

from scenes.storyboards.offload.cast import Cast, units_of
from scenes.storyboards.offload.shots import Part, Script
from simulator.trace.events import Step


def skipping(cast: Cast, script: Script, step: Step, tiers: Part) -> None:
    later = frozenset(filter(cast.is_major, units_of(cast.computes) - units_of(cast.computes_in(step))))
    claims = []
    if cast.never_needed:
        script.parts |= Part.CROSSES
        who = cast.who(cast.never_needed)
        claims.append(f"{who} {who.verb('is', 'are')} never needed")
    if later:
        who = cast.who(later)
        claims.append(f"{who} {who.verb('is', 'are')} not needed for this {cast.summary.step_noun}")
    if claims:
        caption = f"A model may skip layers. Here {', and '.join(claims)}."
        script.aside(caption, spotlight=cast.never_needed | later, dimmed=tiers)
    if tower := _idle_tower(cast):
        who = cast.who(tower)
        caption = f"Of these, {who} {who.verb('is', 'are')} an encoder for images or other media. The input is text."
        script.aside(caption, spotlight=tower, dimmed=tiers, brackets_encoder=True)
    _wasted_room(cast, script)


def _idle_tower(cast: Cast) -> frozenset[str]:
    units = frozenset(unit for layer in cast.layers if layer.part == "encoder" for unit in layer.units)
    return units if cast.reads_text and not cast.answers and units <= cast.never_needed else frozenset()


def _wasted_room(cast: Cast, script: Script) -> None:
    """Only in a tier that others were left out of. The last one holds whatever remains."""
    for row in ("gpu", "cpu") if "disk" in cast.tiers else ("gpu",):
        idle = frozenset(unit for unit in cast.never_needed if cast.homes.get(unit) == row)
        if cast.streams and any(map(cast.is_major, idle)):
            who, where = cast.who(idle), cast.on_fast if row == "gpu" else "in CPU RAM"
            caption = f"The plan came before the input, so {who} {who.verb('takes', 'take')} room {where} all the same."
            script.aside(caption, spotlight=idle)
            return
