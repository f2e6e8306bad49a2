"""A stage's weights: counting them, loading only those, and keeping tied ones alike across stages."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from simulator.errors import InputError
from simulator.models.checkpoint import Stored
from simulator.models.tensors import in_place_of, saved_by_name
from simulator.models.valueless import mark_valueless
from simulator.trace import events
from simulator.trace.quantities import listed


def sizes_of(layer: nn.Module) -> dict[Hashable, int]:
    """Frozen parameters take room too."""
    return {id(parameter): parameter.nbytes for parameter in layer.parameters()}


def describe_stage(names: list[str], layers: nn.Sequential, shared: set[int]) -> events.Stage:
    parameters = list(layers.parameters())
    return events.Stage(
        t=0,
        layers=names,
        sizes=[sum(sizes_of(layer).values()) for layer in layers],
        bytes=sum(parameter.nbytes for parameter in parameters),
        parameters=sum(parameter.numel() for parameter in parameters),
        trainable=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        shared=[name for name, layer in zip(names, layers, strict=True) if shared & sizes_of(layer).keys()],
    )


def stored_by_identity(model: nn.Module, tensors: Mapping[str, Stored]) -> dict[int, Stored]:
    state = saved_by_name(model)
    found = {id(tensor): tensors[name] for name, tensor in state.items() if name in tensors}
    problems = [
        found[id(tensor)].problem(name, tensor) if id(tensor) in found else f"{name} is missing"
        for name, tensor in state.items()
    ]
    if named := list(filter(None, problems)):
        raise InputError(f"The checkpoint does not fit the layers: {listed(named, 12)}.")
    return found


def load_own(layers: nn.Module, stored: Mapping[int, Stored], device: torch.device) -> dict[int, Any]:
    """Gives each tensor that was filled, by the identity of the one before it."""
    loaded: dict[int, Any] = {}
    originals = []  # Held, so that no new tensor is given one's identity.
    for prefix, module in layers.named_modules():
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table, key, tensor in [(each, *item) for each in tables for item in each.items() if item[1] is not None]:
            if id(tensor) in stored and id(tensor) not in loaded:
                loaded[id(tensor)] = _filled(tensor, stored[id(tensor)], device)
            elif tensor.is_meta and id(tensor) not in loaded:
                raise InputError(
                    f"{prefix}.{key} of a stage is on the meta device, and has no values. Give a checkpoint."
                )
            originals.append(tensor)
            table[key] = loaded.get(id(tensor), tensor)
    layers.to(device)
    if any(tensor.is_meta for tensor in originals):
        mark_valueless(layers)
    return loaded


def _filled(tensor: torch.Tensor, source: Stored, device: torch.device) -> torch.Tensor:
    """The same object where torch allows it, since a closure or an optimizer may hold it too."""
    values = torch.empty_like(tensor, device=device)
    for part in source.parts:
        values[part.place].copy_(part.view)
    if tensor.is_meta or not tensor.is_leaf or tensor.is_inference() or values.is_inference():
        filled = in_place_of(tensor, values)
        vars(filled).update(vars(tensor))
        return filled
    tensor.data, tensor.grad = values, None
    return tensor


class Ties:
    """A weight that layers on several stages share has a copy on each. Each copy needs the sum of their gradients."""

    def __init__(self, layers: Sequence[nn.Module], placement: Sequence[Sequence[int]], rank: int) -> None:
        holders: dict[nn.Parameter, set[int]] = {}
        for stage, indices in enumerate(placement):
            for parameter in (parameter for index in indices for parameter in layers[index].parameters()):
                holders.setdefault(parameter, set()).add(stage)
        # Every rank must create every group, in the same order.
        groups = {
            ranks: dist.new_group(list(ranks))
            for ranks in sorted({tuple(sorted(each)) for each in holders.values() if len(each) > 1})
        }
        self._shared = [
            (p, groups[tuple(sorted(ranks))], min(ranks))
            for p, ranks in holders.items()
            if len(ranks) > 1 and rank in ranks
        ]

    @property
    def identities(self) -> set[int]:
        return {id(parameter) for parameter, _, _ in self._shared}

    def rebind(self, loaded: Mapping[int, Any]) -> None:
        self._shared = [(loaded.get(id(parameter), parameter), *rest) for parameter, *rest in self._shared]  # type: ignore[misc]

    def equalise(self) -> None:
        for parameter, group, first in self._shared:
            dist.broadcast(parameter.data, first, group)

    @contextmanager
    def summing(self, noted: Callable[[int, Callable[[], None]], None]) -> Iterator[None]:
        """Only this step's gradients are summed: those of earlier steps have been already."""
        trained = [
            (parameter, group, parameter.grad) for parameter, group, _ in self._shared if parameter.requires_grad
        ]
        for parameter, _, _ in trained:
            parameter.grad = None
        yield
        for parameter, group, earlier in trained:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            noted(gradient.nbytes, partial(dist.all_reduce, gradient, group=group))
            parameter.grad = gradient if earlier is None else earlier.add_(gradient)
