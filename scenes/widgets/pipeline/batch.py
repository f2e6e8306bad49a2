"""The batch, queueing in front of the first stage."""

from scenes.widgets import theme
from scenes.widgets.key import row_title
from scenes.widgets.shapes import Box, Label, Line, Picture
from scenes.widgets.theme import LEFT, RIGHT, Type
from scenes.widgets.typesetting import width_of
from simulator.trace.events import Cut
from simulator.trace.quantities import counted
from simulator.trace.stages import Stages

_HEIGHT, _ABOVE = 42, 82
_USUAL_WIDTH, _WIDEST_SAMPLE, _CHIP = 520, 60, 50
_NARROWEST_SAMPLE = 10


def batch_queue(cut: Cut, state: Stages, stage_top: float, whole: bool) -> Picture:
    """A micro-batch is hollow once it has set out."""
    sizes, top = cut.sizes, stage_top - _ABOVE
    detail = counted(sum(sizes), "sample") if whole or len(sizes) >= 100 else counted(len(sizes), "micro-batch")
    picture = row_title("batch", "Batch", detail, top + _HEIGHT / 2)
    picture["batch", "in"] = Line(((LEFT + 24, top + _HEIGHT + 5), (LEFT + 24, stage_top - 5)), theme.MUTED, arrow=True)
    gap = min(10, 200 / len(sizes))
    room = min(RIGHT - LEFT - gap * (len(sizes) - 1), max(_USUAL_WIDTH, _CHIP * len(sizes)))
    scale, x = min(_WIDEST_SAMPLE, room / max(1, sum(sizes))), float(LEFT)
    first = state.running.get(0)
    for index, size in enumerate(sizes):
        gone = (0, cut.step, index, "forward") in state.done or (first is not None and first.microbatch == index)
        fill, stroke = (None, theme.OUTLINE) if gone else (theme.TEXT, None)
        box = picture["microbatch", index] = Box(
            x, top, size * scale + whole, _HEIGHT, fill, stroke, radius=6 * (not whole)
        )
        x += size * scale + gap * (not whole)
        if not whole and width_of(str(len(sizes)), Type.SMALL, bold=True) + 6 <= box.width:
            color = theme.FAINT if gone else theme.BACKGROUND
            picture["microbatch", index, "label"] = Label(str(index), *box.centre, color=color, align=0.5, bold=True)
    for sample in range(1, sum(sizes)) if whole and scale >= _NARROWEST_SAMPLE else ():
        x = LEFT + sample * scale
        picture["batch", "sample", sample] = Line(((x, top), (x, top + _HEIGHT)), theme.BACKGROUND, z=1)
    return picture
