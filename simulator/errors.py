"""Errors that a user can cause. Each message names the cause and the way out."""

# The way out for a model that only transformers can load.
FROM_MEMORY = "load it in Python with from_pretrained, then use tracereel.offload or tracereel.pipeline"


class TracereelError(Exception):
    """Base of every error that a user can cause."""


class InputError(TracereelError):
    """A model, size, path or trace cannot be used as given."""


class RunError(TracereelError):
    """The input was accepted, but the run or a check failed."""
