"""Finds the tensors that a model holds outside its tables of weights: in attributes, closures and helper objects."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from simulator.offloading.weights import Block, is_recomputed

# A forward does not compute from these, or they lead to the whole program.
_NOT_ENTERED = (type, ModuleType, FrameType, torch.Tensor, torch.optim.Optimizer)
# A longer collection is a data set, and searching it would take seconds.
_MOST_ITEMS = 10_000


def other_tensors(model: nn.Module, blocks: Sequence[Block]) -> Iterator[torch.Tensor]:
    """A weight is among them only if it is also held in a place where the engine does not bind it."""
    skipped = {(id(table), key) for block in blocks for weight in block.weights for table, key in weight.bindings}
    skipped |= {(id(vars(each)), name) for each in model.modules() for name in vars(each) if is_recomputed(each, name)}
    tables = {table for table, _ in skipped}
    seen: dict[int, object] = {}
    waiting: list[Any] = [model, *(weight.attributes for block in blocks for weight in block.weights)]
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if id(thing) in tables:
            items = thing.items() if isinstance(thing, dict) else enumerate(thing)
            waiting += (value for key, value in items if (id(thing), key) not in skipped)
        elif type(thing) is torch.Tensor or type(thing) is nn.Parameter:
            if _has_memory(thing):
                yield thing
        else:
            waiting += _parts_of(thing)


def _parts_of(thing: object) -> Iterable[object]:
    # `isinstance` would ask a proxy for its `__class__`, and so run the user's code.
    if issubclass(type(thing), nn.Module):
        return [vars(thing)]
    if type(thing) is FunctionType:
        return thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)
    parts = [] if issubclass(type(thing), _NOT_ENTERED) else gc.get_referents(thing)
    return parts if len(parts) <= _MOST_ITEMS else ()


def _has_memory(tensor: torch.Tensor) -> bool:
    """Sparse tensors have none of their own, and nor have those left over from `vmap`."""
    return not tensor.is_nested and tensor.numel() > 0 and torch._C._has_storage(tensor)
