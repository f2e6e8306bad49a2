"""Finds the tensors that a model holds: in attributes, collections, closures and helper objects."""

import gc
from collections.abc import Collection, Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

# A forward does not compute from these, or they lead to the whole program.
_NOT_ENTERED = (type, ModuleType, FrameType, torch.optim.Optimizer)
_SPECIAL = (torch.Tensor, nn.Module, FunctionType, *_NOT_ENTERED)
_Places = Collection[tuple[int, Any]]  # the id of a list or dict, and a key in it


class Attribute(NamedTuple):
    owner: str  # the name of a module or of a weight; empty for the model itself
    name: str
    value: object
    of_a_module: bool = True

    @property
    def path(self) -> str:
        return f"{self.owner}.{self.name}".lstrip(".")

    def name_for(self, tensor: torch.Tensor) -> str:
        return self.path if tensor is self.value else f"a tensor in {self.path}"


def held_tensors(model: nn.Module, skipped: _Places = ()) -> Iterator[tuple[Attribute, list[torch.Tensor]]]:
    """Each tensor once, under the first attribute that leads to it."""
    tables = {table for table, _ in skipped}
    # Each module has a turn of its own, so that a tensor is named after the nearest one.
    seen: dict[int, object] = {id(each): each for module in model.modules() for each in (module, vars(module))}
    for attribute in _attributes(model, skipped):
        tensors: list[torch.Tensor] = []
        waiting: list[Any] = [attribute.value]
        while waiting:
            # What the collector does not track holds no tensor, which rules out much of a data set at once.
            fresh = {id(thing): thing for thing in filter(gc.is_tracked, waiting) if id(thing) not in seen}
            seen |= fresh
            waiting, ordinary = [], []
            for identity, thing in fresh.items():
                if identity in tables:
                    waiting += (value for key, value in entries(thing) if (identity, key) not in skipped)
                # `isinstance` would ask a proxy for its `__class__`, and so run the user's code.
                elif not issubclass(type(thing), _SPECIAL):
                    ordinary.append(thing)
                elif issubclass(type(thing), torch.Tensor):
                    tensors.append(thing)
                else:
                    waiting += _parts_of(thing)
            waiting += gc.get_referents(*ordinary)
        if tensors:
            yield attribute, tensors


def entries(table: list[Any] | dict[Any, Any]) -> Iterable[tuple[Any, Any]]:
    return table.items() if isinstance(table, dict) else enumerate(table)


def _attributes(model: nn.Module, skipped: _Places) -> Iterator[Attribute]:
    for owner, holder in (*model.named_modules(), *model.named_parameters(), *model.named_buffers()):
        for name, value in vars(holder).items():
            if (id(vars(holder)), name) not in skipped:
                yield Attribute(owner, name, value, isinstance(holder, nn.Module))


def _parts_of(thing: object) -> Iterable[object]:
    if issubclass(type(thing), nn.Module):
        return [vars(thing)]
    if type(thing) is FunctionType:
        return thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)
    return ()
