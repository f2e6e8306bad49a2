"""How long work tells its caller how far it has come."""

from collections.abc import Callable

Progress = Callable[[float, float], None]  # done, total


def unreported(done: float, total: float) -> None:
    pass
