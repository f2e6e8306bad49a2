"""Errors that a user can cause. Each message names the cause and the way out."""


class TracereelError(Exception):
    """Base of every error that a user can cause."""


class InputError(TracereelError):
    """A model, size, path or trace cannot be used as given."""


class RunError(TracereelError):
    """The input was accepted, but the run or a check failed."""
