"""Other threads that use the weights of a running layer: its own helpers, or a probe beside a server.

Their kernels could still be reading when the next layer takes the memory. So they are given placeholders, and the layer
does not leave during an operation on one. They cannot simply wait their turn, since the layer may be waiting for them.
"""

import threading
from collections import OrderedDict
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch.utils._pytree import register_pytree_node

from simulator.offloading.lodging import Lodging
from simulator.offloading.units import Unit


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


def show_placeholders_to_guests(units: Sequence[Unit], kept: Container[str]) -> None:
    tables: dict[int, tuple[dict[str, Any], _Table]] = {}  # It holds each old table, so that no id is reused.
    for weight in (weight for unit in units if unit.name not in kept for weight in unit.weights):
        for attributes, name in product(map(vars, weight.owners), ("_parameters", "_buffers")):
            old = attributes[name]
            if type(old) in (dict, OrderedDict) and any(table is old for table, _ in weight.bindings):
                attributes[name] = tables.setdefault(id(old), (old, _Table(old)))[1]
    for weight in (weight for unit in units for weight in unit.weights):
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


register_pytree_node(
    _Table, lambda table: (list(table.values()), list(table)), lambda values, keys: dict(zip(keys, values, strict=True))
)


def _for_this_thread(tensor: Any) -> Any:
    # Dynamo cannot trace the rest, and would break its graph at every weight.
    if torch.compiler.is_dynamo_compiling() or (binding := getattr(tensor, "bound_for", None)) is None:
        return tensor
    thread, placeholder = binding
    return tensor if thread == threading.get_ident() else placeholder
