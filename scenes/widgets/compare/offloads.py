"""Two offload runs, one above the other, on one scale of bytes and one of time."""

import functools
from dataclasses import replace

from scenes.storyboards.beats import Beat
from scenes.storyboards.compare.introductions import start_alike
from scenes.storyboards.compare.offloads import Shot, offloads_storyboard
from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.shots import Part
from scenes.storyboards.offload.shots import Shot as OffloadShot
from scenes.widgets import theme
from scenes.widgets.compare.rooms import weights_over_room
from scenes.widgets.key import Meaning, figure, key, row_title
from scenes.widgets.offload import bookends, traffic
from scenes.widgets.offload.charts import COMPUTE_LANE, Chart, route_name
from scenes.widgets.offload.floor import ROW_TOPS, Floor
from scenes.widgets.offload.lapse import Lapse
from scenes.widgets.offload.tiers import tier_row
from scenes.widgets.shapes import Box, Label, Picture, dimmed, ease, faded, hatched, moved, ring, within
from scenes.widgets.theme import LEFT, MARGIN, RIGHT, Type
from scenes.widgets.timeline import Bar, Timeline, speed
from scenes.widgets.typesetting import first_fitting, shortened, width_of
from simulator.trace.comparison.offloads import Comparison
from simulator.trace.quantities import format_bytes, format_time
from simulator.trace.replay import Replay
from simulator.trace.summary import run_conditions
from simulator.trace.trace import Run

_TOPS = (150, 528)
_BAR_ROOM, _FIGURES_LEFT = 800, 1200
_CACHE_NAME_ROOM = 70  # A cache is named from the side, and its name must not read as part of the figures.
_SHARES = {"computing": theme.COMPUTING, "waiting": theme.WAITING, "between layers": theme.OUTLINE}


def _copy_lanes(cast: Cast) -> tuple[dict[str, str], list[str], str]:
    """The routes that share one lane into the GPU, those that keep their own, and the shared lane's name."""
    inward = "Mapping" if cast.maps else "Copying"
    routes = {(t.src, t.dst) for t in cast.streams}
    lane_of = {route_name(cast, route): inward for route in routes if cast.kind(route[1]) == "gpu"}
    # A wait for the disk would otherwise have nothing above it.
    reads = [name for route in sorted(routes) if (name := route_name(cast, route)) not in lane_of]
    return lane_of, reads, inward


class OffloadsStage:
    def __init__(self, first: Run, second: Run) -> None:
        self.comparison = Comparison(first, second)
        self.casts = casts = [Cast(first), Cast(second)]
        self.storyboard = offloads_storyboard(self.comparison, casts)
        room = _BAR_ROOM - _CACHE_NAME_ROOM * any(cast.caches for cast in casts)
        scale = room / max(1, *(Floor(cast).drawn_bytes(cast.tiers["gpu"]) for cast in casts))
        self.floors = [Floor(cast, scale) for cast in casts]
        self._replays = [Replay(first), Replay(second)]
        self._lanes = [_copy_lanes(cast) for cast in casts]
        self._chart = functools.cache(lambda side, start, end: Chart(casts[side], start, end))
        self._lapse = functools.cache(lambda side, start, end: Lapse(casts[side], self.floors[side], start, end))
        self._totals_at = functools.cache(lambda side, t: Replay(casts[side].run).between(0, t))

    def draw(self, beat: Beat[Shot], elapsed: float) -> Picture:
        shot, progress = beat.shot, beat.progress(elapsed)
        if shot.stage == "model" and start_alike(self.casts):
            return self._model(progress)
        picture: Picture = {}
        for side, top in enumerate(_TOPS[:1] if (shot.stage, shot.focus) == ("tiers", 0) else _TOPS):
            drawn = self._heading(side, top)
            if shot.stage == "model":
                drawn |= weights_over_room(self.casts, side, top, progress)
            elif shot.stage in ("tiers", "charts"):
                drawn |= self._running(side, top, shot, progress)
            else:
                drawn |= self._result(side, top, shot, progress)
            picture |= within(side, drawn if shot.ringed or shot.focus in (None, side) else dimmed(drawn))
        if shot.stage == "charts":
            picture |= speed(shot.slowdown, shot.lapse)
        meanings = [Meaning("computing", theme.COMPUTING), Meaning("waiting", theme.WAITING, "hatched")]
        weights = [Meaning("in memory", theme.RESIDENT)]
        return picture | key(
            {
                "model": [Meaning("weights", theme.RESIDENT)],
                "tiers": [*weights, Meaning("brought in when needed", theme.STORED)],
                "charts": [
                    *weights,
                    Meaning(f"being {' or '.join(dict.fromkeys(cast.copied for cast in self.casts))}", theme.TRANSIT),
                    *meanings,
                ],
                "figures": [],
                "split": [*meanings, Meaning("between layers", theme.OUTLINE)],
            }[shot.stage]
        )

    def _model(self, arrival: float) -> Picture:
        """As the offload lesson opens."""
        cast = self.casts[0]
        picture = bookends.model_bar(cast, arrival, beside_gpu=True) | key([Meaning("weights", theme.RESIDENT)])
        conditions = " · ".join(dict.fromkeys(each for cast in self.casts for each in run_conditions(cast.run)))
        picture["conditions", "both"] = Label(
            shortened(conditions, RIGHT - MARGIN, Type.SMALL + 2), MARGIN, _TOPS[0], Type.SMALL + 2, theme.MUTED
        )
        return picture | faded(bookends.gpu_bar(cast), ease(arrival * 2 - 1))

    def _heading(self, side: int, top: float) -> Picture:
        conditions = " · ".join(run_conditions(self.casts[side].run))
        name = shortened(self.comparison.sides[side].name, 760, Type.CAPTION, bold=True)
        after = MARGIN + width_of(name, Type.CAPTION, bold=True) + 24
        picture: Picture = {("name",): Label(name, MARGIN, top, Type.CAPTION, bold=True)}
        if conditions := conditions.removeprefix(f"{name} · "):
            picture["conditions",] = Label(conditions, after, top + 4, Type.SMALL + 2, theme.MUTED)
        return picture

    def _running(self, side: int, top: float, shot: Shot, progress: float) -> Picture:
        cast, floor, (start, end) = self.casts[side], self.floors[side], shot.windows[side]
        now = min(start + shot.time(progress), end)
        state = self._replays[side].at(now)
        lapse = self._lapse(side, start, end) if shot.lapse and 0 < progress < 1 and now < end else None
        row = tier_row(cast, floor, "gpu", state, OffloadShot(Part.TEXT), lapse)
        fast = cast.tiers["gpu"]
        if lapse:
            row |= traffic.busy_slot(cast, lapse, "gpu", now)
        for transfer in () if lapse else state.transfers:
            if transfer.dst == fast.name:
                row |= traffic.copy_growing(cast, floor, state, transfer)
        picture = moved(row, 0, top + 50 - ROW_TOPS["gpu"])
        if shot.stage == "tiers":
            return picture | self._elsewhere(side, top + 190)
        totals = state.totals - self._totals_at(side, start)
        picture |= figure(
            "elapsed", format_time(now - start), "so far" if now < end else "done", _FIGURES_LEFT, top + 62
        )
        picture |= figure("loaded", format_bytes(totals.loaded), cast.copied, _FIGURES_LEFT + 216, top + 62)
        picture |= figure(
            "waiting", format_time(totals.waiting), "waiting", _FIGURES_LEFT + 450, top + 62, theme.WAITING
        )
        chart = self._chart(side, start, end)
        timeline = self._timeline(side, chart.bars(now), start, shot.length)
        picture = (dimmed(picture) if shot.ringed else picture) | timeline.draw(now)
        if shot.ringed and shot.focus == side:
            left, right = map(timeline.x, shot.ringed)
            around = Box(left - 4, timeline.top, right - left + 8, timeline.bottom - timeline.top + 5)
            picture["ringed",] = ring(around, theme.TEXT, 4)
        if chart.note:
            picture["note",] = Label(chart.note, MARGIN, timeline.bottom + 26, color=theme.FAINT)
        return picture

    def _elsewhere(self, side: int, top: float) -> Picture:
        """The weights that have no home where the layers compute, on the same scale."""
        cast = self.casts[side]
        size = cast.summary.model_bytes - cast.tiers["gpu"].placed_bytes
        if not cast.streams or size * self.floors[side].scale > RIGHT - LEFT:
            return {}
        homes = " and ".join(cast.title(row) for row, tier in cast.tiers.items() if row != "gpu" and tier.units)
        box = Box(LEFT, top, size * self.floors[side].scale, 60, theme.STORED)
        title = "The rest" if cast.tiers["gpu"].placed_bytes else "Model"
        return row_title("elsewhere", title, format_bytes(size), top + 30) | {
            ("elsewhere",): box,
            ("elsewhere", "home"): Label(homes, LEFT + 16, top + 30, Type.LABEL, bold=True),
        }

    def _timeline(self, side: int, bars: list[Bar], start: int, length: int) -> Timeline:
        lane_of, reads, inward = self._lanes[side]
        bars = [replace(bar, lane=lane_of.get(bar.lane, bar.lane)) for bar in bars]
        bottom = _TOPS[side] + 268
        top = bottom - (120 if reads else 92)
        return Timeline([*reads, inward, COMPUTE_LANE], bars, start, start + length, top, bottom)

    def _result(self, side: int, top: float, shot: Shot, progress: float) -> Picture:
        own, noun, cast = self.comparison.sides[side], self.comparison.noun, self.casts[side]
        own, which = replace(own, without_first=shot.without_first), f"{'later ' * shot.without_first}{noun}"
        picture = figure("time", format_time(own.time), f"per {which}, on average", LEFT, top + 84)
        meaning = f"{cast.copied} per {which}" + ", on average" * any(each.passes_differ for each in self.casts)
        picture |= figure("loaded", format_bytes(own.loaded), meaning, LEFT + 400, top + 84, theme.TRANSIT)
        picture |= figure(
            "peak",
            format_bytes(cast.tiers["gpu"].peak_bytes),
            f"at most {cast.on_fast}",
            LEFT + (860 if self.comparison.first_pass_remark else 800),  # "later" lengthens the line before it.
            top + 84,
            theme.RESIDENT,
        )
        # The scale stays when a slow first pass is left out, so that the bars are seen to shrink.
        later = [each.summary.later_time for each in self.comparison.sides if self.comparison.first_pass_remark]
        scale, x = (RIGHT - LEFT) / max(1, self.comparison.slower.time, *later), float(LEFT)
        if shot.stage == "figures":
            bar = Box(LEFT, top + 176, own.time * scale * ease(progress), 64, theme.MUTED, radius=4)
            return picture | {
                ("whole",): bar,
                ("whole", "name"): Label(f"time per {noun}", MARGIN, bar.centre[1], Type.SMALL + 2, theme.MUTED),
            }
        for name, color in _SHARES.items():
            box = Box(x, top + 176, own.times[name] * scale, 64, color, theme.BACKGROUND, radius=4)
            picture |= hatched(("share", name), box, color) if color == theme.WAITING else {("share", name): box}
            x, time = box.right, format_time(own.times[name])
            text = first_fitting([f"{name} {time}", time], box.width - 12, Type.LABEL)
            if text:
                picture |= faded(
                    {("share", name, "label"): Label(text, box.centre[0], box.bottom + 28, Type.LABEL, align=0.5)},
                    ease(progress),
                )
        return picture
