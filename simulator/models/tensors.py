"""Small operations on tensors that the engines share."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def in_place_of(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The values, as a parameter if the original is one."""
    return nn.Parameter(values, original.requires_grad) if isinstance(original, nn.Parameter) else values


def saved_tensors(model: nn.Module) -> Iterator[tuple[str, Any, str, torch.Tensor]]:
    """Each one's name, table and key. `state_dict()` would give whatever a module's own saving code makes of them."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    yield f"{prefix}.{key}" if prefix else key, table, key, tensor


def saved_by_name(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor for name, *_, tensor in saved_tensors(model)}
