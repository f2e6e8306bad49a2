"""The engines and the trace that they record. Internal: the public names are in `tracereel`."""

__version__ = "0.1.0"
