"""The offload lesson's storyboard. Every number and claim in it is computed from the trace."""

from scenes.storyboards.beats import LONGEST_LESSON, RECORDINGS, Chapter, Storyboard
from scenes.storyboards.offload import running, setting
from scenes.storyboards.offload.cast import Cast
from scenes.storyboards.offload.shots import Script, Shot
from scenes.storyboards.offload.verdict import verdict
from simulator.trace.quantities import printable
from simulator.trace.summary import run_conditions


def offload_storyboard(cast: Cast) -> Storyboard[Shot]:
    for pace in (1.0, 0.7, 0.4, 0.1):
        storyboard = _storyboard(cast, Script(cast.start, pace))
        if storyboard.seconds <= LONGEST_LESSON:
            break
    return storyboard


def _storyboard(cast: Cast, script: Script) -> Storyboard[Shot]:
    gpu, noun, settings = cast.tiers["gpu"], cast.summary.step_noun, cast.run.settings
    fits = not cast.streams if gpu.capacity is None else gpu.capacity >= cast.summary.model_bytes
    problem = f"A model {'that fits' if fits else 'too big for'} its {'RAM' if cast.on_cpu else 'GPU'}"
    chapters = []
    for name, title, write in (
        ("problem", problem, setting.problem),
        ("skeleton", "The empty skeleton", setting.skeleton),
        ("checkpoint", "The checkpoint on disk", setting.checkpoint),
        ("plan", "The plan: who lives where", setting.plan),
        ("token", f"One {noun}, layer by layer", running.first_token),
        ("time-lapse", f"Again for every {noun}", running.remaining_tokens),
        ("verdict", "The verdict", verdict),
    ):
        write(cast, script)
        if beats := script.cut():
            chapters.append(Chapter(name, title, beats))

    conditions = [printable(str(settings["dtype"]), 10)] if "dtype" in settings else []
    conditions += ["random weights"] * bool(settings.get("random_weights"))
    conditions += [RECORDINGS[cast.run.status]]
    conditions += run_conditions(cast.run)
    return Storyboard(
        cast.model,
        conditions,
        "Sizes count the weights only, not the working memory (activations, KV cache).",
        chapters,
        featured="token",
    )
