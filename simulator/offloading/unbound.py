"""The tensors that a model holds in places where the engine does not bind a weight."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from simulator.errors import InputError
from simulator.models.reach import Attribute, held_tensors
from simulator.models.valueless import is_plain, registered_ids
from simulator.offloading.weights import Block


class Unbound(NamedTuple):
    real: list[torch.Tensor]  # those with memory, which a weight may share
    valueless: list[tuple[torch.Tensor, str]]  # those on the meta device, and their names


def find_unbound(model: nn.Module, blocks: Sequence[Block]) -> Unbound:
    """Refuses the meta tensors that forward is all but sure to use. The model is not changed."""
    weights = [weight for block in blocks for weight in block.weights]
    recomputed = {
        (id(vars(module)), name): Attribute(prefix, name, value)
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if _is_recomputed(module, name)
    }
    bound = {(id(table), key) for weight in weights for table, key in weight.bindings}
    replaced_later = registered_ids(model) | {id(attribute.value) for attribute in recomputed.values()}
    meta_weights = {weight.bound.untyped_storage(): weight.name for weight in weights if weight.bound.is_meta}
    found = Unbound([], [])
    with torch._C.DisableTorchFunctionSubclass():
        for attribute, tensors in held_tensors(model, bound | recomputed.keys()):
            found.real.extend(tensor for tensor in tensors if not tensor.is_meta and _has_memory(tensor))
            if valueless := [tensor for tensor in tensors if tensor.is_meta and id(tensor) not in replaced_later]:
                _refuse_if_in_sight(attribute, valueless)
                _refuse_views(valueless, meta_weights)
                found.valueless.extend((tensor, attribute.name_for(tensor)) for tensor in valueless)
    for attribute in recomputed.values():
        if isinstance(attribute.value, torch.Tensor) and attribute.value.is_meta:
            found.valueless.append((attribute.value, attribute.path))
    return found


def _is_recomputed(module: nn.Module, attribute: str) -> bool:
    """Weight norm, spectral norm and pruning set such a tensor anew before each forward."""
    return f"{attribute}_g" in module._parameters or f"{attribute}_orig" in module._parameters


def _has_memory(tensor: torch.Tensor) -> bool:
    """Sparse tensors have none of their own, and nor have those left over from `vmap`."""
    return is_plain(tensor) and not tensor.is_nested and tensor.numel() > 0 and torch._C._has_storage(tensor)


def _refuse_if_in_sight(attribute: Attribute, tensors: Sequence[torch.Tensor]) -> None:
    """One in a closure or a helper object is refused only when it is used, since it may well be someone else's."""
    searched = attribute.of_a_module and isinstance(attribute.value, torch.Tensor | list | dict | tuple)
    if searched and not set(map(id, tensors)).isdisjoint(map(id, tree_leaves(attribute.value))):
        raise InputError(
            f"{attribute.owner or 'The model'} holds {attribute.name} on the meta device. That is no parameter or "
            "buffer, so no checkpoint fills it. Give it real values first."
        )


def _refuse_views(tensors: Sequence[torch.Tensor], weight_in: Mapping[torch.UntypedStorage, str]) -> None:
    for tensor in filter(_has_memory, tensors):
        if name := weight_in.get(tensor.untyped_storage()):
            raise InputError(
                f"The model holds a view of {name} on the meta device, which no checkpoint fills. "
                "Make the view in forward."
            )
