"""The pictures that open and close the lesson: the model beside the GPU, and the verdict."""

from dataclasses import replace

from scenes.storyboards.offload.cast import Cast
from scenes.widgets import theme
from scenes.widgets.key import headline, row_title
from scenes.widgets.offload.blocks import block
from scenes.widgets.offload.charts import route_name
from scenes.widgets.offload.seats import grouped, seat
from scenes.widgets.shapes import Box, Label, Line, Picture, ease, faded, hatched, staggered
from scenes.widgets.theme import LEFT, MARGIN, RIGHT, Type
from scenes.widgets.typesetting import width_of
from simulator.trace.quantities import format_bytes, format_difference, format_share, format_time

_MODEL_TOP, _GPU_TOP, _BAR_HEIGHT = 290, 540, 150
_SPLIT_TOP, _SPLIT_HEIGHT, _SPLIT_PITCH = 530, 50, 66
_NOTICEABLE = 0.05  # of the waiting: with less unexplained, its parts add up to the eye
_WORTH_EXPLAINING = 0.1  # of the time
_OTHER_WAITING, _BETWEEN = "Other waiting", "Between layers"
_GLOSSES = {_OTHER_WAITING: "set-up work, with no bytes moving", _BETWEEN: "bookkeeping, and code outside the layers"}


def _opening_scale(cast: Cast) -> float:
    return (RIGHT - LEFT) / max(cast.summary.model_bytes, cast.tiers["gpu"].capacity or 0)


def model_bar(cast: Cast, progress: float, beside_gpu: bool) -> Picture:
    picture = row_title("weights", "Model", format_bytes(cast.summary.model_bytes), _MODEL_TOP + _BAR_HEIGHT / 2)
    sizes = ((unit, cast.size(unit)) for unit in cast.run.units)
    scale = _opening_scale(cast) if beside_gpu else (RIGHT - LEFT) / cast.summary.model_bytes
    groups = grouped(cast, seat(sizes, LEFT, _MODEL_TOP, _BAR_HEIGHT, scale))
    if (width := cast.summary.model_bytes * scale) < 40:
        x, y = LEFT + width + 12, _MODEL_TOP + _BAR_HEIGHT / 2
        picture["sliver",] = Line(((x + 50, y), (x, y)), theme.MUTED, arrow=True)
        picture["sliver", "label"] = Label("the whole model, on the same scale", x + 64, y, Type.LABEL, theme.MUTED)
    for index, group in enumerate(groups):
        # The blocks are named later, once layers have been introduced.
        unnamed: Picture = {
            k: v for k, v in block(cast, ("weights",), group, theme.RESIDENT).items() if isinstance(v, Box)
        }
        picture |= faded(unnamed, staggered(progress, index, len(groups)))
    return picture


def gpu_bar(cast: Cast) -> Picture:
    size, capacity, scale = cast.summary.model_bytes, cast.tiers["gpu"].capacity, _opening_scale(cast)
    width = (size if capacity is None else capacity) * scale
    picture = row_title(
        "room",
        cast.title("gpu"),
        "no limit" if capacity is None else format_bytes(capacity),
        _GPU_TOP + _BAR_HEIGHT / 2,
    )
    picture["room",] = Box(LEFT, _GPU_TOP, width, _BAR_HEIGHT, theme.PANEL, theme.MUTED, 3, radius=10)
    if capacity is not None and capacity < size:
        picture |= _excess(LEFT + width, f"{format_difference(size, capacity)} too much")
    return picture


def _excess(limit: float, text: str) -> Picture:
    """Bracketed below the model, or above it where the limit's line would cut through the label."""
    if width_of(text, Type.TITLE, bold=True) + 24 <= RIGHT - limit:
        left, y, tips, line_top = limit + 12, _MODEL_TOP + _BAR_HEIGHT + 26, -12, _MODEL_TOP - 36
        label = Label(text, (limit + RIGHT) / 2, y + 40, Type.TITLE, align=0.5, bold=True)
    else:
        left, y, tips, line_top = limit, _MODEL_TOP - 26, 12, _MODEL_TOP - 8
        label = Label(text, RIGHT, y - 40, Type.TITLE, align=1, bold=True)
    return {
        ("limit",): Line(((limit, _GPU_TOP), (limit, line_top)), theme.TEXT, 3, dash_offset=0, z=4),
        ("excess",): Line(((left, y + tips), (left, y), (RIGHT, y), (RIGHT, y + tips)), theme.TEXT, 3),
        ("excess", "label"): label,
    }


def figures(cast: Cast, progress: float) -> Picture:
    summary, noun = cast.summary, cast.summary.step_noun
    rows = (
        (
            "peak",
            cast.tiers["gpu"].peak_bytes,
            f"at most {cast.on_fast}, of {format_bytes(summary.model_bytes)}",
            theme.RESIDENT,
        ),
        (
            "per step",
            summary.per_step(summary.totals.loaded),
            f"{cast.copied} to {cast.fast} per {noun}{', on average' * cast.passes_differ}",
            theme.TRANSIT,
        ),
        ("back", summary.per_step(summary.totals.copied_back), f"copied back from {cast.fast}", theme.TEXT),
    )
    return headline(
        [(name, format_bytes(size), meaning, color) for name, size, meaning, color in rows],
        262,
        progress,
    )


def time_split(cast: Cast, progress: float, without_first: bool = False) -> Picture:
    """An average pass, as bars on one scale."""
    summary = cast.summary
    totals, steps = (summary.later, summary.steps - 1) if without_first else (summary.totals, summary.steps)
    routes = sorted(totals.routes.most_common(3), key=lambda item: cast.kind(item[0][0]) != "disk")
    rest = totals.between_layers
    noun = f"{'later ' * without_first}{summary.step_noun}"
    heading = f"Where the time went: {format_time(totals.stepping / steps)} per {noun}, on average"
    top = _SPLIT_TOP - 56 - 36 * summary.starts_slowly
    picture: Picture = {("split",): Label(heading, MARGIN, top, Type.HEADING + 4, bold=True)}
    if summary.starts_slowly:
        picture["split", "start"] = Label(summary.first_against_later, MARGIN, top + 46, Type.LABEL, theme.MUTED)
    if cast.tiers["gpu"].emulated:
        caveat = "measured with the GPU emulated in RAM"
        picture["split", "caveat"] = Label(caveat, RIGHT, top + 2, Type.LABEL, theme.MUTED, align=1)
    scale = (RIGHT - LEFT - 330) / max(1, totals.computing, totals.waiting, rest, *(time for _, time in routes))
    rows = [("Computing", totals.computing, theme.COMPUTING), ("Waiting", totals.waiting, theme.WAITING)]
    parts = [(route_name(cast, route), time, theme.TRANSIT) for route, time in routes]
    unexplained = totals.waiting - sum(time for _, time in routes)
    if routes and not cast.prefetches and unexplained > _NOTICEABLE * totals.waiting:
        parts.append((_OTHER_WAITING, unexplained, theme.WAITING))
    between = (_BETWEEN, rest, theme.OUTLINE)
    # Copies made ahead are no part of the waiting, and can take far longer.
    rows += [between, *parts] if cast.prefetches else [*parts, between]
    end_to_end = not cast.prefetches and totals.copying <= totals.waiting
    left, y, offset = LEFT + 30, float(_SPLIT_TOP), 0.0
    for name, time, color in rows:
        is_part = color == theme.TRANSIT or name == _OTHER_WAITING
        if cast.prefetches and (name, time, color) in parts[:1]:
            picture["split", "meanwhile"] = Label("Copying, at the same time as the above", MARGIN, y + 20, Type.LABEL)
            y += _SPLIT_PITCH - 18
        box = Box(
            left + offset * is_part, y, time * scale * ease(progress), _SPLIT_HEIGHT - 14 * is_part, color, radius=4
        )
        value = format_time(time / steps)
        if not is_part:
            value += f"  ·  {format_share(time / max(1, totals.stepping))}"
        size, tone = (Type.LABEL, theme.MUTED) if is_part else (Type.HEADING, theme.TEXT)
        if color == theme.WAITING:
            picture |= hatched(("split", name), replace(box, stroke=color if time else None), color)
        else:
            picture["split", name] = box
        picture["split", name, "name"] = Label(name, MARGIN + 24 * is_part, box.centre[1], size, tone)
        picture["split", name, "value"] = Label(value, box.right + 18, box.centre[1], size, tone, bold=not is_part)
        if name in _GLOSSES and time >= _WORTH_EXPLAINING * totals.stepping:
            gloss = _gloss(name, replace(box, width=time * scale), width_of(value, size, bold=not is_part))
            picture |= faded(gloss, max(0, 4 * progress - 3))  # Once the bar has grown.
        y += _SPLIT_PITCH - 18 * is_part
        # Copies that do not overlap are the parts of the wait, so they stand end to end beneath it.
        offset += box.width if is_part and end_to_end else 0
    return picture


def _gloss(name: str, bar: Box, figure_width: float) -> Picture:
    """After the bar's figure if there is room, or else before the bar, or on it."""
    text, key = _GLOSSES[name], ("split", name, "gloss")
    width, left = width_of(text, Type.LABEL), bar.right + figure_width + 54
    if left + width > RIGHT:
        left = bar.x - 18 - width
    if left >= LEFT:
        return {key: Label(text, left, bar.centre[1], Type.LABEL, theme.MUTED)}
    picture: Picture = {key: Label(text, bar.x + 18, bar.centre[1], Type.LABEL)}
    if bar.fill == theme.WAITING:
        # Hatching would cross the words. The bar's outline stays clear, so that its length can still be read.
        picture[*key, "backing"] = Box(bar.x + 8, bar.y + 1, width + 20, bar.height - 2, theme.PANEL, radius=0, z=4)
    return picture
