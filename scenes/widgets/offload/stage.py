"""Composes the offload lesson's picture, for any moment of any beat, from the replay."""

import functools
from collections.abc import Iterator

from scenes.storyboards.beats import Beat
from scenes.storyboards.clock import MOST_FLASHES_PER_SECOND
from scenes.storyboards.offload import offload_storyboard
from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.shots import Part, Shot
from scenes.widgets import theme
from scenes.widgets.curves import swoop
from scenes.widgets.key import Meaning, key
from scenes.widgets.offload import bookends, panels, traffic
from scenes.widgets.offload.charts import Chart
from scenes.widgets.offload.crosses import crosses
from scenes.widgets.offload.floor import PADDING, Floor
from scenes.widgets.offload.lapse import Lapse
from scenes.widgets.offload.seats import span
from scenes.widgets.offload.strip import Strip
from scenes.widgets.offload.tiers import tier_row
from scenes.widgets.shapes import Line, Picture, dimmed, faded, moved, staggered
from scenes.widgets.timeline import speed
from simulator.trace.events import Evict
from simulator.trace.replay import Replay, State, Totals
from simulator.trace.trace import Run

_TIER_PARTS = {"gpu": Part.GPU, "cpu": Part.CPU, "disk": Part.DISK}
_FLOW_FADE = 0.3
_LAST_FRAME = 0.07  # seconds before a beat ends: its last frame comes no sooner, even at 15 frames a second
_TO_CENTRE_STAGE = 150


class OffloadStage:
    def __init__(self, run: Run) -> None:
        self.cast = cast = Cast(run)
        self.storyboard = offload_storyboard(cast)
        self.floor = Floor(cast)
        self.strip = Strip(cast)
        self._replay = Replay(run)
        self._ghost_replay = Replay(run)
        self._evictions = run.select(Evict)
        self._chart = functools.cache(functools.partial(Chart, cast))
        self._lapse = functools.cache(functools.partial(Lapse, cast, self.floor))
        self._before_first_step = Totals() + Replay(run).at(cast.steps[0].t if cast.steps else 0).totals
        # A part comes in gradually only in the beat that introduces it.
        self._new_parts: dict[Beat[Shot], Part] = {}
        shown = Part.NOTHING
        for beat in self.storyboard.beats:
            self._new_parts[beat], shown = beat.shot.parts & ~shown, beat.shot.parts

    def draw(self, beat: Beat[Shot], elapsed: float) -> Picture:
        shot, progress = beat.shot, beat.progress(elapsed)
        state = self._replay.at(shot.time(progress))
        lapse = self._lapse(shot.start, shot.end) if shot.lapse and 0 < progress < 1 else None
        racing = lapse if Part.TEXT in shot.parts else None  # Placements stay, so they do not flash.
        picture: Picture = {}
        for part in shot.parts:
            drawn = self._part(part, beat, state, progress if part in self._new_parts[beat] else 1.0, racing)
            picture |= dimmed(drawn) if part in shot.dimmed else drawn
        if Part.GPU in shot.parts:
            picture |= self._traffic(beat, state, elapsed, lapse)
            for name in [name for name, shape in picture.items() if name[0] == "ghost" and shape.opacity > 0.1]:
                if getattr(picture.get(label := ("slot", name[1], "label")), "align", 0):
                    del picture[label]  # It would show through the fading block.
        if Part.TIMELINE in shot.parts or shot.slowdown is not None:
            picture |= speed(shot.slowdown, shot.lapse)
        return picture | key(list(self._meanings(shot)))

    def _part(self, part: Part, beat: Beat[Shot], state: State, arrival: float, lapse: Lapse | None) -> Picture:
        cast, shot = self.cast, beat.shot
        match part:
            case Part.MODEL_BAR:
                return bookends.model_bar(cast, arrival, beside_gpu=Part.GPU_BAR in shot.parts)
            case Part.GPU_BAR:
                return bookends.gpu_bar(cast)
            case Part.SKELETON:
                return self.strip.draw_alone(state, arrival)
            case Part.STRIP:
                strip = self.strip.draw(state, shot.spotlight, lapse)
                if shot.brackets_encoder:
                    strip |= self.strip.encoder_bracket()
                if shot.spotlit_slot:
                    return dimmed(strip)
                return strip | self.strip.input_marker(state) if self._shows_input(beat) else strip
            case Part.CROSSES:
                marks = crosses(self.strip.cells, cast.never_needed)
                return dimmed(marks) if Part.STRIP in shot.dimmed else marks
            case Part.LINKS:
                return self._links(shot, arrival)
            case Part.TEXT:
                return panels.text_so_far(cast, state)
            case Part.COUNTERS:
                return panels.counters(cast, state.totals - self._before_first_step)
            case Part.TIMELINE:
                return self._chart(*shot.axis).draw(state.t)
            case Part.FIGURES:
                return bookends.figures(cast, arrival)
            case Part.TIME_SPLIT:
                split = bookends.time_split(cast, arrival, shot.without_first)
                return moved(split, 0, 0 if Part.FIGURES in shot.parts else -_TO_CENTRE_STAGE)
        kind = next(kind for kind, tier_part in _TIER_PARTS.items() if tier_part == part)
        return tier_row(cast, self.floor, kind, state, shot, lapse)

    def _shows_input(self, beat: Beat[Shot]) -> bool:
        shot = beat.shot
        passes = sum(shot.start <= step.t < shot.end for step in self.cast.steps)
        return Part.TEXT in shot.parts and passes <= max(1.0, beat.motion * MOST_FLASHES_PER_SECOND / 2)

    def _links(self, shot: Shot, arrival: float) -> Picture:
        """A line from each cell of the model to the blocks on disk that hold its weights."""
        picture: Picture = {}
        groups = [group for shelf in self.floor.shelves["disk"] for group in shelf.groups]
        for index, cell in enumerate(self.strip.cells):
            units = {unit for layer in cell.layers for unit in layer.units}
            for number, group in enumerate(groups):
                if seats := [seat for seat in group if seat.unit in units]:
                    target, spotlit = span(seats), any(seat.unit in shot.spotlight for seat in seats)
                    curve = swoop((cell.box.centre[0], cell.box.bottom + 4), (target.centre[0], target.y - PADDING - 2))
                    line = Line(curve, theme.TEXT if spotlit else theme.FAINT, 3 if spotlit else 1.5)
                    link = faded({("link", index, number): line}, staggered(arrival, index, len(self.strip.cells)))
                    picture |= dimmed(link) if shot.spotlight and not spotlit else link
        return picture

    def _traffic(self, beat: Beat[Shot], state: State, elapsed: float, lapse: Lapse | None) -> Picture:
        cast, floor, shot = self.cast, self.floor, beat.shot
        picture: Picture = {}
        if lapse:
            moving_for = elapsed - beat.motion_start
            presence = min(moving_for, beat.motion - moving_for) / _FLOW_FADE
            at_rest = self._ghost_replay.at(shot.start)
            picture = faded(traffic.flow(cast, floor, at_rest, lapse, state.t, elapsed), presence)
            for transfer in state.transfers:
                if transfer.reason == "place":
                    picture |= traffic.copy_growing(cast, floor, state, transfer)
            return picture
        if not shot.lapse:
            picture |= self._ghosts(beat, state, elapsed)
        picture |= traffic.staged(cast, floor, state)
        for transfer in state.transfers:
            picture |= traffic.copy_in_flight(cast, floor, state, transfer)
        return picture

    def _ghosts(self, beat: Beat[Shot], state: State, elapsed: float) -> Picture:
        shot = beat.shot
        picture: Picture = {}
        for eviction in self._evictions:
            if eviction.t > state.t:
                break
            if eviction.t > shot.start and self._ghost_replay.at(eviction.t - 1).held[eviction.tier].get(eviction.unit):
                when = beat.motion_start + beat.motion * (eviction.t - shot.start) / (shot.end - shot.start)
                age = (elapsed - when) / min(shot.lingering, beat.seconds - when - _LAST_FRAME)
                if age < 1:
                    picture |= traffic.ghost(
                        self.cast, self.floor, self._ghost_replay.at(eviction.t - 1), eviction, age
                    )
        return picture

    def _meanings(self, shot: Shot) -> Iterator[Meaning]:
        parts, streams = shot.parts, bool(self.cast.streams)
        if parts & (Part.SKELETON | Part.STRIP):
            yield Meaning(f"not {self.cast.on_fast}" if Part.GPU in parts else "no weights", theme.FAINT, "empty")
        if Part.GPU in parts and any(len(cell.layers) > 1 for cell in self.strip.cells):
            yield Meaning("partly there", theme.RESIDENT, "marked")
        if Part.DISK in parts:
            yield Meaning("on disk", theme.STORED)
        if Part.MODEL_BAR in parts:
            yield Meaning("weights", theme.RESIDENT)
        if Part.GPU in parts:
            yield Meaning("in memory", theme.RESIDENT)
            if streams or (self.cast.placements and Part.TEXT not in parts):
                yield Meaning(f"being {self.cast.copied}", theme.TRANSIT)
        if Part.TEXT in parts:
            yield Meaning("input", theme.TEXT, "dot")
        if Part.TIMELINE in parts:
            yield Meaning("computing", theme.COMPUTING)
            if streams:
                yield Meaning("waiting", theme.WAITING, "hatched")
