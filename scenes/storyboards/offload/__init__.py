"""The offload lesson's storyboard. Every number and claim in it is computed from the trace."""

from scenes.storyboards.beats import LONGEST_LESSON, Chapter, Storyboard
from scenes.storyboards.offload import setting
from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.first_token import first_token
from scenes.storyboards.offload.later_tokens import remaining_tokens
from scenes.storyboards.offload.shots import Script, Shot
from scenes.storyboards.offload.verdict import verdict
from scenes.storyboards.words import VERDICT, conditions_of
from simulator.trace.quantities import printable


def offload_storyboard(cast: Cast) -> Storyboard[Shot]:
    for pace, asides in ((1.0, True), (0.85, True), (0.7, True), *((each, False) for each in (0.85, 0.7, 0.4, 0.1))):
        storyboard = _storyboard(cast, Script(cast.start, pace, asides))
        if storyboard.seconds <= LONGEST_LESSON:
            break
    return storyboard


def _storyboard(cast: Cast, script: Script) -> Storyboard[Shot]:
    noun, settings = cast.summary.step_noun, cast.run.settings
    chapters = []
    for name, title, write in (
        ("problem", f"What if the model {'fits' if cast.fits else 'is too big'}?", setting.problem),
        ("skeleton", "The empty skeleton", setting.skeleton),
        ("checkpoint", "The checkpoint on disk", setting.checkpoint),
        ("plan", "The plan: who lives where", setting.plan),
        ("token", f"One {noun}, layer by layer", first_token),
        ("time-lapse", f"Again for every {noun}", remaining_tokens),
        ("verdict", VERDICT, verdict),
    ):
        write(cast, script)
        chapters.append(Chapter(name, title, script.cut()))
    dtype = [printable(str(settings["dtype"]), 10)] if "dtype" in settings else []
    footnote = "Sizes count the weights only, not the working memory (activations, KV cache)."
    return Storyboard(cast.model, dtype + conditions_of([cast.run]), footnote, chapters, featured="token")
