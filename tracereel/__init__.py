"""Run a real model, record what happened, and turn the record into a lesson.

The names in `__all__` are public. They are imported on first use, so recording needs no Manim and rendering no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracereel.shadowing import require_own

require_own("simulator")

from simulator import __version__  # noqa: E402
from simulator.errors import TracereelError  # noqa: E402

if TYPE_CHECKING:
    from scenes.publishing.render import render
    from simulator.offloading.loading import load
    from simulator.offloading.modules import offload
    from simulator.paging.embedding import PagedEmbedding
    from simulator.paging.optimizer import PagedOptimizer
    from simulator.paging.store import RowStore
    from simulator.pipelining.pipeline import pipeline
    from simulator.ranks.recording import record
    from simulator.sharding.loader import shard
    from simulator.trace.reader import read

__all__ = [
    "PagedEmbedding",
    "PagedOptimizer",
    "RowStore",
    "TracereelError",
    "__version__",
    "load",
    "offload",
    "pipeline",
    "read",
    "record",
    "render",
    "shard",
]

_HOMES = {
    "PagedEmbedding": "simulator.paging.embedding",
    "PagedOptimizer": "simulator.paging.optimizer",
    "RowStore": "simulator.paging.store",
    "load": "simulator.offloading.loading",
    "offload": "simulator.offloading.modules",
    "pipeline": "simulator.pipelining.pipeline",
    "read": "simulator.trace.reader",
    "record": "simulator.ranks.recording",
    "render": "scenes.publishing.render",
    "shard": "simulator.sharding.loader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tracereel' has no attribute {name!r}")
    require_own(_HOMES[name].partition(".")[0])
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
