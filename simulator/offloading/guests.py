"""Other threads that use the weights of a running layer: its own helpers, or a probe beside a server.

Their kernels could still be reading when the next layer takes the memory. So they are given placeholders, and the layer
does not leave during an operation on one. They cannot simply wait their turn, since the layer may be waiting for them.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from simulator.offloading.lodging import Lodging
from simulator.offloading.watched import WatchedBuffer, WatchedParameter
from simulator.offloading.weights import Weight


class Guests:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # While it is held, the lodgings keep their memory.
        self.lodgings: Sequence[Lodging] = ()

    @contextmanager
    def welcome_in(self, lodgings: Sequence[Lodging]) -> Iterator[None]:
        before = self.lodgings
        try:
            self.lodgings = (*before, *lodgings)
            yield
        finally:
            with self.lock:
                self.lodgings = before


def show_placeholders_to_guests(weights: Iterable[Weight]) -> None:
    tables: dict[int, tuple[dict[str, Any], _Table]] = {}  # It holds each old table, so that no id is reused.
    for weight in weights:
        for attributes in map(vars, weight.owners):
            for name in ("_parameters", "_buffers"):
                if type(old := attributes[name]) is dict and any(table is old for table, _ in weight.bindings):
                    attributes[name] = tables.setdefault(id(old), (old, _Table(old)))[1]
        weight.bindings = [(tables.get(id(table), (table, table))[1], key) for table, key in weight.bindings]


class _Table(dict[str, Any]):
    """A module's parameters or buffers."""

    def __getitem__(self, key: str) -> Any:
        return _for_this_thread(super().__getitem__(key))

    def get(self, key: str, default: Any = None, /) -> Any:
        return _for_this_thread(super().get(key, default))

    def items(self) -> Any:
        return {key: _for_this_thread(tensor) for key, tensor in super().items()}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _for_this_thread(tensor: Any) -> Any:
    if not isinstance(tensor, (WatchedParameter, WatchedBuffer)) or not hasattr(tensor, "bound_for"):
        return tensor
    thread, placeholder = tensor.bound_for
    return tensor if thread == threading.get_ident() else placeholder
