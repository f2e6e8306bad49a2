"""The counters and the growing text, beside the tiers."""

from scenes.storyboards.offload.cast import Cast
from scenes.widgets import theme
from scenes.widgets.key import figure
from scenes.widgets.offload.floor import PANEL_LEFT
from scenes.widgets.shapes import Box, Label, Picture
from scenes.widgets.theme import RIGHT, Type
from scenes.widgets.typesetting import width_of, wrap
from simulator.trace.quantities import counted, format_bytes, format_share, printable
from simulator.trace.replay import State, Totals

_TEXT_BOX = Box(PANEL_LEFT, 372, RIGHT - PANEL_LEFT, 128, theme.PANEL, theme.OUTLINE, 1.5, radius=10, z=-1)
_LINES, _LEADING, _INSET = 2, 36, 20
_TAIL = 240  # characters: more than the lines can hold


def counters(cast: Cast, totals: Totals) -> Picture:
    return {
        **figure("copied", format_bytes(totals.loaded), f"{cast.copied} to {cast.fast}", PANEL_LEFT, 278),
        **figure(
            "waiting",
            format_share(totals.waiting_share),
            "of the time spent waiting",
            PANEL_LEFT + 274,
            278,
            theme.WAITING,
        ),
    }


def text_so_far(cast: Cast, state: State) -> Picture:
    """The prompt in grey and what was generated in white; only the last lines of a long text."""
    x, y = _TEXT_BOX.x + _INSET, _TEXT_BOX.y + 64
    picture: Picture = {("text",): _TEXT_BOX}
    if not cast.summary.tokens:
        done = f"{state.steps_done} of {counted(len(cast.steps), 'pass')} done"
        return picture | {("text", "passes"): Label(done, x, y, Type.LABEL)}
    heading = f"Prompt + {counted(len(state.tokens), 'new token')}" if state.tokens else "Prompt"
    heading = heading if cast.reads_text else counted(len(state.tokens), "new token")
    picture["text", "heading"] = Label(heading, x, y - 38, color=theme.FAINT)
    prompt = printable(state.prompt[-_TAIL:]) + " → " * bool(cast.answers and state.prompt and state.tokens)
    text = prompt + printable("".join(state.tokens))
    # Dropping whole blocks of old text, not single characters, keeps the line breaks from jittering.
    start = max(0, len(text) - _TAIL) // _TAIL * _TAIL
    lines = wrap(text[start:], _TEXT_BOX.width - 2 * _INSET, Type.LABEL, bold=True)
    start += sum(map(len, lines[:-_LINES]))
    for index, line in enumerate(lines[-_LINES:]):
        split = max(0, len(prompt) - start)
        given, made = line[:split], line[split:]
        if given.strip():
            picture["text", index, "prompt"] = Label(given, x, y + index * _LEADING, Type.LABEL, theme.MUTED)
        if made.strip():
            after = x + width_of(given, Type.LABEL) + 2 * bool(given)
            picture["text", index, "made"] = Label(made, after, y + index * _LEADING, Type.LABEL, bold=True)
        start += len(line)
    return picture
