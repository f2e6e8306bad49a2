"""Which runs can be compared, and what to call them."""

from collections.abc import Sequence

from simulator.errors import InputError
from simulator.trace.quantities import printable
from simulator.trace.trace import Run


def side_names(traits: Sequence[dict[str, str]]) -> list[str]:
    """What sets each side apart: the first two traits that differ."""
    differing = [key for key in traits[0] if traits[0][key] != traits[1][key]]
    differing = differing[:1] if differing[:1] == ["engine"] else differing[:2]
    return [
        printable(", ".join(filter(None, map(each.__getitem__, differing))), 36) or fallback
        for each, fallback in zip(traits, ("first run", "second run"), strict=True)
    ]


def require_same_kind(first: Run, second: Run) -> None:
    kinds = ("offload", "pipeline")
    if first.kind != second.kind or first.kind not in kinds:
        found = (
            f"both are {first.kind} runs"
            if first.kind == second.kind
            else f"one is {first.kind} and one is {second.kind}"
        )
        raise InputError(f"These runs cannot be compared: {found}. Give two {' runs, or two '.join(kinds)} runs.")
