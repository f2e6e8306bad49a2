"""The words that all lessons share."""

from collections.abc import Sequence

from simulator.trace.quantities import printable
from simulator.trace.summary import run_conditions
from simulator.trace.trace import Run

# A lesson's first title is its question. Its last chapter has this one, and its last caption is the answer.
VERDICT = "The verdict"
NAMELESS = "The model"
STAND_IN = "Plain RAM stands in for the GPU here: real copies, but not a GPU’s speed."

# By a run's status: how a caption says that it stopped early, and what every frame calls it.
ENDINGS = {
    "unfinished": "The recording breaks off",
    "interrupted": "The run was interrupted",
    "error": "The run failed",
}
_RECORDINGS = {
    "ok": "recorded run",
    "unfinished": "unfinished run",
    "interrupted": "interrupted run",
    "error": "failed run",
}
_LONGEST_MODEL_NAME = 28


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def model_name(run: Run) -> str:
    name = str(run.settings.get("model") or "").rpartition("/")[2]
    # The class of any list of layers names nothing.
    return NAMELESS if name in ("", "Sequential") else printable(name, _LONGEST_MODEL_NAME)


def conditions_of(runs: Sequence[Run], devices: bool = True) -> list[str]:
    """What every frame says of the runs. Without `devices`, the picture must name each run's own."""
    statuses = list(dict.fromkeys(_RECORDINGS[run.status] for run in runs))
    return [
        *["random weights"] * any(run.settings.get("random_weights") for run in runs),
        "two recorded runs" if len(runs) == 2 and statuses == ["recorded run"] else " and ".join(statuses),
        *dict.fromkeys(condition for run in runs for condition in run_conditions(run) if devices),
    ]
