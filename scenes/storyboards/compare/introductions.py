"""The captions that bring in two offload runs: the model, and how each run holds it."""

from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.words import STAND_IN
from simulator.trace.comparison.offload_side import Side
from simulator.trace.quantities import counted, format_bytes, printable

_CLEARLY_LARGER = 1.1


def start_alike(casts: list[Cast]) -> bool:
    """The same weights and the same room, so that one picture serves for both."""
    rooms = {(cast.tiers["gpu"].kind, cast.tiers["gpu"].capacity) for cast in casts}
    return len(rooms) == 1 and not _sizes_differ(casts)


def _sizes_differ(casts: list[Cast]) -> bool:
    smaller, larger = sorted(cast.summary.model_bytes for cast in casts)
    return larger > _CLEARLY_LARGER * smaller


def question(casts: list[Cast]) -> str:
    sizes = [cast.summary.model_bytes for cast in casts]
    opening = f"{casts[0].model} has {format_bytes(sizes[0])} of weights"
    if _sizes_differ(casts):
        one, other = _dtypes(casts) or ("one run", "the other")
        return f"{opening} in {one}, and {format_bytes(sizes[1])} in {other}. Which is faster, and why?"
    too_many = "" if any(cast.fits for cast in casts) else ", more than fit"
    return f"{opening}{too_many}. It is run in two ways. Which is faster, and why?"


def stand_in(casts: list[Cast]) -> list[str]:
    link, other = (cast.run.setting("link", int) for cast in casts)
    if not all(cast.tiers["gpu"].emulated for cast in casts):
        return []
    if link and link == other:
        return [f"Plain RAM stands in for the GPU here, and copies into it are held to {format_bytes(link)}/s."]
    return [STAND_IN]


def ways(sides: list[Side], casts: list[Cast]) -> list[str]:
    """How each run holds the weights. Where the way is the same, the second is told by what sets it apart."""
    first, second = map(_way, casts)
    if first == second:
        difference = _difference(*casts)
        second = f"does the same, but {difference}" if difference else "does the same"
    return [f"“{side.name}” {way}." for side, way in zip(sides, (first, second), strict=True)]


def cost_of_slots(sides: list[Side], casts: list[Cast]) -> list[str]:
    more, fewer = sorted((0, 1), key=lambda side: -casts[side].tiers["gpu"].slot_bytes)
    own, theirs = casts[more].tiers["gpu"], casts[fewer].tiers["gpu"]
    alike = not any(cast.caches for cast in casts) and own.capacity == theirs.capacity
    if not (alike and own.slot_bytes > theirs.slot_bytes > 0 and own.placed_bytes < theirs.placed_bytes):
        return []
    price = ", and has more to copy" * (sides[more].loaded > sides[fewer].loaded)
    return [f"Slots take room. So “{sides[more].name}” keeps fewer layers {casts[more].on_fast}{price}."]


def _way(cast: Cast) -> str:
    fast = cast.tiers["gpu"]
    if not cast.streams:
        return f"keeps all the weights{'' if cast.fits else ' that it uses'} {cast.on_fast}"
    if cast.caches:
        victim = "unused for the longest" if cast.policy == "lru" else "whose next turn is farthest off"
        return f"{'copies layers in ahead of time, and ' * cast.prefetches}makes room by dropping the layer {victim}"
    if cast.maps:
        return "keeps some weights in RAM, and maps the others from disk, module by module"
    into = f"into its slot{'s' * cast.has_room_ahead}" if fast.slot_bytes else "in"
    when = "ahead of time, while earlier layers run" if cast.prefetches else "only when their turn comes"
    ahead = sum(transfer.bytes for transfer in cast.streams if transfer.reason == "prefetch")
    if cast.prefetches and not cast.has_room_ahead and 2 * ahead < sum(transfer.bytes for transfer in cast.streams):
        when = "in turn, with little room to copy ahead"
    which = f"keeps some layers {cast.on_fast}, and copies the others" if fast.units else "copies the layers"
    return f"{which} {into} {when}"


def _difference(first: Cast, second: Cast) -> str | None:
    """The first thing that `second` does otherwise. A cause comes before what follows from it."""
    casts = [second, first]
    if dtypes := _dtypes(casts):
        return f"with its weights in {dtypes[0]}"
    if not second.streams:
        return None
    depth, other_depth = (cast.run.setting("prefetch", int) for cast in casts)
    if depth and other_depth and depth != other_depth:
        return f"copies up to {counted(depth, 'layer')} ahead, not {other_depth}"
    if sizes := _unlike([c.tiers["gpu"].slot_bytes if c.caches else c.tiers["gpu"].placed_bytes for c in casts]):
        what = f"has a cache of {sizes[0]}" if second.caches else f"keeps {sizes[0]} {second.on_fast}"
        return f"{what}, against {sizes[1]}"
    if sizes := _unlike([cast.tiers["cpu"].placed_bytes if "cpu" in cast.tiers else 0 for cast in casts]):
        return f"keeps {sizes[0]} in CPU RAM, against {sizes[1]}"
    link, other_link = (cast.run.setting("link", int) for cast in casts)
    if link != other_link:
        return f"its copies are held to {format_bytes(link)}/s" if link else "its copies are not slowed"
    return None


def _dtypes(casts: list[Cast]) -> list[str]:
    """Both, if they are known and differ."""
    dtypes = [printable(cast.run.setting("dtype", str) or "", 10) for cast in casts]
    return dtypes if all(dtypes) and dtypes[0] != dtypes[1] else []


def _unlike(sizes: list[int]) -> list[str]:
    """Both in words, if those differ."""
    words = [format_bytes(size) if size else "nothing" for size in sizes]
    return words if words[0] != words[1] else []
