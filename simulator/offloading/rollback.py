"""Gives a model its weights back if offloading it stops half-way."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from simulator.models.tensors import slots_of
from simulator.offloading.copying import own_storage
from simulator.offloading.units import Unit
from simulator.offloading.weights import Weight


class _Original(NamedTuple):
    reference: weakref.ref[torch.Tensor]
    device: torch.device
    grad: torch.Tensor | None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Original":
        return cls(weakref.ref(tensor), tensor.device, tensor.grad if tensor.is_leaf else None)


@contextmanager
def rebound_on_failure(model: nn.Module) -> Iterator[None]:
    """For the steps before any copy, which may untie a weight or compute a buffer."""
    slots = slots_of(model)
    fresh = [module for module in model.modules() if "_is_hf_initialized" not in vars(module)]
    try:
        yield
    except BaseException:
        for table, key, tensor in slots:
            table[key] = tensor
        for module in fresh:  # Or a later `init_weights` would pass it over.
            vars(module).pop("_is_hf_initialized", None)
        raise


@contextmanager
def restored_on_failure(units: Iterable[Unit], copies: dict[Unit, torch.Tensor]) -> Iterator[None]:
    """The model's own tensors are freed one unit at a time, as `copies` fills, so that RAM never holds it twice."""
    originals = {weight: _Original.of(weight.bound) for unit in units for weight in unit.weights}
    try:
        yield
    except BaseException:
        while copies:
            _restore(*copies.popitem(), originals)
        raise


def _restore(unit: Unit, memory: torch.Tensor, originals: Mapping[Weight, _Original]) -> None:
    for block, start in unit.placed():
        # The lead keeps the alignment, and so the kernels, that the block had.
        values = memory[start - block.lead : start + block.nbytes].to(originals[block.weights[0]].device, copy=True)
        # A tensor that mapped a file may have lain between two elements, where no offset into a storage can point.
        skewed = any(block.lead % weight.layout.dtype.itemsize for weight in block.weights)
        storage, lead = (own_storage(values[block.lead :]), 0) if skewed else (values.untyped_storage(), block.lead)
        for weight in block.weights:
            # A tensor that is still alive, as in an optimizer, comes back itself.
            if (tensor := originals[weight].reference()) is None:
                kind = nn.Parameter if weight.is_parameter else torch.Tensor
                tensor = torch.Tensor._make_subclass(kind, weight.layout.on(storage, lead), weight.requires_grad)
                vars(tensor).update(weight.attributes)
                tensor.grad = originals[weight].grad
            weight.bind(tensor)
